"""What can be read of a model without its weights."""

from typing import Any, NamedTuple

from decodescope.spec.declaration import Changes
from decodescope.worker.tokenization.token_table import TokenTable
from decodescope.worker.tokenization.vocabulary import Vocabulary


class ModelFiles(NamedTuple):
    tokenizer: Any
    table: TokenTable
    vocabulary: Vocabulary
    # These two are None if the files do not tell.
    architecture: str | None
    context_length: int | None
    recommended: Changes
