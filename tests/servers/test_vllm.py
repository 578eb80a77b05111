"""The real vLLM, held to its own answers, its own counters and its own schema."""

import json
import re
import subprocess
from pathlib import Path
from threading import Event

import numpy as np
import pytest

import decodescope
import real_servers
from decodescope.backends.server.bodies import write_request
from decodescope.backends.server.requests import make_workload
from decodescope.backends.server.server import Server
from decodescope.presentation.server import REPORTING_FLAGS
from decodescope.spec.groups.model import DEFAULT_MODEL
from decodescope.spec.resolving import make_spec
from decodescope.stacks.facts import engine_of
from real_servers import ask, ask_for_text
from served import (
    CHAT,
    GREEDY,
    JSON,
    LONG,
    QUESTION,
    advised,
    as_fields,
    first,
    kinds,
    words_of,
)

pytestmark = [pytest.mark.servers, pytest.mark.real_model]


PORTS = {"type": "object", "properties": {"port": {"enum": ["Brest"]}}, "required": ["port"]}
TOOLS = [{"name": "tide", "parameters": PORTS | {"additionalProperties": False}}]
REPEATING = {"prompt": "a b c d e a b c d e a b c d x a b c", "raw": True}
DRAFTER = {"method": "ngram", "prompt_lookup_min": 4, "prompt_lookup_max": 5}


def answer(url, **fields):
    body = {"model": DEFAULT_MODEL, "temperature": 0, "max_tokens": 12} | fields
    return ask(f"{url}/v1/chat/completions", CHAT | body)


def text(url, **fields):
    return answer(url, **fields)["choices"][0]["message"]["content"]


def counter(url, name):
    return float(re.search(rf"(?m)^vllm:{name}\{{.*\}} (.*)", ask_for_text(f"{url}/metrics"))[1])


