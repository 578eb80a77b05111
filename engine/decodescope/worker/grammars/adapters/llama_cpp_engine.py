"""The adapter for llama.cpp's own grammar sampler."""

import ctypes
import json
import os
import re
import tempfile
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any

import llama_cpp
import numpy as np
from llama_cpp.llama_grammar import SchemaConverter
from numpy.typing import NDArray

from decodescope.errors import DecodescopeError, GrammarError, RefusalError, first_line
from decodescope.grammar.gbnf.integers import BOUNDS, bounded_integer
from decodescope.grammar.gbnf.rules import Token
from decodescope.grammar.gbnf.writer import normalise
from decodescope.spec.groups.grammar import Grammar
from decodescope.worker.grammars.protocols import Mask, Matcher
from decodescope.worker.grammars.special_tokens import token_id
from decodescope.worker.models.llama_cpp.library import CANDIDATE, logged
from decodescope.worker.models.llama_cpp.tokenizer import ModelHandle
from decodescope.worker.tokenization.vocabulary import Vocabulary

_MAX_REPETITIONS = 2000
# From llama.cpp's own converter. Its Python port allows line breaks in strings, and none outside.
_CHARACTER_RULE = r'[^"\\\x7F\x00-\x1F] | [\\] (["\\bfnrt] | "u" [0-9a-fA-F]{4})'
_LINE_BREAKS, _INDENT = 2, 20
EOS, NEVER = 0, 1
# How byte-level BPE spells each byte: as itself where it is printable.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_SPELLING = {byte: 256 + n for n, byte in enumerate(sorted(set(range(256)) - set(_PRINTABLE)))}


class Candidates:
    """llama.cpp's array of tokens, whose logits its grammar sets to -inf."""

    def __init__(self, ids: NDArray[np.int32]) -> None:
        self.data = np.zeros(len(ids), CANDIDATE)
        self.ids, self._logits = self.data["id"], self.data["logit"]
        self.ids[:] = ids
        pointer = self.data.ctypes.data_as(llama_cpp.llama_token_data_p)
        self._array = llama_cpp.llama_token_data_array(pointer, len(ids), -1, False)
        self._reference: Any = ctypes.byref(self._array)

    def allowed(self, sampler: Any, count: int) -> NDArray[np.bool_]:
        """Whether the grammar allows each of the first `count` tokens."""
        self._array.size = count
        (logits := self._logits[:count]).fill(0)
        llama_cpp.llama_sampler_apply(sampler, self._reference)
        return np.asarray(logits == 0)


class LlamaCppMatcher(Matcher):
    def __init__(self, engine: "LlamaCppEngine", sampler: Any) -> None:
        self._engine = engine
        self._ids = engine.vocabulary.ids
        self._sampler = sampler
        weakref.finalize(self, llama_cpp.llama_sampler_free, sampler)

    def fork(self) -> "LlamaCppMatcher":
        return LlamaCppMatcher(self._engine, llama_cpp.llama_sampler_clone(self._sampler))

    def fill_mask(self, mask: Mask) -> None:
        allowed = self._engine.every_token.allowed(self._sampler, len(self._ids))
        bits = np.packbits(allowed & self._engine.vocabulary.is_text, bitorder="little")
        mask.view(np.uint8)[: len(bits)] = bits

    def allows(self, tokens: list[int]) -> list[bool]:
        self._engine.some_tokens.ids[: len(tokens)] = self._ids[tokens]
        allowed = self._engine.some_tokens.allowed(self._sampler, len(tokens))
        return list((allowed & self._engine.vocabulary.is_text[tokens]).tolist())

    def advance(self, token: int) -> None:
        llama_cpp.llama_sampler_accept(self._sampler, int(self._ids[token]))

    def is_complete(self) -> bool:
        self._engine.some_tokens.ids[0] = self._engine.vocabulary.eos
        return bool(self._engine.some_tokens.allowed(self._sampler, 1)[0])

    def rollback(self, count: int) -> None:
        raise NotImplementedError


