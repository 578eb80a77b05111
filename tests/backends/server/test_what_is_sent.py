"""A server gets the user's request, and nothing that changes its speed."""

import json

import pytest

import decodescope
from decodescope.backends.server.server import Server
from decodescope.errors import DecodescopeError
from decodescope.spec.pasted.reading import read_pasted
from decodescope.spec.pasted.written import still_as_written
from decodescope.spec.resolving import changed
from decodescope_app.gui.importing.filling import take_pasted
from served import CHAT, SCHEMA, kinds
from stand_in import DONE, chunk, paced, says, usage

SAMPLER = {"temperature", "top_k", "top_p", "min_p", "repetition_penalty", "repeat_penalty"}
TOOLS = [{"name": "tide", "parameters": {}}]
PROPS = {"default_generation_settings": {"params": {"temperature": 0.3, "repeat_penalty": 1.2}}}


def hello(body):
    return says("a", "b")


@pytest.mark.parametrize("owner", ["vllm", "sglang", "tensorrt_llm", "someone", "llamacpp"])
def test_what_the_user_did_not_give_is_not_sent(stand_in, run_on, owner):
    server = stand_in(hello, owner)
    session = run_on(server.url, prompts=["a", {"text": "b", "settings": {"sampling.top_p": 1}}])
    plain, own = server.bodies
    assert (plain.keys() & SAMPLER, own.keys() & SAMPLER) == (set(), {"top_p"})
    # llama-server is no slower for a seed.
    seeds = [request["seed"] for request in decodescope.report(session)["requests"]]
    assert [body.get("seed") for body in server.bodies] == seeds
    assert seeds == ([0, 1] if owner == "llamacpp" else [None, None])


def test_no_seed_is_added_by_a_repeat_or_a_sweep_and_a_given_one_stays(stand_in, run_on):
    server = stand_in(paced(0, 0), "vllm")
    for sampling in ({}, {"seed": 0}):
        server.received.clear()
        session = run_on(server.url, sampling=sampling, max_tokens=3)
        with Server(server.url) as backend:
            decodescope.sweep(
                session, {"a": {"sampling.top_k": 2}}, free=True, repeats=2, engine=backend
            )
            spec = {"sampling": sampling, "max_tokens": 3}
            decodescope.sweep_load(spec, engine=backend, rates=[9], time_limit=1)
        assert {"seed" in body for body in server.bodies} == {bool(sampling)}


def test_the_servers_defaults_are_recorded_and_not_passed_on(stand_in, run_on):
    session = run_on(
        stand_in(hello, "llamacpp", routes={"/props": PROPS}).url, sampling={"top_k": 5}
    )
    sampling = session.info.spec.sampling
    assert (sampling.temperature, sampling.repetition_penalty, sampling.top_k) == (0.3, 1.2, 5)
    left = changed(session.spec_to_repeat(), {}).left_to_stack
    assert "sampling.temperature" in left and "sampling.top_k" not in left


def test_a_value_that_is_edited_into_a_saved_spec_is_sent(stand_in, run_on):
    server = stand_in(hello, "vllm")
    spec = decodescope.report(run_on(server.url))["run"]["spec"]
    run_on(server.url, **spec | {"sampling": spec["sampling"] | {"temperature": 0.5}})
    assert server.bodies[1]["temperature"] == 0.5 and "top_p" not in server.bodies[1]


def test_the_form_shows_what_auto_stands_for(stand_in, window, qtbot):
    server, form = stand_in(hello, "llamacpp", routes={"/props": PROPS}), window.form
    field = form.decoding.inputs["sampling.repetition_penalty"]
    assert (field.text(), field.placeholderText()) == ("", "auto: 1")
    form.picker.choose("server", server.url)
    assert field.placeholderText() == "auto"
    form.server.list_models.click()
    qtbot.waitUntil(lambda: field.placeholderText() == "auto: 1.2", timeout=30_000)


@pytest.mark.parametrize("owner", ["vllm", "llamacpp"])
def test_no_output_is_made_to_go_on_past_its_grammar(stand_in, run_on, owner):
    server = stand_in(lambda body: says("{", "}"), owner)
    grammar = {"format": "json", "text": '{"type": "object"}'}
    session = run_on(server.url, grammar=grammar, min_tokens=9, max_tokens=9)
    assert not any(body["ignore_eos"] or body.get("min_tokens") for body in server.bodies)
    assert kinds(session) == ["setting_ignored"]


def test_a_tool_choice_makes_the_tools_strict(stand_in, run_on):
    server = stand_in(hello, "vllm")
    for choice, strict in (("required", True), ("", None)):
        run_on(server.url, tools=TOOLS, tool_choice=choice)
        assert server.bodies[-1]["tools"][0]["function"].get("strict") is strict


