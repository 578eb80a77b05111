import json

import pytest

import tiny
from decodescope.analysis.report import session_report
from decodescope.errors import DecodescopeError
from decodescope.spec.resolving import make_spec
from decodescope.worker.tokenization.encoding import Encoder
from decodescope.worker.tokenization.token_table import TokenTable

INSTRUCT = (
    "{{ bos_token }}{% for m in messages %}{% if m.role == 'user' %} [INST] {{ m.content }} [/INST]"
    "{% elif m.role == 'assistant' %} {{ m.content }}{{ eos_token }}"
    "{% else %}{{ raise_exception('No system role') }}{% endif %}{% endfor %}"
)
CHAT_ML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "<|im_start|>assistant\n\n"
)


def encode(*prompts, template=INSTRUCT, context=200, **settings):
    tokenizer = tiny.make_tokenizer()
    tokenizer.chat_template = template
    table = TokenTable.of_tokenizer(tokenizer, None)
    return Encoder(make_spec({"prompts": prompts} | settings), tokenizer, table, context).encode()


def templated(text, **more):
    return {"text": text, "templated": True} | more


@pytest.mark.parametrize(
    ("template", "text"),
    [
        (INSTRUCT, "<s> [INST] Hi\n [/INST]"),
        (INSTRUCT, " [INST] Hi [/INST]"),
        (INSTRUCT, "<s> [INST] Hi [/INST] Yes</s> [INST] So? [/INST] Here is the code:"),
        (CHAT_ML, "<|im_start|>user\n\nHi\n<|im_end|>\n<|im_start|>assistant\n"),
        (
            CHAT_ML,
            "<|im_start|>system\nA<|im_end|>\n<|im_start|>user\nB<|im_end|>\n<|im_start|>assistant\n",
        ),
    ],
)
def test_text_in_the_template_passes_with_one_bos(template, text):
    (encoded,), checks = encode(templated(text), template=template)
    assert checks == [] and encoded.ids.tolist() == [tiny.BOS, *tiny.ids(text.removeprefix("<s>"))]


@pytest.mark.parametrize(
    ("template", "text", "actual", "wanted"),
    [
        (INSTRUCT, "<s>[INST] Hi [/INST]", '"[INST]·Hi', '"·[INST]·Hi'),
        (INSTRUCT, "<s> [INST] Hi[/INST]", "Hi[/INST]", "Hi·[/INST]"),
        (INSTRUCT, "<s> [INST]  Hi [/INST]", "]··Hi", "]·Hi"),
        (INSTRUCT, "<s> [INST] Hi [/INST] ", '[/INST]·"', '[/INST]"'),
        (INSTRUCT, "<s> [INST] A [/INST] B</s>[INST] C [/INST]", "</s>[INST]", "</s>·[INST]"),
        (INSTRUCT, "Hi", '"Hi"', '"·[INST]·…"'),
        (
            CHAT_ML,
            "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant",
            'assistant"',
            r'assistant\n"',
        ),
        (CHAT_ML, "<|im_start|>user\nHi<|im_end|>\n", r'<|im_end|>\n"', "assistant"),
    ],
)
def test_a_departure_is_shown_with_its_spaces(template, text, actual, wanted):
    _, (check,) = encode("Fine", templated(text), template=template)
    own, expected = check.message.partition(": ")[2].split("the template")
    assert (check.kind, check.requests) == ("template", (1,))
    assert actual in own and wanted in expected


@pytest.mark.parametrize(
    ("prompt", "kind", "fails"),
    [
        ({"ids": [0, 0, 9]}, "doubled_bos", False),
        (templated("<s><s> [INST] Hi [/INST]"), "doubled_bos", False),
        ("[INST] Hi [/INST]", "templated_twice", False),
        ({"text": "Hi", "reference": ""}, "short_reference", False),
        ({"text": "Hi", "reference_length": 0}, "short_reference", False),
        (templated(" [INST] Hi [/INST]", ids=[0, 9]), "other_tokenizer", False),
        ("x" * 200, "too_long", True),
        ({"ids": [5000]}, "unusable", True),
        ({"messages": [{"role": "system", "content": "A"}]}, "unusable", True),
    ],
)
def test_each_check(prompt, kind, fails):
    encoded, (check,) = encode({"text": "Fine", "reference": "a"}, prompt, prompt)
    assert (check.kind, check.requests) == (kind, (1, 2))
    assert [bool(prompt.error) for prompt in encoded] == [False, fails, fails]


def test_ids_that_spell_their_text_are_sent_as_they_are():
    ids = [tiny.BOS, *tiny.ids(" [INST] o"), *tiny.ids("k [/INST]")]
    (encoded,), checks = encode(templated("<s> [INST] ok [/INST]", ids=ids))
    assert checks == [] and encoded.ids.tolist() == ids


def test_a_prompt_that_is_too_long_fails_alone(run):
    long = {"text": "x" * tiny.CONTEXT, "place": "row 3"}
    data = session_report(run(prompts=["a", long, {"text": "b", "stop": ["\ue000"]}], max_tokens=2))
    assert [request["finish_reason"] for request in data["requests"]] == [
        "length",
        "error",
        "length",
    ]
    assert data["status"] == "finished" and "row 3" in data["requests"][1]["problem"]
    assert [finding["kind"] for finding in data["findings"]] == ["too_long"]
    with pytest.raises(DecodescopeError, match="row 3"):
        run(prompts=[long])


