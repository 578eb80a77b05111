"""Asks a grammar engine's matcher what the decode loop would."""

import numpy as np

from decodescope.worker.grammars.cursor import Cursor


def masked_in(matcher, vocabulary):
    """The tokens that the mask allows, which checking them one by one must agree with."""
    matcher.fill_mask(mask := np.zeros(vocabulary.mask_words, np.int32))
    bits = np.unpackbits(mask.view(np.uint8), count=len(vocabulary), bitorder="little")
    bits[list(vocabulary.eos_ids)] = matcher.is_complete()
    checked = Cursor(matcher, vocabulary, True).allows(list(range(len(vocabulary))))
    assert np.flatnonzero(checked).tolist() == np.flatnonzero(bits).tolist()
    return set(np.flatnonzero(bits).tolist())


def takes(matcher, vocabulary, tokens):
    """Whether these tokens are a whole output."""
    matcher = matcher.fork()
    for token in tokens:
        if token not in masked_in(matcher, vocabulary):
            return False
        matcher.advance(token)
    return matcher.is_complete()


def matches(recogniser, text):
    """Whether the text is a sentence, by the recogniser that needs no engine."""
    state = recogniser.after(recogniser.start, text)
    return state is not None and state.is_complete
