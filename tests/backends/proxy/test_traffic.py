"""What the application and its server see of the proxy, on the wire."""

import gzip
import http.client
import json
import socket
import threading
import time
from contextlib import closing, contextmanager
from urllib.parse import urlsplit

import pytest

import decodescope
from applications import post, user
from decodescope.backends.proxy import proxy
from decodescope.backends.server.link.address import Address
from decodescope.errors import DecodescopeError
from decodescope.session import recording, writer
from real_servers import free_port
from stand_in import CUT, DONE, chunk, says

KEY = "sk-0123456789abcdefghij"
CHAT = "/v1/chat/completions"


@pytest.fixture
def path(tmp_path):
    return tmp_path / "a.h5"


def requests(path):
    return decodescope.report(path)["requests"]


def connect(url):
    return socket.create_connection(("127.0.0.1", urlsplit(url).port), timeout=10)


def head(url, length, target=CHAT, host=None):
    host = host or urlsplit(url).netloc
    return f"POST {target} HTTP/1.1\r\nHost: {host}\r\nContent-Length: {length}\r\n\r\n".encode()


@contextmanager
def raw_server(response):
    """Answers each request that ends in a brace with these bytes, and keeps the connection."""
    received, listener = [], socket.create_server(("127.0.0.1", 0))

    def talk(connection):
        data = b""
        with connection:
            while more := connection.recv(65536):
                if (data := data + more).startswith(b"GET"):
                    connection.sendall(b"HTTP/1.1 500 X\r\nContent-Length: 0\r\n\r\n")
                    return
                if data.rstrip(b"0\r\n").endswith(b"}") and not data.endswith(b"}\r\n"):
                    received.append(data)
                    connection.sendall(response)
                    data = b""

    def serve():
        while True:
            try:
                threading.Thread(target=talk, args=[listener.accept()[0]], daemon=True).start()
            except OSError:
                return

    threading.Thread(target=serve, daemon=True).start()
    with listener:
        yield f"http://127.0.0.1:{listener.getsockname()[1]}", received


def test_both_bodies_pass_byte_for_byte_on_a_kept_connection(path):
    body = '{ "messages" :[{"role":"user","content":"\\u00e9 é"}],\n "x":1.0}'.encode()
    reply = json.dumps({"choices": [{"message": {"content": "Hi"}, "finish_reason": "stop"}]})
    packed = gzip.compress(reply.encode())
    response = b"HTTP/1.1 200 Fine\r\nX-Odd:  1\r\nContent-Encoding: gzip\r\n"
    response += b"Content-Length: %d\r\n\r\n%b" % (len(packed), packed)
    with raw_server(response) as (server, received), decodescope.record(server, path) as url:
        with connect(url) as client, client.makefile("rb") as answers:
            for _ in range(2):
                client.sendall(head(url, len(body)) + body)
                assert answers.read(len(response)) == response
        assert received == [head(server, len(body)) + body] * 2
    session = decodescope.load(path)
    assert session.body(1) == body
    assert [(one["text"], one["ttft_ms"], one["output_tokens"]) for one in requests(path)] == [
        ("Hi", None, None)
    ] * 2


def test_a_chunk_is_passed_on_at_once_and_a_hang_up_cancels(stand_in, path):
    server = stand_in(lambda body: [chunk("a"), 60.0, chunk("b")])
    body = json.dumps(user("Hi")).encode()
    with decodescope.record(server.url, path) as url:
        with connect(url) as client:
            client.sendall(head(url, len(body)) + body)
            data = b""
            while b'"a"' not in data:
                data += client.recv(4096)
        deadline = time.monotonic() + 10
        while server.open_streams and time.monotonic() < deadline:
            time.sleep(0.01)
        assert not server.open_streams
    (request,) = requests(path)
    assert (request["text"], request["finish_reason"]) == ("a", "cancelled")


def test_other_routes_pass_unrecorded(stand_in, path):
    server = stand_in(lambda body: [b"[1]"], routes={"/health": {"ok": 1}})
    with decodescope.record(server.url, path) as url:
        assert post(url, "/v1/embeddings", {"input": "a"}) == (200, b"[1]")
        assert post(url, "/health", None) == (200, b'{"ok": 1}')
    assert requests(path) == []


