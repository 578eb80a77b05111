"""Sessions with chosen numbers, whose figures can be worked out on paper."""

from dataclasses import replace
from datetime import UTC, datetime

import numpy as np

from decodescope.session.info import (
    DraftInfo,
    Hardware,
    LoadedModelInfo,
    Observed,
    Outcome,
    RunInfo,
    ServerInfo,
    SetupTimes,
)
from decodescope.session.records import DTYPES, WIDE_TABLES, RowsByRequest, make_rows, partial_rows
from decodescope.session.request_records import with_records
from decodescope.session.session import Session
from decodescope.session.stages import GRAMMAR_STAGES, SPECULATION_STAGES
from decodescope.session.texts import TextWriter
from decodescope.session.writer import SessionWriter
from decodescope.spec.groups.grammar import Grammar
from decodescope.spec.groups.speculation import Speculation
from decodescope.spec.run_spec import RunSpec

EOS = b"</s>"


def paper_session(pieces, times_ms=None, finish="eos", grammar=False, **stage_ms):
    """One request that put out `pieces` at `times_ms`. Tokens with the same time share a step."""
    vocabulary = list(dict.fromkeys([EOS, *pieces]))
    times_ms = times_ms or [100 + 10 * index for index in range(len(pieces))]
    ends, step_of_token = np.unique(times_ms, return_inverse=True)
    counts = {
        "steps": len(ends),
        "tokens": len(pieces),
        "distributions": len(pieces),
        "probes": len(pieces),
    }
    tables = {name: np.zeros(counts.get(name, 0), dtype) for name, dtype in DTYPES.items()}
    steps, tokens = tables["steps"], tables["tokens"]
    steps["prefill"][:1] = steps["batch"] = 1
    steps["total_ms"] = np.diff(ends, prepend=0)
    steps["start_ms"] = ends - steps["total_ms"]
    for stage in SPECULATION_STAGES + (() if grammar else GRAMMAR_STAGES):
        steps[f"{stage}_ms"] = np.nan
    for name, values in stage_ms.items():
        steps[name] = values
    tokens["id"] = [vocabulary.index(piece) for piece in pieces]
    tokens["step"], tokens["time_ms"] = step_of_token, times_ms
    tables["distributions"]["histogram"] = 1
    data = np.frombuffer(b"".join(vocabulary), np.uint8)
    lengths = [len(piece) for piece in vocabulary]
    tables["vocabulary"] = make_rows("vocabulary", len(lengths), end=np.cumsum(lengths))
    tables["vocabulary_bytes"] = make_rows("vocabulary_bytes", len(data), byte=data)
    tables["requests"] = partial_rows("requests", prompt_start=0, prompt_length=0)
    tables["starts"] = np.zeros(len(ends[:1]), DTYPES["starts"])
    tables["probes"]["wanted_id"], tables["probes"]["best_logprob"] = -1, -1
    if finish:
        length = sum(len(piece) for piece in pieces if piece != EOS)
        tables["results"] = make_rows(
            "results",
            request=0,
            step=len(ends) - 1,
            finish_reason=finish,
            text_length=length,
            first_id=tokens["id"][0] if pieces else -1,
            token_count=len(pieces),
            valid=-1,
            problem=b"",
        )
    wide = {name: tables.pop(name) for name in WIDE_TABLES}
    return Session(
        _info(grammar), tables, wide, Outcome(status="finished" if finish else "stopped")
    )


def with_spec(session, spec):
    """With the spec's prompts as its requests."""
    info = session.info.model_copy(update={"spec": spec})
    info, rows = with_records(info, session.requests, TextWriter())
    wide = dict(session.wide) | {name: rows.pop(name) for name in WIDE_TABLES if name in rows}
    return Session(info, session.tables | rows, wide, session.outcome)


def save(session, path):
    SessionWriter(path, session).close(session.outcome)
    return path


def _info(grammar):
    return RunInfo(
        started=datetime(2030, 1, 2, tzinfo=UTC),
        spec=RunSpec(
            model="/private/place/paper",
            prompt="<b>Hi</b>",
            trust_remote_code=True,
            grammar=Grammar(format="regex", text=".*", strategy="mask-first") if grammar else None,
        ),
        model=LoadedModelInfo(
            revision=None,
            architecture="Paper",
            parameters=1,
            device="cpu",
            dtype="float32",
            context_length=None,
            eos_ids=(0,),
        ),
        runtime="eager",
        grammar_engine="llguidance" if grammar else None,
        draft=None,
        clock="host clock",
        hardware=Hardware(
            system="", cpu="", cpu_cores=1, cpu_threads=1, memory_bytes=1, accelerator=None
        ),
        versions={},
        setup=SetupTimes(load_ms=None, runtime_ms=None, grammar_engine_ms=None, warm_up_ms=1),
        compile_ms=0 if grammar else None,
        checks=(),
        notes=(),
    )


