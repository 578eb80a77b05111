"""A server on loopback whose answers are scripted, and which records what it was sent.

A script is a list. An int is the status, a float a wait in seconds, a dict an event, and bytes are
sent as they are.
"""

import asyncio
import json
import sys
import threading
import time
from contextlib import nullcontext, suppress
from typing import NamedTuple

DONE = b"data: [DONE]\n\n"
# Ends the connection in the middle of a chunk.
CUT = object()


class Received(NamedTuple):
    path: str
    headers: dict
    body: dict | None
    time: float


def chunk(text=None, finish=None, count=None, **delta):
    event = {"choices": [{"delta": {"content": text} | delta, "finish_reason": finish}]}
    return event | (usage(count, choices=event["choices"]) if count is not None else {})


def usage(count, prompt=5, cached=None, choices=()):
    details = {} if cached is None else {"prompt_tokens_details": {"cached_tokens": cached}}
    counts = {"prompt_tokens": prompt, "completion_tokens": count} | details
    return {"choices": list(choices), "usage": counts}


def says(*pieces, finish="stop"):
    return [*map(chunk, pieces), chunk(finish=finish), usage(len(pieces)), DONE]


def paced(ttft, tpot):
    """Writes to the token limit, with these delays in seconds."""

    def answer(body):
        count = body.get("max_tokens") or body["max_completion_tokens"]
        token = f"data: {json.dumps(_ENVELOPE | chunk(' word'))}\n\n".encode()
        ending = [_ENVELOPE | chunk(finish="length"), _ENVELOPE | usage(count), DONE]
        return [float(ttft), token, *[float(tpot), token] * (count - 1), *ending]

    return answer


_ENVELOPE = {"id": "chatcmpl-1", "object": "chat.completion.chunk", "created": 1, "model": "m"}


class StandIn:
    def __init__(self, answer, owner="someone", models=("m",), routes=None, slots=None, port=0):
        """`answer` takes a POST's body. `routes` are GET's answers by path, or what gives them."""
        listing = {"data": [{"id": name, "owned_by": owner} for name in models]}
        self._answer, self._routes = answer, {"/v1/models": listing} | (routes or {})
        self._slots = asyncio.Semaphore(slots) if slots else nullcontext()
        self.received, self.open_streams = [], 0
        # For each answer: the seconds from its request to its first wait's end, and to its last's.
        self.waited = []
        self._loop = asyncio.new_event_loop()
        start = asyncio.start_server(self._serve, "127.0.0.1", port, backlog=4096)
        self._server = self._loop.run_until_complete(start)
        self.url = f"http://127.0.0.1:{self._server.sockets[0].getsockname()[1]}"
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()

    @property
    def bodies(self):
        return [request.body for request in self.received if request.body is not None]

    def close(self):
        async def end():
            self._server.close()
            tasks = asyncio.all_tasks() - {asyncio.current_task()}
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)

        asyncio.run_coroutine_threadsafe(end(), self._loop).result()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    async def _serve(self, reader, writer):
        with suppress(OSError, asyncio.IncompleteReadError, asyncio.CancelledError):
            first, *lines = (await reader.readuntil(b"\r\n\r\n")).decode().strip().split("\r\n")
            began = time.perf_counter()
            headers = {name.lower(): value for name, value in (one.split(": ", 1) for one in lines)}
            data = await reader.readexactly(int(headers.get("content-length", 0)))
            request = Received(first.split()[1], headers, json.loads(data or "null"), began)
            self.received.append(request)
            if request.body is None:
                await self._play(self._page(request.path), writer, began)
            else:
                await self._stream(request, reader, writer)
        writer.close()

    def _page(self, path):
        page = self._routes.get(path.partition("?")[0], [404, b"Not here"])
        page = page() if callable(page) else page
        if isinstance(page, list):
            return page
        return [page.encode() if isinstance(page, str) else json.dumps(page).encode()]

    async def _stream(self, request, reader, writer):
        # As a real server does, it gives up when its client has gone.
        own, hang_up = asyncio.current_task(), asyncio.create_task(reader.read())
        hang_up.add_done_callback(lambda done: done.cancelled() or (done.exception(), own.cancel()))
        self.open_streams += 1
        try:
            async with self._slots:
                await self._play(self._answer(request.body), writer, request.time)
        finally:
            self.open_streams -= 1
            hang_up.cancel()

    async def _play(self, script, writer, began):
        steps, due, waited = iter(script), time.perf_counter(), []
        first = next(steps)
        kind = "text/event-stream" if not isinstance(first, int | bytes) else "application/json"
        writer.write(
            f"HTTP/1.1 {first if isinstance(first, int) else 200} X\r\nContent-Type: {kind}\r\n"
            f"Location: {self._routes.get('location', '/')}\r\n"
            f"Content-Encoding: {self._routes.get('encoding', 'identity')}\r\n"
            "Transfer-Encoding: chunked\r\nConnection: close\r\n\r\n".encode()
        )
        for part in ([first], steps):
            for step in part:
                if step is CUT:
                    writer.write(b"ff\r\ndata: {")
                    return
                if isinstance(step, float):
                    due += step
                    await asyncio.sleep(due - time.perf_counter())
                    waited.append(time.perf_counter() - began)
                elif not isinstance(step, int):
                    data = (
                        step
                        if isinstance(step, bytes)
                        else f"data: {json.dumps(step)}\n\n".encode()
                    )
                    writer.write(b"%x\r\n%s\r\n" % (len(data), data))
                    await writer.drain()
        writer.write(b"0\r\n\r\n")
        self.waited += [(waited[0], waited[-1])] if waited else []


if __name__ == "__main__":
    # For the benchmark, which must not share a GIL with it: TTFT and TPOT in seconds, and slots.
    def take_log():
        log = {
            "waited": server.waited[:],
            "posted": [one.time for one in server.received if one.body],
        }
        server.waited.clear()
        server.received.clear()
        return log

    ttft, tpot, slots = map(float, sys.argv[1:])
    server = StandIn(paced(ttft, tpot), routes={"/log": take_log, "/health": {}}, slots=int(slots))
    print(server.url, flush=True)
    sys.stdin.read()
