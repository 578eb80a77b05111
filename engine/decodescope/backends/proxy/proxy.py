"""The back end that stands between an application and its server."""

import subprocess
import time
from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from pathlib import Path
from threading import Event
from typing import TypeVar

from decodescope.backends.backend import Backend, Begin, Record
from decodescope.backends.proxy.addresses import LOOPBACK, USUAL_PORT
from decodescope.backends.proxy.look_ups import LookUps
from decodescope.backends.proxy.messages import Finish, Listen, Listening, Overheard, Upstream
from decodescope.backends.proxy.traffic import Traffic
from decodescope.backends.server.dialects.dialect import Dialect, ListedModel
from decodescope.backends.server.link.address import Address
from decodescope.backends.server.link.helper import end_helper, start_helper, tell
from decodescope.backends.server.link.messages import receive
from decodescope.backends.server.server import describe_run
from decodescope.errors import DecodescopeError, first_line
from decodescope.formatting import counted
from decodescope.session.info import Outcome, Progress, RunInfo
from decodescope.session.session import Session
from decodescope.session.without_text import PLACEHOLDER_ROWS, info_without_text
from decodescope.spec.declaration import SERVER_BACKEND
from decodescope.spec.recorded import RECORDING_SPEC, WITH_OWN_GRAMMARS
from decodescope.spec.run_spec import RunSpec

_PROGRESS_SECONDS = 0.5
M = TypeVar("M")


