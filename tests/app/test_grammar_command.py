"""What `decodescope grammar --session` takes from the session."""

from dataclasses import replace
from importlib import import_module
from unittest.mock import MagicMock

import pytest

from decodescope.errors import DecodescopeError, StoppedError
from written import written

command = import_module("decodescope_app.cli.grammar")
SCHEMA = '{"type": "array"}'


@pytest.fixture
def asked(monkeypatch, tmp_path):
    """The spec that the command gives the engine."""
    (file := tmp_path / "a.json").write_text(SCHEMA)

    def ask(session, **options):
        run = MagicMock(side_effect=StoppedError)
        monkeypatch.setattr(command, "Engine", MagicMock())
        monkeypatch.setattr(command, "read_session", lambda _: session)
        monkeypatch.setattr(command, "run_grammar_bench", run)
        with pytest.raises(StoppedError):
            command.grammar(
                file=file, session=tmp_path / "a.h5", **{"grammar__max_blanks": None} | options
            )
        return run.call_args.args[1]

    return ask


def test_the_sessions_whitespace_and_revision_hold_unless_others_are_given(asked):
    session = written(list("[1]"), ("json", SCHEMA), **{"grammar.max_blanks": 3})
    model = session.info.model.model_copy(update={"revision": "abc"})
    session = replace(session, info=session.info.model_copy(update={"model": model}))
    spec = asked(session)
    assert (spec.grammar.max_blanks, spec.revision) == (3, "abc")
    spec = asked(session, grammar__max_blanks=20, tokenizer="other")
    assert (spec.grammar.max_blanks, spec.revision) == (20, None)


def test_a_session_that_never_reached_its_grammar_gives_no_random_text(asked, tmp_path):
    session = written(list("hmm"), ("json", SCHEMA), **{"grammar.after": "</think>"})
    with pytest.raises(DecodescopeError, match="No output of the session reached"):
        asked(session)
    (text := tmp_path / "a.txt").write_text("[1]")
    assert [sample.name for sample in asked(session, text=[text]).samples] == ["a.txt"]
