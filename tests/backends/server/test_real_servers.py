"""The real llama-server, Ollama and `transformers serve`, each held to its own whole answers."""

import json
import math

import numpy as np
import pytest

import decodescope
import real_servers
from decodescope.errors import DecodescopeError
from decodescope.spec.groups.model import DEFAULT_MODEL
from ggufs import quantised, save_smollm
from real_servers import ask

pytestmark = pytest.mark.real_model
GREEDY = {"sampling": {"temperature": 0}, "max_tokens": 12}
QUESTION = "What is the capital of France?"
CHAT = {"messages": [{"role": "user", "content": QUESTION}]}
SCHEMA = {
    "type": "object",
    "properties": {"ok": {"type": "boolean"}},
    "required": ["ok"],
    "additionalProperties": False,
}
LONG = "Summarise this. " + "The tide came in and went out. " * 12


def needs(program):
    if not real_servers.find(program):
        pytest.skip(real_servers.how_to_get(program))


@pytest.fixture(scope="module")
def gguf(tmp_path_factory):
    return quantised(save_smollm(tmp_path_factory.mktemp("served")), "Q8_0")


@pytest.fixture(scope="module")
def llama(request):
    needs("llama-server")
    with real_servers.llama_server(request.getfixturevalue("gguf")) as url:
        yield url


@pytest.fixture(scope="module")
def ollama(request, tmp_path_factory):
    needs("ollama")
    with real_servers.ollama(
        request.getfixturevalue("gguf"), tmp_path_factory.mktemp("ollama")
    ) as url:
        yield url


def first(session):
    return decodescope.report(session)["requests"][0]


def test_llama_servers_chat_agrees_with_its_own_answer(llama, run_on):
    session = run_on(llama, prompt=QUESTION, detail="full", **GREEDY)
    asked = CHAT | {"temperature": 0, "max_tokens": 12, "logprobs": True, "cache_prompt": False}
    own, ours = ask(f"{llama}/v1/chat/completions", asked), first(session)
    (choice,), counts = own["choices"], own["usage"]
    assert (ours["text"], ours["finish_reason"]) == (
        choice["message"]["content"],
        choice["finish_reason"],
    )
    assert (ours["prompt_tokens"], ours["output_tokens"]) == (
        counts["prompt_tokens"],
        counts["completion_tokens"],
    )
    logprobs = [entry["logprob"] for entry in choice["logprobs"]["content"] if entry["token"]]
    assert session.probes["logprob"][: len(logprobs)] == pytest.approx(logprobs, abs=1e-3)
    assert 0 < ours["server_prefill_ms"] < ours["ttft_ms"] and ours["server_tpot_ms"] > 0
    assert session.info.server.kind == "llama.cpp" and len(session.tables["server_metrics"])


def test_a_character_of_several_tokens_is_counted_as_those(llama, run_on):
    settings = {
        "prompt": "A llama:",
        "raw": True,
        "grammar": {"format": "gbnf", "text": 'root ::= "🦙!"'},
    }
    ours = first(run_on(llama, **settings | GREEDY))
    own = ask(
        f"{llama}/completion", {"prompt": "A llama:", "grammar": 'root ::= "🦙!"', "temperature": 0}
    )
    assert (ours["text"], ours["valid"], ours["output_tokens"]) == (
        "🦙!",
        True,
        own["tokens_predicted"],
    )
    assert ours["chunks"] < ours["output_tokens"]


def test_llama_servers_cache_is_off_unless_kept(llama, run_on):
    def hits(**settings):
        session = run_on(llama, prompt=QUESTION, requests=2, max_tokens=1, **settings)
        return decodescope.report(session)["requests"][1]["cached_tokens"]

    assert hits() == 0 and hits(keep_cache=True) > 20


def test_a_grammar_that_llama_server_cannot_parse_is_found_out(llama, run_on):
    # Its parser takes no underscore in a name.
    grammar = {"format": "gbnf", "text": "root ::= some_digits\nsome_digits ::= [0-9]+"}
    data = decodescope.report(run_on(llama, prompt=QUESTION, grammar=grammar, **GREEDY))
    assert [finding["kind"] for finding in data["findings"]] == ["grammar_ignored"]


@pytest.mark.parametrize("temperature", [0, 0.7])
def test_rejections_are_counted(llama, run_on, temperature):
    def known(text):
        sampling = {"temperature": temperature, "top_k": 3}
        grammar = {"format": "gbnf", "text": text}
        session = run_on(
            llama, prompt=QUESTION, grammar=grammar, sampling=sampling, max_tokens=3, detail="full"
        )
        return decodescope.report(session)["grammar"]["known_masks"]

    # No likely token is a tilde, and the other grammar allows every one.
    forced, free = known('root ::= "~ ~ ~ ~ ~ ~"'), known("root ::= .*")
    assert forced["rejections"] >= 1 and forced["least_bits"] > 1
    assert (free["rejections"], free["draws"], free["least_bits"]) == (0, 3, 0)


