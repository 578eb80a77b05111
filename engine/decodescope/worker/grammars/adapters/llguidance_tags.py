"""Structural tags in llguidance's Lark, where a lazy lexeme reads free text up to a trigger."""

import json
import re
from collections.abc import Mapping

from decodescope.grammar.structural_tags import StructuralTags


def tags_as_lark(tags: StructuralTags, whitespace: str, specials: Mapping[str, int]) -> str:
    """`specials` are the tokens that llguidance matches only by id, under their spellings."""
    spellings = "|".join(map(re.escape, sorted(specials, key=len, reverse=True))) or "(?!)"

    def literal(text: str) -> str:
        parts = filter(None, re.split(f"({spellings})", text))
        return " ".join(
            f"<[{specials[part]}]>" if part in specials else json.dumps(part, ensure_ascii=False)
            for part in parts
        )

    lines, first, later = [r"TEXT: /(.|\n)*/"], [], []
    for number, tag in enumerate(tags.tags):
        schema = tag.schema if isinstance(tag.schema, dict) else {"allOf": [tag.schema]}
        options = {"x-guidance": {"whitespace_pattern": whitespace}}
        lines.append(f"json_{number}: %json {json.dumps(options | schema)}")
        rest, trigger = f"json_{number} {literal(tag.end)}", tags.trigger_of(tag)
        first.append(f"{literal(tag.begin)} {rest}")
        if re.search(spellings, trigger):
            later.append(f"TEXT {first[-1]}")
        else:
            lead_in = f"until_{tags.triggers.index(trigger)}"
            lines.append(f"{lead_in}[lazy]: TEXT {literal(trigger)}")
            later.append(f"{lead_in} {literal(tag.begin.removeprefix(trigger))} {rest}")
    if tags.stop_after_first:
        start = "first" if tags.at_least_one else "later | TEXT"
    else:
        start = "first later* TEXT" if tags.at_least_one else "later* TEXT"
    rules = [f"start: {start}", f"first: {' | '.join(first)}", f"later: {' | '.join(later)}"]
    return "\n".join([*rules, *dict.fromkeys(lines)])
