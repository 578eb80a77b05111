"""Gives llama.cpp any model's tokens, through a GGUF file that holds only a vocabulary."""

import tempfile
from pathlib import Path

import numpy as np

from decodescope.errors import DecodescopeError, GrammarError
from decodescope.worker.models.llama_cpp.tokenizer import ModelHandle
from decodescope.worker.tokenization.vocabulary import Vocabulary

EOS, NEVER = 0, 1
# How byte-level BPE spells each byte: as itself where it is printable.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_SPELLING = {byte: 256 + n for n, byte in enumerate(sorted(set(range(256)) - set(_PRINTABLE)))}


class LlamaCppVocabulary:
    def __init__(self, vocabulary: Vocabulary) -> None:
        # llama.cpp would match a special token by its spelling.
        self.is_text = np.array(list(map(bool, vocabulary.text_pieces)))
        self.model: ModelHandle = vocabulary.llama_cpp_model
        if self.model:
            # llama.cpp's id for each of the model's tokens.
            self.ids = np.arange(len(vocabulary), dtype=np.int32)
            self.eos = vocabulary.eos_ids[0]
            return
        # llama.cpp wants no piece twice, and never allows one that begins with a zero byte.
        own_ids = {b"\0</s>": EOS, b"\0never": NEVER}
        for piece in filter(None, vocabulary.text_pieces):
            own_ids.setdefault(piece, len(own_ids))
        self.ids = np.array(
            [own_ids.get(piece, NEVER) for piece in vocabulary.text_pieces], np.int32
        )
        self.eos = EOS
        with tempfile.TemporaryDirectory() as folder:
            _write(path := Path(folder, "vocabulary.gguf"), list(own_ids))
            try:
                self.model = ModelHandle(path)
            except DecodescopeError as error:
                raise GrammarError(
                    "llama.cpp cannot use this model's tokenizer. Try another engine."
                ) from error


def _write(path: Path, pieces: list[bytes]) -> None:
    import gguf

    writer = gguf.GGUFWriter(path, "llama")
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    writer.add_token_list([piece.decode("latin-1").translate(_SPELLING) for piece in pieces])
    writer.add_token_types([gguf.TokenType.NORMAL.value] * len(pieces))
    # It insists on merges, though it never tokenises here.
    writer.add_token_merges(["a b"])
    writer.add_bos_token_id(NEVER)
    writer.add_eos_token_id(EOS)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
