"""A model's tokens as bytes."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import xgrammar

from decodescope.records import Rows, make_rows


@dataclass(frozen=True, eq=False)
class Vocabulary:
    tokenizer: Any
    pieces: list[bytes]
    special_ids: frozenset[int]
    eos_ids: tuple[int, ...]

    @classmethod
    def of(cls, tokenizer: Any, eos_ids: tuple[int, ...]) -> "Vocabulary":
        size = max(tokenizer.get_vocab().values()) + 1
        eos_ids = tuple(token for token in eos_ids if 0 <= token < size)
        # xgrammar undoes each tokenizer family's spelling of bytes. It insists on a stop token.
        decoded = xgrammar.TokenizerInfo.from_huggingface(
            tokenizer, vocab_size=size, stop_token_ids=list(eos_ids) or [0]
        )
        pieces = list(decoded.decoded_vocab)
        special_ids = {token for token, it in tokenizer.added_tokens_decoder.items() if it.special}
        special_ids.update(tokenizer.all_special_ids)
        for token in special_ids:
            pieces[token] = tokenizer.convert_ids_to_tokens(token).encode()
        return cls(tokenizer, pieces, frozenset(special_ids), eos_ids)

    def __len__(self) -> int:
        return len(self.pieces)

    def rows(self) -> Rows:
        """The whole vocabulary goes into the session, so that replay needs no tokenizer."""
        data = np.frombuffer(b"".join(self.pieces), np.uint8)
        ends = np.cumsum([len(piece) for piece in self.pieces])
        return {
            "vocabulary": make_rows("vocabulary", len(ends), end=ends),
            "vocabulary_bytes": make_rows("vocabulary_bytes", len(data), byte=data),
        }
