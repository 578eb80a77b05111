"""What each server is sent, and what is read from its answers, on stand-ins."""

import json

import numpy as np
import pytest
import torch
from transformers import generation

import decodescope
from decodescope.backends.server.server import Server
from decodescope.errors import DecodescopeError
from decodescope.studies.sampler_check.contract import ServerCheck
from decodescope.studies.sampler_check.server.black_box import check_server
from stand_in import DONE, chunk, paced, says, usage

SCHEMA = {"type": "string"}
TEXTS = {"json": json.dumps(SCHEMA), "gbnf": 'root ::= "a"', "regex": "a", "lark": 'start: "a"'}
WRAPPED = {"type": "json_schema", "json_schema": {"name": "output", "schema": SCHEMA}}


def hello(body):
    return says("a")


@pytest.mark.parametrize(
    ("owner", "grammar_format", "fields"),
    [
        ("vllm", "json", {"structured_outputs": {"json": SCHEMA}}),
        ("vllm", "lark", {"structured_outputs": {"grammar": TEXTS["lark"]}}),
        ("vllm", "regex", {"structured_outputs": {"regex": "a"}}),
        ("sglang", "json", {"response_format": WRAPPED}),
        ("sglang", "gbnf", {"ebnf": TEXTS["gbnf"]}),
        ("sglang", "regex", {"regex": "a"}),
        ("tensorrt_llm", "gbnf", {"response_format": {"type": "ebnf", "ebnf": TEXTS["gbnf"]}}),
        ("tensorrt_llm", "regex", {"response_format": {"type": "regex", "regex": "a"}}),
        ("someone", "json", {"response_format": WRAPPED}),
    ],
)
def test_a_grammar_goes_in_the_servers_own_field(stand_in, run_on, owner, grammar_format, fields):
    server = stand_in(hello, owner)
    session = run_on(server.url, grammar={"format": grammar_format, "text": TEXTS[grammar_format]})
    assert fields.items() <= server.bodies[0].items()
    kind = {"tensorrt_llm": "trtllm", "someone": "openai"}.get(owner, owner)
    assert decodescope.report(session)["run"]["server"]["kind"] == kind


@pytest.mark.parametrize(("owner", "no_top_k"), [("vllm", -1), ("sglang", -1), ("tensorrt_llm", 0)])
def test_settings_that_the_user_turned_off_are_sent(stand_in, run_on, owner, no_top_k):
    server = stand_in(hello, owner)
    off = {"temperature": 1, "top_k": 0, "top_p": 1, "min_p": 0, "repetition_penalty": 1}
    run_on(server.url, prompt="a", raw=True, min_tokens=3, sampling=off)
    off |= {"top_k": no_top_k}
    assert (off | {"min_tokens": 3, "ignore_eos": False}).items() <= server.bodies[0].items()
    assert [one.path for one in server.received if one.body] == ["/v1/completions"]


def test_the_cache_is_defeated_unless_it_is_to_be_kept(stand_in, run_on):
    salted, plain, long = stand_in(hello, "vllm"), stand_in(hello), "Hello. " * 100
    for server in (salted, plain):
        run_on(server.url, prompt=long, requests=2)
        run_on(server.url, prompt=long, keep_cache=True)
    first, second, kept = (body.get("cache_salt") for body in salted.bodies)
    assert len({first, second, kept}) == 3 and salted.bodies[0]["messages"][0]["content"] == long
    first, second, kept = (body["messages"][0]["content"] for body in plain.bodies)
    assert first[:6] != second[:6] and first.endswith(long) and kept == long


