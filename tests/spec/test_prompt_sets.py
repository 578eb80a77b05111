import json
import pickle
import shlex

import pyarrow
import pyarrow.parquet
import pytest

from decodescope.errors import DecodescopeError
from decodescope.spec.groups.prompts import MAX_PROMPTS
from decodescope.spec.prompt_sets.reading import read_prompts

TEXTS = ["Hi, you; all", 'Say "é"\ntwice']


@pytest.fixture
def read(tmp_path):
    def reading(name, text, column=None):
        (tmp_path / name).write_bytes(text.encode())
        return read_prompts(tmp_path / name, column)

    return reading


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.csv", 'id,prompt\n1,"Hi, you; all"\n2,"Say ""é""\ntwice"\n'),
        ("a.CSV", '\ufeffID; Prompt \r\n1;"Hi, you; all"\r\n;\r\n2;"Say ""é""\r\ntwice"\r\n\r\n'),
        ("a.csv", 'sep=;\nMy set, again;;\n;;\n;PROMPT;\n;"Hi, you; all";\n;"Say ""é""\ntwice";'),
        ("a.csv", 'prompt\n"Hi, you; all"\n"Say ""é""\ntwice"'),
        ("a.tsv", 'prompt\nHi, you; all\n"Say ""é""\ntwice"'),
        ("a.csv", 'id, question\n1, "Hi, you; all"\n2, "Say ""é""\ntwice"\n'),
        ("a.JSONL", f"{json.dumps(TEXTS[0])}\n\n{json.dumps({'Prompt': TEXTS[1], 'id': 2})}\n"),
        ("a.json", json.dumps([TEXTS[0], {"prompt": TEXTS[1]}], indent=1)),
        ("a.json", json.dumps({"prompts": TEXTS})),
        ("a.json", "\n".join(json.dumps({"text": text}) for text in TEXTS)),
    ],
)
def test_a_file_as_users_save_it(read, name, text):
    prompts = read(name, text)
    assert [(prompt.text, prompt.templated) for prompt in prompts] == [(it, False) for it in TEXTS]


def test_plain_text_has_a_prompt_on_each_line(read):
    assert [it.text for it in read("a.txt", "\ufeffone\r\n\r\n two\u2028\n")] == [
        "one",
        " two\u2028",
    ]


def test_mlperf_columns_in_each_format(read, tmp_path):
    row = {
        "id": "train.7",
        "question": "Hi",
        "input": "<s>[INST] Hi [/INST]",
        "tok_input": [1, 5, 6],
        "ref_output": "Yes",
        "tok_ref_output_len": 2,
        "stop_sequence": "\n```\n",
    }
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist([row]), tmp_path / "a.parquet")
    cells = 'train.7,Hi,<s>[INST] Hi [/INST],[1 5 6],Yes,2.0,"\n```\n"'
    for (prompt,) in (
        read_prompts(tmp_path / "a.parquet"),
        read("a.jsonl", json.dumps(row)),
        read("a.csv", f"{','.join(row)}\n{cells}"),
    ):
        assert (prompt.text, prompt.templated, prompt.ids) == (row["input"], True, (1, 5, 6))
        assert (prompt.name, prompt.reference_length, prompt.stop) == ("train.7", 2, ("\n```\n",))


def test_a_conversation_gives_its_last_answer_as_the_reference(read):
    turns = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Yes"}]
    for (prompt,) in (
        read("a.jsonl", json.dumps({"messages": turns})),
        read("a.csv", f'messages\n"{turns}"'),
    ):
        assert ([it.content for it in prompt.messages], prompt.reference) == (["Hi"], "Yes")


