"""How a run was set up, in words."""

import re
from collections import Counter
from collections.abc import Mapping
from pathlib import PureWindowsPath

import numpy as np

from decodescope.formatting import (
    counted,
    format_bytes,
    format_duration,
    format_number,
    listed,
    show_spaces,
    visible,
)
from decodescope.grammar.formats import GRAMMAR_FORMATS
from decodescope.grammar.tools import tool_names
from decodescope.protocols.known import PROTOCOLS
from decodescope.sampling.samplers import OURS
from decodescope.sampling.stages import OFF, STAGES
from decodescope.session.info import RunInfo
from decodescope.session.session import Session
from decodescope.spec.groups.sampling import Sampling
from decodescope.spec.own_settings import AUTO_KEYS, SEED_KEY
from decodescope.spec.run_spec import MAX_TOKENS, RunSpec
from decodescope.spec.settings import SETTINGS, is_set, value_of
from decodescope.stacks.facts import STACKS

_GIST = 18
_TEMPLATE_MARK = re.compile(r"<[^\s<>]{2,40}>|\[/?INST\]")
_ROLE = re.compile(r"\s*(system|user|assistant|model)\b\s*")


def session_title(session: Session) -> str:
    """Such as: “Give me a recipe…” to pirate on Ollama"""
    info, count = session.info, len(session.requests)
    place = info.server.title if info.server else (STACKS[info.stack].title if info.stack else "")
    model = model_name(info).rpartition("/")[2] + (f" on {place}" if place else "")
    if info.recorded_at:
        size = "" if session.outcome.status == "running" else f"{counted(count, 'request')} to "
        return visible(f"Recording of {size}{model}")
    gist = prompt_gist(session, 0) if count else ""
    return visible(
        f"“{gist[:_GIST].rstrip()}{'…' * (len(gist) > _GIST)}” to {model}" if gist else model
    )


def prompt_gist(session: Session, request: int) -> str:
    """Its last message on one line, also where only the templated text is known."""
    prompt = session.prompt(request)
    text = prompt.excerpt
    if prompt.templated:
        turns = (
            _ROLE.sub("", part, 1) if _ROLE.match(part) else part
            for part in reversed(_TEMPLATE_MARK.split(text[-20_000:]))
        )
        text = next(filter(str.strip, turns), text)
    return " ".join(text[:600].split())


def model_name(info: RunInfo) -> str:
    """A hub id, or a local model's last name: reports get shared, and its path is private."""
    name = public_name(info.spec.model, info.model.revision)
    if info.server and not PureWindowsPath(info.spec.model).anchor:
        name = info.spec.model
    return f"{name} (random weights)" if info.spec.random_weights else name


def public_name(model: str, revision: str | None) -> str:
    # A Windows path splits at both kinds of slash.
    return model if revision else PureWindowsPath(model).name


def _describe_drafter(info: RunInfo) -> dict[str, str]:
    if not (settings := info.spec.speculation) or not info.draft:
        return {}
    parts = [public_name(settings.draft, info.draft.revision), f"draft length {info.draft.length}"]
    if settings.min_ngram:
        parts.append(f"n-gram lookup after a match of {settings.min_ngram} tokens")
    if settings.relaxed:
        parts.append(
            f"relaxed acceptance of the top-{settings.relaxed_topk} within "
            f"{settings.relaxed_delta:g}"
        )
    return {"Drafter": ", ".join(parts)}


def describe_grammar(session: Session) -> str:
    info, grammar = session.info, session.info.spec.grammar
    if not grammar:
        return "no grammar"
    strategy = "" if grammar.strategy == "mask-first" else f", {grammar.strategy}"
    kinds = [] if grammar.per_prompt else [GRAMMAR_FORMATS[grammar.format]]
    if own := _own_counts(session)["grammar.text"]:
        kinds.append(f"a per-prompt grammar in {counted(own, 'prompt')}")
    engine = f" on {info.grammar_engine}{strategy}" if info.grammar_engine else ""
    after = f", starting after {show_spaces(grammar.after)}" if grammar.after else ""
    return ", or ".join(kinds) + engine + after


def _own_counts(session: Session) -> Counter[str]:
    return Counter(key for settings in session.own_settings for key in settings)


def _describe_own_settings(session: Session) -> dict[str, str]:
    """They hold in place of those above."""
    parts = [
        f"{SETTINGS[key].option.removeprefix('--')} in {count:,}"
        for key, count in _own_counts(session).items()
        if key in SETTINGS
    ]
    text = (
        f"{', '.join(parts)} of {counted(len(session.requests), 'prompt')}, overriding the run's "
        "settings"
    )
    return {"Per-prompt settings": text} if parts else {}


