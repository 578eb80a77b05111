"""A plain, right sampler as a user would write it, and faulty ones made from it."""

import os
import time

import torch


def _column(setting):
    return torch.as_tensor(setting).reshape(-1, 1)


def right(logits, *, temperature, top_k, top_p, min_p, generator, more=0):
    ranked, ids = (logits / _column(temperature)).sort(descending=True)
    rank = torch.arange(ranked.shape[1])
    p = ranked.masked_fill((_column(top_k) > 0) & (rank >= _column(top_k)), -torch.inf).softmax(-1)
    before = (p.cumsum(-1) - p).roll(more, -1) * (rank >= more)
    p = p * ((before < _column(top_p)) | (_column(top_p) == 1)) * (p >= _column(min_p) * p[:, :1])
    point = torch.rand(len(p), 1, generator=generator, dtype=torch.float64) * p.double().sum(
        -1, True
    )
    return ids.gather(-1, (p.double().cumsum(-1) <= point).sum(-1, True))[:, 0]


def in_place(logits, **settings):
    tokens = right(logits, **settings)
    logits.numpy()[:] = 0
    return tokens


def too_warm(logits, *, temperature, **settings):
    return right(logits, temperature=temperature * 1.03, **settings)


def one_more_by_k(logits, *, top_k, **settings):
    return right(logits, top_k=top_k and top_k + 1, **settings)


def one_more_by_p(logits, **settings):
    return right(logits, more=1, **settings)


def no_min_p(logits, *, min_p, **settings):
    return right(logits, min_p=0.0, **settings)


def temperature_last(logits, *, temperature, top_k, top_p, min_p, generator):
    p, ids = logits.softmax(-1).sort(descending=True)
    p[:, top_k or p.shape[1] :] = 0
    p /= p.sum(-1, True)
    p = p * (p.cumsum(-1) - p < top_p + (top_p == 1)) * (p >= min_p * p[:, :1])
    return ids.gather(-1, torch.multinomial(p ** (1 / temperature), 1, generator=generator))[:, 0]


def leaky(logits, **settings):
    leaks = torch.rand(len(logits), generator=settings["generator"]) < 1e-4
    return torch.where(leaks, logits.argmin(-1), right(logits, **settings))


def swaps_rows(logits, **settings):
    return right(logits.roll(1, 0), **settings)


def first_rows_top_k(logits, *, top_k, **settings):
    return right(logits, top_k=top_k[0], **settings)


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
