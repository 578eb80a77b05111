"""Reads a command line of llama-cli, llama-completion or llama-server."""

import json
import re
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from decodescope.errors import DecodescopeError
from decodescope.files import MAX_TEXT_LENGTH, expand_home, read_text
from decodescope.formatting import excerpt
from decodescope.sampling.params import MAX_DRAFT_LENGTH
from decodescope.spec.declaration import Changes
from decodescope.spec.pasted import llama_options as known
from decodescope.spec.pasted.fields import take_fields
from decodescope.spec.pasted.setup import PastedSetup
from decodescope.spec.pasted.shell import Word
from decodescope.spec.prompt_sets.request_fields import is_off, unsupported
from decodescope.spec.prompt_sets.row import Row
from decodescope.spec.run_file import model_in

# By its name, by the path of its older name, or as a container's image.
PROGRAM = re.compile(
    r"(?i)(.*[/\\])?llama-(cli|completion|server)(\.exe)?|.*[/\\](?P<older>main|server)(\.exe)?"
    r"|\S*/llama\.cpp:(server|light)\S*"
)
_OPTION = re.compile(r"(--?|[–—])([A-Za-z][\w.-]*)(?:=(.*))?", re.DOTALL)
_ESCAPE = re.compile(rb"""\\([nrt'"\\]|x[0-9a-fA-F]{2})""")
_ESCAPED = {b"n": b"\n", b"r": b"\r", b"t": b"\t"}
_SWITCH_WORDS = {
    **dict.fromkeys(("", "1", "true", "enabled"), "on"),
    **dict.fromkeys(("0", "false", "disabled"), "off"),
    "-1": "auto",
}


def is_option(word: Word) -> bool:
    return bool(_OPTION.fullmatch(word.text))


def read_llama_command(program: str, words: list[Word], folder: Path) -> PastedSetup:
    options = _Options(words, folder)
    settings, unused = take_fields(Row(_as_fields(options)), "llama.cpp")
    older = (match := PROGRAM.fullmatch(program)) and match["older"]
    settings |= _model(options) | _prompt(options, is_raw=older == "main") | _grammar(options)
    settings |= _runtime(options) | _speculation(options)
    setup = PastedSetup("a llama.cpp command", settings, options.unused + unused)
    if settings.get("speculation.draft") == "ngram":
        setup.remarks.append("The n-gram drafter here is decodescope's own, and not llama.cpp's.")
    return setup


class _Options:
    """The values that were given, under each option's main spelling. Refuses the unsupported."""

    def __init__(self, words: list[Word], folder: Path) -> None:
        self.folder = folder
        self.given: list[tuple[str, str]] = []
        self.unused: list[str] = []
        self._words = words[::-1]
        while self._words:
            self._read_one()

    def _read_one(self) -> None:
        word = self._words.pop()
        if not (match := _OPTION.fullmatch(word.text)):
            raise DecodescopeError(
                f"In the command, {excerpt(word.text, 40)} belongs to no option. Put a value that "
                "has spaces in quotes, and write out any variable."
            )
        # Word processors turn two hyphens into a dash. llama.cpp takes _ for - itself.
        typed = ("-" if match[1] == "-" else "--") + match[2].replace("_", "-")
        name = known.MAIN_SPELLING.get(typed, typed)
        value = None if match[3] is None else word._replace(text=match[3])
        if value is None and self._words and name not in known.SWITCHES:
            is_text = name in ("--prompt", "--system-prompt", "--reverse-prompt")
            if is_text or not is_option(self._words[-1]):
                value = self._words.pop()
        if name in known.WITH_A_VALUE and value is None:
            raise DecodescopeError(f"In the command, {typed} lacks its value.")
        if name in known.SWITCHES and value is not None:
            raise DecodescopeError(f"In the command, {typed} takes no value.")
        if name in known.WITH_A_VALUE | known.SWITCHES or name == "--flash-attn":
            self.given.append((name, value.value_for(typed) if value else ""))
        elif known.UNUSED.fullmatch(name) or _is_harmless(name, value):
            self.unused.append(typed)
        elif close := get_close_matches(name, [*known.WITH_A_VALUE, *known.MAIN_SPELLING], 1, 0.9):
            raise unsupported(typed, f"If you meant {close[0]}, write that.")
        else:
            raise unsupported(typed)

    def every(self, name: str) -> list[str]:
        return [value for given, value in self.given if given == name]

    def last_of(self, *names: str) -> tuple[str, str] | tuple[None, None]:
        """As in llama.cpp, a later option replaces an earlier one."""
        return next((pair for pair in reversed(self.given) if pair[0] in names), (None, None))

    def value(self, name: str) -> str | None:
        return self.last_of(name)[1]

    def text(self, name: str, file_option: str) -> str | None:
        """Given in the command, or in the file that it names."""
        last, value = self.last_of(name, file_option)
        if value is None or last == name:
            return value
        path = self.folder / expand_home(value)
        return read_text(path, MAX_TEXT_LENGTH).removesuffix("\n")

    def unescaped(self, text: str) -> str:
        def character(match: re.Match[bytes]) -> bytes:
            code = match[1]
            return bytes.fromhex(code[1:].decode()) if code[1:] else _ESCAPED.get(code, code)

        if self.last_of("--escape", "--no-escape")[0] == "--no-escape":
            return text
        return _ESCAPE.sub(character, text.encode(errors="replace")).decode(errors="replace")


def _is_harmless(name: str, value: Word | None) -> bool:
    harmless = known.HARMLESS_VALUES.get(name)
    return bool(value and harmless and is_off(value.text, float(harmless)))


