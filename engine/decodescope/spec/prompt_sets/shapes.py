"""The shapes that sets of prompts come in, and which one a row has."""

from collections.abc import Set
from functools import lru_cache
from typing import Literal, NamedTuple

from decodescope.formatting import plain_name

Form = Literal["text", "templated", "conversation", "turns", "infill", "ids", "length"]


class Shape(NamedTuple):
    # The column that holds the prompt, and what it holds.
    column: str
    form: Form = "text"
    # It applies only beside one of these columns.
    beside: tuple[str, ...] = ()
    # Columns whose text is sent too, before and after the prompt.
    before: tuple[str, ...] = ()
    after: tuple[str, ...] = ()
    # Columns that would hold the prompt in another shape, and are not in doubt in this one.
    outranks: tuple[str, ...] = ()


REFERENCES = (
    *("ref_output", "reference", "canonical_solution", "middle", "completion"),
    *("response", "output", "answer", "answers"),
)
REFERENCE_LENGTHS = ("tok_ref_output_len", "tok_output_len", "tok_output_length")
REFERENCE_IDS = ("tok_ref_output", "tok_output")
SYSTEM_COLUMNS = ("system", "system_prompt", "system_message", "instructions")
STOP_COLUMNS = ("stop", "stop_sequence", "stop_sequences")
_OF_MLPERF = ("tok_input", "ref_output", "stop_sequence", *REFERENCE_LENGTHS, *REFERENCE_IDS)
_CONTEXT = ("context",)

# The first rank that a row has any column of decides. For one column, the first shape that fits.
_RANKS = (
    (
        # HumanEval-Infilling, and requests for an infill.
        Shape("prompt", "infill", beside=("suffix",), after=("suffix",)),
        Shape("prefix", "infill", after=("suffix",)),
        Shape("input_prefix", "infill", after=("input_suffix",), outranks=("prompt",)),
        Shape("prompt", before=_CONTEXT),
        Shape("prompts"),
        # Request bodies, and batch and fine-tuning files.
        Shape("messages", "conversation"),
        # MLPerf's, whose text has been through a chat template.
        Shape("input", "templated", beside=_OF_MLPERF),
        Shape("text_input", "templated", beside=_OF_MLPERF),
    ),
    (
        # ShareGPT, and LMSYS-Chat.
        Shape("conversations", "conversation"),
        Shape("conversation", "conversation"),
        # MT-Bench.
        Shape("turns", "turns"),
    ),
    (
        # Alpaca, whose text column repeats the others, and Dolly.
        Shape(
            "instruction",
            beside=("input", "context"),
            after=("input", "context"),
            outranks=("input", "text"),
        ),
        Shape("instruction"),
        # SQuAD, and OpenOrca.
        Shape("question", before=_CONTEXT),
        # A request to OpenAI's Responses API.
        Shape(
            "input",
            beside=("model", "instructions", "max_output_tokens", "url"),
            outranks=("text",),
        ),
        Shape("input", "templated"),
        Shape("text_input", "templated"),
        Shape("text", before=_CONTEXT),
    ),
    (Shape("tok_input", "ids"),),
    # Traces that have no text: Mooncake's, Azure's and BurstGPT.
    tuple(Shape(name, "length") for name in ("input_length", "contexttokens", "request_tokens")),
)
# The names by which a table's header is told from its other rows.
KNOWN = {
    *(
        name
        for rank in _RANKS
        for shape in rank
        for name in (shape.column, *shape.before, *shape.after)
    ),
    *_OF_MLPERF,
    *("reference", "id", "stop", "system", "system_prompt", "max_tokens", "output_length"),
}


@lru_cache(256)
def shape_of(names: frozenset[str], column: str | None) -> Shape | None:
    """None if it is unclear. `column` is the one that the user chose."""
    if column:
        if (column := plain_name(column)) not in names:
            return None
        fitting = (shape for rank in _RANKS for shape in _fitting(rank, names))
        return next((shape for shape in fitting if shape.column == column), Shape(column))
    for rank in _RANKS:
        if shapes := _fitting(rank, names):
            outranked = {name for shape in shapes for name in shape.outranks}
            shapes = [shape for shape in shapes if shape.column not in outranked]
            return shapes[0] if len({shape.column for shape in shapes}) == 1 else None
    return None


def _fitting(rank: tuple[Shape, ...], names: Set[str]) -> list[Shape]:
    return [
        shape
        for shape in rank
        if shape.column in names and (not shape.beside or not names.isdisjoint(shape.beside))
    ]
