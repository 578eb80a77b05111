"""A vocabulary as its files spell it, and what their metadata says of it."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

from decodescope.errors import DecodescopeError

ROLES = ("prefix", "suffix", "middle")
_CONTROL, _USER_DEFINED = 3, 4
# A GGUF's converter often leaves the end of a chat turn out of its metadata.
_TURN_ENDS = ("<|eot_id|>", "<|im_end|>", "<end_of_turn>", "<|return|>", "<|end|>")


@dataclass(frozen=True, eq=False)
class TokenTable:
    texts: list[str]
    # Control tokens, and those added on top of the trained vocabulary.
    special_ids: frozenset[int]
    added_ids: frozenset[int]
    bos_id: int | None
    adds_bos: bool
    eos_ids: tuple[int, ...]
    chat_template: str | None
    # For each role of fill-in-the-middle that the metadata names: the key, and its id.
    declared: dict[str, tuple[str, int]]
    # Those that it says end an infill.
    declared_ends: tuple[int, ...]
    is_of_gguf: bool = False

    @cached_property
    def ids(self) -> dict[str, int]:
        return {text: token for token, text in enumerate(self.texts)}

    def find(self, token: str | int) -> int:
        """The token that a user named, by its id or its text."""
        if str(token).isdecimal() and int(token) < len(self.texts):
            return int(token)
        if token not in self.ids:
            raise DecodescopeError(
                f"The model has no token {token}. Give a token's text or its id."
            )
        return self.ids[str(token)]

    @classmethod
    def of_gguf(cls, metadata: dict[str, Any]) -> "TokenTable":
        fields = {key.removeprefix("tokenizer.ggml."): value for key, value in metadata.items()}
        if not (texts := fields.get("tokens")):
            raise DecodescopeError(
                "The GGUF file holds no vocabulary. Give the model's first file."
            )

        def named(*names: str) -> tuple[int, ...]:
            ids = (fields.get(f"{name}_token_id", -1) for name in names)
            return tuple(token for token in ids if 0 <= token < len(texts))

        kinds, template = fields.get("token_type", ()), fields.get("tokenizer.chat_template")
        turn_ends = [
            texts.index(text) for text in _TURN_ENDS if text in (template or "") and text in texts
        ]
        declared = {
            role: (f"tokenizer.ggml.{key}", fields[key])
            for role in ROLES
            for key in (f"{role}_token_id", f"fim_{role[:3]}_token_id")
            if key in fields
        }
        return cls(
            texts,
            special_ids=frozenset(token for token, kind in enumerate(kinds) if kind == _CONTROL),
            added_ids=frozenset(token for token, kind in enumerate(kinds) if kind == _USER_DEFINED),
            bos_id=next(iter(named("bos")), None),
            adds_bos=bool(
                named("bos") and fields.get("add_bos_token", fields.get("model") == "llama")
            ),
            eos_ids=tuple(dict.fromkeys([*named("eos", "eot", "eom"), *turn_ends[:1]])),
            chat_template=template,
            declared=declared,
            declared_ends=named("fim_pad", "fim_rep", "fim_sep"),
            is_of_gguf=True,
        )

    @classmethod
    def of_tokenizer(cls, tokenizer: Any, eos: int | list[int] | None) -> "TokenTable":
        """`eos` is what the model's generation settings say."""
        ids = tokenizer.get_vocab()
        texts = [""] * (max(ids.values()) + 1)
        for text, token in ids.items():
            texts[token] = text
        added = tokenizer.added_tokens_decoder
        special = {token for token, entry in added.items() if entry.special}
        eos = tokenizer.eos_token_id if eos is None else eos
        config = {
            name: str(value) for name, value in tokenizer.init_kwargs.items() if "_token" in name
        }
        template = tokenizer.chat_template
        return cls(
            texts,
            special_ids=frozenset(special.union(tokenizer.all_special_ids)),
            added_ids=frozenset(added),
            bos_id=tokenizer.bos_token_id,
            adds_bos=tokenizer.encode("a")[:1] == [tokenizer.bos_token_id],
            eos_ids=tuple(
                token
                for token in ([eos] if isinstance(eos, int) else eos or [])
                if 0 <= token < len(texts)
            ),
            chat_template=template.get("default") if isinstance(template, dict) else template,
            declared={
                role: (f"the tokenizer's {role}_token", ids[text])
                for role in ROLES
                if (text := config.get(f"{role}_token")) in ids
            },
            declared_ends=(),
        )
