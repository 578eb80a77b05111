"""The run files that come with decodescope."""

from decodescope.spec.resolving import make_spec
from decodescope.spec.run_file import read_run_file
from decodescope.spec.run_spec import RunSpec
from decodescope_assets import EXAMPLES

FIRST_EXAMPLE = "recipe.yaml"
EXAMPLE_TITLES = {
    FIRST_EXAMPLE: "A recipe (JSON Schema)",
    "shopping_list.yaml": "A shopping list (GBNF)",
    "query.yaml": "A query (Lark)",
    "date.yaml": "A date (regex)",
    "any_json.yaml": "Any JSON, with a slow grammar engine",
    "copying.yaml": "Copying a text, with speculative decoding",
    "questions.yaml": "A set of questions",
}


def read_example(name: str) -> RunSpec:
    return make_spec(read_run_file(EXAMPLES / name))