class LlamaCppEngine:
    def __init__(self, vocabulary: Vocabulary) -> None:
        self._model_vocabulary, self.vocabulary = vocabulary, LlamaCppVocabulary(vocabulary)
        self.every_token = Candidates(self.vocabulary.ids)
        self.some_tokens = Candidates(self.vocabulary.ids)

    def compile(self, grammar: Grammar) -> LlamaCppMatcher:
        source = (
            _from_schema(grammar)
            if grammar.format == "json"
            else _from_gbnf(grammar, self._write_token)
        )
        if sampler := self._start(source):
            return LlamaCppMatcher(self, sampler)
        # It prints some reasons and logs others, so it is asked again with both caught.
        with logged() as log:
            printed = _stderr_of(lambda: self._start(source))
        reason = next(filter(None, [printed.strip(), *log.errors]), "it gave no reason")
        if "left recursion" in reason:
            reason = "it cannot take left recursion"
        if grammar.format == "json" and (escape := re.search(r"unknown escape at (\\\w)", reason)):
            reason = f"it lacks the escape {escape[1]} in a pattern. Write a class, such as [0-9]"
        reason = re.sub(r"^\w+: (error parsing grammar: )?", "", reason.strip().partition("\n")[0])
        raise RefusalError("llama.cpp", reason[:300])

    def _write_token(self, reference: Token) -> str:
        token, ids = token_id(reference, self._model_vocabulary), self.vocabulary.ids
        if self.vocabulary.is_text[token] and np.count_nonzero(ids == ids[token]) > 1:
            reason = (
                f"outside a GGUF it cannot tell {reference.name} from a token with the same text"
            )
            raise RefusalError("llama.cpp", reason)
        return f"{'!' if reference.negated else ''}<[{ids[token]}]>"

    def _start(self, source: str) -> Any:
        handle: Any = self.vocabulary.model.vocab
        return llama_cpp.llama_sampler_init_grammar(handle, source.encode(), b"root")

    def notes(self, grammar: Grammar) -> list[str]:
        if grammar.format != "json":
            return []
        return ["llama.cpp silently ignores many schema keywords, so its output may be invalid."]


def _stderr_of(work: Callable[[], object]) -> str:
    with tempfile.TemporaryFile() as caught:
        stderr = os.dup(2)
        os.dup2(caught.fileno(), 2)
        try:
            work()
        finally:
            os.dup2(stderr, 2)
            os.close(stderr)
        caught.seek(0)
        return caught.read(1000).decode(errors="replace")


def _from_gbnf(grammar: Grammar, write_token: Callable[[Token], str]) -> str:
    source = normalise(grammar.text, r"\x{:02x}", write_token)
    # Past its limit, llama.cpp would silently take the repetition as unbounded.
    if any(int(most) > _MAX_REPETITIONS for most in re.findall(r"\{\d+,(\d+)\}", source)):
        raise RefusalError("llama.cpp", f"it cannot count past {_MAX_REPETITIONS:,} repetitions")
    return source


class _Converter(SchemaConverter):
    """llama.cpp's own converter enforces an integer's bounds, and its Python port does not."""

    def visit(self, schema: Any, name: str) -> Any:
        port: Any = super()
        is_listed = schema.keys() & {"$ref", "oneOf", "anyOf", "const", "enum"}
        if schema.get("type") == "integer" and schema.keys() & BOUNDS and not is_listed:
            rule = f"{name}-range" if name else "root"
            return port._add_rule(rule, f"({bounded_integer(schema)}) space")
        return port.visit(schema, name)


def _from_schema(grammar: Grammar) -> str:
    converter_class: Any = _Converter
    converter = converter_class(prop_order={}, allow_fetch=False, dotall=False, raw_pattern=False)
    converter._rules["space"] = _space_rule(grammar.max_blanks)
    try:
        converter.visit(converter.resolve_refs(json.loads(grammar.text), "schema"), "")
    except Exception as error:
        # The converter reports by assertions, or stumbles.
        raise RefusalError("llama.cpp", f"its converter says: {first_line(error)}") from error
    if "char" in converter._rules:
        converter._rules["char"] = _CHARACTER_RULE
    return str(converter.format_grammar())


def _space_rule(max_blanks: int) -> str:
    """By default it is llama.cpp's own. A lower bound than that counts the line breaks too."""
    line_breaks = min(_LINE_BREAKS, max_blanks)
    indent = max_blanks if max_blanks >= _INDENT else max_blanks - line_breaks
    return rf'| " " | "\n"{{1,{line_breaks}}} [ \t]{{0,{indent}}}'


class LlamaCppVocabulary:
    """Gives llama.cpp any model's tokens, through a GGUF file that holds only a vocabulary."""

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
