"""Every setting, by every way in: it takes effect, or it is refused."""

import json
import shlex
from pathlib import Path
from typing import Annotated

import pytest
import typer
import yaml

import tiny
from decodescope.backends.local.location import Location
from decodescope.errors import DecodescopeError
from decodescope.grammar.sources.reading import read_grammar
from decodescope.spec.declaration import Requires
from decodescope.spec.prompt_sets.reading import read_prompts
from decodescope.spec.resolving import changed, make_spec
from decodescope.spec.run_file import read_run_file
from decodescope.spec.settings import FIELDS, SETTINGS, flattened, nested, value_of
from decodescope.studies.experiment import plans
from decodescope_app.cli.run import spec_from
from decodescope_app.cli.shared.setting_options import with_settings
from decodescope_app.gui.form.fields import Fields
from decodescope_app.setup_files import as_command
from ggufs import save_gguf
from in_process import run_here
from later_build import LaterBuild
from setting_cases import (
    ANSWERS,
    EFFECTS,
    IDLE,
    MARKS,
    NGRAM,
    NOT_VARIED,
    OF_A_SERVER,
    largest_batch,
)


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
        "timed.csv": "prompt,timestamp_ms\na,0\nb,30",
        "turns.jsonl": json.dumps({"turns": ["a", "b"]}),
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
    form.fill(make_spec({"model": changes["model"], "prompt": ""}))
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
    assert set(EFFECTS) | set(ANSWERS) | set(OF_A_SERVER) == set(SETTINGS)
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
        key = "prompts" if key == "requests" else key
        assert value_of(variant, key) == value_of(spec, key) != value_of(base, key)


@pytest.mark.parametrize("key", OF_A_SERVER)
def test_a_servers_setting_is_refused_here(engine, given, tmp_path, key):
    with pytest.raises(DecodescopeError, match="no effect on the local back end"):
        engine.run(by_options(given({key: OF_A_SERVER[key]}), None), tmp_path / "a.h5")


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
    assert session.spec_to_repeat() == spec
    # A request's cache is 256 tokens of 256 bytes, and three tenths of this hold three of them.
    monkeypatch.setattr(
        "decodescope.worker.models.transformers.loading.free_memory", lambda _: 10 * 2**16
    )
    session = run_here(spec)
    assert largest_batch(session) == session.info.spec.batch_size == 2
    assert "Memory limited the batch to 2" in session.info.notes[0]


def test_a_new_setting_needs_only_its_declaration(tmp_path):
    later = LaterBuild(tmp_path)
    line = '    top_z: Annotated[float, Setting("Top-z", "Its help.", "decoding")] = 1.0\n'
    later.insert("spec/groups/sampling.py", "    top_k: ", line)
    assert "--top-z" in later.cli("run", "--help")
    (path := tmp_path / "a.yaml").write_text("prompt: Hi\nsampling: {top_z: 0.5}")
    assert later.python("-c", USE_TOP_Z, path).split() == ["0.5", "0.5", "sampling.top_z"]


USE_TOP_Z = """
import sys, pathlib
from decodescope_app.qt import application
app = application(headless=True)
from decodescope.studies.experiment.plans import parse_variants
from decodescope_app.gui.form.setup_form import SetupForm
from decodescope_app.gui.importing.filling import take_run_file
form = SetupForm()
take_run_file(form, pathlib.Path(sys.argv[1]))
print(form.decoding.text("sampling.top_z"), form.spec().sampling.top_z)
print(*parse_variants(["top-z=0.2"])["top-z=0.2"])
"""
