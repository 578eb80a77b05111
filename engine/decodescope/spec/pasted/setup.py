"""The settings that another tool's text gives, and the run that they make."""

from dataclasses import dataclass, field
from pathlib import PureWindowsPath

from decodescope.errors import DecodescopeError
from decodescope.formatting import listed
from decodescope.spec.declaration import LOCAL_BACKEND, Changes, validated
from decodescope.spec.groups.prompts import Prompt, Turn
from decodescope.spec.groups.written import GRAMMAR_KEY, NO_KEY, WrittenField
from decodescope.spec.own_settings import SAMPLER_KEYS
from decodescope.spec.pasted.written import explain_ignored, ignored_fields, meaning_in
from decodescope.spec.resolving import make_spec, without_idle_settings
from decodescope.spec.run_spec import MAX_TOKENS, RunSpec
from decodescope.spec.settings import SETTINGS, nested, value_of, with_values
from decodescope.stacks.facts import OLLAMAS_ROUTE_DEFAULTS, STACKS
from decodescope.stacks.request_fields import READS, STANDARD_READS, Api

# A server has settled these for itself.
_OF_A_LOCAL_RUNTIME = (
    *("gpu_layers", "threads", "flash_attention", "kv_cache_type"),
    *("speculation", "ollama_template"),
)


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
    # Of a request: the routes that it is for, and its own words for its settings.
    api: Api | None = None
    written: tuple[WrittenField, ...] = ()

    def resolve(
        self, changes: Changes | None = None, backend: str = LOCAL_BACKEND
    ) -> tuple[RunSpec, list[str]]:
        """The run, and what the user must be told of it. `changes` override the text."""
        settings, changes, unused = dict(self.settings), dict(changes or {}), list(self.unused)
        # Which server a request is for is only a guess, and the real one is about to be known.
        title = "a request" if self.api and backend != LOCAL_BACKEND else self.title
        notes = [f"Read {title}.", *self.remarks]
        if backend == LOCAL_BACKEND:
            notes += self._treat_as_its_server_would(settings, changes)
        else:
            unused += _fit_to_a_server(settings, adds_defaults=not self.api)
            if self.api in STANDARD_READS:
                settings["protocol"] = self.api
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
        if self.api and backend != LOCAL_BACKEND:
            spec = self._with_its_own_words(spec, changes)
            sent = [each.path for each in spec.as_written if each.key == NO_KEY]
            unused = [name for name in unused if not any(path.endswith(name) for path in sent)]
        if limit is None:
            notes.append(f"It sets no token limit, so the limit is {spec.max_tokens:,}.")
        if unused:
            notes.append(f"These have no effect here: {listed(list(dict.fromkeys(unused)), 60)}.")
        return spec, notes

    def _treat_as_its_server_would(self, settings: Changes, changes: Changes) -> list[str]:
        """Takes out the settings whose fields that server ignores, and says so of each."""
        stack = (settings | changes).get("like")
        if not (stack and self.api and (reads := READS.get((stack, self.api)))):
            return []
        ignored = ignored_fields(self.written, reads)
        for each in ignored:
            for key in ("grammar.format", each.key) if each.key == GRAMMAR_KEY else (each.key,):
                settings.pop(key, None)
        if stack == "ollama":
            for name, value in OLLAMAS_ROUTE_DEFAULTS.get(self.api, {}).items():
                settings.setdefault(f"sampling.{name}", value)
        title = STACKS[stack].title
        return [
            f"{explain_ignored(each, reads, title)} This run ignores it too." for each in ignored
        ]

    def _with_its_own_words(self, spec: RunSpec, changes: Changes) -> RunSpec:
        written = tuple(
            each.model_copy(update={"meaning": meaning_in(spec, each.key)})
            for each in self.written
            if not {each.key, each.key.partition(".")[0]} & changes.keys()
            # A request with no limit, such as -1, gets ours.
            and (each.key != "max_tokens" or each.key in self.settings)
        )
        return with_values(spec, {"pasted_api": self.api, "as_written": written})


def _fit_to_a_server(settings: Changes, adds_defaults: bool) -> list[str]:
    """A program's defaults are sent as values. Returns the settings that were taken out."""
    if (stack := STACKS.get(settings.pop("like", None))) and adds_defaults:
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
    left = [key for key in SAMPLER_KEYS if key not in given]
    like = {"like": given["like"]} if given.get("like") in STACKS else {}
    spec = validated(RunSpec, nested(sampling) | like | {"left_to_stack": left})
    active = without_idle_settings(spec)
    idle = [
        key for key in sampling if key in settings and value_of(spec, key) != value_of(active, key)
    ]
    for key in idle:
        del settings[key]
    return [key.rpartition(".")[2] for key in idle]
