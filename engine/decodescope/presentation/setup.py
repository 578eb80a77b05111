"""How a run was set up, in words."""

from pathlib import PureWindowsPath

from decodescope.formatting import counted, format_bytes, format_duration, format_number
from decodescope.grammar.formats import GRAMMAR_FORMATS
from decodescope.sampling.samplers import OURS
from decodescope.session.info import RunInfo
from decodescope.spec.run_spec import RunSpec


def model_name(info: RunInfo) -> str:
    """A hub id, or a local model's last name: reports get shared, and its path is private."""
    name = _public_name(info.spec.model, info.model.revision)
    return f"{name} (random weights)" if info.spec.random_weights else name


def _public_name(model: str, revision: str | None) -> str:
    # A Windows path splits at both kinds of slash.
    return model if revision else PureWindowsPath(model).name


def _describe_drafter(info: RunInfo) -> dict[str, str]:
    if not (settings := info.spec.speculation) or not info.draft:
        return {}
    nearness = f"top-{settings.relaxed_topk} within {settings.relaxed_delta:g}"
    parts = {
        _public_name(settings.draft, info.draft.revision): True,
        f"draft length {info.draft.length}": True,
        f"copies after a match of {settings.min_ngram}": settings.min_ngram,
        f"relaxed to {nearness}": settings.relaxed,
    }
    return {"Drafter": ", ".join(part for part, applies in parts.items() if applies)}


def describe_grammar(info: RunInfo) -> str:
    grammar = info.spec.grammar
    if not grammar:
        return "no grammar"
    strategy = "" if grammar.strategy == "mask-first" else f", {grammar.strategy}"
    return f"{GRAMMAR_FORMATS[grammar.format]} on {info.grammar_engine}{strategy}"


def describe_setup(info: RunInfo) -> dict[str, str]:
    model, hardware = info.model, info.hardware
    revision = f" at {model.revision[:8]}" if model.revision else ""
    host = (
        f"{hardware.cpu}, {counted(hardware.cpu_threads, 'thread')}, "
        f"{format_bytes(hardware.memory_bytes)}"
    )
    before = {
        "load": info.setup.load_ms,
        "runtime": info.setup.runtime_ms,
        "grammar engine": info.setup.grammar_engine_ms,
        "warm-up": info.setup.warm_up_ms,
    }
    return {
        "Model": (
            f"{model_name(info)}{revision} "
            f"({model.architecture}, {format_number(model.parameters / 1e6)} M parameters)"
        ),
        "Device": f"{model.device}, {model.dtype}, {info.runtime}, timed by {info.clock}",
        "Requests": _describe_requests(info.spec),
        "Grammar": describe_grammar(info),
        "Sampling": _describe_sampling(info.spec),
        **_describe_drafter(info),
        "Hardware": "; ".join(filter(None, [hardware.accelerator, host, hardware.system])),
        "Versions": ", ".join(f"{name} {version}" for name, version in info.versions.items()),
        "Before the run": ", ".join(
            f"{name} {format_duration(time)}" for name, time in before.items() if time is not None
        ),
    }


def _describe_requests(spec: RunSpec) -> str:
    count = len(spec.prompts) or spec.slots
    copies = " copies of one prompt" if count > 1 and not spec.prompts else ""
    at_once = f", {spec.slots} at a time" if count > 1 else ""
    arriving = ""
    if spec.concurrency:
        arriving = f", at a concurrency of {spec.concurrency:,}"
    elif spec.rate:
        arriving = f", arriving at a Poisson rate of {spec.rate:g} a second"
    infill = "; infill" if spec.all_prompts[0].prefix is not None else ""
    return f"{count:,}{copies}{at_once}{arriving}{infill}" + (
        "; timing only" if spec.detail == "timing" else ""
    )


def _describe_sampling(spec: RunSpec) -> str:
    sampling = spec.sampling
    drawn = sampling.temperature > 0
    parts = {
        f"temperature {sampling.temperature:g}" if drawn else "greedy": True,
        f"top-k {sampling.top_k}": drawn and sampling.top_k > 0,
        f"top-p {sampling.top_p:g}": drawn and sampling.top_p < 1,
        f"min-p {sampling.min_p:g}": drawn and sampling.min_p > 0,
        f"repetition penalty {sampling.repetition_penalty:g}": sampling.repetition_penalty != 1,
        f"seed {sampling.seed}": drawn,
        f"at least {spec.min_tokens:,} tokens": spec.min_tokens > 0,
        f"at most {spec.max_tokens:,} tokens": True,
        f"stops at {' or '.join(map(repr, spec.stop))}": bool(spec.stop),
        f"by {PureWindowsPath(sampling.sampler).name}": sampling.sampler != OURS,
        f"in the order {sampling.order}": bool(sampling.order),
        "raw prompt": spec.raw,
    }
    return ", ".join(part for part, applies in parts.items() if applies)
