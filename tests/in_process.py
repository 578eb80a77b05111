"""The engine's own objects, for tests and benchmarks that reach inside a run."""

from dataclasses import replace
from threading import Event

import torch

from decodescope.session.info import RunInfo
from decodescope.session.recording import Recording
from decodescope.worker.decode.runner import Runner


class LocalJob:
    def __init__(self):
        self.stop, self.go = Event(), Event()
        self.go.set()
        self.batches = []

    def progress(self, text, fraction=None):
        pass

    def send(self, kind, body, rows):
        self.info = RunInfo.model_validate(body)
        self.record(rows)

    def record(self, rows):
        self.batches.append(rows)


def run_here(spec, runner=None):
    job = LocalJob()
    outcome = (runner or Runner()).run(spec, job)
    recording = Recording(job.info)
    for rows in job.batches:
        recording.append(rows)
    return replace(recording.session, outcome=outcome)


def uncached_logits(module, ids):
    return module(torch.tensor([ids], device=module.device)).logits[0, -1].float()
