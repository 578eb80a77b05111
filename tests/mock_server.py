"""A server of known capacity that a command starts: `python mock_server.py --port N …`."""

import argparse
import json
import os
import sys
import time

from stand_in import StandIn, paced

parser = argparse.ArgumentParser()
for name, default in {"port": 0, "parallel": 1, "ttft": 10, "tpot": 5, "pause": 0}.items():
    parser.add_argument(f"--{name}", type=int, default=default)
parser.add_argument("--fault", default="none")
parser.add_argument("--log")


def command(*options):
    return " ".join([sys.executable, __file__, "--port", "{port}", *options])


def main(options):
    def answer(body):
        if options.log:
            with open(options.log, "a") as log:  # noqa: PTH123
                print(json.dumps([os.getpid(), options.parallel, body]), file=log)
        if options.fault == "dies" and len(server.bodies) > 2:
            print("Out of memory, so it goes.", flush=True)
            os._exit(7)
        script = paced(options.ttft / 1000, options.tpot / 1000)({"max_tokens": 8} | body)
        script.insert(2, options.pause / 1000)
        return script

    if options.fault == "start":
        sys.exit("The model was not found.")
    server = StandIn(answer, slots=options.parallel, port=options.port)
    time.sleep(600)


if __name__ == "__main__":
    main(parser.parse_args())
