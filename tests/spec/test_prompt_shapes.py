"""Sets of prompts in other tools' shapes."""

import gzip
import json

import openpyxl
import pytest

from decodescope.errors import DecodescopeError
from decodescope.spec.prompt_sets.reading import read_prompts

HI = [{"role": "user", "content": "Hi"}]
SCHEMA = {"type": "integer"}
CALL = {"id": "c", "type": "function", "function": {"name": "tide", "arguments": {"port": "Vigo"}}}


@pytest.fixture
def read(tmp_path):
    def reading(content, name="a.jsonl", column=None):
        (tmp_path / name).write_text(content if isinstance(content, str) else json.dumps(content))
        prompts = read_prompts(tmp_path / name, column)
        return [
            one.model_dump(mode="json", exclude_defaults=True, exclude={"place"}) for one in prompts
        ]

    return reading


def turns(**contents):
    return [{"role": role.rstrip("_"), "content": content} for role, content in contents.items()]


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        (
            {"instruction": "Add.", "input": "1, 2", "output": "3", "text": "All of it"},
            {"text": "Add.\n\n1, 2", "reference": "3", "unused": ["text"]},
        ),
        (
            {"instruction": "So?", "input": "", "system": "Be kind.", "history": [["Hi", "Yes"]]},
            {"messages": turns(system="Be kind.", user="Hi", assistant="Yes", user_="So?")},
        ),
        (
            {"instruction": "Who?", "context": "Ann ran.", "response": "Ann", "category": "qa"},
            {"text": "Who?\n\nAnn ran.", "reference": "Ann", "unused": ["category"]},
        ),
        (
            {"question": "Who?", "context": "Ann ran.", "answers": {"text": ["Ann"]}},
            {"text": "Ann ran.\n\nWho?", "reference": "Ann"},
        ),
        (
            {"id": 0, "system_prompt": "Be kind.", "question": "Hi", "response": "Yes"},
            {"messages": turns(system="Be kind.", user="Hi"), "reference": "Yes", "name": "0"},
        ),
        (
            {"prompt": "def f():\n", "suffix": "", "canonical_solution": "  pass"},
            {"prefix": "def f():\n", "reference": "  pass"},
        ),
        (
            {
                "conversations": [
                    {"from": "human", "value": "Hi"},
                    {"from": "gpt", "value": "Yes", "weight": 1},
                ]
            },
            {"messages": HI, "reference": "Yes", "unused": ["a message's weight"]},
        ),
        (
            {
                "messages": [
                    {"role": "user", "content": [{"type": "text", "text": text} for text in "AB"]}
                ]
            },
            {"messages": turns(user="A\nB")},
        ),
        (
            {
                "custom_id": "r",
                "url": "/v1/completions",
                "body": {"prompt": "Hi", "stop": "\n", "seed": -1},
            },
            {"text": "Hi", "name": "r", "stop": ["\n"], "settings": {"raw": True}},
        ),
        (
            {
                "model": "m",
                "prompt": "Hi",
                "suffix": "",
                "context": [1],
                "options": {"num_predict": 3},
            },
            {"text": "Hi", "settings": {"max_tokens": 3}, "unused": ["model", "context"]},
        ),
        (
            {"params": {"system": [{"text": "Be kind."}], "messages": HI, "stop_sequences": ["a"]}},
            {"messages": turns(system="Be kind.", user="Hi"), "stop": ["a"]},
        ),
        (
            {"text": "Hi", "output_length": 9, "top_k": -1, "frequency_penalty": 0.0},
            {
                "text": "Hi",
                "settings": {
                    "max_tokens": 9,
                    "min_tokens": 9,
                    "sampling.top_k": 0,
                    "sampling.frequency_penalty": 0,
                },
            },
        ),
        (
            {
                "messages": HI,
                "chat_template_kwargs": {"enable_thinking": False},
                "guided_regex": "a+",
            },
            {
                "messages": HI,
                "settings": {
                    "template_args": ["enable_thinking=false"],
                    "grammar.format": "regex",
                    "grammar.text": "a+",
                },
            },
        ),
        ({"prompt": "Is it a cat?", "context": "cat"}, {"text": "cat\n\nIs it a cat?"}),
        (
            {"model": "m", "input": "Hi", "output_tokens": 0},
            {"text": "Hi", "unused": ["model"]},
        ),
        (
            {
                "model": "m",
                "prompt": "Hi",
                "max_tokens": 2,
                "do_sample": 0.0,
                "stop_sequences": "\n",
                "stop": "a",
            },
            {
                "text": "Hi",
                "stop": ["a", "\n"],
                "settings": {"max_tokens": 2, "sampling.temperature": 0},
                "unused": ["model"],
            },
        ),
        (
            {"messages": turns(user="Hi", assistant="{"), "continue_final_message": True},
            {"messages": HI, "answer_start": "{"},
        ),
        (
            {"prompt": "Be brief", "data": [{"question": "Hi"}]},
            {"text": "Hi", "unused": ["the file's own prompt"]},
        ),
        (
            {"question": "Count", "schema": "CREATE TABLE t", "format": "sql", "seed": "A story"},
            {"text": "Count", "unused": ["schema", "format", "seed"]},
        ),
    ],
)
def test_each_shape(read, row, expected):
    assert read(row) == [expected]


