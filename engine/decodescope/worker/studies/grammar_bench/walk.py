"""A seeded random text of a grammar, for a comparison that was given none."""

from collections.abc import Iterator

import numpy as np

from decodescope.worker.grammars.protocols import Matcher
from decodescope.worker.tokenization.vocabulary import Vocabulary

_LENGTH = 100
# Drawn evenly, a string would never close: nearly every token is a word.
_PUNCTUATION_CHANCE = 0.3
_END_CHANCE = 0.1


def walk(matcher: Matcher, vocabulary: Vocabulary, seed: int) -> Iterator[int]:
    random = np.random.default_rng(seed)
    pieces = vocabulary.text_pieces
    readable = np.array([bool(piece.strip()) and piece.isascii() for piece in pieces])
    punctuation = np.array([piece in b'"\n,]});' and bool(piece) for piece in pieces])
    text = np.array([bool(piece) for piece in pieces])
    mask = np.zeros(vocabulary.mask_words, np.int32)
    for position in range(_LENGTH):
        if position > _LENGTH // 3 and matcher.is_complete() and random.random() < _END_CHANCE:
            return
        matcher.fill_mask(mask)
        allowed = np.unpackbits(mask.view(np.uint8), count=len(pieces), bitorder="little") == 1
        preferred = [readable, text]
        if random.random() < _PUNCTUATION_CHANCE:
            preferred.insert(0, punctuation)
        for kind in preferred:
            if len(choices := np.flatnonzero(allowed & kind)):
                break
        else:
            return
        yield (token := int(random.choice(choices)))
        matcher.advance(token)
