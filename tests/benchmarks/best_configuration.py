"""Finding the best of 12 mock servers of known capacity, against sweeping each of them."""

import time

import decodescope
import mock_server
from benchmarks.common import Row
from decodescope.backends.launch.command import configurations, split_command
from decodescope.backends.launch.launcher import LaunchedServer, Launcher
from decodescope.spec.resolving import make_spec
from decodescope.studies.best_configuration.search import find_best
from decodescope.studies.load_sweep.decision import carried_rate
from decodescope.studies.load_sweep.spec import for_made_up_prompts, make_load_spec

# A request takes 10 + 7 × TPOT ms, and a TPOT of 16 ms is over the limit.
_VARIED, _BEST = ["slots=2,4,5,6", "tpot=8,10,16"], "slots=6, tpot=8"
_SETTINGS = {"max_tokens": 8, "limits": {"ttft_ms": 300, "tpot_ms": 14}}
_SWEEP_SECONDS = 20


def rows(device):
    words = split_command(mock_server.command("--parallel {slots} --tpot {tpot}"))
    sides, asked = (
        configurations(words, _VARIED),
        make_load_spec({"time_limit": _SWEEP_SECONDS}, False),
    )
    began, rates = time.monotonic(), {}
    with Launcher() as launcher:
        for side in sides:
            server = LaunchedServer(launcher, side)
            sweep = decodescope.sweep_load(_SETTINGS, engine=server, time_limit=_SWEEP_SECONDS)
            rates[side.name] = carried_rate(sweep) or 0
    all_seconds = time.monotonic() - began
    found = find_best(
        Launcher(), make_spec(_SETTINGS, for_made_up_prompts(_SETTINGS)), asked, sides
    )
    share = found.seconds / all_seconds
    yield Row("The best of 12 configurations", _BEST, found.winner, found.winner == _BEST)
    yield Row("The best, by sweeping all 12", _BEST, max(rates, key=rates.get), None)
    measured = f"{share:.2f}×: {found.seconds:.0f} s against {all_seconds:.0f} s"
    yield Row("The search's time, against sweeping all 12", "≤ 0.5×", measured, share <= 0.5)