@pytest.mark.parametrize(
    ("script", "reason"),
    [
        ([chunk("a"), b"data: {nonsense\n\n", DONE], "unread"),
        ([400, b'{"error": {"message": "Too long"}}'], "error"),
    ],
)
def test_a_reply_that_fails_or_cannot_be_read_still_passes(stand_in, path, script, reason):
    server = stand_in(lambda body: script)
    with decodescope.record(server.url, path) as url:
        assert post(url, CHAT, user("Hi")) == post(server.url, CHAT, user("Hi"))
    assert requests(path)[0]["finish_reason"] == reason


def test_a_stream_that_is_cut_is_cut_for_the_application_too(stand_in, path):
    server = stand_in(lambda body: [chunk("a"), CUT])
    with decodescope.record(server.url, path) as url, pytest.raises(http.client.IncompleteRead):
        post(url, CHAT, user("Hi"))
    assert requests(path)[0]["finish_reason"] == "error"


def test_a_server_that_is_down_gives_an_ordinary_error(path):
    with decodescope.record(f"http://127.0.0.1:{free_port()}", path) as url:
        status, body = post(url, CHAT, user("Hi"))
    assert status == 502 and "cannot reach" in json.loads(body)["error"]["message"]
    assert decodescope.report(path)["findings"][0]["kind"] == "error"


def test_only_its_own_host_is_answered_and_only_the_server_is_reached(stand_in, path):
    server, other = stand_in(lambda body: says("a")), stand_in(lambda body: says("a"))
    with decodescope.record(server.url, path) as url:
        assert urlsplit(url).hostname == "127.0.0.1"
        for request in (
            head(url, 2, host=f"rebound.example:{urlsplit(url).port}"),
            head(url, 2, host=urlsplit(other.url).netloc),
            head(url, 2, target=other.url + CHAT),
        ):
            with connect(url) as client:
                client.sendall(request + b"{}")
                assert client.recv(12) == b"HTTP/1.1 403"
    assert not server.bodies and not other.received


@pytest.mark.parametrize(
    ("query", "headers"),
    [
        ("", {"Authorization": f"Bearer {KEY}"}),
        ("", {"x-api-key": KEY}),
        ("", {"Cookie": f"session={KEY}"}),
        (f"?key={KEY}", {}),
    ],
)
def test_a_credential_reaches_the_server_and_is_not_saved(stand_in, path, query, headers):
    server = stand_in(lambda body: [401, f'{{"error": "Wrong key {KEY}"}}'.encode()])
    with decodescope.record(server.url, path) as url:
        assert KEY.encode() in post(url, CHAT + query, user("Hi"), headers)[1]
    (sent,) = (request for request in server.received if request.body)
    assert KEY in sent.path + str(sent.headers)
    assert KEY.encode() not in path.read_bytes() and KEY not in str(decodescope.report(path))


def test_without_text_only_the_figures_are_saved(stand_in, path, cli, tmp_path):
    server = stand_in(lambda body: says("secret", " answer"))
    body = user("secret question", stop=["secret stop"], max_tokens=9)
    for name, text in (("a.h5", False), ("whole.h5", True)):
        with decodescope.record(server.url, tmp_path / name, text=text) as url:
            post(url, CHAT, body)
    assert not cli("export", "whole.h5", "--no-text", "-o", "b.h5").returncode
    for file in (path, tmp_path / "b.h5"):
        assert b"secret" not in file.read_bytes()
        (request,) = requests(file)
        assert (request["text"], request["output_tokens"], request["prompt_tokens"]) == ("", 2, 5)
        again = cli("run", "--config", file, "--server", server.url, "-o", "c.h5")
        assert "holds no text" in again.stderr


def fill_the_disk(monkeypatch):
    def refuse(*_, **__):
        raise DecodescopeError("The disk is full.")

    monkeypatch.setattr(writer, "check_room", refuse)


