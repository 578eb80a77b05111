"""The plug-in that runs inside the user's vLLM. `backends/inside/bundle.py` packs it.

1. vLLM calls `entry.register` in each of its processes.
2. `scheduler.py` watches the scheduler, and `model_runner.py` one worker's model runner. Both wrap
   the calls that `hooks.py` lists, and change no argument and no result.
3. They put messages into the buffer of `log.py`, which a thread writes to a file.

It may import only what vLLM brings: torch, numpy, numba, msgspec, psutil, xgrammar and Triton.
"""
