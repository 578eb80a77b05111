"""From what the user gave, in whichever way, to a spec in which every setting has an effect."""

from collections.abc import Collection, Iterator, Mapping
from itertools import cycle, islice
from pathlib import Path
from typing import Any

from decodescope.errors import DecodescopeError
from decodescope.formatting import excerpt, listed
from decodescope.grammar.sources.reading import plain_grammar, read_grammar
from decodescope.grammar.tools import AUTO, REQUIRED, read_tools, tool_names
from decodescope.sampling.samplers import OURS
from decodescope.spec.declaration import Changes, Requires, validated
from decodescope.spec.groups.model import is_url
from decodescope.spec.groups.prompts import MAX_PROMPTS, NO_SINGLE_PROMPT, Prompt
from decodescope.spec.own_settings import AUTO_KEYS, OWN_KEYS, checked_own, with_own, without_own
from decodescope.spec.prompt_sets.reading import read_prompts
from decodescope.spec.run_spec import MAX_TOKENS, RunSpec
from decodescope.spec.settings import (
    FIELDS,
    GROUPS,
    SETTINGS,
    Declared,
    flattened,
    is_set,
    nested,
    value_of,
    with_values,
)
from decodescope.spec.stage_checks import check_stages
from decodescope.spec.turns import with_turns
from decodescope.stacks.tensorrt import with_speculation

# For each group that a run can be without: the key that makes it, and how a user gives that.
_OPTIONAL_GROUPS = {
    "grammar": ("text", "a grammar. Add --grammar FILE"),
    "speculation": ("draft", "a drafter. Add --draft"),
}


def make_spec(settings: Mapping[str, Any], changes: Changes | None = None) -> RunSpec:
    """`changes` are the options that override a run file's `settings`. The user gave both."""
    return _resolve(settings, changes or {}, inherited=False)


def changed(spec: RunSpec, changes: Changes) -> RunSpec:
    """Another run like an earlier one. Of that one's settings, those that lose their effect go."""
    if any(changes.get(key) for key in ("concurrency", "rate", "replay")):
        changes = {"batch_size": None} | changes
    if spec.turns not in ("auto", changes.get("turns", spec.turns)) and "prompts" not in changes:
        raise DecodescopeError(
            f"The earlier run's prompts were made with turns {spec.turns}. To change that, give "
            "their file again."
        )
    return _resolve(dict(spec), changes, inherited=True)


def without_idle_settings(spec: RunSpec) -> RunSpec:
    while idle := next(_idle_settings(spec), None):
        spec = with_values(spec, {idle[0]: FIELDS[idle[0]].default})
    return spec


def _resolve(settings: Mapping[str, Any], changes: Changes, inherited: bool) -> RunSpec:
    flat = _merged(with_speculation(dict(settings)), changes)
    _read_files(flat)
    flat["left_to_stack"] = _left_to_stack(flat, changes, inherited)
    if flat.get("prompts"):
        # To run again with another value, or with no grammar, is meant for every request.
        overruled = {key for key in changes if key in OWN_KEYS} if inherited else set()
        if "grammar" in changes and (inherited or _means_none(changes["grammar"])):
            overruled.add("grammar")
        flat["prompts"] = _checked_prompts(
            flat["prompts"], () if "prompts" in changes and inherited else overruled
        )
    spec = validated(RunSpec, _in_groups(_with_plain_grammar(flat)))
    if spec.prompts:
        spec = with_values(spec, {"prompts": with_turns(spec.prompts, spec.turns)})
    _check_together(spec)
    check_stages(spec)
    if "prompt" not in flat and not spec.prompts and not spec.is_infill:
        raise DecodescopeError("No prompt was given. Set one and run again.")
    if spec.requests:
        _check_laps(spec.requests, spec)
        prompts = tuple(islice(cycle(spec.distinct_prompts), spec.requests))
        spec = with_values(spec, NO_SINGLE_PROMPT | {"prompts": prompts, "requests": None})
    if spec.replay:
        _check_timestamps(spec.prompts)
        in_order = sorted(spec.prompts, key=lambda prompt: prompt.timestamp_ms or 0)
        spec = with_values(spec, {"prompts": tuple(in_order)})
    for key, requirement in _idle_settings(spec):
        is_changed = any(key in (other, other.partition(".")[0]) for other in changes)
        if is_changed or not (inherited or requirement.switch in changes):
            raise DecodescopeError(f"The setting {key} {requirement.refusal}")
    spec = without_idle_settings(spec)
    _check_tool_choices(spec)
    return spec


def _check_laps(requests: int, spec: RunSpec) -> None:
    """A second lap would be sent at the same moments as the first."""
    prompts = spec.distinct_prompts
    is_replayed = spec.replay and all(prompt.timestamp_ms is not None for prompt in prompts)
    if is_replayed and requests > len(prompts):
        raise DecodescopeError(
            f"A replay sends each request once, and {requests:,} is more than the {len(prompts):,} "
            "that it has. Ask for fewer, or give a concurrency in place of the replay."
        )


