"""Patches to a schema's objects: to close them, and to move their keys."""

from decodescope.grammar.patches.parts import Part, Schema, properties_of, required_of
from decodescope.grammar.schema import subschemas

_RULES_FOR_OTHER_KEYS = ("patternProperties", "unevaluatedProperties", "propertyNames")
# These can ask for keys that `properties` does not list.
_CONDITIONS = ("if", "dependentSchemas", "dependentRequired", "dependencies", "minProperties")
# What these hold tells of some of an object's keys, and never lists them all.
_TESTS = ("if", "then", "else", "not", "contains")


def is_open(parts: list[Part]) -> bool:
    """Whether an object that these describe declares keys, and takes any others too."""
    return any(map(properties_of, parts)) and not any(
        part.get("additionalProperties", True) not in (True, {})
        or part.keys() & _RULES_FOR_OTHER_KEYS
        for part in parts
    )


def close_objects(schema: Schema, on_purpose: list[Part]) -> list[Part]:
    """Returns those that it closed. Of the ones that say that they are open, only `on_purpose`.

    Where several parts describe one object, closing any would forbid the keys of the others.
    """
    everything, must_stay = list(subschemas(schema.root)), set[int]()
    for parts in (way for part in everything for way in schema.alternatives(part)):
        keys = {str(key) for part in parts for key in (*properties_of(part), *required_of(part))}
        has_rules = any(part.keys() & {*_CONDITIONS, *_RULES_FOR_OTHER_KEYS} for part in parts)
        must_stay |= {id(part) for part in parts if has_rules or keys - properties_of(part).keys()}
    tests = [part[keyword] for part in everything for keyword in _TESTS if keyword in part]
    for keyword in ("dependentSchemas", "dependencies"):
        tests += [
            [*part[keyword].values()] for part in everything if isinstance(part.get(keyword), dict)
        ]
    must_stay |= {
        id(part) for test in subschemas(tests) for way in schema.alternatives(test) for part in way
    }
    wanted = set(map(id, on_purpose))
    closed = [
        part
        for part in everything
        if is_open([part])
        and id(part) not in must_stay
        and ("additionalProperties" not in part or id(part) in wanted)
    ]
    for part in closed:
        part["additionalProperties"] = False
    return closed


def move_key(part: Part, key: str, before: str) -> None:
    properties = part["properties"]
    order = [name for name in properties if name != key]
    order.insert(order.index(before), key)
    # In place, since the parts of a schema are known by their identity.
    for name in order:
        properties[name] = properties.pop(name)
