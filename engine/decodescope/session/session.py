"""Sessions in memory."""

from bisect import bisect_left
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property, wraps
from typing import Any, TypeVar

import numpy as np
from pydantic import TypeAdapter, ValidationError

from decodescope.errors import DecodescopeError
from decodescope.formatting import excerpt, format_bytes
from decodescope.protocols.protocol import Body, as_object
from decodescope.session.disk_rows import DiskRows
from decodescope.session.info import Outcome, RunInfo
from decodescope.session.records import TABLES, Rows, RowsByRequest, Table, partial_rows
from decodescope.session.texts import read_text, text_sizes
from decodescope.spec.declaration import Changes
from decodescope.spec.groups.grammar import Grammar
from decodescope.spec.groups.prompts import Prompt
from decodescope.spec.own_settings import (
    checked_own,
    own_grammar,
    request_grammars,
    values_of,
    with_own,
)
from decodescope.spec.run_spec import RunSpec
from decodescope.spec.settings import with_values

T = TypeVar("T")
MAX_HELD_TEXT_BYTES = 1_000_000_000
_SETTINGS = TypeAdapter(dict[str, Any])
_BY_STEP = [table for table, columns in TABLES.items() if "step" in columns]


@dataclass(frozen=True, eq=False)
class Session:
    """A run up to some moment. It never changes, so any thread may read it.

    1. `tables` hold the records of `records.py`, and `wide` those that stay on disk.
    2. `info` says where it ran, under which shared settings, and what was observed.
    3. A request is a row of `requests`. Ask `prompt`, `spec_of`, `name` and `body` for the rest of
       it. There may be none yet, and more in the next `Session` of a live run.
    4. `until` and `between` give the same for a part of the run.
    """

    info: RunInfo
    tables: Rows
    wide: Mapping[str, DiskRows | Table]
    outcome: Outcome
    # For a range of steps, which has its own numbering: its first token's row in the whole.
    first_token: int | None = None
    # By its text. A text never changes, so the later states of a run share these.
    _settings: dict[int, Changes] = field(default_factory=dict)
    # What has been worked out of requests that have ended, likewise.
    lasting: dict[object, Any] = field(default_factory=dict)

    @cached_property
    def memo(self) -> dict[object, Any]:
        return {}

    @cached_property
    def requests(self) -> Table:
        requests, responses = self.tables["requests"], self.tables["responses"]
        if len(later := self.tables["later_prompts"]) or len(responses):
            requests = requests.copy()
            for name in ("prompt_start", "prompt_length"):
                requests[name][later["request"]] = later[name]
            # A server tells a prompt's length only as its request ends.
            requests["prompt_length"][responses["request"]] = responses["prompt_tokens"]
        return requests

    @property
    def steps(self) -> Table:
        return self.tables["steps"]

    @property
    def tokens(self) -> Table:
        return self.tables["tokens"]

    @cached_property
    def tokens_by_request(self) -> RowsByRequest:
        return RowsByRequest(self.tokens, len(self.requests))

    def output_ids(self, request: int) -> Table:
        return self.tokens["id"][self.tokens_by_request[request]]

    def spec_at(self, token: int) -> RunSpec:
        """The settings under which the token in this row was chosen."""
        return self.spec_of(int(self.tokens["request"][token]))

    def text(self, number: int) -> bytes:
        return read_text(self.tables["texts"], self.wide["text_bytes"], int(number))

    @cached_property
    def text_sizes(self) -> Table:
        return text_sizes(self.tables["texts"])

    def name(self, request: int) -> str:
        return self.text(self.requests["name"][request]).decode(errors="replace")

    def label(self, request: int) -> str:
        """Its number, and any name that the user gave it."""
        name = self.name(request)
        return f"{request} ({excerpt(name, 40)})" if name else str(request)

    def prompt(self, request: int) -> Prompt:
        """As the user gave it. A later turn that was played here has only its own messages."""
        if not (text := self.requests["prompt"][request]):
            return self.info.spec.distinct_prompts[0]
        prompt = self._parsed(Prompt.model_validate_json, text)
        own = {"name": self.name(request), "settings": self.settings_of(request)}
        return prompt.model_copy(update=own)

    @property
    def first_prompt(self) -> str:
        return self.prompt(0).excerpt if len(self.requests) else ""

    @property
    def has_prompt_set(self) -> bool:
        """Whether its requests have prompts of their own, and not the run's single one."""
        return bool(self.requests["prompt"].any())

    def body(self, request: int) -> bytes:
        """As it was sent to a server. Empty if it was not, or if that was not recorded."""
        return self.text_in("sends", "body", request)

    def body_fields(self, request: int) -> Body:
        """Empty unless the session holds its body, and that is a JSON object."""
        return as_object(self.body(request)) or {}

    def protocol(self, request: int) -> str:
        """The name of the one in which a server got it. Empty for a local run."""
        return bytes(self.requests["protocol"][request]).decode(errors="replace")

    def text_in(self, table: str, column: str, request: int) -> bytes:
        """Of a table that has at most one row for each request."""
        if (table, column) not in self.memo:
            texts = np.zeros(len(self.requests), np.uint32)
            texts[self.tables[table]["request"]] = self.tables[table][column]
            self.memo[table, column] = texts
        return self.text(self.memo[table, column][request])

    def settings_of(self, request: int) -> Changes:
        """Those that it has in place of the run's."""
        if (text := int(self.requests["settings"][request])) not in self._settings:
            self._settings[text] = (
                checked_own(self._parsed(_SETTINGS.validate_json, text)) if text else {}
            )
        return self._settings[text]

    @cached_property
    def own_settings(self) -> list[Changes]:
        """`settings_of` each request."""
        _, firsts, kinds = np.unique(self.requests["settings"], True, True)
        return list(map(list(map(self.settings_of, firsts)).__getitem__, kinds.tolist()))

    def spec_of(self, request: int) -> RunSpec:
        return with_own(self.info.spec, self.settings_of(request))

    def grammar_of(self, request: int) -> Grammar | None:
        return own_grammar(self.info.spec, self.settings_of(request))

    @cached_property
    def grammars(self) -> dict[Grammar, list[int]]:
        """Each grammar that is used, with its requests."""
        return request_grammars(self.info.spec, self.own_settings)

    def values_of(self, key: str) -> set[Any]:
        """Those that a setting has, over the requests."""
        return values_of(self.info.spec, key, self.own_settings)

    @property
    def fits_in_memory(self) -> bool:
        """Whether all its prompts do at once."""
        return int(self.text_sizes[self.requests["prompt"]].sum()) <= MAX_HELD_TEXT_BYTES

    def whole_spec(self) -> RunSpec:
        """With the requests as its set of prompts."""
        if not self.fits_in_memory:
            raise DecodescopeError(
                f"The session's prompts take over {format_bytes(MAX_HELD_TEXT_BYTES)}, which is "
                "the limit for a set."
            )
        requests = range(len(self.requests) if self.has_prompt_set else 0)
        return with_values(self.info.spec, {"prompts": tuple(map(self.prompt, requests))})

    def spec_to_repeat(self) -> RunSpec:
        if not self.info.observed.text:
            raise DecodescopeError(
                "The session holds no text, so its requests cannot be sent again."
            )
        if not len(self.requests):
            raise DecodescopeError("The session has no request to send again.")
        spec = self.whole_spec()
        prompts = tuple(map(self._with_its_body, spec.prompts, range(len(spec.prompts))))
        return self.info.to_repeat(with_values(spec, {"prompts": prompts}))

    def _with_its_body(self, prompt: Prompt, request: int) -> Prompt:
        if not prompt.recorded:
            return prompt
        sent = {"body": self.body(request).decode(errors="replace"), "model": self.info.spec.model}
        return prompt.model_copy(update={"recorded": prompt.recorded.model_copy(update=sent)})

    def _parsed(self, parse: Callable[[bytes], T], text: int) -> T:
        try:
            return parse(self.text(text))
        except ValidationError as error:
            raise DecodescopeError(
                "One of the session's requests cannot be read. Upgrade decodescope, or use "
                "another copy."
            ) from error

    @cached_property
    def probes(self) -> Table:
        probes, revised = self.tables["probes"], self.tables["revised_probes"]
        if len(revised):
            probes = probes.copy() if len(probes) else partial_rows("probes", len(self.tokens))
            probes[self.tables["revisions"]["token"]] = revised
        return probes

    def distribution(self, index: int) -> Table:
        index += self.first_token or 0
        table, row = "distributions", index
        if index < len(self._revision_of) and self._revision_of[index] >= 0:
            table, row = "revised_distributions", int(self._revision_of[index])
        rows = self.wide[table][row : row + 1]
        distribution: Table = (rows if len(rows) else partial_rows(table))[0]
        return distribution

    @cached_property
    def _revision_of(self) -> Table:
        tokens = self.tables["revisions"]["token"]
        rows = np.full(tokens.max(initial=-1) + 1, -1)
        rows[tokens] = np.arange(len(tokens))
        return rows

    @property
    def vocabulary_size(self) -> int:
        return len(self.tables["vocabulary"])

    def prompt_ids(self, request: int) -> Table:
        row = self.requests[request]
        return self.tables["prompts"]["id"][row["prompt_start"] :][: row["prompt_length"]]

    @cached_property
    def _pieces(self) -> "_Pieces":
        return _Pieces(self.tables["vocabulary_bytes"].tobytes(), self.tables["vocabulary"]["end"])

    def piece(self, token_id: int) -> bytes:
        """The bytes that a token stands for, which may be only part of a character."""
        return self._pieces[token_id]

    def pieces(self, token_ids: Table) -> list[bytes]:
        return list(map(self._pieces.__getitem__, token_ids.tolist()))

    def prompt_text(self, request: int) -> str:
        """As the model got it, special tokens included. A server's is as the user gave it."""
        if not self.info.observed.token_ids:
            return self.prompt(request).excerpt
        return b"".join(self.pieces(self.prompt_ids(request))).decode(errors="replace")

    def until(self, step_count: int) -> "Session":
        """The session as it stood after this many steps."""
        if step_count >= len(self.steps):
            return self
        earlier = {
            table: self.tables[table][: rows_before(self.tables[table], step_count)]
            for table in _BY_STEP
        }
        earlier |= {
            "steps": self.steps[:step_count],
            "probes": self.probes[: len(earlier["tokens"])],
            "revised_probes": self.probes[:0],
            "plain_steps": self.tables["plain_steps"][:0],
            "other_masks": self.tables["other_masks"][:0],
            "rewrites": self.tables["rewrites"][:0],
        }
        return replace(self, tables=self.tables | earlier, outcome=Outcome(status="running"))

    def between(self, first: int, last: int) -> "Session":
        """These steps alone, for their statistics. Only a request wholly inside has a result."""
        earlier = self.until(last + 1)
        skipped = {table: rows_before(earlier.tables[table], first) for table in _BY_STEP}
        tables = {table: earlier.tables[table][count:].copy() for table, count in skipped.items()}
        for rows in tables.values():
            rows["step"] -= first
        results = tables["results"]
        tables |= {
            "results": results[np.isin(results["request"], tables["starts"]["request"])],
            "steps": earlier.steps[first:],
            "probes": earlier.probes[skipped["tokens"] :],
            "revised_probes": earlier.probes[:0],
            "plain_steps": earlier.tables["plain_steps"][:0],
            "other_masks": earlier.tables["other_masks"][:0],
            "rewrites": earlier.tables["rewrites"][:0],
        }
        return replace(earlier, tables=earlier.tables | tables, first_token=skipped["tokens"])


class _Pieces(dict[int, bytes]):
    """Each is cut from the vocabulary's bytes when it is first wanted."""

    def __init__(self, data: bytes, ends: Table) -> None:
        self._data, self._ends = data, ends

    def __missing__(self, token_id: int) -> bytes:
        start = self._ends[token_id - 1] if token_id else 0
        piece = self[token_id] = self._data[start : self._ends[token_id]]
        return piece


def rows_before(rows: Table, step: int) -> int:
    # numpy would first copy the whole column.
    return bisect_left(rows["step"], step)


def cached(analyse: Callable[[Session], T]) -> Callable[[Session], T]:
    """Keeps the result with the session, so that a click or a zoom works nothing out again."""

    @wraps(analyse)
    def remembered(session: Session) -> T:
        if analyse not in session.memo:
            session.memo[analyse] = analyse(session)
        result: T = session.memo[analyse]
        return result

    return remembered