def _describe_template(spec: RunSpec) -> dict[str, str]:
    names = tool_names(spec.tools)
    facts = {
        "Tools": names and listed(names),
        "Tool choice": spec.tool_choice,
        "Template": spec.template_args and listed(spec.template_args),
    }
    return {name: str(text) for name, text in facts.items() if text}


def describe_setup(session: Session) -> dict[str, str]:
    info, model = session.info, session.info.model
    revision = f" at {model.revision[:8]}" if model.revision else ""
    size = f"{format_number(model.parameters / 1e6)} M parameters" if model.parameters else None
    place = _describe_place(info)
    dtype = None if "Device" in place else model.dtype
    about = ", ".join(filter(None, [model.architecture, size, dtype]))
    return {
        "Model": f"{model_name(info)}{revision}" + (f" ({about})" if about else ""),
        **place,
        **({"Behaves like": STACKS[info.spec.like].title} if info.spec.like else {}),
        "Requests": _describe_requests(session),
        **_describe_protocols(session),
        "Grammar": describe_grammar(session),
        "Sampling": describe_sampling(info),
        **_describe_recommended(info),
        **_describe_own_settings(session),
        **_describe_template(info.spec),
        **_describe_drafter(info),
        **_describe_engine(info),
    }


def _describe_place(info: RunInfo) -> dict[str, str]:
    facts = {}
    if server := info.server:
        name = " ".join(filter(None, [server.title, server.version]))
        slots = f", with {counted(server.slots, 'slot')}" if server.slots else ""
        facts["Server"] = name + (f" at {server.url}" if server.url else "") + slots
    if info.observed.engine_steps:
        parts = [info.model.device, info.model.dtype, info.runtime, f"timed by {info.clock}"]
        facts["Device"] = ", ".join(filter(None, parts))
    return facts


def _describe_engine(info: RunInfo) -> dict[str, str]:
    facts = {}
    if hardware := info.hardware:
        host = (
            f"{hardware.cpu}, {counted(hardware.cpu_threads, 'thread')}, "
            f"{format_bytes(hardware.memory_bytes)}"
        )
        facts["Hardware"] = "; ".join(filter(None, [hardware.accelerator, host, hardware.system]))
    facts["Versions"] = format_versions(info.versions)
    if start_up := _describe_start_up(info):
        facts["Start-up"] = start_up
    return facts


def _describe_start_up(info: RunInfo) -> str:
    tasks: dict[str, float | None] = {}
    if setup := info.setup:
        tasks = {
            "model load": setup.load_ms,
            "runtime": setup.runtime_ms,
            "grammar checks": setup.grammar_check_ms,
            "grammar engine": setup.grammar_engine_ms,
            "warm-up": setup.warm_up_ms,
        }
    elif server := info.server:
        tasks = {"model load": server.load_ms, "grammar compile": server.compile_ms}
    return ", ".join(
        f"{name} {format_duration(time)}" for name, time in tasks.items() if time is not None
    )


def format_versions(versions: dict[str, str]) -> str:
    return ", ".join(f"{name} {version}" for name, version in versions.items())


def _describe_protocols(session: Session) -> dict[str, str]:
    used = np.unique(session.requests["protocol"]).tolist()
    titles = [one.title for name, one in PROTOCOLS.items() if name.encode() in used]
    return {"Protocol": listed(titles)} if titles else {}


def _describe_requests(session: Session) -> str:
    info, spec, count = session.info, session.info.spec, len(session.requests)
    copies = " copies of one prompt" if count > 1 and not session.has_prompt_set else ""
    if later := int((session.requests["parent"] >= 0).sum()):
        pause = f" with {format_duration(1000 * spec.think_time)} between turns"
        copies = f" in {counted(count - later, 'conversation')}{pause if spec.think_time else ''}"
    slots = min(count - later, spec.batch_size or spec.slots)
    at_once = f", {slots} at a time" if count > 1 and not info.server else ""
    arriving = ""
    if info.recorded_at and info.is_inside_a_server:
        engines = len(np.unique(session.tables["schedules"]["engine"]))
        on = f", on {engines} data-parallel engines" if engines > 1 else ""
        return f"{count:,}{copies}, recorded inside {info.recorded_at}{on}"
    if info.recorded_at:
        return f"{count:,}{copies}, from an application that sent them to {info.recorded_at}"
    if spec.concurrency and (count > 1 or not info.server):
        arriving = f", at a concurrency of {spec.concurrency:,}"
    elif spec.replay:
        span = format_duration(float(np.fmax.reduce(session.requests["due_ms"], initial=0)))
        arriving = f", arriving at their timestamps over {span}" + (
            f", scaled to {spec.rate:.3g} requests/s" if spec.rate else ""
        )
    elif spec.rate:
        arriving = f", arriving at a Poisson rate of {spec.rate:g} requests/s"
    infill = "; infill" if count and session.prompt(0).prefix is not None else ""
    return f"{count:,}{copies}{at_once}{arriving}{infill}" + (
        "; timing only" if spec.detail == "timing" else ""
    )