def paper_set(outputs):
    """Requests that all arrived at 0. Each is its tokens' times, or its (piece, time) pairs."""
    tokens = sorted(
        (
            token[1] if isinstance(token, tuple) else token,
            request,
            token[0] if isinstance(token, tuple) else b"a",
        )
        for request, output in enumerate(outputs)
        for token in output
    )
    times, owners, pieces = map(list, zip(*tokens, strict=True))
    session = paper_session(pieces, times)
    tables, rows, count = session.tables, session.tokens, len(outputs)
    rows["request"] = owners
    own = list(RowsByRequest(rows, count))
    firsts = [indices[0] for indices in own if len(indices)]
    tables["requests"] = tables["requests"].repeat(count)
    tables["starts"] = np.sort(
        partial_rows(
            "starts",
            len(firsts),
            request=rows["request"][firsts],
            step=rows["step"][firsts],
            arrival_ms=0,
        ),
        order="step",
    )
    results = make_rows(
        "results",
        count,
        request=range(count),
        step=[rows["step"][indices[-1]] if len(indices) else -1 for indices in own],
        finish_reason=["eos" if len(indices) else "error" for indices in own],
        text_length=[np.count_nonzero(rows["id"][indices]) for indices in own],
        first_id=[rows["id"][indices[0]] if len(indices) else -1 for indices in own],
        token_count=list(map(len, own)),
        valid=-1,
        problem=b"",
    )
    tables["results"] = np.sort(results, order="step")
    return session


def paper_speculation(plain_ms=()):
    """Drafts of 4, 1 and 0 tokens, of which 2, 1 and 0 are accepted, in rounds of 15 ms."""
    session = paper_session([b"a"] * 7, [100, 115, 115, 115, 130, 130, 145])
    spec = session.info.spec.model_copy(update={"speculation": Speculation(draft="ngram")})
    info = session.info.model_copy(
        update={"spec": spec, "draft": DraftInfo(length=4, revision=None)}
    )
    session.tables["rounds"] = make_rows(
        "rounds", 3, request=0, step=[1, 2, 3], drafted=[4, 1, 0], accepted=[2, 1, 0], copied=0
    )
    session.tables["drafts"] = make_rows("drafts", 5, id=1)
    session.tables["plain_steps"] = make_rows(
        "plain_steps", len(plain_ms), batch=1, time_ms=plain_ms
    )
    return replace(session, info=info)


def paper_inside_a_server():
    """300 requests, as seen from within a server's engine. It times no stalls and no probe.

    | Step | From | To  | Forward | Sampling | Requests 0 to 298, from 0 | Request 299, from 20 |
    | 0    | 10   | 50  | 36      | 3        | prompt, first token       |                      |
    | 1    | 50   | 80  | 27      | 2        | token                     | half of the prompt   |
    | 2    | 80   | 100 | 18      | 1        | token                     | the rest, a token    |
    | 3    | 100  | 110 | 7       | 2        | token                     | token                |
    | 4    | 110  | 124 | 9       | 4        | token                     | token                |
    """
    ends = [50, 80, 100, 110, 124]
    session = paper_set([ends] * 299 + [ends[2:]])
    tables, is_late = session.tables, np.arange(300) == 299
    tables["steps"] = partial_rows(
        "steps",
        5,
        prefill=[1, 1, 1, 0, 0],
        batch=[299, 300, 300, 300, 300],
        start_ms=[10, *ends[:-1]],
        total_ms=[40, 30, 20, 10, 14],
        forward_ms=[36, 27, 18, 7, 9],
        sampling_ms=[3, 2, 1, 2, 4],
    )
    tables["starts"] = partial_rows(
        "starts", 300, request=range(300), step=is_late, arrival_ms=20 * is_late
    )
    tables["prompts"] = make_rows("prompts", 600, id=1)
    tables["requests"]["prompt_start"], tables["requests"]["prompt_length"] = range(0, 600, 2), 2
    tables["results"]["finish_reason"] = "stop"
    facts = {
        "server": ServerInfo(kind="vllm", title="vLLM", url="http://localhost:8000"),
        "observed": Observed(decisions=False),
        "hardware": None,
        "setup": None,
    }
    return replace(session, info=session.info.model_copy(update=facts))