def test_each_row_has_its_own_stop_strings(run):
    grammar = {"format": "regex", "text": "xyz"}
    data = session_report(run(prompts=[{"text": "a", "stop": ["y"]}, "a"], grammar=grammar))
    assert [request["text"] for request in data["requests"]] == ["x", "xyz"]


def test_inspect_checks_a_set_with_no_weights(cli, tmp_path):
    tiny.make_tokenizer().save_pretrained(tmp_path / "model")
    (tmp_path / "a.csv").write_text(
        "id;input\n1;<|user|>a<|assistant|>\n2;<|user|> b<|assistant|>\n"
    )
    ran = cli("inspect", "model", "--prompts", "a.csv", "--json")
    data = json.loads(ran.stdout)
    assert (ran.returncode, data["fim"], data["eos_ids"]) == (1, None, [tiny.EOS])
    assert data["prompt_text"] == "<s><|user|>a<|assistant|>"
    assert [(check["kind"], check["requests"]) for check in data["checks"]] == [("template", [1])]


TIDE = {"name": "tide", "description": "Its height.", "parameters": {"properties": {"port": {}}}}
CALL = {"function": {"name": "tide", "arguments": {"port": "Vigo"}}}
HISTORY = [
    {"role": "system", "content": "a"},
    {"role": "user", "content": 'Say "é"'},
    {"role": "assistant", "content": "", "tool_calls": [CALL]},
    {"role": "tool", "content": "4 m"},
]


def test_tools_calls_and_arguments_reach_the_template():
    settings = {"tools": [TIDE], "template_args": ["enable_thinking=False"]}
    (encoded,), checks = encode(
        {"messages": HISTORY}, template=tiny.AGENT_TEMPLATE, context=999, **settings
    )
    assert checks == [] and tiny.make_tokenizer().decode(encoded.ids) == (
        f'[{json.dumps(TIDE)}]<|system|>a<|user|>Say "é"<|assistant|>{json.dumps(CALL["function"])}'
        "<|tool|>4 m<|assistant|><think></think>"
    )
    _, (check,) = encode(
        "Hi", template=tiny.AGENT_TEMPLATE, template_args={"enable_thinkng": False}
    )
    assert check.kind == "unusable" and "enable_thinkng" in check.message


@pytest.mark.parametrize(
    ("old", "new", "kind", "named"),
    [
        ("m.content", "m.content | tojson | trim", None, None),
        (
            "in messages",
            "in messages if m.role != 'system'",
            "dropped_text",
            "text of message 1 (system)",
        ),
        ("m.content", "m.content[:4]", "dropped_text", "text of message"),
        ("tools or []", "[]", "dropped_text", "the tool tide"),
        ("tool.function | tojson", "tool.function.name", "dropped_text", "description of the tool"),
        ("m.tool_calls", "[]", "dropped_text", "a tool call of message 3"),
        ("if add_generation_prompt", "if false", "no_assistant_turn", '4·m"'),
        ("%}<|assistant|>", "%}<|user|>", "no_assistant_turn", '<|user|>"'),
        ("%}<|assistant|>", "%}<|assistant|></s>", "no_assistant_turn", '</s>"'),
    ],
)
def test_the_rendered_prompt_is_held_to_what_was_given(old, new, kind, named):
    template = tiny.AGENT_TEMPLATE.replace(old, new)
    _, checks = encode({"messages": HISTORY}, template=template, tools=[TIDE], context=999)
    assert [check.kind for check in checks] == ([kind] if kind else [])
    assert all(named in check.message for check in checks)


WITH_DEFAULT = (
    "{% if messages[0].role != 'system' %}<|im_start|>system\nBe kind.<|im_end|>\n{% endif %}"
    + CHAT_ML
)
ASKED = "<|im_start|>user\nHi<|im_end|>\n"
OPENED = "<|im_start|>assistant\n"


@pytest.mark.parametrize(
    ("template", "text", "causes"),
    [
        (WITH_DEFAULT, ASKED + OPENED, ["lacks the system message"]),
        (WITH_DEFAULT, ASKED, ["lacks the system message", "before the answer begins"]),
        (CHAT_ML, f"{ASKED}{OPENED}Yes<|im_end|>\n{ASKED}", ["before the answer begins"]),
        (CHAT_ML, f"{ASKED}<|im_start|>bot\nYes<|im_end|>\n{ASKED}{OPENED}", ["<|im_start|>bot"]),
    ],
)
def test_the_real_difference_is_named(template, text, causes):
    _, (check,) = encode(templated(text), template=template)
    parts = check.message.split("; and ")
    assert all(cause in part for cause, part in zip(causes, parts, strict=True))


def test_the_start_of_an_answer_follows_the_assistants_turn():
    (encoded,), checks = encode(
        {"messages": [{"role": "user", "content": "Hi"}], "answer_start": "{"}
    )
    assert checks == [] and tiny.make_tokenizer().decode(encoded.ids) == "<s> [INST] Hi [/INST]{"
