"""Cuts a response's bytes into events: server-sent ones, as HTML defines them, or lines of JSON.

The libraries for this pull from a reader of their own, whereas our bytes come with their times.
"""

from codecs import BOM_UTF8
from typing import TypeAlias

import msgspec

from decodescope.protocols.chunk import MalformedError

MESSAGE, ERROR = b"message", b"error"
_MAX_EVENT_BYTES = 8_000_000
_MAX_STRAY_BYTES = 65_536
# A comment has an empty field name.
_UNUSED_FIELDS = (b"", b"id", b"retry")
# Its name and its data.
StreamEvent: TypeAlias = tuple[bytes, bytes]


class EventReader:
    def __init__(self) -> None:
        # The lines that belong to no event, such as those of a proxy's error page.
        self.stray = bytearray()
        self._line = bytearray()
        self._name, self._data = b"", list[bytes]()
        self._event_bytes = 0
        self._is_first_line = True
        self._follows_a_return = False

    def feed(self, data: bytes) -> list[StreamEvent]:
        """The events that these bytes complete."""
        self._event_bytes += len(data)
        events = []
        for line in self._whole_lines(data):
            if line.startswith(b"data: "):
                if self._data:
                    events += self._if_whole()
                self._data.append(line[6:])
            elif event := self._read_line(line) if line else self._dispatch():
                events.append(event)
        if self._event_bytes > _MAX_EVENT_BYTES:
            raise MalformedError("The server sent an event that does not end.")
        return events + self._if_whole() if self._data else events

    def _if_whole(self) -> list[StreamEvent]:
        """Some servers leave out the blank line, so a line that is whole JSON is not held back."""
        try:
            msgspec.json.decode(self._data[0], type=dict[str, msgspec.Raw])
        except (ValueError, RecursionError):
            if self._data[0] != b"[DONE]":
                return []
        return list(filter(None, [self._dispatch()]))

    def finish(self) -> list[StreamEvent]:
        """A last event may lack its blank line. One that was cut inside its JSON is dropped."""
        is_cut = self._line.startswith((b"data:", b"{")) and self._line[-1] not in b"}]"
        return [] if is_cut else self.feed(b"\n\n\n")

    def _whole_lines(self, data: bytes) -> list[bytes]:
        # A line ends in CR, LF or both, and the two may arrive apart.
        if self._follows_a_return:
            data = data.removeprefix(b"\n")
        self._follows_a_return = data.endswith(b"\r")
        if b"\r" in data:
            data = data.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
        *lines, rest = data.split(b"\n")
        if lines and (self._line or self._is_first_line):
            lines[0] = bytes(self._line) + lines[0]
            if self._is_first_line:
                lines[0] = lines[0].removeprefix(BOM_UTF8)
            self._line, self._is_first_line = bytearray(), False
        self._line += rest
        return lines

    def _read_line(self, line: bytes) -> StreamEvent | None:
        if line.startswith(b"{") and line.rstrip().endswith(b"}"):
            self._event_bytes = 0
            return MESSAGE, line
        field, _, value = line.partition(b":")
        value = value.removeprefix(b" ")
        if field == b"data":
            self._data.append(value)
        elif field == b"event":
            self._name = value
        elif field == ERROR:
            # Older builds of llama-server report an error so.
            return ERROR, value
        elif field not in _UNUSED_FIELDS and len(self.stray) < _MAX_STRAY_BYTES:
            self.stray += line + b"\n"
        return None

    def _dispatch(self) -> StreamEvent | None:
        name, data = self._name or MESSAGE, b"\n".join(self._data)
        self._name, self._data, self._event_bytes = b"", [], 0
        return (name, data) if data.strip() or name == ERROR else None


class WholeReader(EventReader):
    """For a reply that was not asked for as a stream, whose JSON may span many lines."""

    def __init__(self) -> None:
        super().__init__()
        self._body = bytearray()

    def feed(self, data: bytes) -> list[StreamEvent]:
        self._body += data
        if len(self._body) > _MAX_EVENT_BYTES:
            raise MalformedError("The server sent a reply that does not end.")
        return []

    def finish(self) -> list[StreamEvent]:
        body = bytes(self._body).removeprefix(BOM_UTF8).strip()
        return [(MESSAGE, body)] if body else []
