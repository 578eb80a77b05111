"""A set-up as a run file, and as a command."""

import hashlib
import shlex
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import yaml

from decodescope.backends.local.location import Location
from decodescope.files import whole_file
from decodescope.formatting import visible
from decodescope.spec.groups.prompts import PROMPT_KEYS
from decodescope.spec.own_settings import SAMPLER_KEYS
from decodescope.spec.run_spec import RunSpec
from decodescope.spec.settings import SETTINGS, Declared, flattened, nested, value_of
from decodescope_app.storage import private_folder

_LONGEST_OPTION = 500


def save_run_file(spec: RunSpec, path: Path) -> None:
    _write(_settings(spec), path)


def as_command(spec: RunSpec, location: Location, server_words: Sequence[str] = ()) -> str:
    """What has no option, or would not paste safely, goes into a run file that it names."""
    words, rest = [], {}
    for key, value in flattened(_settings(spec)).items():
        own = _words(SETTINGS[key], value) if key in SETTINGS else None
        # The command line takes a sampler file only from itself.
        if own and (all(map(_pastes, own)) or key == "sampling.sampler"):
            words += own
        else:
            rest[key] = value
    words += server_words or [
        f"--{name}={value}" for name, value in location._asdict().items() if value
    ]
    if spec.trust_remote_code:
        words.append("--trust-remote-code")
    if rest:
        name = hashlib.sha256(repr(rest).encode(errors="replace")).hexdigest()[:12]
        _write(nested(rest), path := private_folder("setups") / f"{name}.yaml")
        words.append(f"--config={path}")
    quote = shlex.quote if sys.platform != "win32" else '"{}"'.format
    return " ".join(["decodescope run -o run.h5", *map(quote, words)])


def _words(declared: Declared, value: Any) -> list[str] | None:
    if declared.setting.from_file:
        return None
    if declared.value_type is bool:
        on, _, off = declared.options[0].partition("/")
        return [on if value else off]
    return [f"{declared.option}={item}" for item in (value if declared.is_list else [value])]


def _pastes(word: str) -> bool:
    # Windows' shells have no quoting that is safe in all of them.
    unsafe = set('"%$`!^\\') if sys.platform == "win32" else set()
    return len(word) <= _LONGEST_OPTION and visible(word) == word and not unsafe & set(word)


def _settings(spec: RunSpec) -> dict[str, Any]:
    settings = spec.model_dump(
        mode="json", exclude_defaults=True, exclude={"trust_remote_code", "left_to_stack"}
    )
    if spec.like:
        # What is left out goes to the stack, so even a default that was given is written.
        settings = {
            key: value for key, value in flattened(settings).items() if key not in SAMPLER_KEYS
        }
        settings = nested(
            settings
            | {key: value_of(spec, key) for key in SAMPLER_KEYS if key not in spec.left_to_stack}
        )
    has_prompt = PROMPT_KEYS & set(settings)
    # A server's only model has no name here.
    model = {"model": spec.model} if "model" in spec.model_fields_set else {}
    return model | settings | ({} if has_prompt else {"prompt": ""})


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
