"""Each fault is planted on a real server, and must be the first finding.

Its advice is then followed, which gives the healthy twin, and that must have no finding.
"""

import json
import random
import threading
import time
import urllib.request
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import count
from pathlib import Path

import pytest

import decodescope
import real_servers
from applications import post, user
from decodescope.analysis.breakdown.prefixes import shared_tokens
from decodescope.spec.groups.model import DEFAULT_MODEL
from served import words_of

pytestmark = [pytest.mark.servers, pytest.mark.real_model]

CHAT = "/v1/chat/completions"
_WORDS = [
    "sea",
    "tide",
    "port",
    "ship",
    "rope",
    "wind",
    "sail",
    "deck",
    "mast",
    "wave",
    "salt",
    "fish",
    "gull",
    "rock",
    "sand",
    "bay",
]


def prose(words, seed):
    return " ".join(random.Random(seed).choices(_WORDS, k=words)) + "."


def body(*messages, model="m", **fields):
    turns = [{"role": role, "content": text} for role, text in messages]
    usual = {"stream": True, "stream_options": {"include_usage": True}}
    return {"model": model, "messages": turns, "max_tokens": 4, "temperature": 0} | usual | fields


def answer(url, request):
    lines = post(url, CHAT, request)[1].splitlines()
    events = [json.loads(line[6:]) for line in lines if line.startswith(b"data: {")]
    return "".join(one["delta"].get("content") or "" for each in events for one in each["choices"])


@pytest.fixture
def drill(tmp_path):
    """Records an application, which is given the URL, and returns its session's report."""
    numbers = count()

    def record(server, application):
        with decodescope.record(server, path := tmp_path / f"{next(numbers)}.h5") as url:
            application(url)
        report = decodescope.report(path)
        for request in report["requests"]:
            parts = request["breakdown"]
            assert (parts and sum(parts.values())) == pytest.approx(request["total_ms"])
        return report | {"path": path}

    return record


def first_finding(report, kind):
    assert [finding["kind"] for finding in report["findings"]][:1] == [kind], report["findings"]
    return report["findings"][0]


def agent(model, seed, stamp_first, between=lambda url: None):
    def talk(url):
        history = []
        for turn in range(3):
            stamp = f"It is 12:0{turn}. "
            system = stamp * stamp_first + prose(700, seed)
            history.append(("user", f"Name sea number {turn}. " + stamp * (not stamp_first)))
            history.append(
                ("assistant", answer(url, body(("system", system), *history, model=model)))
            )
            between(url)

    return talk


def together(*later, route=CHAT):
    """Each is a delay in seconds, and a request."""

    def send(url):
        timers = [threading.Timer(delay, post, (url, route, request)) for delay, request in later]
        for timer in timers:
            timer.start()
        for timer in timers:
            timer.join()

    return send


@pytest.fixture(scope="module")
def llama(gguf):
    with real_servers.llama_server(gguf, "--parallel", 2, "--kv-unified") as url:
        yield url


@pytest.fixture(scope="module")
def ollama(gguf, tmp_path_factory):
    models = {
        "bare": 'TEMPLATE """{{ .Prompt }}"""',
        "foreign": 'TEMPLATE """<|start_header_id|>user\n{{ .Prompt }}<|eot_id|>assistant\n"""',
        "curt": "PARAMETER num_predict 3",
        "narrow": "PARAMETER num_ctx 256",
        "wide": "PARAMETER num_ctx 1024",
    }
    with real_servers.ollama(gguf, tmp_path_factory.mktemp("ollama"), **models) as url:
        yield url


def check_the_time_in_the_system_message(drill, url, model, block):
    finding = first_finding(faulty := drill(url, agent(model, 1, True)), "prefix_changed")
    assert "message 0 (system)" in finding["evidence"] and "12:0" in finding["evidence"]
    healthy = drill(url, agent(model, 2, False))
    assert healthy["findings"] == []
    # The twin shows what could be cached. Ollama does not tell, but it has the same prompts.
    twin = healthy["requests"][2]
    share = twin["cached_tokens"] / twin["prompt_tokens"] if block else 0.95
    waited_ms = sum(one["ttft_ms"] for one in faulty["requests"][1:])
    assert finding["cost_ms"] == pytest.approx(share * waited_ms, rel=0.25)
    if block:
        predicted = shared_tokens(decodescope.load(healthy["path"]), 2, 1) // block * block
        # llama-server also keeps the answer of the turn before.
        assert 0 <= twin["cached_tokens"] - predicted <= (4 if block == 1 else 0)


def test_a_time_in_the_system_message_on_llama_server(drill, llama):
    check_the_time_in_the_system_message(drill, llama, "m", 1)


def test_a_time_in_the_system_message_on_ollama(drill, ollama):
    check_the_time_in_the_system_message(drill, ollama, "smol", None)


