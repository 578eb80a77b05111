"""`python -m decodescope_app`, and the start of the stand-alone viewer."""

import sys

from decodescope_app.interrupts import interrupt_quietly


def _start() -> None:
    interrupt_quietly()
    from decodescope.backends.server.link.helper import HELPER_OPTION

    if sys.argv[1:] == [HELPER_OPTION, "decodescope.backends.server.link.stamper"]:
        from decodescope.backends.server.link.stamper import main
    elif sys.argv[1:] == [HELPER_OPTION, "decodescope.backends.proxy.relay"]:
        from decodescope.backends.proxy.relay import main
    elif sys.argv[1:] == [HELPER_OPTION, "decodescope.backends.launch.keeper"]:
        from decodescope.backends.launch.keeper import main
    else:
        from decodescope_app.cli.main import main
    main()


_start()
