"""Checks a sampler in this process."""

from decodescope.sampling.samplers import SAMPLERS
from decodescope.studies.sampler_check.contract import SamplerCheckSpec
from decodescope.studies.sampler_check.suite import built_in_cases
from decodescope.worker.studies.sampler_check.check import check_sampler
from in_process import LocalJob
from own_files import FAULTY_SAMPLERS

USUAL = [case._replace(check="") for case in built_in_cases({}) if case.check == "settings"]


def verified(sampler, cases=None, draws=20_000, **options):
    name = sampler if sampler in SAMPLERS else f"{FAULTY_SAMPLERS}:{sampler}"
    spec = SamplerCheckSpec(
        **{"sampler": name, "draws": draws, "device": "cpu", "seconds": 600} | options
    )
    job = LocalJob()
    job.send = lambda *_: None
    return check_sampler(spec, cases or USUAL, job)
