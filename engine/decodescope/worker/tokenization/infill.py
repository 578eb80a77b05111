"""The prompt of an infill."""

import copy
from typing import Any

from decodescope.studies.model_info.result import FIM_LAYOUTS, FimTokens
from decodescope.worker.tokenization.token_table import TokenTable

# No merge joins it to what follows.
_ANCHOR = "\ue000"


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
