import argparse
import os
import sys
from importlib import import_module

import torch
import transformers

from benchmarks import PARTS
from benchmarks.common import SCRATCH
from decodescope.worker import environment


def main():
    parser = argparse.ArgumentParser(description="Prints the table for docs/performance.md.")
    parser.add_argument("parts", nargs="*", help=f"Of {PARTS}. Default: all.")
    parser.add_argument("--device", default="auto", choices=["auto", "cpu", "cuda"])
    options = parser.parse_args()
    if not os.environ.get("DISPLAY") and sys.platform == "linux":
        os.environ.setdefault("QT_QPA_PLATFORM", "offscreen")
    os.environ["DECODESCOPE_HOME"] = str(SCRATCH)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    device = options.device
    if device == "auto":
        device = "cuda" if torch.cuda.is_available() else "cpu"
    print(
        environment.hardware(environment.accelerator_name(environment.choose_device(device))),
        environment.versions(),
        sep="\n",
    )
    print("\n| Figure | Target | Measured | Met |\n|---|---|---|---|")
    for name in options.parts or PARTS.split():
        for row in import_module(f"benchmarks.{name}").rows(device):
            met = {True: "yes", False: "**no**", "unclear": "within noise", None: ""}[row.met]
            print(f"| {row.figure} | {row.target} | {row.measured} | {met} |", flush=True)


main()
