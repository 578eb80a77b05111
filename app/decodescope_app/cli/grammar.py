"""decodescope grammar"""

import json
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from decodescope.backends.local.engine import Engine
from decodescope.errors import DecodescopeError
from decodescope.formatting import format_duration, visible
from decodescope.grammar.engines import GRAMMAR_ENGINES
from decodescope.grammar.formats import read_grammar
from decodescope.results.kinds import write_result
from decodescope.session.reader import read_session
from decodescope.spec.run_spec import DEFAULT_MODEL, validated
from decodescope.studies.grammar_bench.result import GrammarBenchResult
from decodescope.studies.grammar_bench.spec import GrammarBenchSpec
from decodescope.studies.grammar_bench.texts import file_sample, session_samples
from decodescope.studies.grammar_bench.wording import (
    BENCH_FIGURES,
    describe_bench,
    engine_remarks,
    format_disagreement,
    format_engine_result,
    microseconds,
)
from decodescope_app.cli import options
from decodescope_app.cli.progress import RunProgress, stop_on_signals, stopped
from decodescope_app.cli.terminal import AsJson, out, print_table

_SHOWN_DISAGREEMENTS = 5


def grammar(
    file: Annotated[Path, Argument(metavar="FILE", help="A .json, .gbnf, .lark or .regex file.")],
    tokenizer: Annotated[
        str | None,
        Option(help=f"A hub id, folder or .gguf file. Default: the session's, or {DEFAULT_MODEL}."),
    ] = None,
    text: Annotated[list[Path] | None, Option(help="A file to feed, byte for byte.")] = None,
    session: Annotated[Path | None, Option(help="A session whose output is fed.")] = None,
    seed: Annotated[int, Option(help="Of the walk that is fed when nothing else is.")] = 0,
    engine: Annotated[
        list[str] | None, Option(help=f"Of {', '.join(GRAMMAR_ENGINES)}. Default: all.")
    ] = None,
    blame: Annotated[bool, Option("--blame", help="Find a schema's costly keywords.")] = False,
    scaling: Annotated[bool, Option("--scaling", help="Time other sizes too.")] = False,
    max_blanks: Annotated[int, Option(help="The most blanks between two JSON tokens.")] = 20,
    time_limit: Annotated[float, Option(help="Seconds for each engine.")] = 20,
    memory_limit: Annotated[int, Option(help="Megabytes for each engine.")] = 2000,
    trust_remote_code: Annotated[
        bool, Option("--trust-remote-code", help="Run Python code that ships with the tokenizer.")
    ] = False,
    output: options.Output = None,
    overwrite: options.Overwrite = False,
    ssh: options.Ssh = None,
    python: options.Python = None,
    as_json: AsJson = False,
) -> None:
    """Feed the same tokens through each grammar engine. No weights are needed."""
    options.check_output(output, overwrite)
    samples, source = (
        [file_sample(path) for path in text or []],
        {"tokenizer": tokenizer or DEFAULT_MODEL},
    )
    if session:
        samples += session_samples(saved := read_session(session))
        source["tokenizer"] = tokenizer or saved.info.spec.model
    settings = {
        "grammar": {**read_grammar(file), "max_blanks": max_blanks},
        "samples": samples,
        "seed": seed,
        "engines": engine or [],
        "blame": blame,
        "scaling": scaling,
        "limits": {"seconds": time_limit, "memory_bytes": memory_limit * 1_000_000},
        "trust_remote_code": trust_remote_code,
    }
    spec, stop = validated(GrammarBenchSpec, settings | source), stop_on_signals()
    with Engine(ssh, python) as client, RunProgress() as progress:
        comparison = client.compare(spec, stop=stop, on_update=progress.show)
    if comparison is None:
        raise stopped("Stopped.")
    if output:
        write_result(comparison, output, overwrite)
    print_comparison(comparison, as_json)
    if all(result.status != "ok" for result in comparison.engines.values()):
        first = next(iter(comparison.engines.values()))
        raise DecodescopeError(f"No engine got through the grammar. {first.message}")


def print_comparison(comparison: GrammarBenchResult, as_json: bool) -> None:
    if as_json:
        print(json.dumps(comparison.model_dump(mode="json")))
        return
    out.print(visible(describe_bench(comparison)), end="\n\n")
    columns = [format_engine_result(result) for result in comparison.engines.values()]
    print_table(["", *comparison.engines], zip(BENCH_FIGURES, *columns, strict=True))
    for axis in ("vocabulary", "grammar"):
        rows = [
            [
                name,
                f"{it.size:,}",
                format_duration(it.compile_ms),
                *map(microseconds, (it.mask_us, it.fork_us)),
            ]
            for name, result in comparison.engines.items()
            for it in (result.scaling[axis].points if result.scaling else [])
        ]
        if rows:
            out.print()
            print_table([f"By {axis} size", "size", "compile", "mean mask", "mean copy"], rows)
    out.print()
    for remark in engine_remarks(comparison):
        out.print(visible(remark), soft_wrap=True)
    if sum(bool(result.mask_us) for result in comparison.engines.values()) > 1:
        out.print(f"\nThe masks disagree at {len(comparison.disagreements):,} steps.", style="bold")
    for each in comparison.disagreements[:_SHOWN_DISAGREEMENTS]:
        line = f"Token {each.token:,}, after `{each.after}`: {format_disagreement(each)}"
        out.print(visible(line), soft_wrap=True)
