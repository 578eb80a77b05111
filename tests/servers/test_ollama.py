"""The real Ollama, held to its own whole answers."""

import json
import math

import numpy as np
import pytest

import decodescope
import real_servers
from decodescope.errors import DecodescopeError
from real_servers import ask
from served import (
    CHAT,
    GREEDY,
    JSON,
    LONG,
    QUESTION,
    SCHEMA,
    as_fields,
    first,
    kinds,
)

pytestmark = [pytest.mark.servers, pytest.mark.real_model]


# Ollama finds a model's markers for reasoning in its template.
THINKING = (
    "{{ range .Messages }}<|im_start|>{{ .Role }}\n{{ if .Thinking }}<think>{{ .Thinking }}</think>"
    "{{ end }}{{ .Content }}<|im_end|>\n{{ end }}<|im_start|>assistant\n"
    "{{ if .Think }}<think>{{ end }}"
)


@pytest.fixture(scope="module")
def ollama(gguf, tmp_path_factory):
    models = {"stopping": 'PARAMETER stop " France"', "thinking": f'TEMPLATE """{THINKING}"""'}
    with real_servers.ollama(gguf, tmp_path_factory.mktemp("ollama"), **models) as url:
        yield url


@pytest.fixture
def run_on(run_on):
    return lambda url, **settings: run_on(url, **{"model": "smol"} | settings)


def answer(url, options=(), **fields):
    options = {"temperature": 0, "num_predict": 12} | dict(options)
    body = CHAT | {"model": "smol", "stream": False, "options": options} | fields
    return ask(f"{url}/api/chat", body)


def test_ollama_agrees_with_its_own_answer_under_its_own_penalty(ollama, run_on):
    session = run_on(ollama, prompt=QUESTION, detail="full", **GREEDY | {"max_tokens": 30})
    own, ours = answer(ollama, {"num_predict": 30}, logprobs=True), first(session)
    assert (ours["text"], ours["output_tokens"]) == (own["message"]["content"], own["eval_count"])
    assert ours["prompt_tokens"] == own["prompt_eval_count"] and ours["cached_tokens"] is None
    assert math.exp(session.probes["logprob"][0]) == pytest.approx(
        math.exp(own["logprobs"][0]["logprob"]), abs=0.05
    )
    assert session.info.spec.sampling.repetition_penalty == 1.1
    named, without = (
        answer(ollama, {"num_predict": 30, "repeat_penalty": one}) for one in (1.1, 1)
    )
    assert named["message"] == own["message"] != without["message"]


def test_a_penalty_that_is_turned_off_is_off(ollama, run_on):
    sampling = {"temperature": 0, "repetition_penalty": 1}
    session = run_on(ollama, prompt=QUESTION, detail="full", sampling=sampling, max_tokens=12)
    assert first(session)["text"] == answer(ollama, {"repeat_penalty": 1})["message"]["content"]
    assert np.all(session.probes["rank"][:-1] == 1) and session.info.server.kind == "ollama"


def test_a_modelfiles_stop_string_is_not_called_an_eos(ollama, run_on):
    ours = first(run_on(ollama, prompt=QUESTION, model="stopping", **GREEDY))
    assert (ours["text"], ours["finish_reason"]) == ("The capital of", "stop")


def test_a_run_that_keeps_the_cache_finds_it_empty(ollama, run_on):
    def prefill_ms():
        session = run_on(ollama, prompt=LONG, requests=2, max_tokens=1, keep_cache=True)
        assert session.info.server.starts_cold
        return [one["server_prefill_ms"] for one in decodescope.report(session)["requests"]]

    prefill_ms()
    cold, cached = prefill_ms()
    assert cold > 3 * cached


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


def test_the_advised_fields_take_effect(ollama):
    def said(change, **options):
        return answer(ollama, options | as_fields("ollama", change)["options"])

    greedy, hot = answer(ollama)["message"]["content"], {"temperature": 5, "top_p": 1, "seed": 1}
    assert said({"sampling.top_k": 1}, **hot)["message"]["content"] == greedy
    assert answer(ollama, hot)["message"]["content"] != greedy
    assert said({"sampling.repetition_penalty": 3})["message"]["content"] != greedy
    assert said({"max_tokens": 3})["eval_count"] == 3


def test_a_grammar_waits_for_the_reasoning_as_advised(ollama, run_on):
    def said(after):
        fields = as_fields("ollama", {"grammar.after": after})
        return answer(ollama, model="thinking", format=SCHEMA, **fields)["message"]

    assert said("")["content"].startswith("{")
    thought = said("</think>")
    assert thought["thinking"] and not thought["thinking"].startswith("{")
    settings = {"model": "thinking", "template_args": ["think=true"], "grammar": JSON}
    assert kinds(run_on(ollama, prompt=QUESTION, **settings | GREEDY)) == ["grammar_not_started"]
