"""Each command from its start to its exit, on small inputs and on large ones."""

import json
import os
import statistics
import subprocess
import sys
import time
from dataclasses import replace

import numpy as np

from benchmarks.common import SCRATCH, Row
from benchmarks.reach import TOKENS, many_requests, one_request, with_drafts
from decodescope.spec.groups.grammar import Grammar
from decodescope_assets import EXAMPLES
from paper import paper_set, save

_OUTPUT = b'{"|name|":"| Tomato| soup|","|steps|":["|Chop| the| onions|.|","|Boil|."|],"|n|":|4|}'


def rows(device):
    yield _row("`--help`", None, "--help")
    small = save(one_request(1000), SCRATCH / "small.h5")
    yield _row("1,000 tokens: `report`", None, "report", small)
    yield _row("… `export` to PNG", None, *_export(small, "png"))
    yield _row("… `compare` with itself", None, "compare", small, small)
    path = _saved(one_request(100_000))
    yield _row("100,000 tokens: `export` to a trace", 2, *_export(path, "json"))
    for name, make in {
        "A million tokens in one request, under a regex": lambda: one_request(TOKENS),
        "A million tokens in 10,000 requests": many_requests,
        "A million tokens in 50,000 requests, under a schema": _under_a_schema,
        "A million tokens with speculation": with_drafts,
    }.items():
        path = _saved(make())
        yield _row(f"{name}: `report`", 2, "report", path)
        yield _row("… `report --json`", None, "report", path, "--json")
        yield _row("… `export` to CSV", 5, *_export(path, "csv"))
        yield _row("… `export` to PNG", None, *_export(path, "png"))
    yield _grammar_row()


def _saved(session):
    (path := SCRATCH / "large.h5").unlink(missing_ok=True)
    save(session, path)
    # Or the disk would still be busy with it.
    os.sync()
    return path


def _under_a_schema():
    pieces = _OUTPUT.split(b"|")
    session = paper_set(
        [
            [(piece, request // 32 * len(pieces) + token + 1) for token, piece in enumerate(pieces)]
            for request in range(TOKENS // len(pieces))
        ]
    )
    lengths = np.diff(session.tables["vocabulary"]["end"], prepend=0)
    session.tables["results"]["text_length"] = lengths[session.output_ids(0)].sum()
    session.steps["grammar_mask_ms"] = session.tokens["mask_ms"] = 0.01
    grammar = Grammar(format="json", text='{"type": "object"}', strategy="mask-first")
    spec = session.info.spec.model_copy(update={"grammar": grammar})
    info = session.info.model_copy(update={"spec": spec, "grammar_engine": "llguidance"})
    return replace(session, info=info)


def _export(path, ending):
    return "export", path, "-o", SCRATCH / f"exported.{ending}", "--overwrite"


def _grammar_row():
    """Much of its time is what it measures: the engines' own compiling."""
    seconds, output = _timed("grammar", EXAMPLES / "recipe.json", "--json")
    engines = json.loads(output)["engines"].values()
    compiling = sum(engine["compile_ms"] or 0 for engine in engines) / 1000
    measured = f"{seconds:.1f} s, of which the engines compile for {compiling:.1f} s"
    return Row("`grammar` on the example schema", "within 7.5 s", measured, seconds <= 7.5)


def _row(figure, target, *words):
    seconds, _ = _timed(*words)
    if target is None:
        return Row(figure, "", f"{seconds:.2f} s", None)
    return Row(figure, f"within {target:g} s", f"{seconds:.2f} s", seconds <= target)


def _timed(*words):
    """The median of three runs, and the last one's output. An installed package has bytecode."""
    command = [sys.executable, "-m", "decodescope_app", *map(str, words)]
    environment, times = os.environ | {"PYTHONDONTWRITEBYTECODE": ""}, []
    for _ in range(3):
        start = time.perf_counter()
        ran = subprocess.run(command, env=environment, check=True, capture_output=True)
        times.append(time.perf_counter() - start)
    return statistics.median(times), ran.stdout