@pytest.mark.parametrize(
    ("name", "text", "columns"),
    [
        ("a.csv", "left,right\na,b", "left, right"),
        ("a.csv", "question,input,right\na,c,b", "question, input, right"),
        ("a.jsonl", '{"text": "a", "question": "c", "Right": "b"}', "text, question, Right"),
    ],
)
def test_an_ambiguous_file_names_its_columns_and_the_option(read, name, text, columns):
    with pytest.raises(DecodescopeError, match=f"{columns}. Choose one with --prompt-column"):
        read(name, text)
    assert [prompt.text for prompt in read(name, text, "right")] == ["b"]


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.jsonl", "\n", "no prompts"),
        ("a.jsonl", '"a"\n\n{\n7', r"Line 3 .* not JSON.* 1 more .*\(line 4\)"),
        ("a.jsonl", '{"prompt": "a"}\n{"id": 2}', "Line 2 .* It has: id"),
        ("a.json", '["a", {"messages": [{"role": "user"}]}]', "Item 2 .* lacks a role, or text"),
        ("a.jsonl", '[{"role": "usr", "content": "a"}]', "role is user. Its roles are: usr"),
        ("a.jsonl", '[{"role": "user", "content": " "}]', "has no text in a message"),
        ("a.csv", "id,prompt\n1,a\n\n2,", "Row 4 .* no text in prompt"),
        ("a.csv", "id,prompt\n1,a, b", "Row 2 .* more cells than the header"),
        ("a.csv", 'id,prompt\n1,a\n2,"b\n3,c', "Row 3 .* Check its double quotes"),
        ("a.csv", 'tok_input\n"[1, 2, ..., 9]"', "Row 2 .* list of token ids"),
        ("a.csv", "prompt,Prompt\na,b", "two columns named prompt"),
        ("a.parquet", "prompt\na", "as Parquet"),
        ("a.xlsx", "", "as a workbook"),
        ("a.docx", "", "Save it as one of"),
        ("a.jsonl.gz", '"a"', "not a whole gzip file"),
        pytest.param("a.txt", "a\n" * (MAX_PROMPTS + 1), "over the limit of 100,000", id="long"),
    ],
)
def test_what_cannot_be_read_is_named(read, name, text, message):
    with pytest.raises(DecodescopeError, match=message):
        read(name, text)


def test_a_key_that_a_row_gives_twice_is_refused(read):
    with pytest.raises(DecodescopeError, match="prompt is given twice"):
        read("a.jsonl", '{"prompt": "a", "prompt": "b"}')


def test_a_pickle_is_refused_with_the_line_that_converts_it(tmp_path):
    (path := tmp_path / "my set; 1.pkl").write_bytes(pickle.dumps(["a"]))
    with pytest.raises(DecodescopeError, match="is a pickle") as refusal:
        read_prompts(path)
    _, _, code, source, target = shlex.split(str(refusal.value).partition("convert it: ")[2])
    assert "read_pickle" in code and (source, target) == (str(path), "my set; 1.jsonl")


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Prompts\n\nid,prompt\n1,a", ["a"]),
        ("Prompts,\nNo,Prompt\n1,a", ["a"]),
        ("prompts\nStop, thief\nb", ["Stop, thief", "b"]),
        ('id,prompt\n1,"Sort:\nid\ttext\tstop\n1\ta\tb"', ["Sort:\nid\ttext\tstop\n1\ta\tb"]),
    ],
)
def test_neither_a_title_nor_a_prompt_is_taken_for_the_header(read, text, expected):
    assert [prompt.text for prompt in read("a.csv", text)] == expected


def test_two_rows_that_could_be_the_header_are_named(read):
    with pytest.raises(DecodescopeError, match=r"Rows 1 and 3 .* could each be its header"):
        read("a.csv", "prompt\nHi\nName the fields: name, id, text, and date\nBye, then, friend")


def test_a_system_column_is_sent_or_refused(read):
    turns = [{"role": "user", "content": "Hi"}]
    for row in ({"prompt": "Hi"}, {"messages": turns}):
        (prompt,) = read("a.jsonl", json.dumps(row | {"system": "In French."}))
        assert [(it.role, it.content) for it in prompt.messages] == [
            ("system", "In French."),
            ("user", "Hi"),
        ]
    with pytest.raises(DecodescopeError, match="has a system column"):
        read("a.jsonl", json.dumps({"input": "[INST] Hi", "system": "In French."}))


def test_ids_that_cannot_be_checked_give_way_to_the_text(read):
    (prompt,) = read("a.jsonl", json.dumps({"question": "Hi", "tok_input": [5, 6]}))
    assert (prompt.text, prompt.ids) == ("Hi", ())


def test_conversations_with_nothing_to_answer_are_left_out_and_counted(read):
    def conversation(*roles, **columns):
        return {"conversations": [{"from": role, "value": "Hi"} for role in roles]} | columns

    rows = [
        conversation(timestamp_ms=0),
        conversation("human", "gpt", timestamp_ms=10),
        conversation("gpt", timestamp_ms=20),
        conversation("gpt", "human", timestamp_ms=50),
    ]
    first, second = read("a.json", json.dumps(rows))
    assert (first.place, second.place) == ("item 2", "item 4")
    assert first.unused[0] == "2 conversations with no user text"
    assert second.timestamp_ms - first.timestamp_ms == 40
    with pytest.raises(DecodescopeError, match=r"Item 5 .* Its roles are: usr"):
        read("a.json", json.dumps([*rows, conversation("usr")]))
