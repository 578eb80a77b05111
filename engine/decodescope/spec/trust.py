"""Which code may run. Sessions and run files get passed around, so only the user can agree."""

from collections.abc import Collection
from typing import NamedTuple

from decodescope.errors import DecodescopeError
from decodescope.sampling.samplers import is_sampler_file
from decodescope.spec.run_spec import RunSpec
from decodescope.spec.settings import with_values


class Trust(NamedTuple):
    """The sampler files and models that the user has named, and agreed to run the code of."""

    samplers: Collection[str] = ()
    models: Collection[str] = ()

    def applied_to(self, spec: RunSpec) -> RunSpec:
        if is_sampler_file(sampler := spec.sampling.sampler) and sampler not in self.samplers:
            raise DecodescopeError(
                f"A file names the sampler {sampler}, which is code. If you trust it, name it "
                "yourself: with --sampler, or in Settings."
            )
        values = {"trust_remote_code": spec.model in self.models}
        if spec.speculation and spec.speculation.has_draft_model:
            values["speculation.trust_remote_code"] = spec.speculation.draft in self.models
        return with_values(spec, values)
