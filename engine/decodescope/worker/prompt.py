"""From the user's prompt to token ids."""

from typing import Any

import jinja2

from decodescope.errors import DecodescopeError, first_line
from decodescope.spec import RunSpec


def uses_chat_template(spec: RunSpec, tokenizer: Any) -> bool:
    return not spec.raw and bool(tokenizer.chat_template)


def encode_prompts(spec: RunSpec, tokenizer: Any, context_length: int | None) -> list[list[int]]:
    """One for each request. A single prompt fills the batch with copies of itself."""
    if not spec.prompts:
        return [_encode(spec.prompt, "The prompt", spec, tokenizer, context_length)] * spec.slots
    return [
        _encode(prompt, f"Prompt {number}", spec, tokenizer, context_length)
        for number, prompt in enumerate(spec.prompts, 1)
    ]


def _encode(
    prompt: str, name: str, spec: RunSpec, tokenizer: Any, context_length: int | None
) -> list[int]:
    if uses_chat_template(spec, tokenizer):
        text, add_special_tokens = _apply_template(prompt, spec, tokenizer), False
    elif spec.system:
        raise DecodescopeError(
            "A system message needs a chat template, and this prompt is raw text. "
            "Clear the system message, or put it in the prompt."
        )
    else:
        # Text that was templated elsewhere already begins with its BOS.
        has_bos = tokenizer.bos_token and prompt.startswith(tokenizer.bos_token)
        text, add_special_tokens = prompt, not has_bos
    ids: list[int] = tokenizer.encode(text, add_special_tokens=add_special_tokens)
    if not ids:
        raise DecodescopeError(f"{name} is empty. Give the model something to continue.")
    if context_length is not None and len(ids) >= context_length:
        raise DecodescopeError(
            f"{name} is {len(ids):,} tokens long, and the model's context holds "
            f"{context_length:,}, output included. Shorten the prompt."
        )
    return ids


def _apply_template(prompt: str, spec: RunSpec, tokenizer: Any) -> str:
    messages = [{"role": "system", "content": spec.system}] if spec.system else []
    messages.append({"role": "user", "content": prompt})
    try:
        return str(
            tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
        )
    except jinja2.TemplateError as error:
        raise DecodescopeError(
            f"The model's chat template refused the prompt: {first_line(error)}. "
            "Clear the system message, or send raw text."
        ) from error
