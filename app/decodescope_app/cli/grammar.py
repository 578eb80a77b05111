"""decodescope grammar"""

from functools import partial
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from decodescope.backends.local.engine import Engine
from decodescope.errors import DecodescopeError
from decodescope.files import check_target, write_text
from decodescope.grammar.engines import GRAMMAR_ENGINES
from decodescope.grammar.formats import GRAMMAR_FILES, JSON_FORMATS
from decodescope.results.kinds import write_result
from decodescope.session.reader import read_session
from decodescope.spec.declaration import Changes, validated
from decodescope.spec.groups.model import DEFAULT_MODEL
from decodescope.spec.resolving import changed
from decodescope.spec.run_spec import RunSpec
from decodescope.studies.grammar_bench.client import file_sample, run_grammar_bench, session_samples
from decodescope.studies.grammar_bench.contract import GrammarBenchSpec
from decodescope.studies.grammar_bench.own_run import as_in_session
from decodescope_app.cli.shared import options
from decodescope_app.cli.shared.progress import followed
from decodescope_app.cli.shared.setting_options import with_settings
from decodescope_app.cli.shared.terminal import AsJson, print_result


@with_settings(["grammar.max_blanks"])
def grammar(
    file: Annotated[Path, Argument(metavar="FILE", help=GRAMMAR_FILES)],
    tokenizer: Annotated[
        str | None,
        Option(
            help=(
                "The model whose tokenizer to use: a Hugging Face id, a folder or a GGUF. Default: "
                f"the session's, or {DEFAULT_MODEL}."
            )
        ),
    ] = None,
    text: Annotated[
        list[Path] | None, Option(help="A text file to feed to the engines. May be repeated.")
    ] = None,
    session: Annotated[
        Path | None,
        Option(
            help="A session whose outputs to feed to the engines. "
            "--optimize and --blame also follow its engine and strategy."
        ),
    ] = None,
    seed: Annotated[
        int, Option(help="The seed of the random texts that are used without --text or --session.")
    ] = 0,
    engine: Annotated[
        list[str] | None,
        Option(help=f"One of {', '.join(GRAMMAR_ENGINES)}. May be repeated. Default: all."),
    ] = None,
    blame: Annotated[
        bool, Option("--blame", help="Find the JSON Schema keywords that are slow or unsupported.")
    ] = False,
    scaling: Annotated[
        bool, Option("--scaling", help="Also time other sizes of vocabulary and of grammar.")
    ] = False,
    optimize: Annotated[
        Path | None,
        Option(
            metavar="OUT",
            help="Write a GBNF that accepts the same texts and is faster on the engine.",
        ),
    ] = None,
    *,
    changes: Changes,
    time_limit: Annotated[
        float, Option(help="The time limit for each engine and for each search, in seconds.")
    ] = 20,
    memory_limit: Annotated[
        int, Option(help="The memory limit for each engine and for each search, in MB.")
    ] = 2000,
    trust_remote_code: Annotated[
        bool, Option("--trust-remote-code", help="Run Python code that ships with the tokenizer.")
    ] = False,
    output: options.Output = None,
    overwrite: options.Overwrite = False,
    ssh: options.Ssh = None,
    python: options.Python = None,
    as_json: AsJson = False,
) -> None:
    """Benchmark the grammar engines, or optimise a GBNF.

    Each engine is fed the same tokens. Only the tokenizer is loaded.
    """
    options.check_output(output, overwrite)
    if optimize:
        check_target(optimize, overwrite)
        if output and output.resolve() == optimize.resolve():
            raise DecodescopeError("--optimize and -o name the same file. Give each its own.")
    samples, model, revision = [file_sample(path) for path in text or []], DEFAULT_MODEL, None
    saved = read_session(session) if session else None
    given = changed(RunSpec(), {"grammar": file} | changes).grammar
    if saved:
        samples += session_samples(saved, may_be_none=bool(text))
        model, revision = saved.info.spec.model, saved.info.model.revision
        ran = saved.info.spec.grammar
        if ran and given and given.format in JSON_FORMATS and "grammar.max_blanks" not in changes:
            given = given.model_copy(update={"max_blanks": ran.max_blanks})
    settings = {
        "grammar": given,
        "tokenizer": tokenizer or model,
        "revision": None if tokenizer else revision,
        "samples": samples,
        "seed": seed,
        "engines": engine or [],
        "blame": blame,
        "scaling": scaling,
        "optimize": bool(optimize),
        "limits": {"seconds": time_limit, "memory_bytes": memory_limit * 1_000_000},
        "trust_remote_code": trust_remote_code,
    }
    if saved and given and not text:
        settings |= as_in_session(given, saved)
    spec = validated(GrammarBenchSpec, settings)
    with Engine(ssh, python) as client:
        bench = followed(partial(run_grammar_bench, client, spec), "Stopped.")
    if output:
        write_result(bench, output, overwrite)
    optimised = bench.optimised
    has_grammar = bool(optimised and optimised.mask_mean_us is not None)
    if optimize and optimised and has_grammar:
        write_text(optimised.after, optimize, overwrite)
    print_result(bench, as_json)
    if not has_grammar and all(result.status != "ok" for result in bench.engines.values()):
        first = next(iter(bench.engines.values()))
        raise DecodescopeError(f"No engine got through the grammar. {first.message}")