def test_llama_servers_refusals_come_in_its_words(llama, run_on):
    assert "exceeds the available context" in run_on(llama, prompt="a " * 9000).outcome.message
    assert "Infill is not supported" in run_on(llama, prefix="a", suffix="b").outcome.message


def test_speculative_rounds_add_up_to_llama_servers_own_totals(gguf, run_on):
    needs("llama-server")
    drafting = [
        "--spec-type",
        "ngram-simple",
        "--spec-ngram-simple-size-n",
        2,
        "--spec-ngram-simple-size-m",
        4,
    ]
    prompt = "a b c d e a b c d e a b c d x a b c d e a b"
    with real_servers.llama_server(gguf, *drafting) as url:
        session = run_on(url, prompt=prompt, raw=True, **GREEDY | {"max_tokens": 30})
        own = ask(
            f"{url}/completion",
            {"prompt": prompt, "temperature": 0, "n_predict": 30, "cache_prompt": False},
        )
    drafts, timings = decodescope.report(session)["speculation"], own["timings"]
    assert (drafts["drafted"], drafts["accepted"]) == (
        timings["draft_n"],
        timings["draft_n_accepted"],
    )
    assert (
        drafts["accepted"] > 4
        and 1 + drafts["rounds"] + drafts["accepted"] == len(session.tokens) == 30
    )


def test_llama_servers_sampler_passes_in_its_own_order(llama, cli):
    words = ["--temperature", 0.5, "--top-k", 15, "--top-p", 0.7, "--draws", 60]
    done = cli("verify", "--server", llama, *words, "--json")
    data = json.loads(done.stdout)
    assert data["order"] == ["top_k", "top_p", "min_p", "temperature"] and data["verdict"] != "fail"
    assert f"Sending {data['requests'] - 2} requests" in done.stderr


def test_ollama_agrees_with_its_own_answer_without_its_penalty(ollama, run_on):
    session = run_on(ollama, prompt=QUESTION, model="smol", detail="full", **GREEDY)
    options = {"temperature": 0, "repeat_penalty": 1, "num_predict": 12}
    asked = CHAT | {"model": "smol", "stream": False, "logprobs": True, "options": options}
    own, ours = ask(f"{ollama}/api/chat", asked), first(session)
    assert (ours["text"], ours["output_tokens"]) == (own["message"]["content"], own["eval_count"])
    assert ours["prompt_tokens"] == own["prompt_eval_count"] and ours["cached_tokens"] is None
    assert math.exp(session.probes["logprob"][0]) == pytest.approx(
        math.exp(own["logprobs"][0]["logprob"]), abs=0.05
    )
    assert np.all(session.probes["rank"][:-1] == 1) and session.info.server.kind == "ollama"


def test_ollama_follows_a_schema_and_is_refused_the_rest(ollama, run_on):
    grammar = {"format": "json", "text": json.dumps(SCHEMA)}
    assert first(run_on(ollama, grammar=grammar, **GREEDY | {"max_tokens": 40}))["valid"]
    with pytest.raises(DecodescopeError, match="no field for a GBNF"):
        run_on(ollama, grammar={"format": "gbnf", "text": 'root ::= "a"'})
    findings = decodescope.report(run_on(ollama, min_tokens=2, max_tokens=2))["findings"]
    assert findings[0]["kind"] == "setting_ignored"


def test_ollama_reads_a_repeated_prompt_anew(ollama, run_on):
    def prefill_ms(**settings):
        session = run_on(ollama, prompt=LONG, requests=3, max_tokens=1, **settings)
        return min(one["server_prefill_ms"] for one in decodescope.report(session)["requests"][1:])

    # It reports no hits, so only its work shows them: a hundred tokens against one.
    assert prefill_ms() > 3 * prefill_ms(keep_cache=True)


def test_transformers_serve_is_a_plain_server_that_ignores_a_schema(run_on):
    with real_servers.transformers_serve(DEFAULT_MODEL) as url:
        settings = {"prompt": QUESTION, "model": DEFAULT_MODEL} | GREEDY
        session = run_on(url, grammar={"format": "json", "text": json.dumps(SCHEMA)}, **settings)
        own = ask(
            f"{url}/v1/chat/completions",
            CHAT | {"model": DEFAULT_MODEL, "temperature": 0, "max_tokens": 12},
        )
    data, ours = decodescope.report(session), first(session)
    assert ours["text"] == own["choices"][0]["message"]["content"]
    assert ours["output_tokens"] == own["usage"]["completion_tokens"]
    assert (data["run"]["server"]["kind"], data["findings"][0]["kind"]) == (
        "openai",
        "grammar_ignored",
    )