@pytest.mark.parametrize(
    ("owner", "settings", "words"),
    [
        ("someone", {"grammar": {"format": "gbnf", "text": TEXTS["gbnf"]}}, "no field for a GBNF"),
        ("llamacpp", {"grammar": {"format": "regex", "text": "a"}}, "no field for a Regex"),
        ("llamacpp", {"grammar": {"format": "gbnf", "text": "root ::= ("}}, "syntax error"),
        ("llamacpp", {"sampling": {"seed": 2**32 - 1}}, "a seed over"),
        ("llamacpp", {"model": "other"}, "has no model other. It has: m"),
        ("vllm", {"prefix": "a", "suffix": "b"}, "no field for an infill"),
        ("vllm", {"sampling": {"repetition_penalty": 2, "repeat_last_n": 3}}, "window"),
        ("vllm", {"raw": True, "system": "Be brief"}, "is raw text"),
        ("vllm", {"speculation": {"draft": "ngram"}}, "no effect on the server"),
    ],
)
def test_what_it_would_ignore_is_refused_before_any_request(
    stand_in, run_on, owner, settings, words
):
    server = stand_in(hello, owner)
    with pytest.raises(DecodescopeError, match=words):
        run_on(server.url, **settings)
    assert not server.bodies


def test_of_several_models_one_must_be_named(stand_in, run_on):
    server = stand_in(hello, "vllm", models=("a", "org/b"))
    with pytest.raises(DecodescopeError, match="several models: a, org/b"):
        run_on(server.url)
    assert (
        run_on(f"{server.url}/v1", model="org/b").info.spec.model
        == server.bodies[0]["model"]
        == "org/b"
    )


def test_a_conversations_calls_are_sent_as_openai_has_them(stand_in, run_on):
    server, call = stand_in(hello), {"function": {"name": "tide", "arguments": {"port": "Brest"}}}
    turns = [
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "content": "5"},
    ]
    run_on(server.url, prompts=[{"messages": turns}], system="Be brief")
    system, assistant, _ = server.bodies[0]["messages"]
    assert system == {"role": "system", "content": "Be brief"}
    assert assistant["tool_calls"][0]["function"]["arguments"] == '{"port": "Brest"}'


# Of four rounds with two drafts each, one accepted none, one accepted one and two accepted both.
VLLM_DRAFTS = {"num_spec_steps": 4, "num_draft_tokens": 8, "num_accepted_draft_tokens": 5}
SGLANG_DRAFTS = {"spec_verify_ct": 4, "spec_num_proposed_drafts": 8, "spec_num_correct_drafts": 5}
BY_REQUEST = {
    "vllm": {
        "metrics": {"speculative_decoding": VLLM_DRAFTS | {"acceptance_histogram": [1, 1, 2]}}
    },
    "sglang": {
        "sglext": {
            "spec_tokens_details": SGLANG_DRAFTS | {"spec_correct_drafts_histogram": [1, 1, 2]}
        }
    },
}
EXPECTED = {
    "acceptance_rate": 5 / 8,
    "acceptance_length": 2.25,
    "per_position": [0.75, 0.5],
    "histogram": [1, 1, 2],
}


@pytest.mark.parametrize("owner", BY_REQUEST)
def test_speculation_is_read_from_a_requests_totals(stand_in, run_on, owner):
    script = [chunk("a", "length", count=10), usage(10) | BY_REQUEST[owner], DONE]
    drafts = decodescope.report(run_on(stand_in(lambda body: script, owner).url))["speculation"]
    assert (EXPECTED | {"source": "requests", "payoff": None}).items() <= drafts.items()


def test_trtllm_gives_only_a_mean(stand_in, run_on):
    event = chunk("a", "length", count=3)
    event["choices"][0]["avg_decoded_tokens_per_iter"] = 2.5
    drafts = decodescope.report(run_on(stand_in(lambda body: [event, DONE], "tensorrt_llm").url))[
        "speculation"
    ]
    assert (drafts["acceptance_length"], drafts["acceptance_rate"], drafts["rounds"]) == (
        2.5,
        None,
        None,
    )


def test_metrics_give_the_load_and_what_speculation_did_meanwhile(stand_in, run_on):
    def metrics():
        done = len(server.bodies)
        values = {
            'num_requests_waiting{engine="0"}': 2 * done,
            'num_requests_waiting{engine="1"}': done,
            'num_requests_waiting_by_reason{reason="x"}': 50,
            'kv_cache_usage_perc{engine="0"}': 0.75,
            'kv_cache_usage_perc{engine="1"}': 0.25,
            "spec_decode_num_drafts_total": 100 + 4 * done,
            "spec_decode_num_draft_tokens_total": 100 + 8 * done,
            "spec_decode_num_accepted_tokens_total": 100 + 5 * done,
            'spec_decode_num_accepted_tokens_per_pos_total{position="0"}': 70 + 3 * done,
            'spec_decode_num_accepted_tokens_per_pos_total{position="1"}': 30 + 2 * done,
        }
        return "# HELP x y\n" + "".join(f"vllm:{name} {value}\n" for name, value in values.items())

    server = stand_in(hello, "vllm", routes={"/metrics": metrics})
    data = decodescope.report(run_on(server.url))
    load = [data["server"][f"most_{name}"] for name in ("waiting", "running", "kv_usage")]
    assert load == [3, None, 0.5]
    assert (EXPECTED | {"source": "metrics"}).items() <= data["speculation"].items()


