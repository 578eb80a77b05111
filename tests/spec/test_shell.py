"""Which shell a pasted command is read as, and the paths in it."""

import pytest

from decodescope.errors import DecodescopeError
from decodescope.spec.pasted.reading import read_pasted
from decodescope.spec.pasted.shell import commands_in
from decodescope.spec.resolving import make_spec
from decodescope.spec.run_file import read_run_file


@pytest.mark.parametrize(
    "mention",
    ["run.exe now", "curl.exe -s", "see D:/a or d:\\b", "x\\y.gguf", "2 ^\n-3", "a\n@echo off"],
)
@pytest.mark.parametrize(
    "layout",
    [
        'curl -d "{{\\"a\\":\\"{}\\"}}" "one\\\\two"',
        "curl -d 'it'\\''s {}' \"one\\\\two\"",
        "# it's like setup.exe\ncurl -d '{}' \"one\\\\two\"",
    ],
)
def test_what_a_command_quotes_does_not_make_it_windows(layout, mention):
    (command,) = commands_in(layout.format(mention))
    assert mention in command[2].text and command[3].text == "one\\two"


def test_another_programs_name_does_not_make_it_windows():
    (command,) = commands_in(r"llama-cli -p What\ is\ setup.exe")
    assert command[2].text == "What is setup.exe"


@pytest.mark.parametrize(
    ("text", "value"),
    [
        (r"llama-cli -m C:\new\a.gguf", r"C:\new\a.gguf"),
        (r"llama-cli -m models\a.gguf", r"models\a.gguf"),
        ('llama-cli.exe -p "a ""b"""', 'a "b"'),
        ("llama-cli.exe -p 'it''s'", "it's"),
    ],
)
def test_a_windows_program_or_path_makes_it_windows(text, value):
    assert commands_in(text)[0][2].text == value


@pytest.mark.parametrize("option", ["-f", "-sysf", "--grammar-file", "-jf"])
def test_a_file_in_the_home_of_an_unknown_user_is_not_found(option):
    with pytest.raises(DecodescopeError, match=r"Cannot read ~no-such-user/a\.txt"):
        read_pasted(f"llama-cli {option} ~no-such-user/a.txt")


@pytest.mark.parametrize(
    "text", ["prompts: ~no-such-user/a.txt", "grammar: {file: ~no-such-user/a.gbnf}"]
)
def test_so_is_one_that_a_run_file_names(tmp_path, text):
    (path := tmp_path / "run.yaml").write_text(text)
    with pytest.raises(DecodescopeError, match=r"Cannot read .*~no-such-user"):
        make_spec(read_run_file(path))
