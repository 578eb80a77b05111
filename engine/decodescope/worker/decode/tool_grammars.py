"""Turns a run's tool choice into structural tags, which needs the model's chat template."""

import json

from decodescope.errors import DecodescopeError
from decodescope.grammar.tools import call_tags
from decodescope.spec.groups.grammar import Grammar
from decodescope.spec.groups.prompts import Prompt
from decodescope.spec.own_settings import with_own
from decodescope.spec.run_spec import RunSpec
from decodescope.spec.settings import with_values
from decodescope.worker.models.runtime import LanguageModel
from decodescope.worker.tokenization.call_format import call_format
from decodescope.worker.tokenization.template import Chat, Template

_NO_GRAMMAR = Grammar(format="structural_tag", text="", per_prompt=True)


def with_tool_grammars(spec: RunSpec, model: LanguageModel) -> RunSpec:
    """The choice is used up, so that the session holds the grammar that it ran with."""
    texts: dict[str, str] = {}

    def grammar_of(asked: RunSpec) -> dict[str, str]:
        if not asked.tool_choice or not asked.tools:
            return {}
        if (key := repr((asked.tools, asked.tool_choice, asked.template_args))) not in texts:
            texts[key] = _tags_text(asked, model)
        return {"grammar.format": "structural_tag", "grammar.text": texts[key]}

    def with_grammar(prompt: Prompt) -> Prompt:
        kept = {key: value for key, value in prompt.settings.items() if key != "tool_choice"}
        grammar = grammar_of(with_own(spec, prompt.settings))
        return prompt.model_copy(update={"settings": kept | grammar})

    used_up = spec.model_copy(update={"tool_choice": "", "grammar": spec.grammar or _NO_GRAMMAR})
    if any(
        prompt.settings.keys() & {"tools", "tool_choice", "template_args"}
        for prompt in spec.prompts
    ):
        return with_values(used_up, {"prompts": tuple(map(with_grammar, spec.prompts))})
    return with_values(used_up, grammar_of(spec) | {"grammar.per_prompt": False})


def _tags_text(spec: RunSpec, model: LanguageModel) -> str:
    chat = Chat([], spec.tools, spec.template_values)
    eos_texts = [model.table.texts[token] for token in model.vocabulary.eos_ids]
    if not model.table.chat_template or not (
        written := call_format(Template(model.tokenizer), chat, eos_texts)
    ):
        raise DecodescopeError(
            "The model's chat template does not write a tool call as a name and then JSON, so "
            "tool_choice cannot tell what a call looks like. Leave it out, and give a structural "
            "tag as the grammar."
        )
    tags = call_tags(spec.tools, spec.tool_choice, written)
    return json.dumps(tags.document(), indent=2, ensure_ascii=False)
