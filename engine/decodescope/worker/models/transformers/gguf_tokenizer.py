"""Mends the tokenizer that transformers builds from a GGUF file."""

import json
from typing import Any

import tokenizers
import transformers

from decodescope.worker.tokenization.token_table import TokenTable


def mended(tokenizer: Any, table: TokenTable) -> Any:
    backend = tokenizer.backend_tokenizer
    if "ByteLevel" in str(backend.decoder):
        # transformers 5.17 puts SentencePiece's decoders first, so the tokens would be misread.
        backend.decoder = tokenizers.decoders.ByteLevel()
    return tokenizer if len(tokenizer) <= len(table.texts) else _respelled(tokenizer, table)


def _respelled(tokenizer: Any, table: TokenTable) -> Any:
    """transformers misspells some special tokens, and then adds them again past the vocabulary."""
    description = json.loads(tokenizer.backend_tokenizer.to_str())
    marked = table.special_ids | table.added_ids
    model = description["model"]
    model["vocab"] = {
        table.texts[token] if token in marked else text: token
        for text, token in model["vocab"].items()
    }
    core = tokenizers.Tokenizer.from_str(
        json.dumps(description | {"added_tokens": [], "post_processor": None})
    )
    core.add_tokens(
        [
            tokenizers.AddedToken(
                table.texts[token], special=token in table.special_ids, normalized=False
            )
            for token in sorted(marked)
        ]
    )
    bos = None if table.bos_id is None else table.texts[table.bos_id]
    if table.adds_bos:
        core.post_processor = tokenizers.processors.TemplateProcessing(
            [bos, "$A"], special_tokens=[(bos, table.bos_id)]
        )
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core,
        bos_token=bos,
        eos_token=next((table.texts[token] for token in table.eos_ids), None),
        chat_template=table.chat_template,
    )
