"""decodescope run"""

from pathlib import Path
from typing import Annotated, Any

from typer import Option

from decodescope.backends.local.engine import Engine
from decodescope.errors import DecodescopeError
from decodescope.grammar.formats import read_grammar
from decodescope.sampling.samplers import SAMPLERS, is_sampler_file
from decodescope.session.reader import read_session
from decodescope.spec.run_file import read_run_file
from decodescope.spec.run_spec import (
    DEFAULT_MODEL,
    Detail,
    Dtype,
    GrammarEngineName,
    RuntimeName,
    StrategyName,
    make_spec,
)
from decodescope_app.cli import options
from decodescope_app.cli.options import chosen_limits, given, with_prompts
from decodescope_app.cli.progress import RunProgress, stop_on_signals, stopped
from decodescope_app.cli.report import exit_unless_within, print_report
from decodescope_app.cli.terminal import AsJson, say


def run(
    output: Annotated[Path, Option("--output", "-o", help="The session file to write (.h5).")],
    config: Annotated[
        Path | None, Option(help="A YAML or JSON run file, or a session to run again.")
    ] = None,
    model: Annotated[
        str | None, Option(help=f"A hub id, a folder or a .gguf file. Default: {DEFAULT_MODEL}.")
    ] = None,
    revision: options.Revision = None,
    device: Annotated[str | None, Option(help="auto (default), cpu, mps, cuda or cuda:N.")] = None,
    dtype: Annotated[Dtype | None, Option(help="auto (default) is the checkpoint's.")] = None,
    trust_remote_code: options.TrustRemoteCode = False,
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
    prompt: options.Prompt = None,
    prompts: options.Prompts = None,
    prompt_column: options.PromptColumn = None,
    prefix: options.Prefix = None,
    suffix: options.Suffix = None,
    fim_prefix_token: options.FimToken = None,
    fim_suffix_token: options.FimToken = None,
    fim_middle_token: options.FimToken = None,
    fim_end_tokens: options.FimEnds = None,
    fim_order: options.FimOrderOption = None,
    concurrency: Annotated[
        int | None, Option(help="Keep this many requests under way. Default: all arrive at once.")
    ] = None,
    rate: Annotated[float | None, Option(help="Poisson arrivals, in requests a second.")] = None,
    limits: options.LimitPreset = None,
    ttft_limit: options.LimitMs = None,
    tpot_limit: options.LimitMs = None,
    batch_size: Annotated[
        int | None, Option(help="Requests at once, 1 (default) to 256. One prompt is copied.")
    ] = None,
    system: options.System = None,
    raw: options.Raw = None,
    min_tokens: Annotated[
        int | None,
        Option("--min-tokens", "--min-new-tokens", help="Suppress EOS for this many tokens."),
    ] = None,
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
    draft: Annotated[
        str | None, Option(help="The drafter: ngram, mtp, a model, or none to turn it off.")
    ] = None,
    max_draft_len: Annotated[int | None, Option(help="Drafts in a round, 0 to 32.")] = None,
    suffix_threshold: Annotated[
        int | None, Option(help="Copy the draft from the text after a match of so many tokens.")
    ] = None,
    relaxed: Annotated[
        bool | None, Option("--relaxed/--exact", help="Accept more inside thinking spans.")
    ] = None,
    relaxed_topk: Annotated[int | None, Option(help="Among so many likeliest. Default: 1.")] = None,
    relaxed_delta: Annotated[
        float | None, Option(help="Within so much probability of the likeliest. Default: 0.")
    ] = None,
    baseline: Annotated[
        bool | None, Option(help="Time the same tokens without drafts afterwards (default).")
    ] = None,
    overwrite: options.Overwrite = False,
    ssh: options.Ssh = None,
    python: options.Python = None,
    as_json: AsJson = False,
) -> None:
    """Profile a generation and save it. Options override what --config sets."""
    settings = _read_config(config) if config else {}
    if model is not None and model != settings.get("model", DEFAULT_MODEL):
        settings.pop("revision", None)
    settings = with_prompts(settings, prompt, prompts, prompt_column, prefix, suffix)
    if concurrency is not None or rate is not None:
        settings |= {"concurrency": concurrency, "rate": rate}
    settings["limits"] = chosen_limits(settings.get("limits"), limits, ttft_limit, tpot_limit)
    settings["fim"] = settings.get("fim", {}) | given(
        prefix_token=fim_prefix_token,
        suffix_token=fim_suffix_token,
        middle_token=fim_middle_token,
        end_tokens=fim_end_tokens,
        order=fim_order,
    )
    settings |= given(
        model=model,
        revision=revision,
        device=device,
        dtype=dtype,
        trust_remote_code=trust_remote_code,
        random_weights=random_weights,
        runtime=runtime,
        threads=threads,
        detail=detail,
        batch_size=batch_size,
        system=system,
        raw=raw,
        max_tokens=max_tokens,
        min_tokens=min_tokens,
        stop=stop,
        keep_logits=keep_logits and keep_logits.split(","),
    )
    settings["sampling"] = settings.get("sampling", {}) | given(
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
    choices = given(engine=grammar_engine, strategy=grammar_strategy, max_blanks=max_blanks)
    if settings.get("grammar"):
        settings["grammar"] |= choices
    elif choices:
        raise DecodescopeError("A grammar's option was given without one. Add --grammar FILE.")
    drafting = given(
        max_draft_len=max_draft_len,
        suffix_threshold=suffix_threshold,
        relaxed=relaxed,
        relaxed_topk=relaxed_topk,
        relaxed_delta=relaxed_delta,
        baseline=baseline,
    )
    earlier = settings.get("speculation") or {}
    if draft is not None and draft != earlier.get("draft"):
        drafting |= {"draft": draft, "revision": None}
    if drafting and not (draft or earlier):
        raise DecodescopeError("An option of speculation was given without a drafter. Add --draft.")
    settings["speculation"] = None if draft == "none" else earlier | drafting or None
    spec = make_spec(settings)
    if is_sampler_file(named := spec.sampling.sampler) and not sampler:
        raise DecodescopeError(
            f"{config} names the sampler {named}, which is code. If you trust it, name it yourself "
            "with --sampler."
        )

    stop_event = stop_on_signals()
    with Engine(ssh, python) as engine, RunProgress() as progress:
        session = engine.run(
            spec, output, overwrite=overwrite, stop=stop_event, on_update=progress.show
        )
    if session is None:
        raise stopped("Stopped before the run began. Nothing was saved.")
    if session.outcome.status in ("failed", "interrupted"):
        if as_json:
            print_report(session, as_json, spec.limits)
        raise DecodescopeError(f"{session.outcome.message} What was recorded is in {output}.")
    print_report(session, as_json, spec.limits)
    if session.outcome.status == "stopped":
        raise stopped(f"Stopped. Saved {output}")
    say(f"Saved {output}")
    exit_unless_within(session, spec.limits)


def _read_config(path: Path) -> dict[str, Any]:
    if path.suffix.lower() == ".h5":
        return read_session(path).info.spec_to_repeat().model_dump()
    return read_run_file(path)
