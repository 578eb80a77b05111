"""Conversations that are played turn by turn, on the model's own answers."""

from collections.abc import Iterator, Sequence
from itertools import accumulate, pairwise

from decodescope.errors import DecodescopeError
from decodescope.spec.groups.prompts import MAX_PROMPTS, Prompt


def with_turns(prompts: Sequence[Prompt], turns: str) -> tuple[Prompt, ...]:
    """One prompt for each request that the setting `turns` makes of these."""
    if turns == "one":
        return tuple(prompt for prompt in prompts if not prompt.follows)
    if turns == "all":
        prompts = [turn for prompt in prompts for turn in _turns_of(prompt)]
        if len(prompts) > MAX_PROMPTS:
            raise DecodescopeError(
                f"The conversations have over {MAX_PROMPTS:,} turns. Keep fewer, with --requests."
            )
    for number, (before, prompt) in enumerate(pairwise([None, *prompts])):
        if not prompt or not prompt.follows:
            continue
        # A prompt whose tokens are forced holds the earlier answers already.
        if not before or not (prompt.forced or (_is_a_chat(before) and prompt.messages)):
            raise DecodescopeError(
                f"{prompt.title(number)} follows another, so it needs messages, and a chat "
                "before it."
            )
    return tuple(accumulate(prompts, _at_the_time_of))


def _at_the_time_of(before: Prompt, prompt: Prompt) -> Prompt:
    """A later turn has its first turn's timestamp, so that sorting by time keeps them together."""
    if not prompt.follows or prompt.timestamp_ms == before.timestamp_ms:
        return prompt
    return prompt.model_copy(update={"timestamp_ms": before.timestamp_ms})


def _is_a_chat(prompt: Prompt) -> bool:
    is_raw = prompt.templated or prompt.settings.get("raw") or prompt.answer_start
    return not is_raw and bool(prompt.messages or prompt.text)


def _turns_of(prompt: Prompt) -> Iterator[Prompt]:
    """Each answer in it becomes the reference of the turn before it.

    A conversation with tools stays whole, since its results fit only the calls that it records.
    """
    messages, start = prompt.messages, 0
    if prompt.answer_start or any(turn.tool_calls or turn.role == "tool" for turn in messages):
        yield prompt
        return
    for index, (before, turn) in enumerate(pairwise(messages), 1):
        is_last = all(later.role != "user" for later in messages[index:])
        if (before.role, turn.role) == ("user", "assistant") and not is_last:
            answer = {"reference": turn.content, "reference_length": None}
            yield _part(prompt, start, index).model_copy(update=answer)
            start = next(at for at in range(index, len(messages)) if messages[at].role != turn.role)
    yield _part(prompt, start, len(messages))


def _part(prompt: Prompt, start: int, end: int) -> Prompt:
    follows = prompt.follows or start > 0
    return prompt.model_copy(update={"messages": prompt.messages[start:end], "follows": follows})
