"""decodescope verify"""

from functools import partial
from pathlib import Path
from typing import Annotated, Any

from typer import Exit, Option

from decodescope.backends.local.engine import Engine
from decodescope.backends.local.location import Location
from decodescope.backends.server.server import Server
from decodescope.errors import DecodescopeError
from decodescope.files import expand_home
from decodescope.results.kinds import write_result
from decodescope.sampling.samplers import OURS, SAMPLERS, Ties
from decodescope.session.reader import read_session
from decodescope.spec.declaration import Changes, validated
from decodescope.spec.groups.sampling import Sampling
from decodescope.studies.sampler_check.cases import Case, file_case, session_case
from decodescope.studies.sampler_check.client import run_sampler_check
from decodescope.studies.sampler_check.contract import (
    SERVER_SECONDS,
    SamplerCheckSpec,
    ServerCheck,
    is_solution,
)
from decodescope.studies.sampler_check.suite import built_in_cases
from decodescope.studies.solution_check.batch_checks import run_solution_check
from decodescope.studies.solution_check.solution import Solution, read_solution
from decodescope.studies.solution_check.trace import write_traces
from decodescope.studies.solution_check.workloads import (
    SolutionBatch,
    batch_of,
    batches_for,
    with_time_for,
)
from decodescope_app.cli.shared import options
from decodescope_app.cli.shared.backends import choose_backend
from decodescope_app.cli.shared.progress import followed
from decodescope_app.cli.shared.setting_options import with_settings
from decodescope_app.cli.shared.terminal import AsJson, print_result, say

_FOR_EACH_ROW = (
    *("temperature", "top_k", "top_p", "min_p"),
    *("repetition_penalty", "presence_penalty", "frequency_penalty", "dry_multiplier"),
    *("typical_p", "top_n_sigma", "xtc_probability", "xtc_threshold"),
)


@with_settings((f"sampling.{name}" for name in _FOR_EACH_ROW), each_row=True)
def verify(
    sampler: Annotated[
        str,
        Option(
            help=(
                f"The sampler to check: {', '.join(SAMPLERS)}, FILE.py:FUNCTION or a "
                "flashinfer-bench SOLUTION.json."
            )
        ),
    ] = OURS,
    workloads: Annotated[
        Path | None, Option(help="A solution's flashinfer-bench workloads, as .jsonl.")
    ] = None,
    trace: Annotated[
        Path | None, Option(help="Write a flashinfer-bench Trace record for each workload.")
    ] = None,
    logits: Annotated[
        Path | None,
        Option(
            help="The logits to sample from, as a .npy file or a session. Default: built-in rows."
        ),
    ] = None,
    probs: Annotated[Path | None, Option(help="A .npy file of probabilities.")] = None,
    server: options.ServerUrl = None,
    api_key_env: options.ApiKeyEnv = None,
    model: Annotated[str | None, Option(help="The server's model, if it has several.")] = None,
    prompt: Annotated[
        str | None, Option(help="On a server, the prompt whose next token is sampled.")
    ] = None,
    max_requests: Annotated[
        int | None,
        Option(help="The maximum number of requests to send to a server. Default: 2,000."),
    ] = None,
    draws: Annotated[
        int | None,
        Option(
            help=(
                "The number of samples for each row. Default: 500,000; the built-in checks and "
                "solutions use fewer."
            )
        ),
    ] = None,
    *,
    changes: Changes,
    seed: Annotated[int, Option(help="The seed of the random generator.")] = 0,
    order: Annotated[
        str | None,
        Option(
            help=(
                "The order of stages to expect: transformers, vllm, sglang, llama.cpp, or a list "
                "of stages."
            )
        ),
    ] = None,
    ties: Annotated[
        Ties | None,
        Option(
            help=(
                "What top-k should do with tokens that tie at the k-th place: keep them all, keep "
                "exactly k, or either. Default: the sampler's own rule."
            )
        ),
    ] = None,
    device: Annotated[str, Option(help="auto, cpu, mps, cuda or cuda:N.")] = "auto",
    max_tvd: Annotated[
        float | None, Option(help="Also fail a row whose total variation distance is above this.")
    ] = None,
    time_limit: Annotated[
        float | None,
        Option(
            help=(
                "The time limit for all the sampling, in seconds. Default: 60, or 120 on a server, "
                "and at least 10 for each of a solution's workloads."
            )
        ),
    ] = None,
    call_limit: Annotated[
        float, Option(help="The time limit for one call of your own sampler, in seconds.")
    ] = 30,
    memory_limit: Annotated[
        int, Option(help="The maximum size of the logits in one call, in MB.")
    ] = 64,
    output: options.Output = None,
    overwrite: options.Overwrite = False,
    ssh: options.Ssh = None,
    python: options.Python = None,
    as_json: AsJson = False,
) -> None:
    """Check that a sampler has the right distribution.

    It samples many times and compares the counts with a float64 reference. It exits 1 unless the
    sampler passes.
    """
    limits = {
        "seconds": (SERVER_SECONDS if server else 60) if time_limit is None else time_limit,
        "call_seconds": call_limit,
        "memory_bytes": memory_limit * 10**6,
    }
    rule = {"sampler": sampler, "order": order, "ties": ties, "max_tvd": max_tvd}
    spec = validated(
        SamplerCheckSpec, {"device": device, "draws": draws, "seed": seed, **rule, **limits}
    )
    settings = {key.removeprefix("sampling."): text.split(",") for key, text in changes.items()}
    of_a_server = {"model": model, "prompt": prompt, "max_requests": max_requests}
    of_a_server = {name: value for name, value in of_a_server.items() if value is not None}
    if output and output.suffix.lower() == ".jsonl" and workloads and not trace:
        output, trace = None, output
    _check_solution_options(spec, workloads, trace, output)
    options.check_output(output, overwrite)
    options.check_output(trace, overwrite)
    with choose_backend(server, api_key_env, ssh, python) as backend:
        if isinstance(backend, Server):
            # scipy is slow to import, and the other commands do not need it.
            from decodescope.studies.sampler_check.server.black_box import check_server

            check = _server_check(spec, of_a_server, settings, bool(logits or probs))
            run = partial(check_server, backend, check, announce=say)
        elif of_a_server:
            option = next(iter(of_a_server)).replace("_", "-")
            raise DecodescopeError(f"--{option} has no effect without --server. Leave it out.")
        elif is_solution(sampler):
            solution = read_solution(expand_home(sampler))
            batches, source = _batches(solution, workloads, spec.seed, logits, probs, settings)
            spec = with_time_for(spec, batches) if time_limit is None else spec
            run = partial(
                run_solution_check, Location(ssh, python), spec, solution, batches, source
            )
        else:
            assert isinstance(backend, Engine)
            run = partial(run_sampler_check, backend, spec, *_cases(logits, probs, settings))
        verification = followed(run, "Stopped before anything could be judged.")
    # Saved first, since a closed pipe ends the command. Printed even if saving fails.
    try:
        if output:
            write_result(verification, output, overwrite)
        if trace:
            write_traces(verification, trace, overwrite)
    finally:
        print_result(verification, as_json)
    for path in filter(None, [output, trace]):
        say(f"Saved {path}")
    if verification.verdict != "pass":
        raise Exit(1)