def test_only_a_grammar_that_is_used_again_is_compiled_beforehand(stand_in, run_on):
    def with_regex(text):
        return {"text": "Tell", "settings": {"grammar.format": "regex", "grammar.text": text}}

    server = stand_in(hello, "vllm")
    session = run_on(server.url, prompts=list(map(with_regex, ["ab", "ab", "ab?"])))
    sent = [(body["structured_outputs"]["regex"], body["max_tokens"]) for body in server.bodies]
    assert sent == [("ab", 1), ("ab", 1), ("ab", 256), ("ab", 256), ("ab?", 256)]
    assert any("TTFT of 1 request includes compiling" in note for note in session.info.notes)


def test_sglang_gets_a_raw_prompt_with_no_infill_and_is_doubted_only_when_it_drafts(
    stand_in, run_on
):
    for drafter in (None, "EAGLE"):
        launch = {"completion_template": "qwen_coder", "speculative_algorithm": drafter}
        server = stand_in(hello, "sglang", routes={"/server_info": launch})
        session = run_on(server.url, raw=True, sampling={"seed": 1})
        assert server.bodies[0]["suffix"] == "" and bool(session.info.notes) == bool(drafter)


def test_a_prompt_that_a_cache_could_hold_gets_a_prefix_on_an_unknown_server(stand_in, run_on):
    server = stand_in(hello)
    run_on(server.url, prompt="The tide came in. " * 6, requests=3)
    assert len({body["messages"][0]["content"][:6] for body in server.bodies}) == 3


def test_a_first_request_that_is_far_slower_is_named(stand_in, run_on):
    server = stand_in(lambda body: paced(0 if len(server.bodies) > 1 else 1.5, 0)(body))
    assert kinds(run_on(server.url, requests=3, max_tokens=2))[0] == "slow_first_request"
    assert "slow_first_request" not in kinds(run_on(server.url, requests=3, max_tokens=2))


def pasted_on(server, tmp_path, body, route="/v1/chat/completions", **changes):
    setup = read_pasted(f"curl http://host:1{route} -d '{json.dumps(body)}'")
    spec, _ = setup.resolve({"detail": "timing"} | changes, "server")
    with Server(server.url) as backend:
        return backend.run(spec, tmp_path / "pasted.h5", overwrite=True)


def test_a_pasted_requests_fields_are_sent_as_written_until_they_are_changed(stand_in, tmp_path):
    server = stand_in(hello, "llamacpp")
    own = {"response_format": {"type": "json_schema", "schema": SCHEMA}, "repetition_penalty": 1.3}
    session = pasted_on(server, tmp_path, CHAT | own | {"max_completion_tokens": 9})
    assert own.items() <= server.bodies[0].items()
    assert not server.bodies[0].keys() & {"repeat_penalty", "max_tokens", "temperature"}
    grammar, penalty = decodescope.report(session)["findings"]
    assert "does not read `response_format.schema`" in grammar["message"]
    assert penalty["message"].endswith("Use `repeat_penalty` instead.")
    pasted_on(server, tmp_path, CHAT | own, **{"sampling.repetition_penalty": 1.3})
    assert (
        server.bodies[1]["repeat_penalty"] == 1.3 and "repetition_penalty" not in server.bodies[1]
    )


def test_a_request_for_routes_that_the_server_lacks_is_translated(stand_in, tmp_path):
    server = stand_in(hello, "vllm")
    pasted_on(server, tmp_path, CHAT | {"format": SCHEMA, "options": {"top_k": 3}}, "/api/chat")
    assert server.bodies[-1]["structured_outputs"] == {"json": SCHEMA}
    assert server.bodies[-1]["top_k"] == 3 and "options" not in server.bodies[-1]


def test_a_pasted_request_keeps_its_fields_through_the_form(stand_in, window):
    window.form.picker.choose("server", stand_in(hello).url)
    setup = read_pasted(json.dumps(CHAT | {"guided_json": SCHEMA, "top_p": 0.5}))
    take_pasted(window.form, setup)
    assert [one.path for one in still_as_written(window.form.spec())] == ["guided_json", "top_p"]
    window.form.decoding.set_value("sampling.top_p", 0.6)
    assert [one.path for one in still_as_written(window.form.spec())] == ["guided_json"]


@pytest.mark.parametrize(
    ("address", "fields", "stack", "ignored"),
    [
        ("8000/v1", {"guided_regex": "a"}, "vllm", "guided_regex"),
        (
            "8080/v1",
            {"response_format": {"type": "json_schema", "schema": SCHEMA}},
            "llama.cpp",
            "response_format.schema",
        ),
        (
            "30000/v1",
            {"repetition_penalty": 1.2, "structured_outputs": {"regex": "a"}},
            "sglang",
            "structured_outputs.regex",
        ),
        ("11434/v1", {"top_k": 7}, "ollama", "top_k"),
    ],
)
def test_a_local_run_ignores_what_the_requests_server_would(address, fields, stack, ignored):
    text = f"curl http://localhost:{address}/chat/completions -d '{json.dumps(CHAT | fields)}'"
    spec, notes = read_pasted(text).resolve()
    assert (spec.like, spec.grammar, spec.sampling.top_k) == (stack, None, 0)
    assert sum(f"does not read `{ignored}`" in note for note in notes) == 1


