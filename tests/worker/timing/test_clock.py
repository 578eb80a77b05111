"""The clock's arithmetic, on a simulated host and device, so that no real time is asserted."""

import gc
import math
import os
import signal
import subprocess
import sys
import time

import pytest
import torch

from decodescope.worker.decode.batch import DecodeBatch
from decodescope.worker.sampling.masks import Masks
from decodescope.worker.timing import clock as clock_module
from decodescope.worker.timing.clock import Clock
from decodescope.worker.timing.stalls import Stalls
from in_process import run_here

CPU = torch.device("cpu")
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="only Linux tells of waits")


class Machine:
    """A host, and a device that works through a queue. Times are in milliseconds."""

    sees_scheduler = True

    def __init__(self, monkeypatch):
        self.now = self.cpu = self.device_free = 0
        self.lost = {}
        machine = self

        class Event:
            def __init__(self):
                self.time = max(machine.now, machine.device_free)

            def query(self):
                return self.time <= machine.now

            def elapsed_time(self, later):
                assert later.query(), "an event was read before the device had reached it"
                return later.time - self.time

        monkeypatch.setattr(clock_module, "perf_counter_ns", lambda: round(self.now * 1e6))
        monkeypatch.setattr(clock_module, "thread_time_ns", lambda: round(self.cpu * 1e6))
        monkeypatch.setattr(clock_module, "_record_event", Event)
        monkeypatch.setattr(clock_module, "synchronise", self.synchronise)

    def work(self, host=0, kernels=0, sleep=0, **stalls):
        self.now += host + sleep + sum(stalls.values())
        self.cpu += host + stalls.get("gc", 0)
        self.lost |= {cause: time * 1e6 for cause, time in stalls.items()}
        self.device_free = (
            max(self.now, self.device_free) + kernels if kernels else self.device_free
        )

    def synchronise(self, device):
        self.now = max(self.now, self.device_free)

    def take(self, helpers):
        lost, self.lost = self.lost, {}
        return lost

    def step(self, device, forward, mask, sampling, between=None):
        clock = Clock(torch.device(device), self)
        with clock.device("forward"):
            self.work(**forward)
        with clock.host("grammar_mask"):
            self.work(**mask)
        with clock.device("sampling"):
            self.work(**sampling)
        clock.wait()
        with clock.host("grammar_advance"):
            self.work(host=1)
        self.work(**between or {})
        return clock.end_step().columns()


@pytest.fixture
def machine(monkeypatch):
    return Machine(monkeypatch)


def has(times, **expected):
    actual = {name: times[f"{name}_ms"] for name in expected}
    assert actual == pytest.approx(expected, nan_ok=True)


def test_a_delay_is_in_its_own_stage_on_each_clock(machine):
    times = machine.step("cpu", {"host": 10}, {"host": 2, "sleep": 5}, {"host": 3}, {"host": 0.5})
    has(times, forward=10, grammar_mask=7, grammar_mask_cpu=2, sampling=3, stalled=0, total=21.5)
    has(times, grammar_hidden=0, mask_apply=math.nan, forward_device=math.nan)


def test_a_stall_is_blamed_on_no_stage(machine):
    mask, sampling = {"host": 2, "descheduled": 8}, {"host": 3, "gc": 4}
    times = machine.step("cpu", {"host": 10}, mask, sampling, {"descheduled": 1})
    has(times, grammar_mask=2, grammar_mask_wall=10, sampling=3, stalled=13, descheduled=9, gc=4)


@pytest.mark.parametrize(("mask", "unhidden"), [(4, 0), (16, 6)])
def test_the_forward_pass_hides_the_mask(machine, mask, unhidden):
    times = machine.step("cuda", {"host": 0.1, "kernels": 10}, {"host": mask}, {"kernels": 2})
    has(times, forward=10.1, forward_device=10.1, forward_wall=0.1, sampling=2, sampling_device=2)
    has(times, grammar_mask=unhidden, grammar_hidden=mask - unhidden, grammar_advance=1)
    has(times, total=13.1 + unhidden)


def test_a_device_that_waits_for_launches_is_not_said_to_work(machine):
    times = machine.step("cuda", {"host": 9, "kernels": 1}, {"host": 2}, {"host": 1, "kernels": 1})
    has(times, forward=10, forward_device=math.nan, sampling=2, sampling_device=math.nan)