def _as_fields(options: _Options) -> dict[str, Any]:
    fields: dict[str, Any] = {
        name[2:]: value for name, value in options.given if name in known.AS_FIELDS
    }
    if options.every("--ignore-eos"):
        fields["ignore_eos"] = True
    name, samplers = options.last_of("--samplers", "--sampler-seq")
    if samplers is not None:
        fields["samplers"] = samplers.split(";") if name == "--samplers" else samplers
    if breakers := options.every("--dry-sequence-breaker"):
        while "none" in breakers:
            breakers = breakers[breakers.index("none") + 1 :]
        fields["dry_sequence_breakers"] = list(map(options.unescaped, breakers))
    fields["logit_bias"] = list(map(_logit_bias, options.every("--logit-bias")))
    return fields


def _logit_bias(text: str) -> list[str]:
    if not (match := re.fullmatch(r"(\d+)([+-].+)", text)):
        raise DecodescopeError("--logit-bias should be a token's id and its bias, as in 15043+1.")
    return [match[1], match[2]]


def _model(options: _Options) -> Changes:
    if repository := options.value("--hf-repo"):
        return {"model": _on_the_hub(repository, options.value("--hf-file"))}
    if options.every("--hf-file"):
        raise DecodescopeError("--hf-file needs its repository. Add --hf-repo.")
    model = options.value("--model")
    return {} if model is None else {"model": model_in(options.folder, model)}


def _on_the_hub(repository: str, file: str | None = None) -> str:
    name, _, quantisation = repository.partition(":")
    return f"{name}:{file or quantisation or 'Q4_K_M'}"


def _prompt(options: _Options, is_raw: bool) -> Changes:
    texts = {
        "prompt": options.text("--prompt", "--file"),
        "system": options.text("--system-prompt", "--system-prompt-file"),
    }
    settings: Changes = {key: options.unescaped(text) for key, text in texts.items() if text}
    if stops := options.every("--reverse-prompt"):
        settings["stop"] = list(map(options.unescaped, stops))
    arguments = _json_object("--chat-template-kwargs", options.value("--chat-template-kwargs"))
    if (reasoning := options.value("--reasoning")) is not None:
        if (switch := _SWITCH_WORDS.get(reasoning, reasoning)) not in ("on", "off", "auto"):
            raise DecodescopeError("--reasoning should be on, off or auto.")
        if switch != "auto":
            arguments["enable_thinking"] = switch == "on"
    mode = options.last_of("--conversation", "--no-conversation")[0]
    if mode == "--no-conversation" or (is_raw and not mode):
        settings["raw"] = True
        options.unused += ["--system-prompt"] if settings.pop("system", None) else []
        options.unused += arguments
    elif arguments:
        settings["template_args"] = arguments
    return settings


def _json_object(name: str, text: str | None) -> dict[str, Any]:
    try:
        return {**json.loads(text or "{}")}
    except (ValueError, TypeError, RecursionError) as error:
        raise DecodescopeError(f"{name} should be a JSON object. Check its quotes.") from error


def _grammar(options: _Options) -> Changes:
    grammar = options.text("--grammar", "--grammar-file")
    schema = options.text("--json-schema", "--json-schema-file")
    if grammar and schema:
        raise DecodescopeError("The command has both a grammar and a JSON Schema. Keep one.")
    if schema:
        # To llama.cpp, the empty schema is any object.
        text = schema if _json_object("--json-schema", schema) else '{"type": "object"}'
        return {"grammar.format": "json", "grammar.text": text}
    return {"grammar.format": "gbnf", "grammar.text": grammar} if grammar else {}


def _runtime(options: _Options) -> Changes:
    settings: Changes = {}
    if (flash := options.value("--flash-attn")) is not None:
        settings["flash_attention"] = _SWITCH_WORDS.get(flash, flash)
    keys, values = (options.value(f"--cache-type-{part}") or "f16" for part in "kv")
    if keys != values:
        raise unsupported("--cache-type-k, beside another --cache-type-v,", "Give both one type.")
    return settings | ({} if keys == "f16" else {"kv_cache_type": keys})


def _speculation(options: _Options) -> Changes:
    kind, draft = options.value("--spec-type") or "draft-simple", None
    if kind in ("draft-mtp", "mtp"):
        draft = "mtp"
    elif re.fullmatch(r"ngram[\w-]*", kind):
        draft = "ngram"
    elif kind not in ("none", "draft-simple"):
        raise DecodescopeError(
            f"--spec-type {excerpt(kind, 60)} is unsupported. Use one of draft-simple, draft-mtp "
            "and the n-gram types, or take it out."
        )
    name, model = options.last_of("--model-draft", "--hf-repo-draft")
    if name and model and (draft or kind == "none"):
        options.unused.append(name)
    elif model:
        draft = model_in(options.folder, model) if name == "--model-draft" else _on_the_hub(model)
    bound = draft and known.NGRAM_LENGTHS.get(kind, "--draft-max")
    length = options.value(bound) if bound else None
    if draft == "ngram" and length and length.isdecimal() and int(length) > MAX_DRAFT_LENGTH:
        # Lengths such as 48 are usual there, and our own drafter has no use for them.
        bound = length = None
    others = {"--draft-max", *known.NGRAM_LENGTHS.values()} - {bound}
    options.unused += [name for name, _ in options.given if name in others]
    if not draft:
        return {}
    return {"speculation.draft": draft} | ({"speculation.max_draft_len": length} if length else {})
