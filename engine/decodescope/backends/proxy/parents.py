"""Finds the turn that a request goes on from, among conversations that interleave."""

import json
from collections import defaultdict, deque
from collections.abc import Iterable
from dataclasses import dataclass

from decodescope.spec.groups.prompts import Prompt, Turn

_REMEMBERED = 5000
# So much of an answer tells it from others, and a shorter one may recur by chance.
_ANSWER_LENGTH, _DISTINCT_LENGTH = 200, 30
# So many messages before an answer are compared, and so many raw prompts are searched.
_COMPARED, _RAW_SEARCHED = 16, 64


@dataclass(eq=False)
class _Earlier:
    number: int
    system: int
    # Of its last messages, the latest first.
    messages: list[int]
    # Of a prompt that is raw text.
    tail: str
    answer: str = ""
    reply_id: str | None = None
    is_continued: bool = False


class Parents:
    """A turn repeats the last message of the one before, or its answer, and usually both.

    The system message counts only between equals, and the start of the history not at all, since
    applications change the first and trim the second.
    """

    def __init__(self) -> None:
        self._open: dict[int, _Earlier] = {}
        self._recent: deque[_Earlier] = deque()
        self._raw: deque[_Earlier] = deque(maxlen=_RAW_SEARCHED)
        # By the hash of its last message, by its answer, and by its reply's id.
        self._index: dict[object, list[_Earlier]] = defaultdict(list)

    def parent_of(self, number: int, prompt: Prompt, previous_id: object = None) -> int | None:
        system = hash(tuple(turn.content for turn in prompt.messages if _is_system(turn)))
        turns = [turn for turn in prompt.messages if not _is_system(turn)]
        named = self._index.get(("id", previous_id)) if isinstance(previous_id, str) else None
        parent = named[-1] if named else self._before(turns, system) or self._before_raw(prompt)
        latest = [_mark(turn) for turn in turns[: -_COMPARED - 1 : -1]]
        self._open[number] = _Earlier(number, system, latest, (prompt.text or "")[-_ANSWER_LENGTH:])
        if parent:
            parent.is_continued = True
        return parent.number if parent else None

    def answered(self, number: int, answer: str, reply_id: str | None) -> None:
        """A tool's call stands in the answer as its name and its arguments."""
        earlier = self._open.pop(number)
        earlier.answer, earlier.reply_id = _plain(answer), reply_id
        if earlier.tail and earlier.answer:
            self._raw.append(earlier)
        self._recent.append(earlier)
        for key in _keys(earlier):
            self._index[key].append(earlier)
        if len(self._recent) > _REMEMBERED:
            for key in _keys(oldest := self._recent.popleft()):
                self._index[key].remove(oldest)
                if not self._index[key]:
                    del self._index[key]

    def _before(self, turns: list[Turn], system: int) -> _Earlier | None:
        """The one that gave the latest answer in these turns that was recorded at all."""
        for at in reversed(range(len(turns))):
            if turns[at].role != "assistant":
                continue
            answer = _plain(_as_answered(turns[at]))
            history = [_mark(turn) for turn in reversed(turns[max(0, at - _COMPARED) : at])]
            candidates: list[_Earlier] = [
                *self._index.get(("answer", answer), ())[-_RAW_SEARCHED:],
                *self._index.get(("message", history[0] if history else None), ())[-_RAW_SEARCHED:],
            ]
            fits = {one: _fit(one, history, turns[at], answer, system) for one in candidates}
            if any(fits.values()):
                return max(fits, key=lambda one: fits[one])
        return None

    def _before_raw(self, prompt: Prompt) -> _Earlier | None:
        text = _plain(prompt.text, None) if prompt.text and self._raw else ""
        ends = {
            one: text.rfind(_plain(one.tail) + one.answer[:_DISTINCT_LENGTH]) for one in self._raw
        }
        return max(
            (one for one in reversed(ends) if ends[one] >= 0), key=ends.__getitem__, default=None
        )


def _fit(
    earlier: _Earlier, history: list[int], turn: Turn, answer: str, system: int
) -> tuple[int, ...]:
    """Larger for a likelier parent, and empty for one that cannot be it."""
    same = [ours == theirs for ours, theirs in zip(history, earlier.messages, strict=False)]
    shared = same.index(False) if False in same else len(same)
    has_its_answer = bool(answer) and answer == earlier.answer
    # A model may well answer as the example in its prompt does.
    has_its_answer &= shared > 0 or _mark(turn) not in earlier.messages
    has_its_system = system == earlier.system
    # Alone, each sign could be chance: many chats open with "Hi", and many answers are "OK".
    is_sure = (
        has_its_answer and (shared > 0 or not history or len(answer) >= _DISTINCT_LENGTH)
    ) or (shared > 0 and all(same) and bool(earlier.answer) and (has_its_system or shared > 1))
    signs = (has_its_answer, shared, has_its_system, not earlier.is_continued, earlier.number)
    return signs if is_sure else ()


def _keys(earlier: _Earlier) -> Iterable[object]:
    last = earlier.messages[0] if earlier.messages else None
    named = {"message": last, "answer": earlier.answer, "id": earlier.reply_id}
    return [(kind, value) for kind, value in named.items() if value]


def _is_system(turn: Turn) -> bool:
    return turn.role in ("system", "developer")


def _mark(turn: Turn) -> int:
    return hash((turn.role, _as_answered(turn)))


def _as_answered(turn: Turn) -> str:
    calls = (call["function"] for call in turn.tool_calls)
    return turn.content + "".join(
        call["name"] + json.dumps(call["arguments"], ensure_ascii=False) for call in calls
    )


def _plain(text: str, length: int | None = _ANSWER_LENGTH) -> str:
    """Applications strip an answer, and write a call's arguments anew."""
    return "".join(text[: length and 4 * length].split())[:length]