def test_a_helpers_wait_from_before_a_stage_does_not_wipe_it_out(machine):
    clock = Clock(CPU, machine)
    with clock.device("sampling"):
        machine.work(2)
        machine.lost["descheduled"] = 5e6
    has(clock.end_step().columns(), sampling=2, stalled=0, descheduled=5)


def test_a_stall_behind_the_device_costs_nothing(machine):
    sampling = {"kernels": 2, "gc": 3}
    times = machine.step("cuda", {"kernels": 10}, {"host": 1, "descheduled": 2}, sampling)
    has(times, sampling=2, grammar_mask=0, grammar_hidden=1, stalled=0, gc=3, total=13)


@pytest.mark.parametrize(("gpu_ms", "cost"), [(10, 0), (3, 1), (0, 4)])
def test_a_mask_beside_llama_cpps_gpu_costs_what_outlasts_it(machine, gpu_ms, cost):
    clock = Clock(CPU, machine)
    with clock.device("forward"):
        machine.work(host=1)
    done_ms = machine.now + gpu_ms
    with clock.host("grammar_mask"):
        machine.work(host=4)
    with clock.device("forward"):
        machine.work(sleep=max(0, done_ms - machine.now))
    clock.hide_mask_until(round(done_ms * 1e6))
    has(
        clock.end_step().columns(),
        forward=1 + gpu_ms,
        grammar_mask=cost,
        grammar_hidden=4 - cost,
        total=1 + gpu_ms + cost,
    )


def test_real_collections_and_compiles_are_seen():
    # As in a run's warm-up.
    torch.compile(lambda x: x, backend="eager")(torch.ones(1))
    with Stalls() as stalls:
        gc.collect()
        assert stalls.take(False)["gc"] > 0
        torch.compile(lambda x: x + 1, backend="eager")(torch.ones(1))
        assert stalls.take(False)["compile"] > 0
        assert not {"gc", "compile"} & set(stalls.take(False))


@linux_only
def test_a_rival_for_the_core_is_seen():
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(cores)})
    try:
        with (
            Stalls() as stalls,
            subprocess.Popen([sys.executable, "-c", "sum(range(10**7))"]) as rival,
        ):
            while rival.poll() is None:
                pass
            assert stalls.take(False)["descheduled"] > 1e7
    finally:
        os.sched_setaffinity(0, cores)


@linux_only
def test_a_suspension_is_seen():
    with Stalls() as stalls:
        time.sleep(0.1)
        os.kill(os.getpid(), signal.SIGCONT)
        assert stalls.take(False)["descheduled"] > 9e7


def test_the_loop_marks_the_step_that_collected_garbage(monkeypatch, tiny_spec):
    compute = Masks.compute

    def collecting(self, places):
        compute(self, places)
        if places[0].index == 4:
            gc.collect()

    monkeypatch.setattr(Masks, "compute", collecting)
    step = run_here(tiny_spec(grammar={"format": "regex", "text": "[d-j]{9}"})).steps[4]
    assert step["gc_ms"] > 0
    assert step["grammar_mask_wall_ms"] - step["grammar_mask_ms"] > 0


@pytest.mark.gpu
def test_a_decode_step_synchronises_once(monkeypatch, tiny_spec):
    """From each decode step's start to its one wait, torch raises at any other."""
    forward, wait = DecodeBatch.forward, Clock.wait

    def strict_forward(self, clock):
        torch.cuda.set_sync_debug_mode("error")
        return forward(self, clock)

    def allowed_wait(self):
        torch.cuda.set_sync_debug_mode("default")
        wait(self)

    monkeypatch.setattr(DecodeBatch, "forward", strict_forward)
    monkeypatch.setattr(Clock, "wait", allowed_wait)
    sampling = {"top_k": 9, "top_p": 0.9, "repetition_penalty": 1.1}
    grammar = {"format": "regex", "text": "[d-j]{9}"}
    try:
        session = run_here(
            tiny_spec(device="cuda", batch_size=3, sampling=sampling, grammar=grammar)
        )
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert (session.info.clock, len(session.tokens)) == ("CUDA events", 30)


def test_waiting_for_the_client_is_a_stall_and_not_the_probes_cost(machine):
    clock = Clock(CPU, machine)
    with clock.host("probe"):
        machine.work(host=0.5, sleep=3000)
    has(clock.end_step().columns(), probe=0.5, stalled=3000, descheduled=3000)
