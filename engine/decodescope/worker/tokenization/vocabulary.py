"""A model's tokens as bytes. Light to import, since each grammar trial's process needs it."""

from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from decodescope.errors import DecodescopeError
from decodescope.session.records import Rows, vocabulary_rows


def read_pieces(tokenizer: Any) -> tuple[list[bytes], frozenset[int]]:
    """Each token's bytes, and the ids of the special ones, from a tokenizer of transformers."""
    import xgrammar

    size = max(tokenizer.get_vocab().values()) + 1
    # xgrammar undoes each tokenizer family's spelling of bytes. It insists on a stop token.
    decoded = xgrammar.TokenizerInfo.from_huggingface(
        tokenizer, vocab_size=size, stop_token_ids=[0]
    )
    pieces = list(map(bytes, decoded.decoded_vocab))
    special_ids = {
        token for token, entry in tokenizer.added_tokens_decoder.items() if entry.special
    }
    special_ids.update(tokenizer.all_special_ids)
    for token in special_ids:
        pieces[token] = tokenizer.convert_ids_to_tokens(token).encode()
    return pieces, frozenset(special_ids)


@dataclass(frozen=True, eq=False)
class Vocabulary:
    pieces: list[bytes]
    special_ids: frozenset[int]
    eos_ids: tuple[int, ...]
    # The tokenizer in the `tokenizers` library's JSON, where it has one.
    description: str | None = None
    # The `ModelHandle` that it was read from, if llama.cpp has read it.
    llama_cpp_model: Any = None

    @classmethod
    def of(cls, tokenizer: Any, eos_ids: tuple[int, ...]) -> "Vocabulary":
        pieces, special_ids = read_pieces(tokenizer)
        eos_ids = tuple(token for token in eos_ids if 0 <= token < len(pieces))
        description = None
        if backend := getattr(tokenizer, "backend_tokenizer", None):
            backend.no_padding()
            backend.no_truncation()
            description = backend.to_str()
        return cls(pieces, special_ids, eos_ids, description)

    def __len__(self) -> int:
        return len(self.pieces)

    @property
    def mask_words(self) -> int:
        return (len(self) + 31) // 32

    def check_has_eos(self) -> None:
        if not self.eos_ids:
            raise DecodescopeError(
                "The model has no end-of-sequence token, so it could never end a grammar. "
                "Set eos_token_id in its generation_config.json, or use no grammar."
            )

    @cached_property
    def text_pieces(self) -> list[bytes]:
        """With nothing for a special token, which engines would match by its spelling."""
        not_text = self.special_ids.union(self.eos_ids)
        return [b"" if token in not_text else piece for token, piece in enumerate(self.pieces)]

    @cached_property
    def _by_piece(self) -> dict[bytes, int]:
        return {piece: token for token, piece in enumerate(self.text_pieces) if piece}

    def longest_matches(self, text: bytes) -> list[int]:
        """Tokens that spell the text, as far as any do."""
        tokens, start = [], 0
        while start < len(text):
            prefixes = (text[start : start + length] for length in range(32, 0, -1))
            if not (
                piece := next((prefix for prefix in prefixes if prefix in self._by_piece), None)
            ):
                break
            tokens.append(self._by_piece[piece])
            start += len(piece)
        return tokens

    def tokenize(self, text: bytes) -> list[int]:
        """The model's own split of text in mid-output, where that is known and spells it."""
        with suppress(UnicodeError):
            if self.llama_cpp_model and text.decode():
                # SentencePiece puts a space before a text, which this line break takes.
                tokens = self.llama_cpp_model.tokenize(b"\n" + text)
                for split in (
                    self.llama_cpp_model.tokenize(text),
                    tokens[len(self.llama_cpp_model.tokenize(b"\n")) :],
                ):
                    if b"".join(self.text_pieces[token] for token in split) == text:
                        return list(split)
        return self.longest_matches(text)

    def shrunk(self, size: int) -> "Vocabulary":
        """An EOS, every single byte, and the first of the rest, which BPE made most frequent."""
        kept = sorted(self._by_piece, key=lambda piece: len(piece) > 1)[: size - 1]
        return Vocabulary([b"</s>", *kept], frozenset([0]), (0,))

    def rows(self) -> Rows:
        """The whole vocabulary goes into the session, so that replay needs no tokenizer."""
        return vocabulary_rows(self.pieces)
