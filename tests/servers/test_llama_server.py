"""The real llama-server, held to its own whole answers."""

import json
import re

import pytest

import decodescope
import real_servers
from real_servers import ask
from served import (
    CHAT,
    GREEDY,
    LONG,
    QUESTION,
    advised,
    as_fields,
    conversation,
    first,
    kinds,
)

pytestmark = [pytest.mark.servers, pytest.mark.real_model]


@pytest.fixture(scope="module")
def llama(gguf):
    with real_servers.llama_server(gguf) as url:
        yield url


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


def test_what_is_not_given_is_left_to_the_server(gguf, run_on):
    with real_servers.llama_server(gguf, "--temp", 0, "--repeat-penalty", 1.5) as url:
        session = run_on(url, prompt=QUESTION, max_tokens=24)
        own = ask(f"{url}/v1/chat/completions", CHAT | {"max_tokens": 24, "cache_prompt": False})
    assert first(session)["text"] == own["choices"][0]["message"]["content"]
    sampling = session.info.spec.sampling
    assert (sampling.temperature, sampling.top_k, sampling.repetition_penalty) == (0, 40, 1.5)


def test_a_router_is_asked_about_its_model_and_its_load_is_kept_apart(gguf, run_on, tmp_path):
    (folder := tmp_path / "models").mkdir()
    for name in ("one", "two"):
        (folder / f"{name}.gguf").symlink_to(gguf)
    with real_servers.llama_server(folder) as url:
        cold, warm = (run_on(url, model="two", **GREEDY) for _ in range(2))
    assert cold.info.server.load_ms > 0 and warm.info.server.load_ms is None
    assert cold.info.server.slots == 4 and len(cold.tables["server_metrics"])
    # Apart from the prefill, nothing is left in its TTFT that is as long as a load.
    assert first(cold)["ttft_ms"] - first(cold)["server_prefill_ms"] < cold.info.server.load_ms


def test_a_log_that_the_server_has_seen_gets_no_hits_from_that(llama, run_on):
    def hits(prompts):
        session = run_on(llama, prompts=prompts, keep_cache=True, max_tokens=1)
        assert "warm_cache" not in kinds(session)
        return decodescope.report(session)["server"]["cached_share"]

    broken = conversation(lambda turn: f"{turn * 7919:x} is the trace. ")
    assert hits(broken) < 0.05 and hits(broken) < 0.05
    assert hits(conversation(lambda turn: "No trace. ")) > 0.5


def test_hits_that_remain_from_an_earlier_run_are_noticed(llama, run_on):
    prompts = [f"Summarise this text for me. {word} {LONG}" for word in ("Ebb.", "Flow.", "Neap.")]
    fresh, again = (run_on(llama, prompts=prompts, keep_cache=True, max_tokens=2) for _ in range(2))
    # Its slots and its host cache may give back any of them, or none.
    stale = [one["cached_tokens"] > 80 for one in decodescope.report(again)["requests"]]
    assert "warm_cache" not in kinds(fresh) and ("warm_cache" in kinds(again)) == any(stale)
    assert bool(decodescope.compare(fresh, again).variants[0].metrics["ttft"].withheld) == any(
        stale
    )


def test_a_drafter_gets_no_speed_up_without_a_baseline(gguf, run_on):
    with real_servers.llama_server(gguf, "-md", gguf, "--spec-type", "draft-simple") as url:
        data = decodescope.report(
            run_on(url, prompt="Tell a story.", **GREEDY | {"max_tokens": 60})
        )
    assert data["speculation"]["drafted"] and data["speculation"]["payoff"] is None


def answer(url, **fields):
    body = {"prompt": "The sea is", "n_predict": 12, "cache_prompt": False, "seed": 1} | fields
    return ask(f"{url}/completion", body)


def test_the_advised_fields_take_effect(llama):
    greedy = answer(llama, temperature=0)["content"]
    _, name = advised("llama.cpp", {"sampling.top_k": 1})
    assert answer(llama, temperature=5, min_p=0, **{name: 1})["content"] == greedy
    assert answer(llama, temperature=5, min_p=0)["content"] != greedy
    _, name = advised("llama.cpp", {"sampling.repetition_penalty": 3})
    assert answer(llama, temperature=0, **{name: 3})["content"] != greedy
    assert answer(llama, **as_fields("llama.cpp", {"max_tokens": 3}))["tokens_predicted"] == 3
    (name,) = advised("llama.cpp", {"stop": ()})
    assert answer(llama, temperature=0, **{name: [greedy[3:6]]})["content"] == greedy[:3]


def test_the_advised_options_take_effect(gguf):
    changes = {"sampling.top_k": 7}, {"sampling.repetition_penalty": 1.5}, {"speculation": None}
    options = [word for one in changes for word in advised("llama.cpp", one)[0].split()]
    with real_servers.llama_server(gguf, *options) as url:
        used = answer(url)
    assert used["generation_settings"]["top_k"] == 7 and "draft_n" not in used["timings"]
    assert used["generation_settings"]["repeat_penalty"] == 1.5


def test_the_advised_lazy_grammar_waits_for_its_trigger(llama):
    lazily = as_fields("llama.cpp", {"grammar.after": "."})
    free = answer(llama, temperature=0, n_predict=40)["content"]
    grammar = {"grammar": 'root ::= "." "~~~"', "temperature": 0, "n_predict": 40}
    held = answer(llama, **grammar, **lazily)
    assert held["content"] == free.partition(".")[0] + ".~~~"
    del lazily[advised("llama.cpp", {"grammar.after": ""})[0]]
    assert answer(llama, **grammar, **lazily)["content"] == ".~~~"


@pytest.mark.parametrize("drafter", ["draft-simple", "simple", "map-k", "map-k4v", "mod"])
def test_each_drafters_advised_option_bounds_its_drafts(gguf, run_on, drafter):
    change = {"speculation.max_draft_len": 3}
    if drafter == "draft-simple":
        options = ["--spec-type", drafter, "-md", gguf, *advised("llama.cpp", change)[0].split()]
    else:
        every = advised("llama.cpp", change, "ngram")
        (own,) = (one for one in every if re.match(f"--spec-ngram-{drafter}-(size|n)", one))
        options = ["--spec-type", f"ngram-{drafter}", *own.split()]
        lookup = "n-match" if drafter == "mod" else "size-n"
        options += [] if drafter == "simple" else [f"--spec-ngram-{drafter}-{lookup}", 3]
    with real_servers.llama_server(gguf, *options) as url:
        session = run_on(
            url, prompt="a b c d e f g h " * 11 + "a b", raw=True, **GREEDY | {"max_tokens": 60}
        )
    assert session.tables["rounds"]["drafted"].max() == 3


def test_an_integers_bounds_hold_here_as_on_llama_server(llama, gguf, run_on, engine, tmp_path):
    schema = {
        "properties": {"n": {"type": "integer", "minimum": 1, "maximum": 50}},
        "required": ["n"],
    }
    grammar = {"format": "json", "text": json.dumps(schema)}
    settings = GREEDY | {
        "prompt": 'n is 987. In JSON: {"n": 987}. Again: ',
        "raw": True,
        "grammar": grammar,
    }
    here = decodescope.run(settings | {"model": str(gguf)}, tmp_path / "here.h5", engine=engine)
    for session in (here, run_on(llama, **settings)):
        assert json.loads(first(session)["text"]) == {"n": 9}
