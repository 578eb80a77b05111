"""`python -m decodescope_app`, and the start of the stand-alone viewer."""

from decodescope_app.cli.main import main

main()
