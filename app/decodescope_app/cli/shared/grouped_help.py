"""Help in which a command's options stand under headings. `run` has about ninety."""

from collections import defaultdict
from typing import Any

from typer.core import TyperCommand


class GroupedHelp(TyperCommand):
    def format_options(self, ctx: Any, formatter: Any) -> None:
        groups = defaultdict(list)
        for parameter in self.get_params(ctx):
            if record := parameter.get_help_record(ctx):
                heading = getattr(parameter, "rich_help_panel", None)
                groups[heading or f"{parameter.param_type_name.title()}s"].append(record)
        for heading, records in groups.items():
            with formatter.section(heading):
                formatter.write_dl(records)
