"""Finds where a model's reasoning ends, and its answer begins."""

from decodescope.backends.server.dialects.chunk import Chunk

_OPENING, _CLOSING = b"<think>", b"</think>"


class Reasoning:
    """A server sends it in a field of its own, or leaves it in the text between two tags."""

    def __init__(self) -> None:
        # Of the output's text, in bytes.
        self.length = 0
        # When the first token of the answer arrived.
        self.ended_ms: float | None = None
        self._is_between_tags = False
        # Text that may yet turn out to be a tag, or blanks before the answer.
        self._undecided = b""

    def watch(self, chunk: Chunk, time_ms: float) -> None:
        self.length += len(chunk.reasoning.encode())
        text = self._undecided + chunk.text.encode()
        if self._is_between_tags or text.lstrip().startswith(_OPENING):
            _, closing, answer = text.partition(_CLOSING)
            counted = len(self._undecided) if self._is_between_tags else 0
            self.length += len(text) - len(answer) - counted
            self._is_between_tags = not closing
            text = answer if closing else text[-len(_CLOSING) :]
        if self._is_between_tags or _OPENING.startswith(text.lstrip()):
            self._undecided = text
        else:
            self.ended_ms = time_ms
