"""llama.cpp's own sampler stages, for ours to be held to."""

import ctypes

import llama_cpp
import numpy as np

_CANDIDATE = np.dtype([("id", "i4"), ("logit", "f4"), ("p", "f4")])


def make_stage(stage, params, vocabulary, width, context=4096):
    if stage == "logit_bias":
        biases = (llama_cpp.llama_logit_bias * len(params.logit_bias))(*params.logit_bias)
        return llama_cpp.llama_sampler_init_logit_bias(width, len(biases), biases)
    if stage == "penalties":
        return llama_cpp.llama_sampler_init_penalties(
            width,
            params.repeat_last_n or context,
            params.repetition_penalty,
            params.frequency_penalty,
            params.presence_penalty,
        )
    if stage == "dry":
        breakers = [breaker.encode() for breaker in params.dry_sequence_breakers]
        return llama_cpp.llama_sampler_init_dry(
            vocabulary,
            params.dry_multiplier,
            params.dry_base,
            params.dry_allowed_length,
            params.dry_penalty_last_n or context,
            (ctypes.c_char_p * len(breakers))(*breakers),
            len(breakers),
        )
    if stage == "mirostat":
        rates = params.mirostat_tau, params.mirostat_eta
        if params.mirostat == 1:
            return llama_cpp.llama_sampler_init_mirostat(width, 0, *rates, 100)
        return llama_cpp.llama_sampler_init_mirostat_v2(0, *rates)
    name, *arguments = {
        "top_n_sigma": ("top_n_sigma", params.top_n_sigma),
        "top_k": ("top_k", params.top_k),
        "top_p": ("top_p", params.top_p, 1),
        "min_p": ("min_p", params.min_p, 1),
        "typical_p": ("typical", params.typical_p, 1),
        "xtc": ("xtc", params.xtc_probability, params.xtc_threshold, 1, 0),
        "temperature": ("temp", params.temperature),
    }[stage]
    return getattr(llama_cpp, f"llama_sampler_init_{name}")(*arguments)


class Chain:
    """`vocabulary` is a llama_vocab, in which DRY looks for its breakers."""

    def __init__(self, stages, params, vocabulary, width, history=(), draws=False):
        options = llama_cpp.llama_sampler_chain_default_params()
        self._chain = llama_cpp.llama_sampler_chain_init(options)
        parts = [make_stage(stage, params, vocabulary, width) for stage in stages]
        for part in parts + ([llama_cpp.llama_sampler_init_dist(0)] if draws else []):
            llama_cpp.llama_sampler_chain_add(self._chain, part)
        for token in history:
            llama_cpp.llama_sampler_accept(self._chain, int(token))
        self._data = np.zeros(width, _CANDIDATE)

    def fill(self, logits):
        """With no token at −inf, which would make the entropy in its typical-p NaN."""
        ids = np.flatnonzero(logits > -np.inf)
        self._data["id"][: len(ids)], self._data["logit"][: len(ids)] = ids, logits[ids]
        pointer = self._data.ctypes.data_as(llama_cpp.llama_token_data_p)
        self._candidates = llama_cpp.llama_token_data_array(pointer, len(ids), -1, False)

    def apply(self):
        llama_cpp.llama_sampler_apply(self._chain, ctypes.byref(self._candidates))

    def logits(self, logits):
        """What is left of them."""
        self.fill(logits)
        self.apply()
        left = [self._candidates.data[at] for at in range(self._candidates.size)]
        final = np.full(len(logits), -np.inf)
        final[[one.id for one in left]] = [one.logit for one in left]
        return final

    def probabilities(self, logits):
        final = self.logits(logits)
        weights = np.exp(final - final.max())
        return weights / weights.sum()

    @property
    def drawn(self):
        return self._candidates.data[self._candidates.selected].id

    def __del__(self):
        llama_cpp.llama_sampler_free(self._chain)
