"""decodescope run"""

from pathlib import Path
from typing import Annotated, Any

from typer import Option

from decodescope.client import Engine
from decodescope.errors import DecodescopeError
from decodescope.inputs import read_grammar, read_run_file
from decodescope.prompt_files import read_prompts
from decodescope.samplers import SAMPLERS, is_file
from decodescope.session.reader import read_session
from decodescope.spec import (
    DEFAULT_MODEL,
    Detail,
    Dtype,
    GrammarEngineName,
    RuntimeName,
    StrategyName,
    make_spec,
)
from decodescope_app.cli.progress import RunProgress, stop_on_signals, stopped
from decodescope_app.cli.report import print_report
from decodescope_app.cli.terminal import AsJson, say


def run(
    output: Annotated[Path, Option("--output", "-o", help="The session file to write (.h5).")],
    config: Annotated[
        Path | None, Option(help="A YAML or JSON run file, or a session to run again.")
    ] = None,
    model: Annotated[
        str | None, Option(help=f"A hub id, a folder or a .gguf file. Default: {DEFAULT_MODEL}.")
    ] = None,
    revision: Annotated[str | None, Option(help="A hub model's branch, tag or commit.")] = None,
    device: Annotated[str | None, Option(help="auto (default), cpu, mps, cuda or cuda:N.")] = None,
    dtype: Annotated[Dtype | None, Option(help="auto (default) is the checkpoint's.")] = None,
    trust_remote_code: Annotated[
        bool, Option("--trust-remote-code", help="Run Python code that ships with the model.")
    ] = False,
    random_weights: Annotated[
        bool | None,
        Option("--random-weights/--real-weights", help="Time the model's shape, from its config."),
    ] = None,
    runtime: Annotated[
        RuntimeName | None, Option(help="auto (default) uses CUDA graphs on a GPU.")
    ] = None,
    threads: Annotated[int | None, Option(help="CPU threads for torch.")] = None,
    detail: Annotated[
        Detail | None, Option(help="timing leaves out the distribution probe. Default: full.")
    ] = None,
    prompt: Annotated[str | None, Option(help="The user's message.")] = None,
    prompts: Annotated[Path | None, Option(help="A .txt, .jsonl or .json set of prompts.")] = None,
    batch_size: Annotated[
        int | None, Option(help="Requests at once, 1 (default) to 256. One prompt is copied.")
    ] = None,
    system: Annotated[str | None, Option(help="A system message.")] = None,
    raw: Annotated[bool | None, Option("--raw/--chat", help="Skip the chat template.")] = None,
    max_tokens: Annotated[int | None, Option(help="The token limit. Default: 256.")] = None,
    stop: Annotated[list[str] | None, Option(help="A stop string; may be repeated.")] = None,
    temperature: Annotated[float | None, Option(help="0 is greedy. Default: 1.")] = None,
    top_k: Annotated[int | None, Option(help="0 (default) is off.")] = None,
    top_p: Annotated[float | None, Option(help="1 (default) is off.")] = None,
    min_p: Annotated[float | None, Option(help="0 (default) is off.")] = None,
    repetition_penalty: Annotated[float | None, Option(help="1 (default) is off.")] = None,
    seed: Annotated[int | None, Option(help="Default: 0.")] = None,
    sampler: Annotated[
        str | None, Option(help=f"{', '.join(SAMPLERS)} or FILE.py:FUNCTION. Default: the first.")
    ] = None,
    order: Annotated[
        str | None, Option(help="transformers (default), vllm, llama.cpp, or the stages.")
    ] = None,
    keep_logits: Annotated[
        str | None, Option(help="Places in the output whose full logits are kept, such as 5,17.")
    ] = None,
    grammar: Annotated[
        Path | None, Option(help="A .json (JSON Schema), .gbnf, .lark or .regex file.")
    ] = None,
    grammar_engine: Annotated[
        GrammarEngineName | None,
        Option(help="auto (default) is xgrammar for GBNF and llguidance for the rest."),
    ] = None,
    grammar_strategy: Annotated[StrategyName | None, Option(help="Default: mask-first.")] = None,
    max_blanks: Annotated[
        int | None, Option(help="The most blanks between two JSON tokens. Default: 20.")
    ] = None,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace an existing session.")] = False,
    as_json: AsJson = False,
) -> None:
    """Profile a generation and save it. Options override what --config sets."""
    settings = _read_config(config) if config else {}
    if model is not None and model != settings.get("model", DEFAULT_MODEL):
        settings.pop("revision", None)
    if prompt is not None or prompts:
        settings = {name: it for name, it in settings.items() if name not in ("prompt", "prompts")}
    settings |= _given(
        model=model,
        revision=revision,
        device=device,
        dtype=dtype,
        trust_remote_code=trust_remote_code,
        random_weights=random_weights,
        runtime=runtime,
        threads=threads,
        detail=detail,
        prompt=prompt,
        prompts=prompts and read_prompts(prompts),
        batch_size=batch_size,
        system=system,
        raw=raw,
        max_tokens=max_tokens,
        stop=stop,
        keep_logits=keep_logits and keep_logits.split(","),
    )
    settings["sampling"] = settings.get("sampling", {}) | _given(
        temperature=temperature,
        top_k=top_k,
        top_p=top_p,
        min_p=min_p,
        repetition_penalty=repetition_penalty,
        seed=seed,
        sampler=sampler,
        order=order,
    )
    if grammar:
        settings["grammar"] = (settings.get("grammar") or {}) | read_grammar(grammar)
    options = _given(engine=grammar_engine, strategy=grammar_strategy, max_blanks=max_blanks)
    if settings.get("grammar"):
        settings["grammar"] |= options
    elif options:
        raise DecodescopeError("A grammar's option was given without one. Add --grammar FILE.")
    spec = make_spec(settings)
    if is_file(named := spec.sampling.sampler) and not sampler:
        raise DecodescopeError(
            f"{config} names the sampler {named}, which is code. If you trust it, name it yourself "
            "with --sampler."
        )

    stop_event = stop_on_signals()
    with Engine() as engine, RunProgress() as progress:
        session = engine.run(
            spec, output, overwrite=overwrite, stop=stop_event, on_update=progress.show
        )
    if session is None:
        raise stopped("Stopped before the run began. Nothing was saved.")
    if session.outcome.status == "failed":
        if as_json:
            print_report(session, as_json)
        raise DecodescopeError(f"{session.outcome.message} What was recorded is in {output}.")
    print_report(session, as_json)
    if session.outcome.status == "stopped":
        raise stopped(f"Stopped. Saved {output}")
    say(f"Saved {output}")


def _read_config(path: Path) -> dict[str, Any]:
    if path.suffix.lower() == ".h5":
        return read_session(path).info.spec_to_repeat().model_dump()
    return read_run_file(path)


def _given(**options: Any) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value is not None}