def test_the_drills_on_vllm(drill, run_on):
    """In one test, since each start takes a while. The second server has both pieces of advice."""
    chat = body(("user", "Tell a story."), model=DEFAULT_MODEL, max_tokens=120, ignore_eos=True)
    application = together((0, chat), (0.7, body(("user", prose(1700, 3)), model=DEFAULT_MODEL)))
    lengths = {"min_tokens": 400, "max_tokens": 400, "requests": 5, "prompt": prose(90, 7)}
    # 17 blocks of 128 tokens.
    with real_servers.vllm(
        "--enable-prompt-tokens-details", "--num-gpu-blocks-override", 18
    ) as url:
        answer(url, body(("user", prose(700, 0)), model=DEFAULT_MODEL))
        check_the_time_in_the_system_message(drill, url, DEFAULT_MODEL, 128)
        advice = first_finding(drill(url, application), "blocked_by_prefill")["advice"]
        first_finding(decodescope.report(run_on(url, concurrency=5, **lengths)), "preempted")
    with real_servers.vllm(*words_of(advice)[0].split(), "--max-num-seqs", 8) as url:
        answer(url, body(("user", prose(700, 0)), model=DEFAULT_MODEL))
        assert drill(url, application)["findings"] == []
        assert decodescope.report(run_on(url, concurrency=5, **lengths))["findings"] == []


def test_a_long_document_pauses_a_chat(drill, llama, gguf):
    chat = body(("user", "Tell a story."), max_tokens=200, ignore_eos=True)
    application = together((0, chat), (0.5, body(("user", prose(1200, 3)))))
    finding = first_finding(drill(llama, application), "blocked_by_prefill")
    assert "Request 0 got no token" in finding["evidence"] and "request 1's" in finding["evidence"]
    flags = words_of(finding["advice"])[0].split()
    with real_servers.llama_server(gguf, "--parallel", 2, *flags) as url:
        healthy = drill(url, application)
    assert healthy["findings"] == []
    # The chat got tokens all through the document's prefill.
    story, document = healthy["requests"]
    assert story["longest_gap_ms"] < document["ttft_ms"] / 3


def test_one_slot_makes_chats_wait_and_evicts_their_prompts(drill, llama, gguf):
    chat = body(("user", "Tell a story."), max_tokens=200, ignore_eos=True)
    chats = together((0, chat), (0.1, chat))
    titled = agent("m", 4, False, lambda url: answer(url, body(("user", "Write a title."))))
    with real_servers.llama_server(gguf, "--parallel", 1, "--cache-ram", 0) as url:
        assert "--parallel 2" in first_finding(drill(url, chats), "queued")["advice"]
        assert "--parallel" in first_finding(drill(url, titled), "cache_evicted")["advice"]
    with real_servers.llama_server(gguf, "--parallel", 2, "--cache-ram", 0) as url:
        assert drill(url, titled)["findings"] == drill(url, chats)["findings"] == []