def lower_the_limit(monkeypatch):
    monkeypatch.setattr(recording, "MAX_SESSION_TOKENS", 1)


@pytest.mark.parametrize(("fault", "words"), [(fill_the_disk, "full"), (lower_the_limit, "limit")])
def test_a_recording_that_fails_says_so_and_the_traffic_goes_on(
    stand_in, path, monkeypatch, fault, words
):
    server = stand_in(lambda body: says("a", "b"))
    direct = post(server.url, CHAT, user("Hi"))
    with pytest.raises(DecodescopeError, match=words), decodescope.record(server.url, path) as url:
        fault(monkeypatch)
        for _ in range(4):
            assert post(url, CHAT, user("Hi")) == direct
            time.sleep(0.3)
    decodescope.load(path)


def test_a_recorder_that_is_frozen_holds_nothing_up(stand_in, path):
    server, stop = stand_in(lambda body: says("a" * 100_000)), threading.Event()

    def freeze(update):
        if not stop.is_set():
            # Far more than a pipe holds.
            statuses = [post(front.url, CHAT, user(f"{n}" * 100_000))[0] for n in range(20)]
            assert statuses == [200] * 20
            stop.set()

    with closing(proxy.Proxy(server.url, port=0)) as front:
        assert len(front.record(path, stop=stop, on_update=freeze).tables["results"]) == 20


def test_a_port_that_is_taken_is_refused(stand_in, path):
    server, other = stand_in(says), stand_in(says)
    with (
        pytest.raises(DecodescopeError, match="Cannot listen"),
        decodescope.record(server.url, path, port=urlsplit(other.url).port),
    ):
        pass
    assert not path.exists()


@pytest.mark.parametrize(
    ("names", "is_a_key"),
    [
        ("x-opencode-directory X-OpenCode-Project x-design x-bypass x-author x-tokenizer", False),
        ("x-api-key apikey api_key x-auth-token x-accesstoken x-amz-signature x-sig x-pass", True),
        ("proxy-authorization x-auth x-authcode x-password x-client-secret x-access-code", True),
        ("x-amz-credential ocp-apim-subscription-key x-functions-key x-apikey2 x-oauth", True),
    ],
)
def test_a_header_holds_a_key_by_the_words_of_its_name(names, is_a_key):
    for name in names.split():
        secrets = Address("localhost").secrets_of("", [(name.encode(), b"/home/ann/proj1")])
        assert bool(secrets.keys) == is_a_key, name


@pytest.mark.parametrize(
    "fields",
    [
        {"api_key": KEY},
        {"tools": [{"type": "mcp", "authorization": KEY}]},
        {"tools": [{"type": "mcp", "headers": {"Authorization": f"Bearer {KEY}"}}]},
        {"tools": [{"type": "mcp", "headers": {"X-Tenant": KEY}}]},
        {"mcp_servers": [{"type": "url", "authorization_token": KEY}]},
    ],
)
def test_a_credential_in_a_body_is_not_saved_even_if_it_is_repeated(stand_in, path, fields):
    server = stand_in(lambda body: [{"type": "response.completed", "response": body}])
    body = {"model": "m", "input": "Hi", "stream": True} | fields
    with decodescope.record(server.url, path) as url:
        post(url, "/v1/responses", body)
    assert server.bodies == [body] and KEY not in str([one.headers for one in server.received])
    assert b"[secret]" in decodescope.load(path).body(0) and KEY.encode() not in path.read_bytes()


def test_a_short_credential_is_hidden_and_a_schema_with_such_names_stays(stand_in, path):
    text = {"type": "string", "default": "something1234"}
    schema = {"properties": {"api_key": text, "headers": text}, "examples": [{"api_key": KEY}]}
    tool = {"type": "function", "name": "fetch", "parameters": schema}
    body = {"model": "m", "input": "pw1", "tools": [tool]}
    with decodescope.record(stand_in(lambda body: [b"{}"]).url, path) as url:
        post(url, "/v1/responses", body | {"api_key": "pw1"})
    assert decodescope.load(path).body_fields(0) == body | {"api_key": "[secret]"}