class TestWithItsDefaults:
    @pytest.fixture(scope="class")
    @classmethod
    def vllm(cls):
        with real_servers.vllm("--enable-auto-tool-choice", "--tool-call-parser", "hermes") as url:
            yield url

    def test_a_grammars_first_use_is_timed_apart(self, vllm, run_on):
        before = counter(vllm, "time_to_first_token_seconds_count")
        session = run_on(vllm, grammar=JSON, **GREEDY | {"max_tokens": 40})
        assert counter(vllm, "time_to_first_token_seconds_count") == before + 3
        assert session.info.server.compile_ms > 0 and first(session)["valid"]
        assert "grammar compile" in decodescope.markdown(session)

    def test_a_chat_agrees_with_its_own_answer(self, vllm, run_on):
        session = run_on(vllm, prompt=QUESTION, detail="full", **GREEDY)
        own, ours = answer(vllm, logprobs=True), first(session)
        (choice,), counts = own["choices"], own["usage"]
        assert (ours["text"], ours["finish_reason"]) == (choice["message"]["content"], "eos")
        assert ours["prompt_tokens"] == counts["prompt_tokens"] and ours["seed"] is None
        assert ours["output_tokens"] == counts["completion_tokens"]
        logprobs = [entry["logprob"] for entry in choice["logprobs"]["content"]]
        assert session.probes["logprob"] == pytest.approx(logprobs, abs=1e-3)

    @pytest.mark.parametrize("raw", [False, True])
    def test_every_field_that_we_send_is_in_its_schema(self, vllm, raw):
        stages = {"top_k": 0, "min_p": 0.1, "top_p": 0.9, "repetition_penalty": 1.1, "seed": 1}
        stages |= {"presence_penalty": 1, "frequency_penalty": 1, "logit_bias": ["5=1"]}
        settings = {"sampling": stages, "stop": ["x"], "min_tokens": 2, "grammar": JSON}
        if raw:
            settings |= {"prompt": "a", "raw": True}
        else:
            turns = [{"role": "user", "content": "a"}]
            settings["prompts"] = [{"messages": turns, "answer_start": "b"}]
            settings |= {"tools": TOOLS, "template_args": ["a=1"]}
        with Server(vllm) as server:
            dialect = server.connect(spec := make_spec(settings), Event())
        _, body = write_request(dialect, make_workload(spec, dialect).requests[0])
        schemas = ask(f"{vllm}/openapi.json")["components"]["schemas"]
        known = schemas["CompletionRequest" if raw else "ChatCompletionRequest"]["properties"]
        assert body.keys() <= known.keys() and len(body) > 16
        assert body["stream_options"].keys() <= schemas["StreamOptions"]["properties"].keys()

    @pytest.mark.parametrize(
        ("kind", "grammar"),
        [("gbnf", 'root ::= "zz" "top"'), ("regex", "zztop"), ("lark", 'start: "zz" "top"')],
    )
    def test_each_format_of_grammar_is_obeyed(self, vllm, run_on, kind, grammar):
        ours = first(run_on(vllm, grammar={"format": kind, "text": grammar}, **GREEDY))
        assert (ours["text"], ours["valid"]) == ("zztop", True)

    def test_a_sweep_times_no_token_after_the_grammars_end(self, vllm, tmp_path):
        spec = {"grammar": {"format": "regex", "text": "yes"}, "max_tokens": 16}
        with Server(vllm) as server:
            result = decodescope.sweep_load(
                spec,
                tmp_path / "a.h5",
                engine=server,
                concurrencies=[1],
                input_tokens=4,
                time_limit=8,
            )
        requests = decodescope.report(tmp_path / "a.points" / "point-1.h5")["requests"]
        assert {one["text"] for one in requests if one["finish_reason"]} == {"yes"}
        assert result.points[0].mean_output_tokens <= 4

    @pytest.mark.parametrize("choice", ["required", "tide"])
    def test_a_tool_choice_holds_the_arguments(self, vllm, run_on, choice):
        settings = {"prompt": QUESTION, "tools": TOOLS, "tool_choice": choice}
        written = first(run_on(vllm, **settings | GREEDY | {"max_tokens": 40}))["text"]
        assert json.JSONDecoder().raw_decode(written.removeprefix("tide"))[0] == {"port": "Brest"}

    def test_a_long_stop_string_delays_no_token_and_loses_no_probability(self, vllm, run_on):
        session = run_on(vllm, prompt=QUESTION, stop=["x" * 30], detail="full", **GREEDY)
        ours = first(session)
        assert len(np.unique(session.tokens["time_ms"])) > ours["output_tokens"] / 2
        assert session.tokens["step"].tolist() == list(range(ours["output_tokens"]))
        assert not np.isnan(session.probes["logprob"]).any()
        assert (ours["text"], ours["finish_reason"]) == (text(vllm), "eos")
        assert (
            first(run_on(vllm, prompt=QUESTION, stop=["Paris"], **GREEDY))["finish_reason"]
            == "stop"
        )

    def test_its_own_figures_come_from_its_metrics(self, vllm, run_on):
        before = counter(vllm, "request_prefill_time_seconds_sum")
        data = decodescope.report(run_on(vllm, prompt=QUESTION, requests=2, **GREEDY))
        own_ms = 1000 * (counter(vllm, "request_prefill_time_seconds_sum") - before) / 2
        assert data["server"]["server_prefill_ms"] == pytest.approx(own_ms)
        tpot_ms = data["latency"]["tpot"]["mean_ms"]
        assert data["server"]["server_tpot_ms"] == pytest.approx(tpot_ms, rel=0.2)
        assert data["server"]["cached_share"] == 0

    def test_a_run_that_keeps_the_cache_finds_it_empty(self, vllm, run_on):
        def hits():
            session = run_on(
                vllm, prompt=LONG + LONG[:100], requests=2, max_tokens=1, keep_cache=True
            )
            return decodescope.report(session)["server"]["cached_tokens"]

        # The second request finds one block of the first.
        assert hits() == hits() == 128

    def test_the_advised_fields_take_effect(self, vllm):
        greedy, hot = text(vllm), {"temperature": 2, "seed": 1}
        assert (
            text(vllm, **hot | as_fields("vllm", {"sampling.top_k": 1}))
            == greedy
            != text(vllm, **hot)
        )
        assert text(vllm, **as_fields("vllm", {"sampling.repetition_penalty": 2})) != greedy
        for change, count in (({"max_tokens": 3}, 3), ({"min_tokens": 12}, 12)):
            assert answer(vllm, **as_fields("vllm", change))["usage"]["completion_tokens"] == count
        assert answer(vllm)["usage"]["completion_tokens"] < 12

    def test_the_advice_for_a_whitespace_loop_ends_it(self, vllm, run_on):
        # Nothing but a line break is likely, wherever the grammar allows one.
        sampling = {"temperature": 0, "logit_bias": ["198=100"]}
        settings = {"grammar": JSON, "sampling": sampling, "max_tokens": 24}
        (finding,) = decodescope.report(run_on(vllm, **settings))["findings"]
        assert finding["kind"] == "whitespace_loop"
        options = words_of(finding["advice"])[0].split()
        assert set(advised("vllm", {"grammar.engine": "xgrammar"})[0].split()) < set(options)
        with real_servers.vllm(*options) as mended:
            assert first(run_on(mended, **settings))["valid"]


