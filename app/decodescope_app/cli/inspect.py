"""decodescope inspect"""

from collections.abc import Iterator
from functools import partial
from typing import Annotated

from typer import Argument, Exit

from decodescope.backends.local.engine import Engine
from decodescope.presentation.blocks import Block, FactList, Passage
from decodescope.spec.declaration import Changes
from decodescope.spec.groups.model import MODEL_NAMES
from decodescope.spec.resolving import make_spec
from decodescope.spec.settings import SETTINGS
from decodescope.studies.model_info.inspection import inspect_model
from decodescope.studies.model_info.result import ModelInfo, describe_model
from decodescope_app.cli.shared import options
from decodescope_app.cli.shared.progress import followed
from decodescope_app.cli.shared.setting_options import with_settings
from decodescope_app.cli.shared.terminal import AsJson, print_blocks, print_json

_OF_THE_PROMPT = [key for key, declared in SETTINGS.items() if declared.setting.chooses == "prompt"]


@with_settings(["revision", "trust_remote_code", *_OF_THE_PROMPT])
def inspect(
    model: Annotated[str, Argument(metavar="MODEL", help=MODEL_NAMES)],
    changes: Changes,
    ssh: options.Ssh = None,
    python: options.Python = None,
    as_json: AsJson = False,
) -> None:
    """Show a model's special tokens and chat template.

    Given a prompt, it also shows and checks the text that the model gets. It loads no weights.
    """
    with_prompts = any(key in _OF_THE_PROMPT and not key.startswith("fim.") for key in changes)
    # With no prompt, the options of an infill still change the tokens that are shown for one.
    spec = make_spec({"model": model} if with_prompts else {"model": model, "prefix": ""}, changes)
    with Engine(ssh, python) as engine:
        info = followed(partial(inspect_model, engine, spec, with_prompts), "Stopped.")
    if as_json:
        print_json(info.model_dump(mode="json"))
    else:
        print_blocks(_blocks(info, is_set=bool(spec.prompts)))
    if info.checks:
        raise Exit(1)


def _blocks(info: ModelInfo, is_set: bool) -> Iterator[Block]:
    yield FactList(describe_model(info))
    yield Passage([info.chat_template or "none"], "Chat template", is_verbatim=True)
    if info.prompt_ids is None:
        return
    title = f"The {'first prompt' if is_set else 'prompt'}, {len(info.prompt_ids):,} tokens"
    yield Passage([info.prompt_text or ""], title, is_verbatim=True)
    if info.notes:
        yield Passage(list(info.notes))
    yield from (Passage([check.message], is_warning=True) for check in info.checks)
    if not info.checks:
        yield Passage(["The checks found nothing wrong."])
