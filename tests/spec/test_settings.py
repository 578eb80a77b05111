"""Every setting, by every way in: it takes effect, or it is refused."""

import json
import shlex
from pathlib import Path
from typing import Annotated

import pytest
import typer
import yaml

import decodescope
import tiny
from decodescope.analysis.requests.outputs import request_reports
from decodescope.analysis.tokens.funnel import tokens_with_logits
from decodescope.backends.local.location import Location
from decodescope.errors import DecodescopeError
from decodescope.grammar.reading import read_grammar
from decodescope.spec.declaration import Requires
from decodescope.spec.prompt_sets.reading import read_prompts
from decodescope.spec.resolving import changed, make_spec
from decodescope.spec.run_file import read_run_file
from decodescope.spec.run_spec import RunSpec
from decodescope.spec.settings import FIELDS, SETTINGS, flattened, nested, value_of
from decodescope.studies.experiment import plans
from decodescope_app.cli.run import spec_from
from decodescope_app.cli.shared.setting_options import with_settings
from decodescope_app.gui.form.fields import Fields
from decodescope_app.setup_files import as_command
from ggufs import save_gguf
from in_process import run_here
from later_build import LaterBuild

MARKS = ["<fim_prefix>", "<fim_suffix>", "<fim_middle>"]
SET = {"prompts": "{folder}/three.txt"}
INFILL = {"model": "{folder}/coder", "prefix": "a", "suffix": "b"}
LETTERS = {"grammar": "{folder}/letters.regex"}
GGUF = {"model": "{folder}/a.gguf"}
GREEDY = {"sampling.temperature": 0}
NGRAM = {"speculation.draft": "ngram", "prompt": "dddede", **LETTERS}
# Inside < and >, the drafter always says X, which is the target's second choice.
RELAXED = GREEDY | {
    "model": "{folder}/target",
    "prompt": "<P",
    "raw": True,
    "speculation.draft": "{folder}/draft",
    "speculation.relaxed": True,
    "speculation.relaxed_topk": 2,
    "speculation.relaxed_delta": 0.15,
    "speculation.thinking_start": "<",
    "speculation.thinking_end": ">",
}


def text(session):
    return request_reports(session)[0].text


def prompt(session):
    return session.prompt_text(0)


def most_kept(session):
    return session.probes["kept_count"].max()


def largest_batch(session):
    return session.steps["batch"].max()


def limit(name):
    return lambda session: (decodescope.report(session)["limits"] or {name: {}})[name].get(
        "limit_ms"
    )


