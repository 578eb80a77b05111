"""What recording an application costs it, beside mitmproxy and kvprof if they are on PATH."""

import http.client
import json
import shutil
import socket
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager, suppress

import numpy as np
import psutil

from applications import post, user
from benchmarks.common import SCRATCH, Row
from benchmarks.server import OURS, stand_in
from real_servers import ask, free_port

CHAT = "/v1/chat/completions"
_COMMANDS = {
    "decodescope": f"{OURS} record --server {{url}} --port {{port}} -o {{port}}.h5",
    "mitmdump": "mitmdump -q --mode reverse:{url} --listen-host 127.0.0.1 -p {port} "
    "--set stream_large_bodies=1 --set confdir=. -w {port}.flows",
    "kvprof": "kvprof tap --upstream {url} --listen 127.0.0.1:{port} --trace-dir kvprof --quiet",
}


@contextmanager
def _in_front(name, url):
    port, quiet = free_port(), subprocess.DEVNULL
    command = _COMMANDS[name].format(url=url, port=port).split()
    with psutil.Popen(command, cwd=SCRATCH, stdout=quiet, stderr=quiet) as process:
        try:
            while process.poll() is None:
                with suppress(OSError), socket.create_connection(("127.0.0.1", port)):
                    break
                time.sleep(0.1)
            yield f"http://127.0.0.1:{port}", process
        finally:
            process.kill()


def _first_byte_ms(url, data):
    with closing(http.client.HTTPConnection(url.removeprefix("http://"))) as connection:
        connection.connect()
        # As an SDK keeps its connection, the clock starts once there is one.
        time.sleep(0.002)
        began = time.perf_counter()
        connection.request("POST", CHAT, data, {"Content-Type": "application/json"})
        (response := connection.getresponse()).read(1)
        taken = time.perf_counter() - began
        response.read()
    # Whatever a proxy does afterwards must not fall on the next one's turn.
    time.sleep(0.06)
    return 1000 * taken


def _added_ms(names):
    data = json.dumps(user("word " * 40_000, max_tokens=1)).encode()
    with stand_in(0, 0) as url, ExitStack() as proxies:
        urls = [url, *(proxies.enter_context(_in_front(name, url))[0] for name in names)]
        times = np.array([[_first_byte_ms(each, data) for each in urls] for _ in range(120)])[20:]
    return np.median(times[:, 1:] - times[:, :1], axis=0)


def _cpu_seconds(process):
    """Of the command's own process, and of those that it has started."""
    return np.array(
        [sum(sum(one.cpu_times()[:2]) for one in part) for part in ([process], process.children())]
    )


def _chunk_cpu_us(name):
    with stand_in(0.01, 0.01) as url, _in_front(name, url) as (front, process):
        post(front, CHAT, user("Hi", max_tokens=1))
        time.sleep(1)
        before = _cpu_seconds(process)
        with ThreadPoolExecutor(32) as pool:
            list(pool.map(lambda _: post(front, CHAT, user("Hi", max_tokens=2000)), range(32)))
        time.sleep(1)
        return (_cpu_seconds(process) - before) / (32 * 2000) * 1e6


def _growth_mb():
    with stand_in(0, 0) as url, _in_front("decodescope", url) as (front, process):
        sizes = []
        for part in range(10):
            for number in range(10_000):
                post(front, CHAT, user(f"Question {part} {number}. " * 10, max_tokens=8))
            ask(f"{url}/log")
            time.sleep(1)
            sizes.append(sum(one.memory_info().rss for one in (process, *process.children())) / 1e6)
        return sizes[1], sizes[-1]


def rows(device):
    peers = [name for name in list(_COMMANDS)[1:] if shutil.which(name)]
    added, *theirs = _added_ms(["decodescope", *peers])
    yield Row("Added to the first byte of a 200 kB request", "", f"{added:.2f} ms", None)
    for name, other in zip(peers, theirs, strict=True):
        measured = f"{added / other:.2f}× of {other:.2f} ms"
        yield Row(f"… against {name}", "at most 0.5×", measured, bool(added <= other / 2))
    reading, passing = _chunk_cpu_us("decodescope")
    measured = f"{passing:.1f} µs to pass it on, and {reading:.1f} µs to read and save it"
    yield Row("CPU for a chunk, with 32 streams", "", measured, None)
    for name in peers:
        other, ours = _chunk_cpu_us(name).sum(), passing + reading
        measured = f"{ours / other:.2f}× of {other:.1f} µs; {passing / other:.2f}× to pass it on"
        yield Row(f"… against {name}", "at most 0.5×", measured, bool(ours <= other / 2))
    early, late = _growth_mb()
    measured = f"{early:.0f} MB and {late:.0f} MB"
    yield Row("Memory after 20,000 and 100,000 requests", "flat", measured, late <= 1.2 * early)
