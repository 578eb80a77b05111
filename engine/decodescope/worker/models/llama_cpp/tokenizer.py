"""llama.cpp's tokenizer, behind the few calls of transformers' that the prompts need."""

import ctypes
import os
import weakref
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import llama_cpp

from decodescope.errors import DecodescopeError
from decodescope.worker.models.files import ModelFiles, recommended_by_files
from decodescope.worker.models.gguf_files import GgufFiles
from decodescope.worker.models.gguf_header import GgufHeader, read_gguf_header
from decodescope.worker.models.llama_cpp.library import logged
from decodescope.worker.tokenization.jinja import render_chat
from decodescope.worker.tokenization.token_table import TokenTable
from decodescope.worker.tokenization.vocabulary import Vocabulary

_LONGEST_PIECE = 4096


class ModelHandle:
    """A loaded model, or only its vocabulary. It is freed once nothing needs it."""

    def __init__(self, path: Path, options: Any = None) -> None:
        if options is None:
            options = llama_cpp.llama_model_default_params()
            options.vocab_only = True
        with logged() as self.log:
            self.model: Any = llama_cpp.llama_model_load_from_file(os.fsencode(path), options)
        if not self.model:
            raise DecodescopeError(
                f"llama.cpp cannot load {path.name}: {self.log.reason}. Check that the file "
                "is whole, and that this version of llama-cpp-python knows its architecture."
            )
        weakref.finalize(self, llama_cpp.llama_model_free, self.model).atexit = False
        self.path = path
        self.vocab: Any = llama_cpp.llama_model_get_vocab(self.model)

    def __reduce__(self) -> tuple[Any, ...]:
        # A grammar trial's process needs only the vocabulary.
        return ModelHandle, (self.path,)

    def tokenize(
        self, text: bytes, add_special: bool = False, parse_special: bool = False
    ) -> list[int]:
        # No token is shorter than a byte, but a space may be put before each special token.
        tokens = (llama_cpp.llama_token * (2 * len(text) + 8))()
        count = llama_cpp.llama_tokenize(
            self.vocab, text, len(text), tokens, len(tokens), add_special, parse_special
        )
        return list(tokens[:count])

    def pieces(self) -> list[bytes]:
        buffer = ctypes.create_string_buffer(_LONGEST_PIECE)
        view, to_piece = memoryview(buffer), llama_cpp.llama_token_to_piece
        return [
            view[: max(0, to_piece(self.vocab, token, buffer, _LONGEST_PIECE, 0, True))].tobytes()
            for token in range(llama_cpp.llama_vocab_n_tokens(self.vocab))
        ]


class LlamaCppTokenizer:
    def __init__(
        self, handle: ModelHandle, table: TokenTable, vocabulary: Vocabulary, header: GgufHeader
    ) -> None:
        self._handle, self._table, self._vocabulary = handle, table, vocabulary
        self._tool_template = header.metadata.get("tokenizer.chat_template.tool_use")
        self.bos_token_id = table.bos_id
        self.bos_token = None if table.bos_id is None else table.texts[table.bos_id]
        self.eos_token = next((table.texts[token] for token in table.eos_ids), None)

    def encode(
        self, text: str, add_special_tokens: bool = True, split_special_tokens: bool = False
    ) -> list[int]:
        return self._handle.tokenize(text.encode(), add_special_tokens, not split_special_tokens)

    def decode(self, ids: Sequence[int], skip_special_tokens: bool = False) -> str:
        pieces = self._vocabulary.text_pieces if skip_special_tokens else self._vocabulary.pieces
        return b"".join(pieces[token] for token in ids).decode(errors="replace")

    def get_chat_template(self, tools: object = None) -> str:
        return str((tools and self._tool_template) or self._table.chat_template)

    def apply_chat_template(
        self, messages: object, tools: object, tokenize: bool, **variables: Any
    ) -> str:
        tokens = {"bos_token": self.bos_token or "", "eos_token": self.eos_token or ""}
        return render_chat(
            self.get_chat_template(tools),
            {"messages": messages, "tools": tools} | tokens | variables,
        )


def read_llama_cpp_files(
    files: GgufFiles, handle: ModelHandle | None = None, header: GgufHeader | None = None
) -> ModelFiles:
    header = header or read_gguf_header(files.path)
    table = TokenTable.of_gguf(header.metadata)
    handle = handle or ModelHandle(files.path)
    vocab, pieces = handle.vocab, handle.pieces()
    # llama.cpp mends the kinds of tokens that converters got wrong, and finds more ends by name.
    marked = table.special_ids | table.added_ids | set(table.eos_ids)
    marked |= {token for token, text in enumerate(table.texts) if text[-1:] in ">]"}
    ends = [token for token in sorted(marked) if llama_cpp.llama_vocab_is_eog(vocab, token)]
    special_ids = frozenset(
        token for token in marked if llama_cpp.llama_vocab_is_control(vocab, token)
    )
    bos_id = llama_cpp.llama_vocab_bos(vocab)
    table = replace(
        table,
        special_ids=special_ids,
        bos_id=bos_id if 0 <= bos_id < len(pieces) else None,
        adds_bos=llama_cpp.llama_vocab_get_add_bos(vocab),
        eos_ids=tuple(sorted(ends, key=lambda token: token != llama_cpp.llama_vocab_eos(vocab))),
    )
    vocabulary = Vocabulary(pieces, special_ids, table.eos_ids, llama_cpp_model=handle)
    tokenizer = LlamaCppTokenizer(handle, table, vocabulary, header)
    recommended = recommended_by_files(files, header)
    return ModelFiles(
        tokenizer, table, vocabulary, header.architecture, header.context_length, recommended
    )
