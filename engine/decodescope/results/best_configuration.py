"""A search for a server's best configuration, as a kind of result."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

from decodescope.export.columns import Columns, columns_of_records
from decodescope.presentation.blocks import Block, FactList
from decodescope.results.kind import Headline, JsonKind
from decodescope.studies.best_configuration.result import BestConfiguration
from decodescope.studies.best_configuration.wording import decide_best, describe_search


class BestConfigurationKind(JsonKind[BestConfiguration]):
    name = "best_configuration"
    format_name = "decodescope best configuration"
    result_type = BestConfiguration

    def headline(self, result: BestConfiguration) -> Headline:
        return Headline(result.started, "Best configuration", [decide_best(result).sentence])

    def blocks(self, result: BestConfiguration) -> Iterator[Block]:
        yield from decide_best(result).blocks()
        yield FactList(describe_search(result))

    def as_json(self, result: BestConfiguration) -> dict[str, Any]:
        return super().as_json(result) | {"decision": decide_best(result).sentence}

    def tables(self) -> Mapping[str, Callable[[BestConfiguration], Columns]]:
        return {"configurations": _configurations}


def _configurations(result: BestConfiguration) -> Columns:
    return columns_of_records([one.model_dump(exclude={"sweep"}) for one in result.candidates])