def test_mt_benchs_row_gives_a_prompt_for_each_turn(read):
    assert read({"question_id": 81, "turns": ["Hi", "So?"], "reference": ["Yes", "No"]}) == [
        {"text": "Hi", "reference": "Yes", "name": "81"},
        {"messages": turns(user="So?"), "follows": True, "reference": "No", "name": "81"},
    ]


@pytest.mark.parametrize(
    "later",
    [
        [
            {
                "role": "assistant",
                "content": None,
                "tool_calls": [
                    CALL | {"function": {"name": "tide", "arguments": '{"port": "Vigo"}'}}
                ],
            },
            {"role": "tool", "tool_call_id": "c", "content": "4 m"},
        ],
        [
            {
                "role": "assistant",
                "content": [
                    {"type": "tool_use", "id": "c", "name": "tide", "input": {"port": "Vigo"}}
                ],
            },
            {
                "role": "user",
                "content": [{"type": "tool_result", "tool_use_id": "c", "content": "4 m"}],
            },
        ],
    ],
    ids=["openai", "anthropic"],
)
def test_tools_and_their_calls(read, later):
    (prompt,) = read({"messages": HI + later, "tools": [{"name": "tide", "input_schema": SCHEMA}]})
    assert prompt["settings"]["tools"] == [
        {"type": "function", "function": {"name": "tide", "parameters": SCHEMA}}
    ]
    assert prompt["messages"][1:] == [
        {"role": "assistant", "content": "", "tool_calls": [CALL]},
        {"role": "tool", "content": "4 m", "tool_call_id": "c"},
    ]


@pytest.mark.parametrize(
    "table",
    [
        {"prompt": {"0": "a", "1": "b"}, "max_tokens": {"0": 3.0, "1": None}},
        {"0": {"prompt": "a", "max_tokens": 3}, "1": {"prompt": "b", "max_tokens": float("nan")}},
        {"columns": ["prompt", "max_tokens"], "index": [0, 1], "data": [["a", 3], ["b", None]]},
        {"prompt": ["a", "b"], "max_tokens": [3, None]},
        {
            "data": [
                {"paragraphs": [{"qas": [{"question": "a", "max_tokens": 3}, {"question": "b"}]}]}
            ]
        },
    ],
)
def test_each_layout_of_one_json_document(read, table):
    assert read(table, "a.json") == [{"text": "a", "settings": {"max_tokens": 3}}, {"text": "b"}]


def test_the_cells_of_a_table(read):
    text = "Prompt;Temperature;Max tokens;Reference;Schema;Mood\n"
    text += f'a;0,125;1,024;;"{SCHEMA}";\nb;;;c;;glad\nd;;;;;sad'
    first, second, third = read(text, "a.csv")
    assert json.loads(first["settings"].pop("grammar.text")) == SCHEMA
    assert first["settings"] == {
        "sampling.temperature": 0.125,
        "max_tokens": 1024,
        "grammar.format": "json",
    }
    assert "reference" not in first and third == {"text": "d"}
    assert second == {"text": "b", "reference": "c", "unused": ["Mood"]}