def test_rounds_without_a_draft_count_towards_the_acceptance_length(stand_in, run_on):
    drafts = {"num_spec_steps": 7, "num_draft_tokens": 20, "num_accepted_draft_tokens": 5}
    script = [
        chunk("a", "length", count=60),
        usage(60) | {"metrics": {"speculative_decoding": drafts}},
    ]
    data = decodescope.report(run_on(stand_in(lambda body: [*script, DONE], "vllm").url))
    assert data["speculation"]["rounds"] == 54
    assert data["speculation"]["acceptance_length"] == pytest.approx(59 / 54)


def test_counters_that_hold_another_clients_requests_give_way_to_the_flags(stand_in, run_on):
    def metrics():
        done = requests_each * len(server.bodies)
        names = ("request_prefill_time_seconds_count", "time_to_first_token_seconds_count")
        counters = dict.fromkeys(names, done) | {"request_prefill_time_seconds_sum": done / 4}
        return "".join(f"vllm:{name} {value}\n" for name, value in counters.items())

    server = stand_in(hello, "vllm", routes={"/metrics": metrics})
    requests_each = 1
    assert decodescope.report(run_on(server.url))["server"]["server_prefill_ms"] == 250
    requests_each = 2
    data = decodescope.report(run_on(server.url))
    assert data["server"]["server_prefill_ms"] is None
    assert "--enable-per-request-metrics --enable-prompt-tokens-details" in data["notes"][0]


def test_a_length_that_a_row_asked_for_is_no_finding(stand_in, run_on, run):
    rows = [{"text": "a", "settings": {"max_tokens": n, "min_tokens": n}} for n in (130, 8, 1)]
    assert kinds(run_on(stand_in(paced(0, 0), "vllm").url, prompts=rows)) == []
    assert {"cut_off", "no_tpot", "suppressed_eos", "repetition_loop"}.isdisjoint(
        kinds(run(prompts=rows))
    )


@pytest.mark.parametrize(
    ("owner", "own", "ignored"),
    [
        ("someone", {"reasoning_effort": "low", "service_tier": "flex"}, []),
        ("vllm", {"think": False, "system": "Be brief."}, ["think", "system"]),
        ("llamacpp", {"backend_sampling": True, "speculative.n_max": 2, "stop": "x"}, []),
    ],
)
def test_no_pasted_field_is_repaired_or_dropped(stand_in, tmp_path, owner, own, ignored):
    server = stand_in(hello, owner)
    found = decodescope.report(pasted_on(server, tmp_path, CHAT | own))["findings"]
    assert (CHAT | own).items() <= server.bodies[-1].items()
    assert "chat_template_kwargs" not in server.bodies[-1]
    assert [one["message"].split("`")[1] for one in found] == ignored
    saved = decodescope.load(tmp_path / "pasted.h5").info.spec
    assert {one.path for one in still_as_written(saved)} == set(own)


def test_a_stage_that_the_pasted_samplers_leave_out_stays_off(stand_in, tmp_path):
    server = stand_in(hello, "llamacpp")
    pasted_on(server, tmp_path, CHAT | {"samplers": ["top_k", "temperature"], "top_p": 0.5})
    assert server.bodies[-1]["top_p"] == 1


def test_a_request_for_anthropics_route_goes_there_unless_another_is_chosen(stand_in, tmp_path):
    server, own = stand_in(hello, "vllm"), {"system": "Be brief.", "stop_sequences": ["x"]}
    pasted_on(server, tmp_path, CHAT | own, "/v1/messages")
    pasted_on(server, tmp_path, CHAT | own, "/v1/messages", protocol="chat")
    as_pasted, translated = (one for one in server.received if one.body)
    assert as_pasted.path == "/v1/messages" and (CHAT | own).items() <= as_pasted.body.items()
    assert translated.body["messages"][0] == {"role": "system", "content": "Be brief."}
    assert translated.body["stop"] == ["x"]


def test_a_negative_penalty_that_has_no_field_is_refused(stand_in, run_on):
    with pytest.raises(DecodescopeError, match="no field for presence_penalty"):
        run_on(stand_in(hello).url, protocol="responses", sampling={"presence_penalty": -1})


def test_ollama_gets_its_chats_at_the_route_that_the_url_ends_in(stand_in, run_on):
    routes = {"/api/version": {"version": "0.30.0"}, "/api/tags": {"models": []}}
    server = stand_in(hello, "library", routes=routes)
    session = run_on(f"{server.url}/v1/chat/completions", detail="timing")
    assert session.info.server.kind == "ollama"
    chats = [one.path for one in server.received if "messages" in (one.body or ())]
    assert chats == ["/v1/chat/completions"]
