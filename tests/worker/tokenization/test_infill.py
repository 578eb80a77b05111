import string

import gguf
import pytest
from tokenizers import pre_tokenizers

import tiny
from decodescope.analysis.requests.outputs import request_reports
from decodescope.errors import DecodescopeError
from decodescope.spec.resolving import make_spec
from decodescope.worker.studies.model_info import read_model_info

NORMAL, CONTROL, USER_DEFINED = 1, 3, 4
STARCODER = ["<fim_prefix>", "<fim_suffix>", "<fim_middle>", "<fim_pad>", "<file_sep>"]
DEEPSEEK = [f"<\uff5cfim▁{word}\uff5c>" for word in ("begin", "hole", "end")]
PRE, SUF, MID = 11, 12, 13


def vocabulary_file(
    path, marks=(), kind=CONTROL, model="llama", name="model", adds_bos=True, **keys
):
    """BOS is 1, EOS is 2, and `marks` begin at id 11."""
    start = ["<unk>", "<s>", "</s>", *(f"<unused{number}>" for number in range(8))]
    rest = [
        "▁",
        *string.ascii_letters,
        *string.punctuation,
        *(f"<0x{byte:02X}>" for byte in range(256)),
    ]
    if model == "gpt2":
        start[1], rest = "<\uff5cstart\uff5c>", [*pre_tokenizers.ByteLevel.alphabet(), "ok", "zq"]
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_name(name)
    writer.add_context_length(512)
    writer.add_block_count(1)
    writer.add_tokenizer_model(model)
    writer.add_token_list(tokens := [*start, *marks, *rest])
    writer.add_token_types([CONTROL] * len(start) + [kind] * len(marks) + [NORMAL] * len(rest))
    if model == "gpt2":
        # transformers 5.17 misreads a list of one.
        writer.add_token_merges(["o k", "z q"])
    else:
        writer.add_token_scores([0.0] * len(tokens))
    writer.add_add_bos_token(adds_bos)
    for key, token in ({"bos": 1, "eos": 2} | keys).items():
        writer.add_uint32(f"tokenizer.ggml.{key}_token_id", token)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    return tokens


@pytest.fixture
def look(tmp_path):
    """The inspection, and its prompt with ordinary tokens as their text."""

    def looking(*marks, settings=None, **options):
        tokens = vocabulary_file(path := tmp_path / "my-code-model.gguf", marks, **options)
        info = read_model_info(
            make_spec({"model": str(path), "prompt": ""} | (settings or {})),
            bool(settings),
            lambda *_: None,
        ).info
        return info, [
            token if token < 11 + len(marks) else tokens[token] for token in info.prompt_ids or ()
        ]

    return looking


CODE = {"prefix": "a", "suffix": "b"}


def test_a_name_gives_no_tokens(look):
    info, _ = look(name="my-code-model")
    assert info.fim is None and "no prefix or suffix or middle token" in info.no_fim
    assert (info.eos_ids, info.context_length) == ((2,), 512)


@pytest.mark.parametrize(
    ("marks", "options", "expected"),
    [
        (STARCODER, {"model": "gpt2", "adds_bos": False}, [PRE, "a", SUF, "b", MID]),
        (DEEPSEEK, {"model": "gpt2", "kind": USER_DEFINED}, [1, PRE, "a", SUF, "b", MID]),
        (["▁<PRE>", "▁<SUF>", "▁<MID>"], {"kind": NORMAL}, [1, PRE, "▁", "a", SUF, "b", MID]),
        (["[PREFIX]", "[MIDDLE]", "[SUFFIX]"], {"adds_bos": False}, [1, 13, "b", 11, "▁", "a"]),
        (
            ["<[fim-prefix]>", "<[fim-suffix]>", "<[fim-middle]>"],
            {"model": "gpt2", "adds_bos": False},
            [SUF, "b", PRE, "a", MID],
        ),
    ],
    ids=["starcoder", "deepseek", "codellama", "codestral", "seed"],
)
def test_each_kind_of_prompt(look, marks, options, expected):
    info, prompt = look(*marks, settings=CODE, **options)
    assert prompt == expected and "does not prove" in info.fim.evidence[-1]


@pytest.mark.parametrize(
    ("fim", "expected"),
    [
        ({"order": "joined"}, [1, PRE, SUF, "b", MID, "a"]),
        ({"order": "PS", "prefix_token": "<unused0>", "suffix_token": 4}, [1, 3, "a", 4, "b"]),
    ],
)
def test_the_user_overrides_tokens_and_order(look, fim, expected):
    assert look(*STARCODER, model="gpt2", settings=CODE | {"fim": fim})[1] == expected


def test_code_that_spells_a_special_token_stays_text(look):
    code = {"prefix": DEEPSEEK[1], "suffix": "</s>"}
    info, prompt = look(*DEEPSEEK, model="gpt2", kind=USER_DEFINED, settings=code)
    assert [piece for piece in prompt if isinstance(piece, int)] == [1, PRE, SUF, MID]
    assert info.prompt_text.endswith(f"{DEEPSEEK[1] * 2}</s>{DEEPSEEK[2]}")


def test_metadata_is_checked_against_the_text(look):
    wrong, _ = look(prefix=3, suffix=4, middle=9000)
    assert wrong.fim is None and "<unused0> (3), which is no prefix token" in wrong.no_fim
    swapped, _ = look(*STARCODER, fim_pre=PRE, fim_suf=MID, fim_mid=SUF)
    assert (swapped.fim.suffix_id, swapped.fim.middle_id, swapped.fim.end_ids) == (
        SUF,
        MID,
        (2, 14, 15),
    )
    assert ["agrees" in line for line in swapped.fim.evidence[1:4]] == [True, False, False]
    new, _ = look("<mid!>", "<suf!>", "<pre!>", fim_pre=13, fim_suf=12, fim_mid=11)
    assert (new.fim.prefix_id, new.fim.middle_id) == (13, 11)


def test_a_missing_token_is_named(look):
    with pytest.raises(DecodescopeError, match="it has no middle token"):
        look(*STARCODER[:2], settings=CODE)


def test_an_infill_stops_at_the_file_separator(run, tmp_path, device):
    tokenizer = tiny.make_tokenizer(STARCODER)
    pre, suf, mid, _, separator = tokenizer.convert_tokens_to_ids(STARCODER)
    a, b, x, y = tiny.ids("abxy")
    model = tiny.make_chain({mid: a, a: separator, separator: b}, len(tokenizer))
    folder = tiny.save(tmp_path / "model", model, tokenizer)
    common = {"model": folder, "sampling": {"temperature": 0}, "device": device}
    session = run(prompt="", prefix="x", suffix="y", **common)
    (request,) = request_reports(session)
    assert request.prompt_ids == [tiny.BOS, pre, x, suf, y, mid]
    assert (request.token_ids, request.text, request.finish_reason) == ([a, separator], "a", "eos")
    assert len(session.probes) == 2
    (plain,) = request_reports(run(prompt="a", raw=True, **common))
    assert plain.token_ids == [separator, b, tiny.EOS]


def test_a_model_without_the_tokens_is_refused(run):
    with pytest.raises(DecodescopeError, match="no prefix or suffix or middle token"):
        run(prompt="", prefix="x")
