"""Has several models read the same tokens, and compares their whole distributions."""

import tempfile
from collections.abc import Iterator

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.special import log_softmax

from decodescope.errors import DecodescopeError, StoppedError
from decodescope.spec.run_spec import RunSpec
from decodescope.spec.settings import with_values
from decodescope.studies.answers.agreement import Text, TokenScore
from decodescope.worker import environment
from decodescope.worker.decode.model_cache import ModelCache
from decodescope.worker.decode.preparation import prepare
from decodescope.worker.job import EngineJob

Logits = NDArray[np.float32]
_TOKENS_BETWEEN_REPORTS = 16


@torch.inference_mode()
def score_models(
    specs: list[RunSpec], texts: list[Text], cache: ModelCache, job: EngineJob
) -> list[list[TokenScore]]:
    """Each later model against the first, whose logits wait on disk, as two models may not fit."""
    with tempfile.TemporaryFile() as saved:
        for logits in _logits(specs[0], texts, cache, job):
            try:
                saved.write(logits.tobytes())
            except OSError as error:
                raise DecodescopeError(
                    f"The baseline's logits cannot be kept in a temporary file: {error.strerror}."
                ) from error
        scores = []
        for spec in specs[1:]:
            saved.seek(0)
            scores.append(
                [
                    score_token(np.frombuffer(saved.read(logits.nbytes), np.float32), logits)
                    for logits in _logits(spec, texts, cache, job)
                ]
            )
    return scores


def score_token(base_logits: Logits, logits: Logits) -> TokenScore:
    log_p, log_q = (log_softmax(row.astype(np.float64)) for row in (base_logits, logits))
    possible = log_p != -np.inf
    kl = float(np.sum(np.exp(log_p[possible]) * (log_p[possible] - log_q[possible])))
    if not np.isfinite(kl):
        raise DecodescopeError("A model's logits hold NaN or infinity, so the KL is not finite.")
    base_top, top = int(log_p.argmax()), int(log_q.argmax())
    return TokenScore(
        max(0.0, kl), base_top, float(np.exp(log_p[base_top])), top, float(np.exp(log_q[top]))
    )


def _logits(
    spec: RunSpec, texts: list[Text], cache: ModelCache, job: EngineJob
) -> Iterator[Logits]:
    """Before each token of the outputs. They are fed one by one, to use the kernels of decoding."""
    lengths = [len(text.output_ids) for text in texts]
    alone = {"batch_size": 1, "speculation": None, "prompts": (), "max_tokens": max(lengths)}
    spec = with_values(spec, alone)
    environment.set_threads(spec.threads)
    model, _ = cache.model(spec, job.progress)
    longest = max(len(text.prompt_ids) + len(text.output_ids) for text in texts)
    if longest > (model.info.context_length or longest):
        raise DecodescopeError("The session's text is longer than a model's context.")
    longest_prompt = max(len(text.prompt_ids) for text in texts)
    runtime = prepare(spec, model, longest_prompt, cache, ModelCache(), job.progress).runtime
    done = 0
    for text in texts:
        try:
            for previous in [None, *text.output_ids[:-1]]:
                if job.stop.is_set():
                    raise StoppedError
                if not done % _TOKENS_BETWEEN_REPORTS:
                    job.progress("Comparing the models' distributions", done / sum(lengths))
                done += 1
                if previous is None:
                    logits = runtime.admit(text.prompt_ids)
                else:
                    logits = runtime.forward([[previous]])
                yield logits[0].cpu().numpy()
        finally:
            runtime.reset()
