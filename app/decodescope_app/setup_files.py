"""A set-up as a run file, and as a command."""

import hashlib
import shlex
import sys
from pathlib import Path
from typing import Any

import yaml

from decodescope.backends.local.location import Location
from decodescope.files import whole_file
from decodescope.formatting import visible
from decodescope.sampling.samplers import is_sampler_file
from decodescope.spec.run_spec import RunSpec
from decodescope_app.storage import private_folder

# The settings that are options of `run` under their own names.
_OPTIONS = (
    "model revision device dtype runtime threads detail prompt system prefix suffix batch_size "
    "concurrency rate min_tokens max_tokens"
)
_LONGEST_OPTION = 500


def save_run_file(spec: RunSpec, path: Path) -> None:
    _write(_settings(spec), path)


def as_command(spec: RunSpec, location: Location) -> str:
    """What has no option, or would not paste safely, goes into a run file that it names."""
    settings = _settings(spec)
    options = {name: settings.pop(name) for name in _OPTIONS.split() if _pastes(settings.get(name))}
    sampling = settings.pop("sampling", {})
    options |= {name: sampling.pop(name) for name in list(sampling) if _pastes(sampling[name])}
    # The command line takes a sampler file only from itself.
    options |= {"sampler": spec.sampling.sampler} if is_sampler_file(spec.sampling.sampler) else {}
    options |= {name: value for name, value in location._asdict().items() if value}
    words = [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
    words += ["--trust-remote-code"] * spec.trust_remote_code
    if settings := settings | ({"sampling": sampling} if sampling else {}):
        name = hashlib.sha256(repr(settings).encode(errors="replace")).hexdigest()[:12]
        _write(settings, path := private_folder("setups") / f"{name}.yaml")
        words.append(f"--config={path}")
    quote = shlex.quote if sys.platform != "win32" else '"{}"'.format
    return " ".join(["decodescope run -o run.h5", *map(quote, words)])


def _pastes(value: object) -> bool:
    # Windows' shells have no quoting that is safe in all of them.
    unsafe = set('"%$`!^\\') if sys.platform == "win32" else set()
    text = str(value)
    return (
        value is not None
        and len(text) <= _LONGEST_OPTION
        and visible(text) == text
        and not unsafe & set(text)
    )


def _settings(spec: RunSpec) -> dict[str, Any]:
    settings = spec.model_dump(mode="json", exclude_defaults=True, exclude={"trust_remote_code"})
    if spec.concurrency:
        # Left out, it would follow the concurrency.
        settings["batch_size"] = spec.batch_size
    has_prompt = {"prompt", "prompts", "prefix", "suffix"} & set(settings)
    return {"model": spec.model} | settings | ({} if has_prompt else {"prompt": ""})


def _write(settings: dict[str, Any], path: Path) -> None:
    text = yaml.dump(settings, Dumper=_Dumper, sort_keys=False, allow_unicode=True)
    with whole_file(path, overwrite=True) as scratch:
        scratch.write_text(text, encoding="utf-8")


class _Dumper(yaml.SafeDumper):
    """Writes a grammar or a long prompt as a block, line by line."""

    def represent_str(self, data: str) -> yaml.ScalarNode:
        # Only double quotes keep the line breaks that are not a newline.
        style = '"' if visible(data, keep="\n") != data else "|" if "\n" in data else None
        return self.represent_scalar("tag:yaml.org,2002:str", data, style)


_Dumper.add_representer(str, _Dumper.represent_str)