def test_a_grammars_overhead_is_measured_at_equal_lengths(stand_in, run_on, cli):
    def answer(body):
        if "structured_outputs" in body:
            return paced(0, 0.03)(body | {"max_tokens": min(4, body["max_tokens"])})
        return paced(0, 0.003)(body if body["ignore_eos"] else {"max_tokens": 2})

    server = stand_in(answer, "vllm")
    run_on(server.url, grammar={"format": "regex", "text": "( word)+"})
    done = cli(
        "sweep",
        "served-0.h5",
        "--server",
        server.url,
        "--vary",
        "grammar=none",
        "--repeats",
        8,
        "--json",
    )
    data = json.loads(done.stdout)
    assert data["lengths"]["base_mean"] == data["lengths"]["mean"] == 4
    assert (
        data["metrics"]["tpot"]["ratio"] < 1
        and data["control"]["ratio"]
        and len(data["variants"]) == 1
    )
    assert [body["max_tokens"] for body in server.bodies[-24:]] == [4] * 24


LOGITS = -1.1 * torch.arange(1.0, 301).log()


def sampler(order, fault=lambda body: body):
    """transformers' own stages, in this order."""

    def answer(body):
        asked, scores = fault(body), LOGITS[None]
        stages = {
            "temperature": generation.TemperatureLogitsWarper(float(asked["temperature"])),
            "top_k": generation.TopKLogitsWarper(asked["top_k"] % 10**6),
            "top_p": generation.TopPLogitsWarper(asked["top_p"]),
            "min_p": generation.MinPLogitsWarper(asked["min_p"]),
        }
        for stage in order:
            scores = stages[stage](None, scores)
        shares = scores[0].double().softmax(0).numpy()
        token = f"t{np.random.default_rng(body['seed']).choice(len(shares), p=shares)}"
        top = {
            f"t{at}": float(one)
            for at, one in enumerate(LOGITS.log_softmax(0)[: body.get("logprobs", 0)])
        }
        logprobs = (
            {"tokens": [token], "token_logprobs": [-1], "top_logprobs": [top]} if top else None
        )
        return [
            {"choices": [{"text": token, "finish_reason": "length", "logprobs": logprobs}]},
            DONE,
        ]

    return answer


def verify(server, **asked):
    with Server(server.url) as backend:
        return check_server(backend, ServerCheck(spec={}, **asked))


@pytest.mark.parametrize(
    ("owner", "order"),
    [
        ("vllm", ["temperature", "min_p", "top_k", "top_p"]),
        ("vllm", ["top_k", "top_p", "min_p", "temperature"]),
        ("sglang", ["temperature", "top_p", "top_k", "min_p"]),
    ],
)
def test_the_order_of_a_servers_stages_is_found(stand_in, owner, order):
    result = verify(server := stand_in(sampler(order), owner))
    assert (result.verdict, result.order, result.undecided) == ("pass", order, [])
    assert result.requests == len(server.bodies) <= 2000


@pytest.mark.parametrize(("stage", "off"), [("top_p", 1), ("min_p", 0)])
def test_a_stage_that_a_server_ignores_is_named_within_the_budget(stand_in, stage, off):
    server = stand_in(
        sampler(["temperature", "min_p", "top_k", "top_p"], lambda body: body | {stage: off}),
        "vllm",
    )
    result = verify(server, max_requests=400)
    cause = f"{stage.replace('_', '-')} is ignored"
    assert (result.verdict, result.cause, result.order) == ("fail", cause, None)
    assert len(server.bodies) <= 400