def _check_timestamps(prompts: tuple[Prompt, ...]) -> None:
    if prompts and (problem := prompts[0].timestamp_problem):
        untimed = next((prompt for prompt in prompts if prompt.timestamp_ms is None), None)
        where = f", from {untimed.place} on" if untimed and untimed is not prompts[0] else ""
        raise DecodescopeError(f"The file's timestamps cannot be replayed{where}. {problem}")


def _left_to_stack(flat: Changes, changes: Changes, inherited: bool) -> list[str]:
    defaults = {key: SETTINGS[key].default for key in AUTO_KEYS if key not in changes}
    untouched = [key for key, default in defaults.items() if flat.get(key, default) == default]
    if left := flat.get("left_to_stack"):
        # A stack has written its own values there. Without one, a value is the user's.
        return [key for key in (defaults if flat.get("like") else untouched) if key in left]
    if not inherited:
        return [key for key in AUTO_KEYS if key not in flat]
    # An earlier run may not say which of its values the user gave.
    return untouched if flat.get("like") and "like" in changes else []


def _read_files(flat: Changes) -> None:
    if isinstance(file := flat.get("prompts"), Path):
        column = flat.pop("prompt_column", None)
        # A short run of a large file need not hold the rest.
        keep = validated(RunSpec, {"requests": flat.get("requests")}).requests or MAX_PROMPTS
        flat["prompts"] = read_prompts(file, None if column is None else str(column), keep=keep)
    if isinstance(file := flat.get("tools"), str | Path):
        flat["tools"] = () if _means_none(file) else read_tools(Path(file))


def _checked_prompts(prompts: Any, overruled: Collection[str]) -> list[Prompt]:
    checked = [
        prompt.model_copy(update={"settings": checked_own(prompt.settings)})
        if prompt.settings
        else prompt
        for prompt in validated(RunSpec, {"prompts": prompts}).prompts
    ]
    return without_own(checked, overruled) if overruled else checked


def _with_plain_grammar(flat: Changes) -> Changes:
    """Without a wrapper; or, if only the prompts have grammars, with the settings for those."""
    own_formats = (prompt.settings.get("grammar.format") for prompt in flat.get("prompts") or ())
    own_format = next(filter(None, own_formats), None)
    if not own_format and _chooses_tools(flat):
        # The engine makes that grammar. Until then the group only holds any settings for it.
        flat = {key: value for key, value in flat.items() if not _is_grammar_default(key, value)}
        if any(key in SETTINGS and key.startswith("grammar.") for key in flat):
            own_format = "structural_tag"
    if flat.get("grammar.per_prompt"):
        dropped = (
            "grammar." if not own_format else ("grammar.format", "grammar.text", "grammar.per")
        )
        flat = {key: value for key, value in flat.items() if not key.startswith(dropped)}
    if flat.get("grammar.format") == "json" and isinstance(text := flat.get("grammar.text"), str):
        return flat | flattened({"grammar": plain_grammar("json", text)})
    if own_format and "grammar.text" not in flat:
        return flat | {"grammar.format": own_format, "grammar.text": "", "grammar.per_prompt": True}
    return flat


def _chooses_tools(flat: Changes) -> bool:
    own = (prompt.settings for prompt in flat.get("prompts") or ())
    return any(settings.get("tool_choice") for settings in (flat, *own))


def _is_grammar_default(key: str, value: Any) -> bool:
    """The form gives every field, and each as text."""
    return (
        key in SETTINGS and key.startswith("grammar.") and str(value) == str(SETTINGS[key].default)
    )


def _merged(settings: dict[str, Any], changes: Changes) -> dict[str, Any]:
    flat = flattened({key: _as_plain(key, value) for key, value in settings.items()})
    if _means_none(flat.get("speculation.draft", "")):
        del flat["speculation.draft"]
    changes = _with_files(changes)
    for key in _replaced(flat, changes):
        flat.pop(key, None)
    # A whole group first, so that its own settings override it.
    for key in sorted(changes, key=lambda key: key not in GROUPS):
        if key in GROUPS:
            flat = {old: value for old, value in flat.items() if old.partition(".")[0] != key}
        flat |= flattened({key: _as_plain(key, changes[key])})
    for key, value in flat.items():
        if key in SETTINGS and SETTINGS[key].is_list and isinstance(value, str | int):
            flat[key] = [value]
    return flat


def _as_plain(key: str, value: Any) -> Any:
    """A group as a dict, also where it is given as an object or by a preset's name."""
    if key not in GROUPS or isinstance(value, dict):
        return value
    if value is None:
        return {}
    group = getattr(validated(RunSpec, {key: value}), key)
    return {name: inner for name, inner in group if name in group.model_fields_set}


