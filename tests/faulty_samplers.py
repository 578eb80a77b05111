"""A plain, right sampler as a user would write it, and faulty ones made from it."""

import os
import time

import torch

_STATE = {}


def _column(setting):
    return torch.as_tensor(setting).reshape(-1, 1)


def _ranked(logits, temperature, top_k, top_p, min_p, more=0):
    """The weights after every stage, likeliest first, and their ids."""
    temperature, top_k, top_p, min_p = map(_column, (temperature, top_k, top_p, min_p))
    ranked, ids = (logits / torch.where(temperature == 0, 1, temperature)).sort(descending=True)
    top_k, rank = torch.where(temperature == 0, 1, top_k), torch.arange(ranked.shape[1])
    p = ranked.masked_fill((top_k > 0) & (rank >= top_k), -torch.inf).softmax(-1)
    before = (p.cumsum(-1) - p).roll(more, -1) * (rank >= more)
    return (p * ((before < top_p) | (top_p == 1)) * (p >= min_p * p[:, :1])).double(), ids


def _uniforms(count, generator, dtype=torch.float64):
    return torch.rand(count, generator=generator, dtype=dtype).double()


def _pick(logits, uniforms, **settings):
    p, ids = _ranked(logits, **settings)
    edges = p.cumsum(-1)
    return ids.gather(-1, (edges <= uniforms[:, None] * edges[:, -1:]).sum(-1, True))[:, 0]


def right(logits, *, generator, **settings):
    return _pick(logits, _uniforms(len(logits), generator), **settings)


def by_gumbel(logits, *, generator, **settings):
    p, ids = _ranked(logits, **settings)
    race = p / torch.empty_like(p).exponential_(generator=generator)
    return ids.gather(-1, race.argmax(-1, True))[:, 0]


def by_rejection(logits, *, generator, **settings):
    """Right, though a row's random numbers depend on how often other rows are rejected."""
    p, ids = _ranked(logits, **settings)
    valid = torch.zeros_like(p).scatter(-1, ids, p) > 0
    temperature = _column(settings["temperature"])
    free = (logits.double() / torch.where(temperature == 0, 1, temperature)).softmax(-1)
    tokens = torch.multinomial(free, 1, generator=generator)
    again = ~valid.gather(-1, tokens)[:, 0]
    if again.any():
        tokens[again] = torch.multinomial((free * valid)[again], 1, generator=generator)
    return tokens[:, 0]


def higher_id_first(logits, **settings):
    """Right, with another order for ties."""
    return logits.shape[1] - 1 - right(logits.flip(-1), **settings)


def in_place(logits, **settings):
    tokens = right(logits, **settings)
    logits.numpy()[:] = 0
    return tokens


def too_warm(logits, *, temperature, **settings):
    return right(logits, temperature=temperature * 1.03, **settings)


def one_more_by_k(logits, *, top_k, **settings):
    return right(logits, top_k=top_k + (top_k > 0), **settings)


def one_more_by_p(logits, **settings):
    return right(logits, more=1, **settings)


def no_min_p(logits, *, min_p, **settings):
    return right(logits, min_p=0.0, **settings)


def temperature_last(logits, *, temperature, generator, **settings):
    p, ids = _ranked(logits, temperature=1, **settings)
    kept = logits.masked_fill(torch.zeros_like(p).scatter(-1, ids, p) == 0, -torch.inf)
    return right(kept, temperature=temperature, top_k=0, top_p=1, min_p=0, generator=generator)


def leaky(logits, **settings):
    leaks = torch.rand(len(logits), generator=settings["generator"]) < 1e-4
    return torch.where(leaks, logits.argmin(-1), right(logits, **settings))


def swaps_rows(logits, **settings):
    return right(logits.roll(1, 0), **settings)


def first_rows_top_k(logits, *, top_k, **settings):
    return right(logits, top_k=_column(top_k)[0], **settings)


def first_rows_settings(logits, *, generator, **settings):
    first = {name: _column(value)[0] for name, value in settings.items()}
    return right(logits, generator=generator, **first)


def largest_top_k(logits, *, top_k, **settings):
    return right(logits, top_k=_column(top_k).max(), **settings)


def only_scalars(logits, *, top_k, **settings):
    return right(logits, top_k=top_k if top_k > 0 else 0, **settings)


def never_greedy(logits, *, temperature, **settings):
    temperature = _column(temperature)
    return right(logits, temperature=torch.where(temperature == 0, 1, temperature), **settings)


def greedy_only_alone(logits, *, temperature, **settings):
    sample = never_greedy if torch.is_tensor(temperature) else right
    return sample(logits, temperature=temperature, **settings)