def _check_solution_options(
    spec: SamplerCheckSpec, workloads: Path | None, trace: Path | None, output: Path | None
) -> None:
    if (workloads or trace) and not is_solution(spec.sampler):
        raise DecodescopeError(
            "--workloads and --trace are for a flashinfer-bench solution. "
            "Name one with --sampler SOLUTION.json."
        )
    if trace and not workloads:
        raise DecodescopeError("A Trace record names its workload. Give --workloads too.")
    if trace and trace.resolve() in [
        path.resolve() for path in (Path(spec.sampler), workloads, output) if path
    ]:
        raise DecodescopeError(f"{trace} is named twice. Give the Trace records their own file.")


def _batches(
    solution: Solution,
    workloads: Path | None,
    seed: int,
    logits: Path | None,
    probs: Path | None,
    settings: dict[str, list[Any]],
) -> tuple[list[SolutionBatch], str]:
    if workloads and (logits or probs or settings):
        raise DecodescopeError(
            "Workloads have their own rows and settings. Leave out --logits, --probs and the "
            "sampling options, or leave out --workloads."
        )
    if path := logits or probs:
        [case], source = _cases(logits, probs, settings)
        return [batch_of(path.name, case, solution)], source
    return batches_for(solution, workloads, seed, settings)


def _server_check(
    spec: SamplerCheckSpec, given: dict[str, Any], settings: dict[str, list[Any]], has_rows: bool
) -> ServerCheck:
    local = spec.model_dump(
        include={"sampler", "device", "call_seconds", "memory_bytes"}, exclude_defaults=True
    )
    if has_rows or local:
        raise DecodescopeError(
            "A server has its own sampler and logits, so --sampler, --logits, --probs, --device, "
            "--call-limit and --memory-limit have no effect. Leave them out."
        )
    if any(len(values) > 1 for values in settings.values()):
        raise DecodescopeError("A server is checked with one value of each setting. Give one.")
    sampling = validated(Sampling, {name: values[0] for name, values in settings.items()})
    chosen = sampling.model_dump(include=set(settings))
    return validated(ServerCheck, given | {"spec": spec, "sampling": chosen})


def _cases(
    logits: Path | None, probs: Path | None, settings: dict[str, list[Any]]
) -> tuple[list[Case], str]:
    if logits and probs:
        raise DecodescopeError("Both --logits and --probs were given. Keep one.")
    if not (path := logits or probs):
        return built_in_cases(settings), "the built-in rows"
    if path.suffix.lower() == ".h5":
        return [session_case(read_session(path), settings)], f"the logits of {path.name}"
    return [file_case(path, bool(probs), settings)], f"the rows of {path.name}"