@contextmanager
def gateway(server):
    """It passes a response on in blocks of 16 kB."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            data = self.rfile.read(int(self.headers.get("Content-Length", 0))) or None
            opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
            with opener.open(server + self.path, data) as response:
                self.send_response(200)
                self.end_headers()
                while block := response.read(16_384):
                    self.wfile.write(block)

        do_GET = do_POST

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as front:
        threading.Thread(target=front.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{front.server_port}"
        front.shutdown()


def test_a_gateway_buffers_the_stream(drill, llama):
    application = together((0, body(("user", "Tell a story."), max_tokens=200, ignore_eos=True)))
    with gateway(llama) as url:
        first_finding(drill(url, application), "stream_buffered")
    assert drill(llama, application)["findings"] == []


def test_an_ollama_model_has_no_template(drill, ollama):
    faulty, healthy = (together((0, body(("user", "Hi"), model=name))) for name in ("bare", "smol"))
    first_finding(drill(ollama, faulty), "no_chat_template")
    assert drill(ollama, healthy)["findings"] == []


@pytest.mark.parametrize("turns", [1, 5])
def test_ollama_cuts_a_long_history(drill, ollama, turns):
    roles = ("user", "assistant")
    history = [(roles[n % 2], prose(400 // turns, n)) for n in range(turns)]
    faulty, healthy = (together((0, body(*history, model=name))) for name in ("narrow", "wide"))
    finding = first_finding(drill(ollama, faulty), "prompt_truncated")
    whole = drill(ollama, healthy)
    assert "num_ctx 1024" in finding["advice"] and whole["findings"] == []
    estimate = int(finding["evidence"].partition("from about ")[2].split()[0])
    assert estimate == pytest.approx(whole["requests"][0]["prompt_tokens"], rel=0.3)


def test_ollama_reloads_for_another_context(drill, ollama):
    def application(contexts, **fields):
        def send(url):
            for context in contexts:
                options = {"num_ctx": context, "num_predict": 2}
                post(url, "/api/chat", user("Hi", model="smol", options=options, **fields))
                time.sleep(0.05)

        return send

    finding = first_finding(drill(ollama, application([512, 768, 512])), "model_reloaded")
    assert "same `num_ctx`" in finding["advice"]
    finding = first_finding(drill(ollama, application([512] * 3, keep_alive=0)), "model_reloaded")
    assert "keep_alive" in finding["advice"]
    assert drill(ollama, application([512] * 3))["findings"] == []


def test_ollama_serves_one_chat_at_a_time(drill, ollama, gguf, tmp_path, monkeypatch):
    numbers = ", ".join(map(str, range(101, 140)))
    counting = {"model": "smol", "prompt": f"Count to a thousand: {numbers},", "raw": True}
    counting["options"] = {"num_predict": 200, "temperature": 0}
    application = together((0, counting), (0.05, counting), route="/api/generate")
    post(ollama, "/api/chat", {"model": "smol"})
    advice = first_finding(drill(ollama, application), "queued")["advice"]
    monkeypatch.setenv(*words_of(advice)[0].split("="))
    with real_servers.ollama(gguf, tmp_path) as url:
        post(url, "/api/chat", {"model": "smol"})
        assert drill(url, application)["findings"] == []


def test_ollama_swaps_two_models(drill, gguf, tmp_path, monkeypatch):
    def alternate(url):
        for name in ("smol", "other") * 3:
            post(url, "/api/chat", user("Hi", model=name, options={"num_predict": 2}))

    # Ollama shares one runner between models that have the same weights.
    other = f"FROM {Path(gguf).with_name('135M.gguf')}"
    monkeypatch.setenv("OLLAMA_MAX_LOADED_MODELS", "1")
    with real_servers.ollama(gguf, tmp_path, other=other) as url:
        finding = first_finding(drill(url, alternate), "model_reloaded")
    monkeypatch.setenv(words_of(finding["advice"])[0], "2")
    with real_servers.ollama(gguf, tmp_path, other=other) as url:
        assert drill(url, alternate)["findings"] == []


@pytest.mark.parametrize(
    ("route", "wrong", "right", "kind"),
    [
        ("/api/chat", {"top_k": 1}, {"options": {"top_k": 1}}, "setting_ignored"),
        ("/api/chat", {"options": {"repeat_penalty": 0, "num_predict": 8}}, {}, "harmful_setting"),
        (CHAT, {"stop": ""}, {}, "harmful_setting"),
    ],
)
def test_a_field_is_unread_or_does_harm(drill, ollama, route, wrong, right, kind):
    asked = user("What is the capital of France?", model="smol")
    short = {"max_tokens": 8} if route == CHAT else {"options": {"num_predict": 8}}
    if "options" in right:
        right = {"options": right["options"] | short["options"]}
    first_finding(drill(ollama, together((0, asked | short | wrong), route=route)), kind)
    assert drill(ollama, together((0, asked | short | right), route=route))["findings"] == []


def test_slots_share_the_context(drill, gguf):
    application = together((0, body(("user", prose(300, 5)))))
    with real_servers.llama_server(gguf, "--parallel", 2, "-c", 512) as url:
        flag = words_of(first_finding(drill(url, application), "error")["advice"])[0]
    with real_servers.llama_server(gguf, "--parallel", 2, flag, 1024) as url:
        assert drill(url, application)["findings"] == []


def test_the_template_is_another_models(drill, ollama, gguf):
    first_finding(
        drill(ollama, together((0, body(("user", "Hi"), model="foreign")))), "wrong_chat_template"
    )
    with real_servers.llama_server(gguf, "--no-jinja", "--chat-template", "llama3") as url:
        first_finding(drill(url, together((0, body(("user", "Hi"))))), "wrong_chat_template")


def test_ollamas_own_route_takes_a_context_and_a_limit(drill, ollama):
    def ask(text, model, **options):
        return together((0, user(text, model=model, options=options)), route="/api/chat")

    advice = first_finding(
        drill(ollama, ask(prose(400, 6), "narrow", num_predict=2)), "prompt_truncated"
    )["advice"]
    context = int(words_of(advice)[0].removeprefix("options.num_ctx: "))
    assert not drill(ollama, ask(prose(400, 6), "narrow", num_predict=2, num_ctx=context))[
        "findings"
    ]
    counting = {
        "prompt": ", ".join(map(str, range(101, 140))) + ",",
        "raw": True,
        "model": "narrow",
    }
    counting["options"] = options = {"num_predict": 100, "temperature": 0}
    application = together((0, counting), route="/api/generate")
    advice = first_finding(drill(ollama, application), "context_overflow")["advice"]
    options["num_ctx"] = int(words_of(advice)[0].removeprefix("options.num_ctx: "))
    assert not drill(ollama, application)["findings"]
    story = "Tell a long story."
    assert "num_predict" in first_finding(drill(ollama, ask(story, "curt")), "cut_off")["evidence"]
    assert not drill(ollama, ask(story, "curt", num_predict=9))["findings"]
