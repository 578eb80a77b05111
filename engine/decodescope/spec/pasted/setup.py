"""The settings that another tool's text gives, and the run that they make."""

from dataclasses import dataclass, field
from pathlib import PureWindowsPath

from decodescope.errors import DecodescopeError
from decodescope.formatting import listed
from decodescope.spec.declaration import LOCAL_BACKEND, Changes, validated
from decodescope.spec.groups.prompts import Prompt, Turn
from decodescope.spec.own_settings import SAMPLER_KEYS
from decodescope.spec.resolving import make_spec, without_idle_settings
from decodescope.spec.run_spec import MAX_TOKENS, RunSpec
from decodescope.spec.settings import SETTINGS, nested, value_of
from decodescope.stacks.facts import STACKS

# A server has settled these for itself.
_OF_A_LOCAL_RUNTIME = ("gpu_layers", "threads", "flash_attention", "kv_cache_type", "speculation")


@dataclass
class PastedSetup:
    # What the text was read as, such as "an Ollama Modelfile".
    title: str
    settings: Changes
    # What it holds that cannot change the output, as it spells them.
    unused: list[str] = field(default_factory=list)
    remarks: list[str] = field(default_factory=list)
    # Messages that go before the prompt.
    history: tuple[Turn, ...] = ()

    def resolve(
        self, changes: Changes | None = None, backend: str = LOCAL_BACKEND
    ) -> tuple[RunSpec, list[str]]:
        """The run, and what the user must be told of it. `changes` override the text."""
        settings, changes, unused = dict(self.settings), dict(changes or {}), list(self.unused)
        if backend != LOCAL_BACKEND:
            unused += _fit_to_a_server(settings)
        unused += _drop_idle(settings, changes)
        if self.history and isinstance(question := changes.pop("prompt", None), str):
            turns = (*self.history, Turn(role="user", content=question))
            settings["prompts"] = [Prompt(messages=turns)]
        elif self.history:
            raise DecodescopeError(
                "The MESSAGE lines need one message of the user's to follow them. Give a prompt."
            )
        limit = (settings | changes).get("max_tokens")
        if settings.get("min_tokens") == MAX_TOKENS:
            settings["min_tokens"] = limit or SETTINGS["max_tokens"].default
        spec = make_spec(nested(settings), changes)
        notes = [f"Read {self.title}.", *self.remarks]
        if limit is None:
            notes.append(f"It sets no token limit, so the limit is {spec.max_tokens:,}.")
        if unused:
            notes.append(f"These have no effect here: {listed(list(dict.fromkeys(unused)), 60)}.")
        return spec, notes


def _fit_to_a_server(settings: Changes) -> list[str]:
    """The stack's defaults are sent as values. Returns the settings that were taken out."""
    if stack := STACKS.get(settings.pop("like", None)):
        for name, value in stack.defaults.items():
            settings.setdefault(f"sampling.{name}", value)
    # llama-server lists a model by the name of its file.
    if str(model := settings.get("model")).lower().endswith(".gguf"):
        settings["model"] = PureWindowsPath(str(model)).name
    local = [key for key in settings if key.partition(".")[0] in _OF_A_LOCAL_RUNTIME]
    for key in local:
        del settings[key]
    return [key.rpartition(".")[2] for key in local]


def _drop_idle(settings: Changes, changes: Changes) -> list[str]:
    """Other tools let a stage be tuned while it is off. Returns the names of such settings."""
    given = settings | changes
    sampling = {key: value for key, value in given.items() if key.startswith("sampling.")}
    left = [key for key in SAMPLER_KEYS if key not in given and given.get("like")]
    spec = validated(RunSpec, nested(sampling) | {"left_to_stack": left})
    active = without_idle_settings(spec)
    idle = [
        key for key in sampling if key in settings and value_of(spec, key) != value_of(active, key)
    ]
    for key in idle:
        del settings[key]
    return [key.rpartition(".")[2] for key in idle]
