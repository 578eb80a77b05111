"""`python -m decodescope_app`, and the start of the stand-alone viewer."""

import sys

from decodescope_app.interrupts import interrupt_quietly


def _start() -> None:
    interrupt_quietly()
    from decodescope.backends.server.link.link import STAMPER_OPTION

    if sys.argv[1:] == [STAMPER_OPTION]:
        from decodescope.backends.server.link.stamper import main
    else:
        from decodescope_app.cli.main import main
    main()


_start()