def describe_sampling(info: RunInfo) -> str:
    spec, sampling = info.spec, info.spec.sampling
    if spec.max_tokens == MAX_TOKENS and set(spec.left_to_stack) == set(AUTO_KEYS):
        return "as each request asked, and otherwise the server's"
    left = set(spec.left_to_stack) if info.server else set()
    # A server that does not tell its defaults leaves ours in the spec.
    unknown = set() if info.model.recommended else left - {SEED_KEY}
    parts = ["greedy"]
    if sampling.temperature:
        parts = _describe_draw(sampling, "sampling.temperature" not in unknown)
        parts += [] if SEED_KEY in left else [f"seed {sampling.seed}"]
    parts += _describe_further_stages(sampling)
    if unknown:
        parts.append("otherwise the server's defaults" if parts else "the server's defaults")
    elif used := [key for key in info.model.recommended if key in left and is_set(spec, key)]:
        names = listed([SETTINGS[key].option.removeprefix("--") for key in used])
        parts[-1] += f" (the server chose {names})"
    if spec.min_tokens:
        parts.append(f"at least {spec.min_tokens:,} tokens")
    parts.append(f"at most {spec.max_tokens:,} tokens")
    if spec.stop:
        parts.append(f"stops at {' or '.join(map(repr, spec.stop))}")
    if sampling.sampler != OURS:
        parts.append(f"sampler {public_name(sampling.sampler, None)}")
    if sampling.order:
        parts.append(f"sampler order: {sampling.order}")
    if spec.raw:
        parts.append("raw prompt")
    return ", ".join(parts)


def _describe_further_stages(sampling: Sampling) -> list[str]:
    params = sampling.chain_params
    parts = [
        f"{name.replace('_', ' ')} {getattr(params, name):g}"
        for name in STAGES["penalties"].switches
        if getattr(params, name) != getattr(OFF, name)
    ]
    if parts and params.repeat_last_n:
        parts[-1] += f" over the last {params.repeat_last_n:,}"
    descriptions = {
        "logit_bias": f"on {counted(len(params.logit_bias), 'token')}",
        "dry": f"{params.dry_multiplier:g} with base {params.dry_base:g}",
        "top_n_sigma": f"{params.top_n_sigma:g}",
        "typical_p": f"{params.typical_p:g}",
        "xtc": f"{params.xtc_probability:g} with threshold {params.xtc_threshold:g}",
        "mirostat": f"{params.mirostat} with tau {params.mirostat_tau:g}",
    }
    return parts + [
        f"{STAGES[stage].label} {description}"
        for stage, description in descriptions.items()
        if STAGES[stage].is_on(params)
    ]


def _describe_draw(sampling: Sampling, is_temperature_known: bool) -> list[str]:
    parts = [f"temperature {sampling.temperature:g}"] if is_temperature_known else []
    if sampling.top_k:
        parts.append(f"top-k {sampling.top_k}")
    if sampling.top_p < 1:
        parts.append(f"top-p {sampling.top_p:g}")
    if sampling.min_p:
        parts.append(f"min-p {sampling.min_p:g}")
    return parts


def format_recommended(settings: Mapping[str, float]) -> str:
    return ", ".join(
        f"{SETTINGS[key].option.removeprefix('--') if key in SETTINGS else key} {value:g}"
        for key, value in settings.items()
    )


def _describe_recommended(info: RunInfo) -> dict[str, str]:
    """Only where the run did otherwise."""
    settings = info.model.recommended
    if all(
        key not in SETTINGS or value_of(info.spec, key) == value for key, value in settings.items()
    ):
        return {}
    whose = "the server's defaults" if info.server else "the model's files"
    return {"Recommended": (f"{format_recommended(settings)} (from {whose})")}
