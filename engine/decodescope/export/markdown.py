"""A report as GitHub's Markdown, in which users' and models' text stays text."""

import re
from collections.abc import Iterable, Sequence

from decodescope.formatting import CODE_SPAN, visible
from decodescope.presentation.blocks import Block, FactList, Grid, Passage, SideBySide, Span

# Marks that act anywhere; those that make a link of bare text; and those that act at the start.
_MARKS = re.compile(r"[\\`*_\[\]<>|~&#$]|:(?=//|\w+:)|(?<=www)\.|^[-+=]", re.IGNORECASE)
# No escape keeps GitHub from notifying a person or linking an issue, but a space of no width does.
_MENTIONS = re.compile(r"(@|#(?=\d))")


def as_markdown(title: str, blocks: Iterable[Block]) -> str:
    parts = [f"## {_escaped(title)}"]
    for block in blocks:
        match block:
            case FactList(facts):
                parts.append(
                    "\n".join(
                        f"- **{_escaped(name)}:** {_sentence(text)}" for name, text in facts.items()
                    )
                )
            case Grid(headings, rows):
                rule = ["---", *["--:"] * (len(headings) - 1)]
                parts.append("\n".join([_row(headings), f"|{'|'.join(rule)}|", *map(_row, rows)]))
            case Passage():
                parts += _passage(block)
            case SideBySide(name, (left, right), (before, after)):
                cells = f"| {_marked(before, 'del')} | {_marked(after, 'ins')} |"
                table = "\n".join([_row([left, right]), "|---|---|", cells])
                parts += [f"**{_escaped(name)}**", table]
    return "\n\n".join(filter(None, parts)) + "\n"


def _passage(passage: Passage) -> list[str]:
    title = [f"**{_escaped(passage.title)}**"] if passage.title else []
    if passage.is_lead:
        return [f"**{_sentence(line)}**" for line in passage.lines]
    if not passage.is_verbatim:
        return [*title, *map(_sentence, passage.lines)]
    text = visible("\n".join(passage.lines), keep="\n\t")
    # Longer than any in the text, which so cannot end it.
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return [*title, f"{fence}text\n{text}\n{fence}"]


def _marked(spans: list[Span], tag: str) -> str:
    """For a table's cell, which is one line, and in which spaces would run together."""
    parts = []
    for span in spans:
        lines = (_without_marks(visible(line)) for line in span.text.split("\n"))
        text = re.sub("(?<![^ >]) ", "&nbsp;", "<br>".join(lines))
        parts.append(f"<{tag}>{text}</{tag}>" if span.is_marked else text)
    return "".join(parts)


def _row(cells: Sequence[str]) -> str:
    return f"| {' | '.join(map(_escaped, cells))} |"


def _escaped(text: str) -> str:
    return _without_marks(visible(text).strip())


def _sentence(text: str) -> str:
    """What a sentence has between backticks stays code, in which nothing is a mark."""
    parts = CODE_SPAN.split(visible(text).strip())
    is_safe = not any("`" in part for part in parts) and not any("|" in one for one in parts[1::2])
    if not is_safe:
        return _escaped(text)
    return "".join(f"`{part}`" if at % 2 else _without_marks(part) for at, part in enumerate(parts))


def _without_marks(text: str) -> str:
    return _MENTIONS.sub(r"\1&#8203;", _MARKS.sub(r"\\\g<0>", text))