# For each setting: a value, what it needs beside it, and something of the run that it must change.
EFFECTS = {
    "model": ("{folder}/coder", {}, lambda session: session.vocabulary_size),
    "dtype": ("bfloat16", {}, lambda session: session.info.model.dtype),
    "random_weights": (True, {"model": "{folder}/target"}, text),
    "prompt": ("Other", {}, prompt),
    "prompts": (SET["prompts"], {}, lambda session: len(session.requests)),
    "prompt_column": ("note", {"prompts": "{folder}/two.csv"}, prompt),
    "system": ("Be brief", {}, prompt),
    "raw": (True, {}, prompt),
    "tools": ("{folder}/tools.json", {"model": "{folder}/agent"}, prompt),
    "template_args": (["enable_thinking=false"], {"model": "{folder}/agent"}, prompt),
    "chat": (True, {"prompts": "{folder}/templated.csv"}, prompt),
    "prefix": ("c", INFILL, prompt),
    "suffix": ("c", INFILL, prompt),
    "fim.prefix_token": ("<|user|>", INFILL, prompt),
    "fim.suffix_token": ("<|user|>", INFILL, prompt),
    "fim.middle_token": ("<|user|>", INFILL, prompt),
    "fim.order": ("SPM", INFILL, prompt),
    "fim.end_tokens": (["<|user|>"], INFILL, lambda session: session.info.model.eos_ids),
    "grammar": (LETTERS["grammar"], {}, text),
    "grammar.engine": ("xgrammar", LETTERS, lambda session: session.info.grammar_engine),
    "grammar.strategy": ("sample-first", LETTERS, lambda session: session.tokens["check"].any()),
    "grammar.max_blanks": (
        1,
        {"grammar": "{folder}/list.json"},
        lambda session: session.probes["allowed_count"].tolist(),
    ),
    "sampling.temperature": (0.1, {}, text),
    "sampling.top_k": (2, {}, most_kept),
    "sampling.top_p": (0.5, {}, most_kept),
    "sampling.min_p": (0.5, {}, most_kept),
    "sampling.repetition_penalty": (0.1, GREEDY, text),
    "sampling.seed": (5, {}, text),
    "sampling.sampler": ("transformers", {}, most_kept),
    "sampling.order": ("llama.cpp", {"sampling.temperature": 3, "sampling.top_p": 0.5}, most_kept),
    "max_tokens": (3, {}, text),
    "min_tokens": (3, {}, lambda session: len(session.tables["suppressions"])),
    "stop": (["e"], LETTERS, text),
    "speculation.draft": ("ngram", {}, lambda session: len(session.tables["rounds"])),
    "speculation.max_draft_len": (
        1,
        NGRAM,
        lambda session: session.tables["rounds"]["drafted"].max(),
    ),
    "speculation.num_nextn_predict_layers": (
        1,
        NGRAM,
        lambda session: session.tables["rounds"]["drafted"].max(),
    ),
    "speculation.suffix_threshold": (99, NGRAM, lambda session: len(session.tables["drafts"])),
    "speculation.baseline": (False, NGRAM, lambda session: len(session.tables["plain_steps"])),
    "speculation.relaxed": (False, RELAXED, text),
    "speculation.relaxed_topk": (1, RELAXED, text),
    "speculation.relaxed_delta": (0.05, RELAXED, text),
    "speculation.thinking_start": ("Q", RELAXED, text),
    "speculation.thinking_end": ("P", RELAXED, text),
    "batch_size": (2, SET, largest_batch),
    "concurrency": (2, SET, largest_batch),
    "rate": (500.0, SET, lambda session: session.tables["starts"]["arrival_ms"].max()),
    "limits": ("llama2-70b", {}, limit("ttft")),
    "limits.ttft_ms": (5.0, {}, limit("ttft")),
    "limits.tpot_ms": (5.0, {}, limit("tpot")),
    "runtime": ("static", {}, lambda session: session.info.runtime),
    "like": ("llama.cpp", {}, most_kept),
    "sampling.repeat_last_n": (1, GREEDY | {"sampling.repetition_penalty": 0.1}, text),
    "grammar.other_stacks": (
        "on",
        {"grammar": "{folder}/letters.gbnf"},
        lambda session: len(session.tables["other_masks"]),
    ),
    "flash_attention": ("off", GGUF, lambda session: session.probes["logprob"].tolist()),
    "kv_cache_type": (
        "f32",
        GGUF,
        lambda session: session.tables["memory"]["cache_reserved_bytes"][0],
    ),
    "detail": ("timing", {}, lambda session: len(session.probes)),
    "threads": (3, {"threads": 1}, lambda session: session.info.hardware.cpu_threads),
    "keep_logits": ([2], {}, tokens_with_logits),
}
# These decide whether the engine runs at all, so the engine's answer is their effect.
ANSWERS = {
    "device": ("cuda:99", {}, "not available"),
    "gpu_layers": (3, GGUF, "no effect on the device cpu"),
    "revision": ("main", {}, "is local, so it has no revision main"),
    "speculation.revision": (
        "main",
        {"speculation.draft": "{folder}/draft", "model": "{folder}/target"},
        "no revision main",
    ),
    "trust_remote_code": (
        False,
        {"model": "{folder}/own", "trust_remote_code": True},
        "ships Python code",
    ),
}
# Each is given where it can have no effect.
IDLE = [
    ("prompt_column", "note", {}),
    ("raw", True, {"prompts": "{folder}/messages.jsonl"}),
    ("system", "Be brief", {"prompts": "{folder}/messages.jsonl"}),
    ("chat", True, INFILL),
    ("sampling.repeat_last_n", 3, {}),
    *(
        (key, value, {"runtime": "eager"})
        for key, value in (("gpu_layers", 3), ("flash_attention", "on"), ("kv_cache_type", "f32"))
    ),
    ("tools", "{folder}/tools.json", {"raw": True}),
    ("template_args", ["enable_thinking=false"], {"raw": True}),
    ("fim.order", "SPM", {}),
    ("grammar.engine", "xgrammar", {}),
    ("grammar.max_blanks", 1, LETTERS),
    ("sampling.order", "vllm", {"sampling.sampler": "transformers"}),
    ("speculation.max_draft_len", 2, {}),
    ("speculation.num_nextn_predict_layers", 2, NGRAM | {"speculation.max_draft_len": 3}),
    ("speculation.revision", "main", NGRAM),
    *(
        (key, RELAXED[key], NGRAM)
        for key in RELAXED
        if "_topk" in key or "_delta" in key or "thinking" in key
    ),
    ("concurrency", 3, {"batch_size": 2}),
    ("rate", 8.0, {}),
    ("keep_logits", [2], {"detail": "timing"}),
    ("keep_logits", [99], {}),
]
NOT_VARIED = {
    "trust_remote_code",
    "prompt_column",
    "rate",
    "detail",
    "keep_logits",
    "grammar.other_stacks",
    "speculation.baseline",
    "limits",
    "limits.ttft_ms",
    "limits.tpot_ms",
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("settings")
    tokenizer = tiny.make_tokenizer(MARKS)
    tiny.save(folder / "plain")
    tiny.save(folder / "coder", tiny.make_model(vocab_size=len(tokenizer)), tokenizer)
    tiny.save(folder / "agent", tokenizer=tiny.make_tokenizer(template=tiny.AGENT_TEMPLATE))
    save_gguf(folder / "a.gguf", tiny.make_model())
    tiny.save_with_code(folder / "own", folder / "ran")
    tiny.save_choosing(folder / "target", [0.4, 0.3, 0.2, 0.1])
    tiny.save_choosing(folder / "draft", [0.1, 0.7, 0.1, 0.1])
    turns = [{"role": role, "content": "Hi"} for role in ("system", "user")]
    for name, content in {
        "three.txt": "a\nb\nc",
        "two.csv": "prompt,note\na,b",
        "templated.csv": "input,output\nName a colour.,Blue",
        "messages.jsonl": json.dumps({"messages": turns}),
        "letters.regex": "[de]{12}",
        "tools.json": '[{"name": "get_tide", "parameters": {"type": "object"}}]',
        "letters.gbnf": "root ::= [de]{12}",
        "list.json": '{"const": [1, 2]}',
    }.items():
        (folder / name).write_text(content)
    return folder


@pytest.fixture
def given(folder):
    """A few settings by their keys, with the files' folder filled in and enough others to run."""

    def complete(*parts):
        changes = {"model": "{folder}/plain", "device": "cpu", "max_tokens": 12}
        for part in parts:
            changes |= part
        if not {"prompts", "prefix"} & set(changes):
            changes.setdefault("prompt", "Hello")
        return {
            key: value.format(folder=folder) if isinstance(value, str) else value
            for key, value in changes.items()
        }

    return complete


def by_options(changes, _):
    words, specs = ["-o", "unused.h5"], []
    for key, value in changes.items():
        on, _, off = SETTINGS[key].options[0].partition("/")
        if isinstance(value, bool):
            words += [on] if value else [off] if off else []
        else:
            words += [f"{on}={one}" for one in (value if isinstance(value, list) else [value])]

    @with_settings(SETTINGS)
    def command(output: Annotated[str, typer.Option("-o")], changes):
        specs.append(spec_from(None, changes))

    (app := typer.Typer()).command()(command)
    app(words, standalone_mode=False)
    return specs[0]


def by_run_file(changes, window):
    changes = {"grammar.file" if key == "grammar" else key: value for key, value in changes.items()}
    (path := Path(changes["model"]).with_name("run.yaml")).write_text(yaml.dump(nested(changes)))
    return make_spec(read_run_file(path))


def by_python(changes, _):
    changes = dict(changes)
    if "prompts" in changes:
        changes["prompts"] = read_prompts(
            Path(changes["prompts"]), changes.pop("prompt_column", None)
        )
    if "grammar" in changes:
        changes |= flattened({"grammar": read_grammar(Path(changes.pop("grammar")))})
    return make_spec(nested(changes))


def by_form(changes, window):
    form = window.form
    form.fill(RunSpec(model=changes["model"]))
    editors = {
        "prompt": form.prompt.text,
        "system": form.prompt.system,
        "prefix": form.prompt.prefix,
        "suffix": form.prompt.suffix,
    }
    form.prompt.kind.choose("infill" if "prefix" in changes else "message")
    # The tick comes last, since naming a model clears it.
    for key in sorted(changes, key=lambda key: key == "trust_remote_code"):
        value = changes[key]
        if key in editors:
            editors[key].set_value(value)
        elif key == "raw":
            form.prompt.raw.setChecked(value)
        elif key == "prompts":
            form.prompt.load(Path(value), changes.get("prompt_column"))
        elif key == "tools":
            form.prompt.load_tools(Path(value))
        elif key == "grammar":
            form.grammar.load(Path(value))
        elif key == "limits":
            form.requests.inputs[key].textActivated.emit(value)
        elif key not in ("model", "prompt_column"):
            (fields,) = (fields for fields in form.findChildren(Fields) if key in fields.inputs)
            if not (fields.inputs[key].isEnabled() and (key[:4] != "fim." or "prefix" in changes)):
                raise DecodescopeError(f"The field for {key} is out of reach.")
            fields.set_value(key, tuple(value) if isinstance(value, list) else value)
    return form.spec()


def varied(key, value):
    name = SETTINGS[key].option.removeprefix("--")
    return plans.parse_variants([f"{name}={value[0] if isinstance(value, list) else value}"])


def test_no_setting_is_left_out_here():
    assert set(EFFECTS) | set(ANSWERS) == set(SETTINGS)
    required = {
        key
        for key, field in FIELDS.items()
        if any(isinstance(note, Requires) for note in field.metadata)
    }
    assert required <= {
        key.removesuffix(".order") if key == "fim.order" else key for key, _, _ in IDLE
    }


def test_every_way_in_gives_the_same_spec(window, given):
    for key, (value, others, _) in (EFFECTS | ANSWERS).items():
        # Turning it off leaves the settings that depend on it with no effect.
        changes = (
            given(NGRAM, {key: True})
            if key == "speculation.relaxed"
            else given(others, {key: value})
        )
        expected = by_python(changes, window)
        assert expected != by_python(
            given(NGRAM if key == "speculation.relaxed" else others), window
        ), key
        for way in (by_options, by_run_file, by_form):
            assert way(changes, window) == expected, (key, way.__name__)


@pytest.mark.parametrize("key", EFFECTS)
def test_it_takes_effect_in_a_run_and_in_a_sweep(engine, given, tmp_path, key):
    value, others, observe = EFFECTS[key]
    value = given({key: value})[key]
    before = engine.run(make_spec({}, given(others)), tmp_path / "a.h5")
    if key == "prompt_column":
        spec = make_spec({}, given(others, {key: value}))
    else:
        spec = spec_from(tmp_path / "a.h5", {key: value})
    after = engine.run(spec, tmp_path / "b.h5")
    assert after.outcome.status == "finished" and observe(after) != observe(before)
    if key in NOT_VARIED:
        with pytest.raises(DecodescopeError, match=r"cannot be varied|applies only"):
            plans.vary(before, varied(key, value))
    else:
        base, variant = plans.vary(before, varied(key, value), free=True).specs.values()
        assert value_of(variant, key) == value_of(spec, key) != value_of(base, key)


@pytest.mark.parametrize("key", ANSWERS)
def test_the_engine_answers_it(engine, given, tmp_path, key):
    value, others, message = ANSWERS[key]
    assert engine.run(make_spec({}, given(others)), tmp_path / "a.h5").outcome.status == "finished"
    with pytest.raises(DecodescopeError, match=message):
        engine.run(make_spec({}, given(others, {key: value})), tmp_path / "b.h5")


def test_where_it_can_have_no_effect_it_is_refused(window, given):
    for key, value, others in IDLE:
        changes, name = (
            given(others, {key: value}),
            key.removesuffix(".order") if key == "fim.order" else key,
        )
        # The form asks for a column only as it reads a file.
        for way in (by_options, by_run_file, by_python, by_form)[
            : 3 if key == "prompt_column" else 4
        ]:
            with pytest.raises(DecodescopeError, match=name):
                way(changes, window)
        with pytest.raises(DecodescopeError, match=name):
            changed(
                make_spec({}, given(others)),
                {key: changes[key]} | {"batch_size": others.get("batch_size")},
            )


def test_a_copied_command_gives_every_setting_back(given):
    for key, (value, others, _) in EFFECTS.items():
        spec, specs = (
            make_spec({}, given(others, {} if key == "speculation.relaxed" else {key: value})),
            [],
        )

        @with_settings(SETTINGS)
        def command(
            output: Annotated[str, typer.Option("-o")], config: Path | None = None, *, changes
        ):
            specs.append(spec_from(config, changes))  # noqa: B023

        (app := typer.Typer()).command()(command)
        app(shlex.split(as_command(spec, Location()))[2:], standalone_mode=False)
        assert specs[0].model_dump(
            exclude={"speculation": {"trust_remote_code"}}
        ) == spec.model_dump(exclude={"speculation": {"trust_remote_code"}}), key


def test_a_concurrency_sets_the_batch_of_a_session_that_is_run_again(run, tmp_path):
    run(prompts=["a", "b", "c"], batch_size=1, concurrency=2)
    assert spec_from(tmp_path / "0.h5", {"concurrency": 3}).slots == 3
    assert spec_from(tmp_path / "0.h5", {"concurrency": 3, "batch_size": 2}).slots == 2
    assert spec_from(tmp_path / "0.h5", {}).slots == 1


def test_a_sweep_of_the_batch_is_not_held_back_by_the_concurrency(run):
    session = run(
        prompts=list("abcdefgh"), concurrency=1, grammar={"format": "regex", "text": "[de]{9}"}
    )
    plan = plans.vary(session, plans.parse_variants(["batch-size=8"]))
    assert [largest_batch(run_here(spec)) for spec in plan.specs.values()] == [1, 8]
    assert "concurrency was raised to 8" in plan.notes[0]


def test_a_rate_gets_enough_slots_as_far_as_memory_allows(tiny_spec, monkeypatch):
    spec = tiny_spec(
        prompts=list("abcdefgh"), rate=1e6, grammar={"format": "regex", "text": "[de]{9}"}
    )
    session = run_here(spec)
    assert largest_batch(session) == 8 and not session.info.notes
    assert session.info.spec_to_repeat() == spec
    # A request's cache is 256 tokens of 256 bytes, and three tenths of this hold three of them.
    monkeypatch.setattr(
        "decodescope.worker.models.transformers.loading.free_memory", lambda _: 10 * 2**16
    )
    session = run_here(spec)
    assert largest_batch(session) == session.info.spec.batch_size == 2
    assert "Memory limited the batch to 2" in session.info.notes[0]


def test_a_new_setting_needs_only_its_declaration(tmp_path):
    later = LaterBuild(tmp_path)
    line = '    typical_p: Annotated[float, Setting("Typical-p", "Its help.", "decoding")] = 1.0\n'
    later.insert("spec/sampling.py", "    top_k: ", line)
    assert "--typical-p" in later.cli("run", "--help")
    (path := tmp_path / "a.yaml").write_text("prompt: Hi\nsampling: {typical_p: 0.5}")
    assert later.python("-c", USE_TYPICAL_P, path).split() == ["0.5", "0.5", "sampling.typical_p"]


USE_TYPICAL_P = """
import sys, pathlib
from decodescope_app.qt import application
app = application(headless=True)
from decodescope.studies.experiment.plans import parse_variants
from decodescope_app.gui.form.setup_form import SetupForm
form = SetupForm()
form.load(pathlib.Path(sys.argv[1]))
print(form.decoding.text("sampling.typical_p"), form.spec().sampling.typical_p)
print(*parse_variants(["typical-p=0.2"])["typical-p=0.2"])
"""
