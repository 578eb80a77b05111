"""Run by vLLM's own Python, with the plug-in. It prints the step times with and without it.

The sides take turns within one engine, four steps at a time, since the cost is far below the
difference between two starts. A side with the plug-in also pays for writing its log.
"""

import gc
import json
import sys
import tempfile
import time

from vllm import LLM, SamplingParams

SIDES, STEPS = ("without", "timing", "full"), 4


def main(model, rounds):
    profiler = {"profiler": "torch", "torch_profiler_dir": tempfile.mkdtemp(dir=".")}
    llm = LLM(
        model, dtype="bfloat16", max_model_len=512, enforce_eager=True, profiler_config=profiler
    )
    # vLLM hides what it made at its start from the collector.
    gc.unfreeze()
    logs, (watch,) = (
        [one for one in gc.get_objects() if type(one).__name__ == name and is_ours(one)]
        for name in ("Log", "RunnerWatch")
    )
    prober, engine, times = watch._prober, llm.llm_engine, {}

    def take(side):
        watch._prober = prober if side == "full" else None
        for log in logs:
            log.is_on = side in ("timing", "full")
        began = time.perf_counter()
        for _ in range(STEPS):
            engine.step()
        for log in logs:
            log.write()
        return 1000 * (time.perf_counter() - began) / STEPS

    def fill(batch):
        engine.abort_request([f"{number}" for number in range(32)])
        for number in range(batch):
            settings = SamplingParams(temperature=0.8, max_tokens=400, ignore_eos=True)
            engine.add_request(f"{number}", "Once upon a time", settings)
        take("timing")

    for batch in (1, 32):
        own = times[batch] = {side: [] for side in SIDES}
        for turn in range(rounds * (4 if batch == 1 else 1)):
            if turn % 24 == 0:
                fill(batch)
            for side in SIDES[turn % 3 :] + SIDES[: turn % 3]:
                own[side].append(take(side))
        fill(batch)
        own["before"] = [take("without") for _ in range(2)]
        llm.start_profile()
        own["profiler"] = [take("without") for _ in range(2)]
        began = time.perf_counter()
        llm.stop_profile()
        own["stopping_s"] = time.perf_counter() - began
    print(f"TIMES {json.dumps(times)}")


def is_ours(thing):
    return type(thing).__module__.startswith("decodescope_plugin")


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
