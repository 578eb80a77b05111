"""Finds a model's fill-in-the-middle tokens without its weights, and encodes an infill."""

import copy
import re
from typing import Any, NamedTuple

from decodescope.errors import DecodescopeError
from decodescope.spec.groups.prompts import Fim, FimOrder
from decodescope.studies.model_info.result import FIM_CAVEAT, FIM_LAYOUTS, FimTokens
from decodescope.worker.tokenization.token_table import ROLES, TokenTable

# No merge joins it to what follows.
_ANCHOR = "\ue000"


class FimConvention(NamedTuple):
    users: str
    texts: tuple[str, ...]
    order: FimOrder = "PSM"
    needs_bos: bool = False


def _texts(pattern: str, words: tuple[str, ...] = ROLES) -> tuple[str, ...]:
    return tuple(map(pattern.format, words))


_SHORT, _UPPER = ("PRE", "SUF", "MID"), ("PREFIX", "SUFFIX", "MIDDLE")
CONVENTIONS = (
    FimConvention("Qwen and CodeGemma", _texts("<|fim_{}|>")),
    FimConvention("StarCoder, Granite, Refact and CodeQwen", _texts("<fim_{}>")),
    FimConvention("SantaCoder", _texts("<fim-{}>")),
    FimConvention(
        "DeepSeek", _texts("<\uff5cfim▁{}\uff5c>", ("begin", "hole", "end")), needs_bos=True
    ),
    FimConvention("CodeLlama", _texts("▁<{}>", _SHORT), needs_bos=True),
    FimConvention("CodeLlama", _texts("<{}>", _SHORT), needs_bos=True),
    FimConvention("Codestral", _texts("[{}]", _UPPER), "SP", needs_bos=True),
    FimConvention("Seed-Coder", _texts("<[fim-{}]>"), "SPM"),
    FimConvention("GLM", _texts("<|code_{}|>")),
    FimConvention("PLaMo", _texts("<|plamo:fim_{}|>")),
    FimConvention("some models", _texts("<|{}|>")),
)
# What follows a finished middle in training: padding, the next file or repository, the end.
_END = re.compile(
    r"▁?<(\[|\||\|plamo:)?(fim[_-](pad|repo)|repo_?name|file_sep(arator)?|endoftext|EOT|REPO)[\]|]?>"
)


def find_fim(table: TokenTable, given: Fim) -> FimTokens:
    """Raises, naming what is missing, if the model cannot be asked to infill."""
    convention = max(CONVENTIONS, key=lambda known: _support(known, table))
    tokens = {
        role: table.ids[text]
        for role, text in zip(ROLES, convention.texts, strict=True)
        if text in table.ids
    }
    evidence = []
    if tokens:
        held = ", ".join(_name(token, table) for token in tokens.values())
        evidence.append(f"The vocabulary holds {held}, as spelled by {convention.users}.")
    order, needs_bos = (convention.order, convention.needs_bos) if tokens else ("PSM", False)
    evidence += [_weigh(role, tokens, table) for role in ROLES if role in table.declared]
    if not table.declared:
        evidence.append("The metadata names no FIM token.")
    chosen = (given.prefix_token, given.suffix_token, given.middle_token)
    for role, token in zip(ROLES, chosen, strict=True):
        if token is not None:
            tokens[role] = table.find(token)
            evidence.append(f"You chose {_name(tokens[role], table)} as the {role} token.")
    order = given.order or order
    needed = ROLES if "MID" in FIM_LAYOUTS[order] else ROLES[:2]
    if missing := [role for role in needed if role not in tokens]:
        raise DecodescopeError(
            f"The model cannot fill in the middle: it has no {' or '.join(missing)} token. "
            f"{' '.join(evidence)} Choose a code model, or name the tokens yourself."
        )
    if len({tokens[role] for role in needed}) < len(needed):
        raise DecodescopeError("Two roles of fill-in-the-middle have one token. Choose again.")
    source = (
        "you chose it" if given.order else "the files do not say, so it is the usual one for them"
    )
    evidence += [f"The order is {order}: {source}.", FIM_CAVEAT]
    ends = [
        token for token, text in enumerate(table.texts) if text[-1:] == ">" and _END.fullmatch(text)
    ]
    ends += [table.find(token) for token in given.end_tokens]
    return FimTokens(
        prefix_id=tokens["prefix"],
        suffix_id=tokens["suffix"],
        middle_id=tokens.get("middle"),
        order=order,
        bos_id=table.bos_id if needs_bos or table.adds_bos else None,
        end_ids=tuple(dict.fromkeys([*table.eos_ids, *table.declared_ends, *ends])),
        evidence=tuple(evidence),
    )


def _support(convention: FimConvention, table: TokenTable) -> tuple[int, int]:
    """How many of its tokens the vocabulary holds, and how many the metadata names."""
    held = {table.ids[text] for text in convention.texts if text in table.ids}
    return len(held), len(held & {token for _, token in table.declared.values()})


def _weigh(role: str, tokens: dict[str, int], table: TokenTable) -> str:
    """Converters have given one model's ids to another, so the text at the id must bear it out."""
    key, token = table.declared[role]
    if not 0 <= token < len(table.texts):
        return f"{key} is {token}, outside the vocabulary, so it was ignored."
    said = f"{key} names {_name(token, table)}"
    if tokens.get(role) == token:
        return f"{said}, which agrees."
    marked = token in table.special_ids | table.added_ids
    if role not in tokens and marked and role[:3] in table.texts[token].lower():
        tokens[role] = token
        return f"{said}, a special token whose text fits."
    return f"{said}, which is no {role} token, so it was ignored."


def _name(token: int, table: TokenTable) -> str:
    return f"{table.texts[token]} ({token})"


class InfillEncoder:
    def __init__(self, tokenizer: Any, table: TokenTable, fim: FimTokens) -> None:
        self._fim = fim
        self._markers = {"PRE": fim.prefix_id, "SUF": fim.suffix_id, "MID": fim.middle_id}
        # Only special tokens can be kept out of plain text, and these are often merely added.
        reserved = {*self._markers.values(), *fim.end_ids} & table.added_ids
        self._tokenizer = tokenizer
        # llama.cpp's tokenizer has made them special itself.
        if hasattr(tokenizer, "add_tokens"):
            from tokenizers import AddedToken

            texts = (table.texts[token] for token in reserved if token is not None)
            added = [AddedToken(text, special=True, normalized=False) for text in texts]
            self._tokenizer = copy.deepcopy(tokenizer)
            self._tokenizer.add_tokens(added, special_tokens=True)
        self._adds_a_space = table.texts[self._plain("a")[0]].startswith(("▁", "Ġ"))

    def __call__(self, prefix: str, suffix: str) -> list[int]:
        parts = {name: [token] for name, token in self._markers.items() if token is not None}
        parts |= {"prefix": self._plain(prefix), "suffix": self._in_mid_text(suffix)}
        bos = [] if self._fim.bos_id is None else [self._fim.bos_id]
        return bos + [token for part in FIM_LAYOUTS[self._fim.order] for token in parts[part]]

    def _plain(self, text: str) -> list[int]:
        return list(
            self._tokenizer.encode(text, add_special_tokens=False, split_special_tokens=True)
        )

    def _in_mid_text(self, text: str) -> list[int]:
        """Without the space that SentencePiece puts at the start of a text."""
        if not self._adds_a_space:
            return self._plain(text)
        return self._plain(_ANCHOR + text)[len(self._plain(_ANCHOR)) :]
