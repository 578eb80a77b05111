"""decodescope inspect"""

from typing import Annotated

from typer import Argument, Exit

from decodescope.backends.local.engine import Engine
from decodescope.formatting import visible
from decodescope.spec.run_spec import make_spec
from decodescope.studies.model_info.wording import describe_model
from decodescope_app.cli import options
from decodescope_app.cli.options import given, with_prompts
from decodescope_app.cli.progress import RunProgress, stop_on_signals, stopped
from decodescope_app.cli.terminal import AsJson, out, print_facts


def inspect(
    model: Annotated[str, Argument(metavar="MODEL", help="A hub id, a folder or a .gguf file.")],
    revision: options.Revision = None,
    trust_remote_code: options.TrustRemoteCode = False,
    prompt: options.Prompt = None,
    prompts: options.Prompts = None,
    prompt_column: options.PromptColumn = None,
    system: options.System = None,
    raw: options.Raw = None,
    prefix: options.Prefix = None,
    suffix: options.Suffix = None,
    fim_prefix_token: options.FimToken = None,
    fim_suffix_token: options.FimToken = None,
    fim_middle_token: options.FimToken = None,
    fim_end_tokens: options.FimEnds = None,
    fim_order: options.FimOrderOption = None,
    ssh: options.Ssh = None,
    python: options.Python = None,
    as_json: AsJson = False,
) -> None:
    """Show a model's tokens and chat template, and check prompts for it. Loads no weights."""
    asked = with_prompts({}, prompt, prompts, prompt_column, prefix, suffix)
    fim = given(
        prefix_token=fim_prefix_token,
        suffix_token=fim_suffix_token,
        middle_token=fim_middle_token,
        end_tokens=fim_end_tokens,
        order=fim_order,
    )
    rest = given(model=model, revision=revision, system=system, raw=raw, fim=fim)
    spec = make_spec((asked or {"prompt": ""}) | rest | {"trust_remote_code": trust_remote_code})
    with Engine(ssh, python) as engine, RunProgress() as progress:
        found = engine.inspect(spec, bool(asked), stop=stop_on_signals(), on_update=progress.show)
    if not found:
        raise stopped("Stopped.")
    if as_json:
        print(found.model_dump_json(ensure_ascii=True))
    else:
        print_facts(describe_model(found))
        _print_text("Chat template", found.chat_template or "none")
        if found.prompt_ids is not None:
            title = "The first prompt" if prompts else "The prompt"
            _print_text(f"{title}, {len(found.prompt_ids):,} tokens", found.prompt_text or "")
        for check in found.checks:
            out.print(f"\n{visible(check.message)}", style="yellow", soft_wrap=True)
        if asked and not found.checks:
            out.print("\nThe checks found nothing wrong.")
    if found.checks:
        raise Exit(1)


def _print_text(title: str, text: str) -> None:
    out.print(f"\n{title}", style="bold")
    out.print(visible(text, keep="\n\t"), soft_wrap=True)
