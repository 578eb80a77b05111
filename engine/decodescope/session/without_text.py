"""Takes the users' and the model's words out of a server's session, and leaves its figures."""

from dataclasses import replace

import numpy as np

from decodescope.errors import DecodescopeError
from decodescope.session.info import Outcome, RunInfo
from decodescope.session.records import DTYPES, WIDE_TABLES, Rows, make_rows
from decodescope.session.request_records import prompt_columns
from decodescope.session.session import Session
from decodescope.session.texts import TextWriter
from decodescope.spec.groups.prompts import Prompt
from decodescope.spec.run_spec import RunSpec

_PLACEHOLDER = "·".encode()
_NO_REASON = b"It had a problem, whose description was left out with the text."
# Only these are kept, so that a new table cannot bring text in unnoticed.
_OF_FIGURES = (
    *("requests", "starts", "results", "steps", "tokens", "rounds", "sends", "responses"),
    *("client_lags", "server_steps", "server_metrics"),
)
_NUMBERS = ("max_tokens", "min_tokens", "concurrency", "rate", "replay", "speed", "think_time")
_HARMLESS = ("model", "protocol", "keep_cache", "left_to_stack", "limits", "detail", *_NUMBERS)
# Id 0 ends an output, as in any server's session.
PLACEHOLDER_ROWS: Rows = {
    "vocabulary": make_rows("vocabulary", 2, end=[0, len(_PLACEHOLDER)]),
    "vocabulary_bytes": make_rows("vocabulary_bytes", len(_PLACEHOLDER), byte=list(_PLACEHOLDER)),
}


def without_text(session: Session) -> Session:
    if session.info.observed.token_ids:
        raise DecodescopeError(
            "Only a server's session can be exported without its text, since this one's figures "
            "are about its token ids."
        )
    tables = {table: np.empty(0, dtype) for table, dtype in DTYPES.items()}
    tables |= rows_without_text(session.tables) | PLACEHOLDER_ROWS
    texts, requests = TextWriter(), tables["requests"].copy()
    for request, settings in enumerate(session.own_settings):
        bare = prompt_without_text(Prompt(settings=settings))
        for name, text in prompt_columns(bare, texts).items():
            requests[name][request] = text
    tables |= texts.new_rows() | {"requests": requests}
    wide = {table: tables.pop(table) for table in WIDE_TABLES}
    outcome = Outcome(status=session.outcome.status)
    info = info_without_text(session.info.model_copy(update={"notes": ()}))
    return replace(
        session, info=info, tables=tables, wide=wide, outcome=outcome, _settings={}, lasting={}
    )


def info_without_text(info: RunInfo) -> RunInfo:
    spec = RunSpec().model_copy(update={name: getattr(info.spec, name) for name in _HARMLESS})
    sampling = info.spec.sampling.model_dump(exclude={"logit_bias", "dry_sequence_breakers"})
    spec = spec.model_copy(update={"sampling": spec.sampling.model_copy(update=sampling)})
    observed = info.observed.model_copy(update={"text": False})
    return info.model_copy(update={"spec": spec, "observed": observed, "checks": ()})


def prompt_without_text(prompt: Prompt) -> Prompt:
    numbers = {
        key: value for key, value in prompt.settings.items() if isinstance(value, int | float)
    }
    return Prompt(text="", settings=numbers)


def rows_without_text(rows: Rows) -> Rows:
    """The requests still name their texts, which are the caller's to replace."""
    bare = {table: rows[table].copy() for table in _OF_FIGURES if table in rows}
    if "tokens" in bare:
        bare["tokens"]["id"] = 1
    if "sends" in bare:
        bare["sends"]["body"] = 0
    if "results" in bare:
        results, responses = bare["results"], bare["responses"]
        # A server's message may quote the request.
        refusals = np.char.add(b"The server answered with HTTP ", responses["status"].astype("S"))
        reasons = np.where(responses["status"] >= 400, np.char.add(refusals, b"."), _NO_REASON)
        results["problem"] = np.where(results["problem"] == b"", b"", reasons)
        results["first_id"] = results["first_id"].clip(max=1)
        results["text_length"] = np.where(results["text_length"] > 0, 2**40, 0)
        responses["calls"] = responses["reply"] = responses["reasoning_length"] = 0
    return bare
