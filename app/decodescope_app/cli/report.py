"""decodescope report"""

from pathlib import Path
from typing import Annotated

from typer import Argument, Exit

from decodescope.analysis.requests.slo import check_slo
from decodescope.presentation.session_report import session_blocks
from decodescope.results.kinds import read_result
from decodescope.results.session import session_json
from decodescope.session.reader import read_session
from decodescope.session.session import Session
from decodescope.spec.declaration import Changes
from decodescope.spec.groups.slo import SLO
from decodescope.spec.resolving import changed
from decodescope.spec.run_spec import RunSpec
from decodescope.spec.settings import SETTINGS
from decodescope_app.cli.shared.setting_options import with_settings
from decodescope_app.cli.shared.terminal import AsJson, print_blocks, print_json, print_result, say


@with_settings(key for key in SETTINGS if key.startswith("limits"))
def report(
    session: Annotated[Path, Argument(metavar="SESSION.h5")],
    changes: Changes,
    as_json: AsJson = False,
) -> None:
    """Print the findings and figures of a session or result.

    With --ttft-limit, --tpot-limit or --limits, it exits 1 unless the run meets the limits.
    """
    if not changes:
        print_result(read_result(session), as_json)
        return
    saved = read_session(session)
    # A limit that is typed here is judged as it was measured, whatever the run's own were.
    slo = changed(RunSpec(limits=SLO.model_validate(saved.info.spec.limits.given)), changes).limits
    if as_json:
        print_json(session_json(saved, slo))
    else:
        print_blocks(session_blocks(saved, slo))
    exit_unless_within(saved, slo)


def exit_unless_within(session: Session, slo: SLO) -> None:
    if (judgement := check_slo(session, slo)) and judgement.verdict != "pass":
        say(f"The verdict on the latency limits is: {judgement.verdict}.")
        raise Exit(1)
