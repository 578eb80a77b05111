"""Turns the libraries' terminal progress bars into progress messages."""

import io
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from decodescope.formatting import format_bytes

OnProgress = Callable[[str, float | None], None]


@contextmanager
def reported_bars(label: str, report: OnProgress) -> Iterator[type[Any]]:
    """Takes over transformers' own bars, and gives the class to pass on for the hub's."""
    import transformers

    bar = bar_class(label, report)
    earlier = transformers.logging.set_tqdm_hook(lambda _, args, kwargs: bar(*args, **kwargs))
    try:
        yield bar
    finally:
        transformers.logging.set_tqdm_hook(earlier)


def bar_class(label: str, report: OnProgress) -> type[Any]:
    from tqdm import tqdm

    class ReportingBar(tqdm):  # type: ignore[misc]
        def __init__(self, *args: Any, **options: Any) -> None:
            options.pop("name", None)
            super().__init__(*args, **options | {"disable": False, "file": io.StringIO()})

        def display(self, *_: Any, **__: Any) -> None:
            # A download of several files also has bars for its file count and network traffic.
            if not self.total or self.desc.startswith(("Fetching", "Downloading bytes")):
                return
            text = label
            if self.unit == "B":
                text = (
                    f"Downloading the model: {format_bytes(self.n)} of {format_bytes(self.total)}"
                )
            report(text, min(1.0, self.n / self.total))

    return ReportingBar