def test_text_files_that_are_tables(read):
    assert [one["text"] for one in read('id\tprompt\n1\t"Hi" in French?\n2\tb', "a.tsv")] == [
        '"Hi" in French?',
        "b",
    ]
    assert (
        read("id\tprompt\n1\ta", "a.txt")
        == read("id\task\n1\ta", "a.txt", "ask")
        == [{"text": "a", "name": "1"}]
    )
    assert read('Prompt\n"Hi", you', "a.txt") == [{"text": '"Hi", you'}]
    assert len(read("Name the fields: id, text, and date\nb", "a.txt")) == 2


def test_a_chosen_column_keeps_what_goes_with_it(read):
    assert read({"instruction": "Add.", "input": "1"}, column="instruction") == [
        {"text": "Add.\n\n1"}
    ]


def test_gzip_and_a_workbook(tmp_path):
    (tmp_path / "a.csv.gz").write_bytes(gzip.compress(b"id,prompt\n1,2024\n2,b"))
    book = openpyxl.Workbook()
    book.active.append(["About this set"])
    sheet = book.create_sheet("Set")
    for row in (["My prompts"], [], [None, "ID", "Prompt"], [None, 1, 2024], [], [None, 2, "b"]):
        sheet.append(row)
    book.save(tmp_path / "a.xlsx")
    for name in ("a.csv.gz", "a.xlsx"):
        assert [(one.name, one.text) for one in read_prompts(tmp_path / name)] == [
            ("1", "2024"),
            ("2", "b"),
        ]
    for failed in ("#N/A", "=1+1"):
        sheet["C9"] = failed
        book.save(tmp_path / "a.xlsx")
        with pytest.raises(DecodescopeError, match="the cell C9"):
            read_prompts(tmp_path / "a.xlsx")
    sheet["C9"] = None
    book.copy_worksheet(sheet)
    book.save(tmp_path / "a.xlsx")
    with pytest.raises(DecodescopeError, match="on the sheets Set, Set Copy"):
        read_prompts(tmp_path / "a.xlsx")


@pytest.mark.parametrize(
    ("more", "message"),
    [
        ({"temperature": "hot"}, "temperature is 'hot'"),
        ({"max_tokens": "1.000"}, "may set thousands apart"),
        ({"ignore_eos": "WAHR"}, "true or false"),
        ({"raw": True}, "need the chat template"),
        ({"images": ["aGk="]}, "only text can be sent"),
        ({"max_tokens": 0}, "max_tokens is 0"),
        ({"dynatemp_range": 0.5}, "sets dynatemp_range, which is unsupported"),
        ({"logit_bias": [["Hi", 1]]}, "logit_bias for a text"),
        ({"response_format": {"type": "json_schema"}}, "response_format that holds no schema"),
        ({"json_schema": SCHEMA, "guided_regex": "a"}, "a grammar in each"),
        ({"tools": [{"type": "web_search"}]}, "with a name"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "type image_url"),
    ],
)
def test_what_cannot_take_effect_is_refused(read, more, message):
    with pytest.raises(DecodescopeError, match=f"Line 1 .*{message}"):
        read({"messages": HI} | more)


def test_a_row_that_lacks_its_instruction_is_not_read_as_another_shape(read):
    with pytest.raises(DecodescopeError, match=r"Item 1 .* no text in instruction"):
        read([{"instruction": None, "input": "1"}, {"instruction": "Add.", "input": "2"}], "a.json")


def test_columns_of_different_lengths_are_refused_and_a_list_of_stops_is_shared(read):
    assert [one["stop"] for one in read({"prompt": ["a", "b"], "stop": ["x", "y"]}, "a.json")] == [
        ["x", "y"]
    ] * 2
    with pytest.raises(DecodescopeError, match="not as many values of reference"):
        read({"prompt": ["a", "b"], "reference": ["x"]}, "a.json")


def test_the_format_json_is_a_grammar_only_in_a_request(tmp_path):
    rows = [{"prompt": "Hi", "format": "json"}, {"model": "m", "prompt": "Hi", "format": "json"}]
    (path := tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, rows)))
    data, request = read_prompts(path)
    assert not data.settings and data.unused == ("format",)
    assert json.loads(request.settings["grammar.text"]) == {"type": "object"}