def _with_files(changes: Changes) -> Changes:
    """An option names a grammar or a set by its file, and turns a group off by the word none."""
    plain: Changes = {}
    for key, value in changes.items():
        if key in ("grammar", "speculation.draft") and _means_none(value):
            plain[key.partition(".")[0]] = None
        elif key == "like" and _means_none(value):
            plain[key] = None
        elif key in ("grammar", "grammar.file") and isinstance(value, str | Path):
            plain |= flattened({"grammar": read_grammar(Path(value)) | {"per_prompt": False}})
        else:
            plain[key] = Path(value) if key == "prompts" and isinstance(value, str) else value
    return plain


def _means_none(value: Any) -> bool:
    return value is None or (isinstance(value, str | Path) and str(value).lower() == "none")


def _replaced(earlier: Changes, changes: Changes) -> Iterator[str]:
    for key, declared in SETTINGS.items():
        if declared.setting.excludes and _is_turned_on(declared, changes.get(key)):
            yield from declared.setting.excludes
        owner = declared.setting.belongs_to
        if owner in earlier and owner in changes and earlier[owner] != changes[owner]:
            yield key


def _is_turned_on(declared: Declared, value: Any) -> bool:
    if value is None or declared.value_type is not bool:
        return value is not None
    # A sweep gives it as a word.
    return bool(value_of(validated(RunSpec, {declared.key: value}), declared.key))


def _in_groups(flat: Changes) -> dict[str, Any]:
    for key in flat:
        if "." in key and key.rpartition(".")[0] not in GROUPS:
            raise DecodescopeError(
                f"There is no setting named {key}. Check its spelling and place."
            )
    settings = nested(flat)
    for group, (main_key, remedy) in _OPTIONAL_GROUPS.items():
        keys = [f"{group}.{name}" for name in settings.get(group, ())]
        if keys and f"{group}.{main_key}" not in keys and all(key in FIELDS for key in keys):
            raise DecodescopeError(f"The setting {keys[0]} has no effect without {remedy}.")
    return settings


def _check_together(spec: RunSpec) -> None:
    if is_url(spec.model):
        raise DecodescopeError(
            "The model is given as a URL. Name a server with --server, or under Server in the "
            "window's Settings. A file cannot name one."
        )
    for key, declared in SETTINGS.items():
        for other in declared.setting.excludes:
            if is_set(spec, key) and is_set(spec, other):
                raise DecodescopeError(f"Both {key} and {other} were given. Keep one.")
    if spec.min_tokens > spec.max_tokens:
        raise DecodescopeError(
            f"The minimum of {spec.min_tokens:,} tokens is over the limit of {spec.max_tokens:,}."
        )
    for index, prompt in enumerate(spec.prompts):
        limit = prompt.settings.get("max_tokens", spec.max_tokens)
        # The largest minimum stands for ignore_eos, which holds up to any limit.
        if limit < prompt.settings.get("min_tokens", 0) < MAX_TOKENS:
            raise DecodescopeError(
                f"The minimum of request {index} is over its limit of {limit:,} tokens."
            )
    if spec.grammar and spec.grammar.strategy == "truncate-first" and spec.sampling.sampler != OURS:
        raise DecodescopeError(
            "truncate-first needs the tokens left by top-k, top-p and min-p, which only the "
            f"sampler {OURS} exposes. Choose that sampler, or another strategy."
        )
    if spec.sampling.sampler != OURS and any(
        "sampling.seed" in prompt.settings for prompt in spec.prompts
    ):
        raise DecodescopeError(
            f"Some prompts have seeds of their own, which only the sampler {OURS} can follow. "
            "Choose that sampler, or take the seeds out."
        )


def _check_tool_choices(spec: RunSpec) -> None:
    if not spec.chooses_tools:
        return
    for index, prompt in enumerate(spec.distinct_prompts):
        own, whose = with_own(spec, prompt.settings), f" of request {index}" if spec.prompts else ""
        # The run's choice is for those of a set's prompts that have tools.
        if not own.tool_choice or not (own.tools or "tool_choice" in prompt.settings):
            continue
        names = tool_names(own.tools)
        if not names:
            raise DecodescopeError(
                f"The tool choice{whose} has no tools to choose from. Give some."
            )
        if own.tool_choice not in (AUTO, REQUIRED, *names):
            raise DecodescopeError(
                f"The tool choice{whose} is {excerpt(own.tool_choice, 60)}. It should be auto, "
                f"required, or one of the tools: {listed(names)}."
            )
        if own.grammar:
            raise DecodescopeError(
                f"The tool choice{whose} makes a grammar of its own, and another was given. "
                "Leave out the choice, or add --grammar none."
            )


def _idle_settings(spec: RunSpec) -> Iterator[tuple[str, Requires]]:
    """Those that are set, and can have no effect."""
    for key, field in FIELDS.items():
        group, _, name = key.rpartition(".")
        owner = getattr(spec, group) if group else spec
        if owner is None or getattr(owner, name) == field.default:
            continue
        for note in field.metadata:
            if isinstance(note, Requires) and not note.holds(spec if note.of_the_run else owner):
                yield key, note
