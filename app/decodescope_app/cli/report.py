"""decodescope report"""

import sys
from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from decodescope.analysis.requests.slo import check_slo
from decodescope.errors import DecodescopeError
from decodescope.formatting import counted, visible
from decodescope.presentation.blocks import Passage
from decodescope.presentation.request import PAGES, as_curl, request_page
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
    request: Annotated[
        int | None,
        Option(min=0, help="Print this request instead: its messages, reply, changes and bodies."),
    ] = None,
    curl: Annotated[bool, Option("--curl", help="Print that request as a curl command.")] = False,
    as_json: AsJson = False,
) -> None:
    """Print the findings and figures of a session or result.

    With a latency limit, it exits 1 unless the run meets the limits.
    """
    if request is not None or curl:
        if request is None or changes:
            raise DecodescopeError("--curl needs --request, and neither takes limits.")
        _print_request(read_session(session), request, curl, as_json)
        return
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


def _print_request(session: Session, request: int, curl: bool, as_json: bool) -> None:
    if request >= len(session.requests):
        raise DecodescopeError(
            f"The session has {counted(len(session.requests), 'request')}, from 0 on."
        )
    if curl:
        pages = {"curl": as_curl(session, request)}
    else:
        pages = {title: request_page(session, request, title) for title in PAGES}
    if as_json:
        print_json({title.lower(): text for title, text in pages.items()})
    elif curl:
        # JSON holds no control character that a terminal would act on, but a broken body may.
        print(visible(pages["curl"], keep="\n\t") if sys.stdout.isatty() else pages["curl"])
    else:
        print_blocks(Passage([text], title, is_verbatim=True) for title, text in pages.items())


def exit_unless_within(session: Session, slo: SLO) -> None:
    if (judgement := check_slo(session, slo)) and judgement.verdict != "pass":
        say(f"The verdict on the latency limits is: {judgement.verdict}.")
        raise Exit(1)
