"""Markdown reports, read back by markdown-it."""

from markdown_it import MarkdownIt

import decodescope
from decodescope.export.markdown import as_markdown
from decodescope.presentation.blocks import FactList, Grid, Passage
from paper import paper_session, save

NASTY = "- <img src=x> [a](b) **c** _d_ `e` ~~f~~ | &amp; \\ # https://g.h www.i.j $k$"
PLAIN = {
    "heading",
    "paragraph",
    "bullet_list",
    "list_item",
    "table",
    "thead",
    "tbody",
    "tr",
    "th",
    "td",
}


def parsed(text):
    return MarkdownIt("commonmark").enable(["table", "strikethrough"]).parse(text)


def test_text_stays_text_in_every_kind_of_block():
    fenced = f"```\n{NASTY}\n````\n<script>"
    blocks = [
        FactList({"a": NASTY}),
        Grid(["b", NASTY], [[NASTY, "c"]]),
        Passage([NASTY]),
        Passage([fenced], is_verbatim=True),
    ]
    tokens = parsed(as_markdown(NASTY, blocks))
    assert {token.type.rpartition("_")[0] for token in tokens if token.nesting} <= PLAIN
    inlines = [token.children for token in tokens if token.type == "inline"]
    assert {child.type for children in inlines for child in children} == {
        "text",
        "strong_open",
        "strong_close",
        "code_inline",
    }
    # Only a sentence keeps its code spans, and a title or a cell shows its backticks.
    has_code = [any(one.type == "code_inline" for one in children) for children in inlines]
    assert has_code == [False, True, False, False, False, False, True]
    texts = [
        "".join(f"`{one.content}`" if one.type == "code_inline" else one.content for one in own)
        for own in inlines
    ]
    assert texts == [NASTY, f"a: {NASTY}", "b", NASTY, NASTY, "c", NASTY]
    assert [token.content for token in tokens if token.type == "fence"] == [fenced + "\n"]


def test_nobody_is_mentioned_and_no_issue_linked():
    (inline,) = [
        token for token in parsed(as_markdown("@someone #12", [])) if token.type == "inline"
    ]
    assert "".join(child.content for child in inline.children) == "@\u200bsomeone #\u200b12"


def test_a_caveat_is_in_every_report(cli, tmp_path):
    session = paper_session([b"a", b"b"])
    info = session.info.model_copy(update={"notes": ("Mind the gap.",)})
    save(type(session)(info, session.tables, session.wide, session.outcome), tmp_path / "a.h5")
    assert cli("export", "a.h5", "-o", "a.md").returncode == 0
    assert (
        "Mind the gap."
        in (tmp_path / "a.md").read_text()
        == decodescope.markdown(tmp_path / "a.h5")
    )
    assert decodescope.report(tmp_path / "a.h5")["notes"] == ["Mind the gap."]
