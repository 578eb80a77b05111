"""Looks at a model, and at the prompts that it would get, without loading its weights."""

from pathlib import Path

from decodescope.errors import DecodescopeError
from decodescope.spec.declaration import Changes
from decodescope.spec.prompts import Fim
from decodescope.spec.run_spec import RunSpec
from decodescope.studies.model_info.result import ModelInfo
from decodescope.worker.grammars.checking import empty_schema_checks, own_grammar_problems
from decodescope.worker.models.gguf_header import read_gguf_header
from decodescope.worker.models.recommended import recommended_by_gguf
from decodescope.worker.tokenization.fim import find_fim
from decodescope.worker.tokenization.token_table import TokenTable


def read_model_info(spec: RunSpec, with_prompts: bool) -> ModelInfo:
    path = Path(spec.model).expanduser()
    if path.suffix.lower() == ".gguf" and not with_prompts:
        # Importing transformers would take far longer than all the rest.
        header = read_gguf_header(path)
        return _describe(
            TokenTable.of_gguf(header.metadata),
            header.architecture,
            header.context_length,
            recommended_by_gguf(header),
            spec.fim,
        )

    from decodescope.worker.models.transformers.sources import load_without_weights
    from decodescope.worker.tokenization.encoding import Encoder
    from decodescope.worker.tokenization.vocabulary import Vocabulary

    tokenizer, table, architecture, context_length, recommended = load_without_weights(spec)
    info = _describe(table, architecture, context_length, recommended, spec.fim)
    if not with_prompts:
        return info
    encoder = Encoder(spec, tokenizer, table, context_length)
    prompts, checks = encoder.encode(own_grammar_problems(spec))
    ids, pieces = tuple(prompts[0].ids.tolist()), Vocabulary.of(tokenizer, ()).pieces
    text = b"".join(pieces[token] for token in ids).decode(errors="replace")
    return info.model_copy(
        update={
            "prompt_ids": ids,
            "prompt_text": text,
            "checks": (*checks, *empty_schema_checks(spec)),
            "notes": tuple(encoder.notes),
        }
    )


def _describe(
    table: TokenTable,
    architecture: str | None,
    context_length: int | None,
    recommended: Changes,
    overrides: Fim,
) -> ModelInfo:
    fim = no_fim = None
    named = {*table.special_ids, *table.eos_ids, table.bos_id}
    try:
        fim = find_fim(table, overrides)
        named |= {fim.prefix_id, fim.suffix_id, fim.middle_id, *fim.end_ids}
    except DecodescopeError as error:
        if overrides != Fim():
            raise
        no_fim = str(error)
    return ModelInfo(
        architecture=architecture,
        context_length=context_length,
        vocab_size=len(table.texts),
        bos_id=table.bos_id,
        adds_bos=table.adds_bos,
        eos_ids=table.eos_ids,
        token_texts={token: table.texts[token] for token in named if token is not None},
        special_ids=tuple(sorted(table.special_ids)),
        chat_template=table.chat_template,
        fim=fim,
        no_fim=no_fim,
        recommended=recommended,
    )