def nearly_greedy(logits, *, temperature, **settings):
    temperature = _column(temperature).double().clamp(min=1e-7)
    return right(logits - logits.amax(-1, True), temperature=temperature, **settings)


def nearly_greedy_when_mixed(logits, *, temperature, **settings):
    sample = nearly_greedy if torch.is_tensor(temperature) else right
    return sample(logits, temperature=temperature, **settings)


def divides_by_zero(logits, *, temperature, **settings):
    return right(logits * _column(1 / temperature), temperature=1, **settings)


def never_greedy_and_no_min_p(logits, *, min_p, **settings):
    return never_greedy(logits, min_p=0, **settings)


def always_greedy(logits, **settings):
    return logits.argmax(-1)


def temperature_twice(logits, *, temperature, **settings):
    return right(logits, temperature=temperature**2, **settings)


def temperature_floor(logits, *, temperature, **settings):
    temperature = _column(temperature)
    floored = torch.where(temperature > 0, temperature.clamp(min=0.05), 0)
    return right(logits, temperature=floored, **settings)


def top_k_past_the_vocabulary(logits, *, top_k, **settings):
    logits.topk(int(_column(top_k).max()))
    return right(logits, top_k=top_k, **settings)


def top_k_at_most_1024(logits, *, top_k, **settings):
    return right(logits, top_k=_column(top_k).clamp(max=1024), **settings)


def ids_in_16_bits(logits, **settings):
    return right(logits, **settings) % 2**16


def overflows(logits, **settings):
    return right(logits.exp().clamp(max=1e38).log().nan_to_num(neginf=-1e30), **settings)


def batch_maximum(logits, **settings):
    lowest = torch.where(logits.isfinite(), logits.max() - 80, -torch.inf)
    return right(logits.maximum(lowest), **settings)


def squeezes(logits, **settings):
    return right(logits, **settings).squeeze()


def logits_in_bfloat16(logits, **settings):
    return right(logits.bfloat16().float(), **settings)


def logits_in_float16(logits, **settings):
    return right(logits.half().float(), **settings)


def all_in_bfloat16(logits, **settings):
    return right(logits.bfloat16(), **settings)


def uniforms_in_bfloat16(logits, *, generator, **settings):
    return _pick(logits, _uniforms(len(logits), generator, torch.bfloat16), **settings)


def uniforms_in_float16(logits, *, generator, **settings):
    return _pick(logits, _uniforms(len(logits), generator, torch.float16), **settings)


def skewed_uniforms(logits, *, generator, **settings):
    return _pick(logits, _uniforms(len(logits), generator) ** 0.98, **settings)


def unseeded(logits, *, generator, **settings):
    return right(logits, generator=None, **settings)


def seeded_once(logits, *, generator, **settings):
    if _STATE.get("generator") is not generator:
        _STATE["generator"] = generator.manual_seed(42)
    return right(logits, generator=generator, **settings)


def seeded_each_call(logits, *, generator, **settings):
    own = torch.Generator().manual_seed(generator.initial_seed())
    return right(logits, generator=own, **settings)


def one_uniform(logits, *, generator, **settings):
    return _pick(logits, _uniforms(1, generator).expand(len(logits)), **settings)


def streams_of_1024(logits, *, generator, **settings):
    return _pick(logits, _uniforms(1024, generator)[torch.arange(len(logits)) % 1024], **settings)


def antithetic(logits, *, generator, **settings):
    uniforms = _uniforms(len(logits), generator)
    uniforms[1::2] = (1 - uniforms[:-1:2]).clamp(max=1 - 1e-12)
    return _pick(logits, uniforms, **settings)


def fixed_offsets(logits, *, generator, **settings):
    offsets = _uniforms(len(logits), torch.Generator().manual_seed(1))
    return _pick(logits, (offsets + _uniforms(1, generator)) % 1, **settings)


def advances_by_one(logits, *, generator, **settings):
    uniforms = _uniforms(len(logits), generator.clone_state())
    _uniforms(1, generator)
    return _pick(logits, uniforms, **settings)


def salted_by_the_batch(logits, *, generator, **settings):
    salt = logits.nan_to_num(neginf=0).double().sum()
    return _pick(logits, (_uniforms(len(logits), generator) + salt) % 1, **settings)


def wrong_shape(logits, **settings):
    return right(logits, **settings)[:, None]


def out_of_range(logits, **settings):
    return torch.full([len(logits)], logits.shape[1])


def floats(logits, **settings):
    return logits[:, 0]


def nothing(logits, **settings):
    pass


def raises(logits, **settings):
    return 1 / 0


def hangs(logits, **settings):
    time.sleep(600)


def aborts(logits, **settings):
    os.abort()
