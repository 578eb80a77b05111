"""Files of prompts that are large, sparse, or have a stray quote."""

import csv
import json
import tracemalloc

import openpyxl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from decodescope import files
from decodescope.errors import DecodescopeError, StoppedError
from decodescope.spec.prompt_sets.json_files import json_file_rows
from decodescope.spec.prompt_sets.reading import read_prompts

VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(), inner, max_size=3),
    max_leaves=6,
)


@pytest.mark.parametrize("separator", ",;\t")
@pytest.mark.parametrize(
    "rows",
    [
        ["id|prompt", '7|"Go on', "8|Why", '9|A pipe of 2"', "10|End"],
        ["prompt|max_tokens", "First|4", '"Go on|5', "", 'A pipe of 2"|6'],
        ["name|prompt|answer", 'x|"Go on|Yes', 'y|How long|About 2"'],
    ],
)
def test_rows_between_stray_quotes_are_refused(tmp_path, rows, separator):
    (path := tmp_path / "a.csv").write_text("\n".join(rows).replace("|", separator))
    with pytest.raises(DecodescopeError, match=r'row \d .* double quote that begins "Go on'):
        read_prompts(path)


@pytest.mark.parametrize("separator", ",\t")
@pytest.mark.parametrize("ids", [["1", "2"], ["a", "b"]])
@pytest.mark.parametrize("columns", [["id", "prompt"], ["prompt", "id"]])
def test_a_cell_of_several_lines_is_one_prompt(tmp_path, separator, ids, columns):
    texts = ["Dear Ann,\nwell, hello", "Explain\nmax(a,b)", "def f():\n\treturn 1", "End\n"]
    with (path := tmp_path / "a.csv").open("w", newline="") as file:
        writer = csv.DictWriter(file, columns, delimiter=separator)
        writer.writeheader()
        writer.writerows({"id": ids[n % 2], "prompt": text} for n, text in enumerate(texts))
    assert [prompt.text for prompt in read_prompts(path)] == texts


@settings(deadline=None)
@given(
    items=st.lists(VALUES, max_size=4),
    indent=st.sampled_from([None, 1]),
    block=st.integers(1, 40),
    damage=st.none() | st.integers(1, 200),
)
def test_a_list_is_read_as_json_reads_it(tmp_path_factory, items, indent, block, damage):
    text = json.dumps(items, indent=indent)
    text = text[:damage] + text[damage + 1 :] if damage else text
    (path := tmp_path_factory.getbasetemp() / "list.json").write_text(text)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(files, "_BLOCK_LENGTH", block)
        try:
            found = [row for _, row in json_file_rows(path, True, None, lambda share: None)]
        except DecodescopeError as error:
            found = str(error)
    try:
        assert found == json.loads(text) or "given twice" in found
    except json.JSONDecodeError as error:
        assert f"at line {error.lineno}, column {error.colno}." in found or "given twice" in found


@pytest.mark.parametrize("suffix", ["json", "jsonl", "csv", "txt"])
def test_a_file_is_checked_in_full_without_being_held(tmp_path, suffix):
    text, count = "word " * 2000 + "\U0001f600", 4000
    row = json.dumps({"prompt": text}, ensure_ascii=False)
    whole = {
        "json": f"[{','.join([row] * count)}]",
        "jsonl": f"{row}\n" * count,
        "csv": "id,prompt\n" + f"1,{text}\n" * count,
        "txt": f"{text}\n" * count,
    }[suffix]
    (path := tmp_path / f"a.{suffix}").write_text(whole, encoding="utf-8")
    shares = []
    tracemalloc.start()
    try:
        prompts = read_prompts(path, report=shares.append, keep=3)
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert [prompt.text for prompt in prompts] == [text] * 3
    assert peak_bytes < path.stat().st_size / 2
    assert shares == sorted(shares) and shares[0] < 0.1 and shares[-1] == 1


def test_a_bad_row_is_named_though_it_would_not_be_kept(tmp_path):
    (path := tmp_path / "a.jsonl").write_text('"a"\n"b"\n{')
    with pytest.raises(DecodescopeError, match="Line 3"):
        read_prompts(path, keep=1)


def test_a_workbook_with_a_cell_in_its_last_corner(tmp_path):
    def stop(share):
        raise StoppedError

    book = openpyxl.Workbook()
    for row in (["question"], ["Version 2.0"], ["One_x000D_\ntwo"], [3.0]):
        book.active.append(row)
    book.active["XFD1048576"] = " "
    book.save(path := tmp_path / "a.xlsx")
    assert [prompt.text for prompt in read_prompts(path)] == ["Version 2.0", "One\r\ntwo", "3"]
    with pytest.raises(StoppedError):
        read_prompts(path, report=stop)
    book.active["XFD1048576"] = "a note"
    book.save(path)
    with pytest.raises(DecodescopeError, match=r"Row 1048576 .* no text in question"):
        read_prompts(path)