class Proxy(Backend):
    """Passes an application's requests on unchanged, and records them.

    1. `listen` starts the relay, a process of its own that alone touches the traffic.
    2. `record` turns the relay's log into a session, through `Traffic`.
    3. If that fails, the relay goes on until the stop, so that the application never notices.
    """

    name = SERVER_BACKEND

    def __init__(
        self,
        server: str,
        host: str = LOOPBACK,
        port: int | None = None,
        keeps_text: bool = True,
    ) -> None:
        """With no port, it takes the usual one, or else any that is free."""
        self._server, self.address = server, Address(server)
        self._host, self._port, self._keeps_text = host, port, keeps_text
        self._relay: subprocess.Popen[bytes] | None = None
        self._has_ended = False
        # Where the application is to send its requests, once it is listening.
        self.url = ""
        self.request_count = 0

    def listen(self) -> None:
        address, endpoint = self.address, self.address.endpoint
        ports = [USUAL_PORT, 0] if self._port is None else [self._port]
        if endpoint.host in ("localhost", LOOPBACK, "0.0.0.0", "::1", self._host):
            if endpoint.port == self._port:
                raise DecodescopeError(f"Port {self._port} is the server's own. Choose another.")
            ports = [port for port in ports if port != endpoint.port]
        upstream = Upstream(
            endpoint,
            address.host,
            address.root,
            address.api,
            address.query,
            address.basic_authorization,
        )
        self._relay = start_helper(f"{__package__}.relay")
        tell(self._relay, Listen(self._host, ports, upstream))
        if (answer := self._receive(Listening)).problem:
            raise DecodescopeError(
                f"Cannot listen on {self._host}, port {ports[0]}: {answer.problem}. Choose another."
            )
        host = {"0.0.0.0": LOOPBACK, "::": "::1"}.get(self._host, self._host)
        self.url = (
            f"http://[{host}]:{answer.port}" if ":" in host else f"http://{host}:{answer.port}"
        )

    def close(self) -> None:
        if relay := self._relay:
            self._relay = None
            end_helper(relay)

    def record(
        self,
        path: Path,
        *,
        overwrite: bool = False,
        stop: Event,
        on_update: Callable[[Progress | Session], None] = lambda update: None,
    ) -> Session:
        """Until `stop`. The application may start once `on_update` has had the first session."""
        if not self._relay:
            self.listen()
        session = self.run(
            RECORDING_SPEC, path, overwrite=overwrite, stop=stop, on_update=on_update
        )
        assert session
        if not self._has_ended:
            problem = session.outcome.message
            on_update(Progress(text=f"The recording has ended, and requests still pass. {problem}"))
            for _ in self._batches(stop):
                pass
        return session

    def records(self, spec: RunSpec, stop: Event) -> Generator[Record]:
        with closing(LookUps(self._server)) as look_ups:
            traffic = Traffic(self.address, look_ups, self._keeps_text)
            info = self._info(traffic, Dialect(self.address, ListedModel(""), spec))
            pieces = traffic.recorder.pieces.new_rows()
            yield Begin(info, pieces if self._keeps_text else PLACEHOLDER_ROWS)
            try:
                yield from self._follow(traffic, look_ups, info, stop)
            except DecodescopeError:
                raise
            except Exception as error:
                raise DecodescopeError(
                    f"The recording failed with {type(error).__name__}: "
                    f"{self.address.redactor.in_message(first_line(error))}"
                ) from error

    def _follow(
        self, traffic: Traffic, look_ups: LookUps, info: RunInfo, stop: Event
    ) -> Generator[Record]:
        known, said, next_progress, dropped, others = None, "", 0.0, 0, 0
        for batch in self._batches(stop):
            found, dropped, others = traffic.rows(batch), batch.dropped, batch.others
            self.request_count = traffic.count
            if traffic.count:
                dialect = look_ups.dialect_for(traffic.model or "") if batch.events else None
                facts = dialect and (traffic.model, traffic.has_grammar, dialect.kind)
                if dialect and facts != known:
                    known, later = facts, self._info(traffic, dialect)
                    yield later.model_copy(update={"started": info.started})
            yield from filter(None, found)
            yield None
            text = self._describe(traffic, batch)
            if text != said and time.monotonic() >= next_progress:
                said, next_progress = text, time.monotonic() + _PROGRESS_SECONDS
                yield Progress(text=text)
        look_ups.finish()
        yield from traffic.renderings()
        message = _losses(traffic.unread, dropped)
        if not traffic.count and (others := others + traffic.others):
            message = (
                f"{counted(others, 'request')} passed, and none of them asked for a generation."
            )
        yield Outcome(status="finished", message=message)

    def _batches(self, stop: Event) -> Iterator[Overheard]:
        assert self._relay
        is_told = False
        while not self._has_ended:
            if stop.is_set() and not is_told:
                is_told = True
                tell(self._relay, Finish())
            batch = self._receive(Overheard)
            self._has_ended = batch.is_last
            yield batch

    def _receive(self, kind: type[M]) -> M:
        assert self._relay and self._relay.stdout
        try:
            message: M = receive(self._relay.stdout, kind)
        except EOFError:
            self._has_ended = True
            raise DecodescopeError("The process that passes the requests on died.") from None
        return message

    def _info(self, traffic: Traffic, dialect: Dialect) -> RunInfo:
        spec = WITH_OWN_GRAMMARS if traffic.has_grammar else RECORDING_SPEC
        model = traffic.model or dialect.model.id or RECORDING_SPEC.model
        spec = spec.model_copy(update={"model": model})
        if dialect.kind == "llama.cpp" and model not in dialect.names_of(dialect.model):
            dialect.info = dialect.info.model_copy(update={"only_model": dialect.model.id})
        info = describe_run(spec, dialect, counts_tokens=False)
        info = info.model_copy(update={"recorded_at": self.url})
        return info if self._keeps_text else info_without_text(info)

    def _describe(self, traffic: Traffic, batch: Overheard) -> str:
        if traffic.count:
            under_way = f", {traffic.under_way:,} under way" if traffic.under_way else ""
            text = f"{counted(traffic.count, 'request')} recorded{under_way}"
            return ". ".join(
                filter(None, [text, _losses(traffic.unread, batch.dropped).rstrip(".")])
            )
        if others := batch.others + traffic.others:
            return (
                f"The application has sent {counted(others, 'request')}, and none with a prompt yet"
            )
        return f"Waiting for the application's first request at {self.url}"


def _losses(unread: int, dropped: int) -> str:
    losses = {
        f"{counted(unread, 'response')} passed, but could not be read.": unread,
        f"{counted(dropped, 'request')} passed unrecorded, as the recorder lagged.": dropped,
    }
    return " ".join(text for text, count in losses.items() if count)
