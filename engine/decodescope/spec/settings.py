"""The table of all settings, gathered from their declarations."""

from collections.abc import Iterator, Mapping
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, NamedTuple, Union, get_args, get_origin

from pydantic.fields import FieldInfo

from decodescope.errors import DecodescopeError
from decodescope.spec.declaration import Changes, Setting, Settings
from decodescope.spec.run_spec import RunSpec

# A bound past this only keeps a number within what its type can hold.
_LARGEST_TOLD = 10_000


class Declared(NamedTuple):
    """A setting, with what its field says of it."""

    key: str
    setting: Setting
    field: FieldInfo

    @property
    def options(self) -> tuple[str, ...]:
        name = self.key.rpartition(".")[2].replace("_", "-")
        usual = f"--{name}/--no-{name}" if self.value_type is bool else f"--{name}"
        return self.setting.options or (usual,)

    @property
    def option(self) -> str:
        return self.options[0].partition("/")[0]

    @property
    def default(self) -> Any:
        return None if self.field.is_required() else self.field.default

    @property
    def is_list(self) -> bool:
        return get_origin(self.field.annotation) is tuple and not self.setting.from_file

    @property
    def value_type(self) -> type:
        """Of the value, or of each in a list. All but a number or a flag is given as text."""
        only, *others = _types_in(self.field.annotation)
        return only if only in (bool, int, float) and not others else str

    @property
    def choices(self) -> tuple[str, ...]:
        """The only values that it takes, if they are few."""
        only = _types_in(self.field.annotation)[0]
        return get_args(only) if get_origin(only) is Literal else ()

    def is_honoured_by(self, backend: str) -> bool:
        return self.setting.backends is None or backend in self.setting.backends

    @property
    def explanation(self) -> str:
        bounds = {
            name: getattr(rule, name)
            for rule in self.field.metadata
            for name in ("ge", "le")
            if hasattr(rule, name)
        }
        if "ge" in bounds and bounds.get("le", _LARGEST_TOLD) < _LARGEST_TOLD:
            return f"{self.setting.help} From {bounds['ge']:g} to {bounds['le']:g}."
        return self.setting.help


def _types_in(annotation: Any) -> list[Any]:
    origin, parts = get_origin(annotation), get_args(annotation)
    if origin in (Annotated, tuple):
        return _types_in(parts[0])
    if origin in (Union, UnionType):
        return [inner for part in parts if part is not NoneType for inner in _types_in(part)]
    return [annotation]


def _group_of(field: FieldInfo) -> type[Settings] | None:
    only = _types_in(field.annotation)[0]
    is_one = get_origin(field.annotation) is not tuple
    return only if is_one and isinstance(only, type) and issubclass(only, Settings) else None


def _fields(group: type[Settings], prefix: str = "") -> Iterator[tuple[str, FieldInfo]]:
    for name, field in group.model_fields.items():
        yield prefix + name, field
        if inner := _group_of(field):
            yield from _fields(inner, f"{name}.")


FIELDS = dict(_fields(RunSpec))
GROUPS = tuple(key for key, field in FIELDS.items() if _group_of(field))
SETTINGS = {
    key: Declared(key, note, field)
    for key, field in FIELDS.items()
    for note in field.metadata
    if isinstance(note, Setting)
}
# The fields of RunSpec that together make the prompts.
PROMPT_FIELDS = {
    key.partition(".")[0]
    for key, declared in SETTINGS.items()
    if declared.setting.chooses == "prompt"
}


def key_named(name: str) -> str:
    """The key that an option's name stands for. Any other name is taken as a key itself."""
    plain = name.removeprefix("--").lower().replace("_", "-")
    for key, declared in SETTINGS.items():
        if f"--{plain}" in (option.partition("/")[0] for option in declared.options):
            return key
    return plain.replace("-", "_")


def value_of(spec: RunSpec, key: str) -> Any:
    """Its default where the spec lacks its group."""
    group, _, name = key.rpartition(".")
    owner = getattr(spec, group) if group else spec
    return SETTINGS[key].default if owner is None else getattr(owner, name)


def is_set(spec: RunSpec, key: str) -> bool:
    return bool(value_of(spec, key) != SETTINGS[key].default)


def check_honoured(spec: RunSpec, backend: str) -> None:
    for key, declared in SETTINGS.items():
        if not declared.is_honoured_by(backend) and is_set(spec, key):
            raise DecodescopeError(
                f"The setting {key} has no effect on the {backend} back end. Leave it out."
            )


def flattened(settings: Mapping[str, Any]) -> Changes:
    """Settings in their groups, by their dotted keys."""
    flat: Changes = {}
    for key, value in settings.items():
        if key in GROUPS and isinstance(value, dict):
            flat |= {f"{key}.{name}": inner for name, inner in value.items()}
        else:
            flat[key] = value
    return flat


def nested(changes: Changes) -> dict[str, Any]:
    settings: dict[str, Any] = {}
    for key, value in changes.items():
        group, _, name = key.rpartition(".")
        (settings.setdefault(group, {}) if group else settings)[name] = value
    return settings


def with_values(spec: RunSpec, values: Changes) -> RunSpec:
    """For values that need no checking."""
    update = {
        key: getattr(spec, key).model_copy(update=value) if isinstance(value, dict) else value
        for key, value in nested(values).items()
    }
    return spec.model_copy(update=update)
