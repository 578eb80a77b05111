"""Looks at a model, and at the prompts that it would get, without loading its weights."""

from decodescope.errors import DecodescopeError
from decodescope.spec.declaration import Changes
from decodescope.spec.groups.prompts import Fim
from decodescope.spec.run_spec import RunSpec
from decodescope.stacks.ollama_store import OllamaModel
from decodescope.studies.model_info.result import Inspection, ModelInfo
from decodescope.worker.grammars.checking import own_grammar_problems
from decodescope.worker.models.files import recommended_by_files
from decodescope.worker.models.gguf_files import find_gguf
from decodescope.worker.models.gguf_header import read_gguf_header
from decodescope.worker.models.libraries import load_without_weights
from decodescope.worker.models.ollama.template import ollama_model_of, template_of
from decodescope.worker.models.progress import OnProgress
from decodescope.worker.tokenization.encoding import Encoder
from decodescope.worker.tokenization.fim import find_fim
from decodescope.worker.tokenization.token_table import TokenTable


def read_model_info(spec: RunSpec, with_prompts: bool, report: OnProgress) -> Inspection:
    if not with_prompts and (gguf := find_gguf(spec.model, spec.revision, report)):
        # The header tells all, even of a file that no library would load.
        header = read_gguf_header(gguf.path)
        table, recommended = TokenTable.of_gguf(header.metadata), recommended_by_files(gguf, header)
        info = _describe(table, header.architecture, header.context_length, recommended, spec.fim)
        return Inspection(info=_as_ollamas(info, spec, gguf.ollama))

    files = load_without_weights(spec, report)
    info = _describe(
        files.table, files.architecture, files.context_length, files.recommended, spec.fim
    )
    if not with_prompts:
        return Inspection(info=info)
    report("Checking the prompts", None)
    info = _as_ollamas(info, spec, ollama := ollama_model_of(spec))
    with template_of(spec, ollama, files.tokenizer, report) as template:
        encoder = Encoder(spec, files.tokenizer, files.table, files.context_length, template)
        first_ids, problems = encoder.check(own_grammar_problems(spec))
    ids = tuple(first_ids.tolist())
    text = b"".join(files.vocabulary.pieces[token] for token in ids).decode(errors="replace")
    update = {"prompt_ids": ids, "prompt_text": text, "notes": tuple(encoder.notes)}
    return Inspection(info=info.model_copy(update=update), problems=problems)


def _as_ollamas(info: ModelInfo, spec: RunSpec, model: OllamaModel | None) -> ModelInfo:
    """Ollama keeps a template of its own beside the GGUF."""
    if not model:
        return info
    renderer = (name := model.config.get("renderer")) and f"Ollama's built-in renderer {name}"
    update = {
        "chat_template": spec.ollama_template or renderer or model.text_of("template"),
        "system": model.text_of("system"),
        "stop": model.stops,
    }
    return info.model_copy(update=update)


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
