"""Options that several commands take."""

from pathlib import Path
from typing import Annotated, Any

from typer import Option

from decodescope.errors import DecodescopeError
from decodescope.session.writer import check_session_target
from decodescope.spec.prompt_sets.reading import read_prompts
from decodescope.spec.run_spec import SLO, SLO_PRESETS, FimOrder, RunSpec, validated

Revision = Annotated[str | None, Option(help="A hub model's branch, tag or commit.")]
TrustRemoteCode = Annotated[
    bool, Option("--trust-remote-code", help="Run Python code that ships with the model.")
]
Prompt = Annotated[str | None, Option(help="The user's message.")]
Prompts = Annotated[Path | None, Option(help="A .jsonl, .json, .csv, .parquet or .txt set.")]
PromptColumn = Annotated[str | None, Option(help="The column of --prompts that holds them.")]
System = Annotated[str | None, Option(help="A system message.")]
Raw = Annotated[bool | None, Option("--raw/--chat", help="Skip the chat template.")]
Prefix = Annotated[str | None, Option(help="The code before a gap to fill in.")]
Suffix = Annotated[str | None, Option(help="The code after it.")]
FimToken = Annotated[str | None, Option(help="A token's text or id, in place of the one found.")]
FimEnds = Annotated[
    list[str] | None, Option("--fim-end-token", help="Also ends an infill; may be repeated.")
]
FimOrderOption = Annotated[
    FimOrder | None, Option(case_sensitive=False, help="Prefix, suffix and middle token, in order.")
]
LimitPreset = Annotated[
    str | None, Option("--limits", help=f"MLPerf's limits for {', '.join(SLO_PRESETS)}.")
]
LimitMs = Annotated[float | None, Option(help="In ms, at p99. Exit 1 unless the run passes.")]
Ssh = Annotated[
    str | None,
    Option(envvar="DECODESCOPE_SSH", help="Run the engine on this host, through your own ssh."),
]
Python = Annotated[
    str | None,
    Option(
        envvar="DECODESCOPE_PYTHON", help="Run the engine in this Python, here or on that host."
    ),
]
Output = Annotated[Path | None, Option("--output", "-o", help="Also save the result (.h5).")]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace an existing file.")]
Repeats = Annotated[
    int | None,
    Option(min=1, max=1000, help="Of each set-up. Default: for a minute, and 5 at least."),
]
TrustedSamplers = Annotated[
    list[str] | None, Option("--sampler", help="A session's sampler file that you agree to run.")
]
Threshold = Annotated[
    float | None, Option(min=0, help="Exit 1 if a stage is slower, by so many percent or more.")
]

_PROMPT_KINDS = ("prompt", "prompts", "prefix", "suffix")


def check_output(output: Path | None, overwrite: bool) -> None:
    if output:
        check_session_target(output, overwrite)


def given(**options: Any) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value is not None}


def with_prompts(
    settings: dict[str, Any],
    prompt: str | None,
    prompts: Path | None,
    column: str | None,
    prefix: str | None,
    suffix: str | None,
) -> dict[str, Any]:
    """Any that are given replace those of the settings."""
    if column and not prompts:
        raise DecodescopeError("--prompt-column was given without a file. Add --prompts FILE.")
    new = given(
        prompt=prompt,
        prompts=prompts and read_prompts(prompts, column),
        prefix=prefix,
        suffix=suffix,
    )
    replaced = set(_PROMPT_KINDS if new else ())
    if {"prefix", "suffix"} & set(new):
        replaced -= {"prefix", "suffix"}
    return {name: it for name, it in settings.items() if name not in replaced} | new


def chosen_limits(earlier: Any, preset: str | None, ttft: float | None, tpot: float | None) -> SLO:
    base = validated(RunSpec, {"limits": preset or earlier or {}}).limits
    return validated(SLO, base.model_dump() | given(ttft_ms=ttft, tpot_ms=tpot))
