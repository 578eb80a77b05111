"""`python -m decodescope_app`, and the start of the stand-alone viewer."""

import sys

from decodescope.backends.server.link.link import STAMPER_OPTION

if sys.argv[1:] == [STAMPER_OPTION]:
    from decodescope.backends.server.link.stamper import main
else:
    from decodescope_app.cli.main import main

main()
