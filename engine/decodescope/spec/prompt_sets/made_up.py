"""Prompts of a given length, for when there is no text to send."""

import numpy as np

# Each is one token, after a space, in the usual vocabularies.
_WORDS = np.array(
    """time year people way day man thing woman life child world school state family student group
    country problem hand part place case week company system program question work night point home
    water room mother area money story fact month lot right study book eye job word business issue
    side kind head house service friend father power hour game line end member law car city name
    team minute idea body back parent face level office door health person art war history party
    result change morning reason research girl moment air teacher force food music market sense plan
    river tree road field light paper table horse garden window bird stone fire island ship train
    summer winter bread glass""".split(),  # noqa: SIM905 (a list would take a line for each)
    object,
)
MAX_MADE_UP_TOKENS = 500_000
BYTES_A_TOKEN = 6


def made_up_text(number: int, token_count: int, seed: int = 0) -> str:
    """Its first words spell its number, so that no two texts share more than a word or two."""
    chosen = np.random.default_rng([seed, number]).integers(len(_WORDS), size=token_count)
    digits = [(seed + number) // len(_WORDS) ** place % len(_WORDS) for place in range(3)]
    chosen[:3] = digits[:token_count]
    return " ".join(_WORDS[chosen])