class TestWithTheAdvisedOptions:
    @pytest.fixture(scope="class")
    @classmethod
    def vllm(cls):
        drafter = DRAFTER | as_fields("vllm", {"speculation.max_draft_len": 2}, "ngram")
        options = [*advised("vllm", {"grammar.engine": "llguidance"})[0].split()]
        options += [*advised("vllm", {"grammar.after": "</think>"}), "olmo3"]
        options += ["--speculative-config", json.dumps(drafter), *REPORTING_FLAGS["vllm"].values()]
        with real_servers.vllm(*options, "--per-request-spec-decode-metrics", "summary") as url:
            yield url

    def test_each_request_has_its_own_times_and_hits(self, vllm, run_on):
        session = run_on(vllm, prompt=QUESTION, **GREEDY)
        ours = first(session)
        assert 0 < ours["server_prefill_ms"] < ours["ttft_ms"] and ours["server_tpot_ms"] > 0
        assert ours["cached_tokens"] == 0 and not decodescope.report(session)["notes"]

    def test_the_acceptance_length_counts_every_step(self, vllm, run_on):
        before = counter(vllm, "iteration_tokens_total_count")
        session = run_on(vllm, **REPEATING | GREEDY | {"max_tokens": 40})
        steps = counter(vllm, "iteration_tokens_total_count") - before
        drafts = decodescope.report(session)["speculation"]
        assert drafts["draft_length"] == 2 and drafts["accepted"]
        # The first step is the prefill, and the last may have drafts past the limit.
        assert drafts["rounds"] == pytest.approx(steps - 1, abs=1)
        assert drafts["acceptance_length"] == pytest.approx(39 / (steps - 1), rel=0.1)

    def test_a_grammar_waits_for_reasoning_that_never_ends(self, vllm, run_on):
        session = run_on(vllm, prompt=QUESTION, grammar=JSON, **GREEDY)
        assert kinds(session) == ["grammar_not_started"] and "Paris" in first(session)["reasoning"]

    def test_the_advised_engine_compiles_the_grammar(self, vllm, run_on):
        # xgrammar would ignore this keyword, and llguidance refuses it.
        grammar = {"format": "json", "text": '{"type": "string", "not": {"const": "a"}}'}
        assert "Unimplemented keys" in run_on(vllm, grammar=grammar, **GREEDY).outcome.message


def test_like_vllm_chooses_the_engine_that_its_own_function_does():
    text, names = {"type": "string"}, {"type": "object", "propertyNames": {"pattern": "^a"}}
    schemas = [
        {"allOf": [text, {"enum": ["a"]}]},
        {"allOf": [text]},
        names,
        names | {"additionalProperties": text},
        names | {"properties": {}},
        names | {"patternProperties": {}},
        names | {"unevaluatedProperties": False},
        {"type": "object", "patternProperties": {"a": text}},
        {"type": "object", "patternProperties": {"a": text, "b": text}},
        {"type": "object", "patternProperties": {}, "properties": {}},
        {"type": ["number", "null"], "multipleOf": 2},
        {"multipleOf": 2},
        {"type": "array", "items": text | {"format": "date", "maxLength": 9}},
        {"anyOf": [text | {"format": "iri"}, text]},
        text | {"format": "uuid"},
        text | {"examples": [{"type": "array", "uniqueItems": True}]},
    ]
    script = (
        "import json, sys; from vllm.v1.structured_output import backend_xgrammar as own; "
        "falls_back = own.has_xgrammar_unsupported_json_features; "
        "print(json.dumps([*map(falls_back, json.load(sys.stdin))]))"
    )
    python = Path(real_servers.installed("vllm")).with_name("python")
    printed = subprocess.check_output([python, "-c", script], input=json.dumps(schemas), text=True)
    ours = [engine_of("vllm", "json", json.dumps(schema)) == "llguidance" for schema in schemas]
    assert ours == json.loads(printed.splitlines()[-1])
