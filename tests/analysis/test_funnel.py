import math

import pytest
import torch
import transformers

import tiny
from decodescope.analysis.tokens.funnel import funnel, saved_logits
from decodescope.sampling.samplers import SamplingParams
from own_files import FAULTY_SAMPLERS

SAMPLING = {"temperature": 0.8, "top_k": 12, "top_p": 0.8, "min_p": 0.2}
GRAMMAR = {"format": "regex", "text": "[A-Z0-9]{20}"}


def test_each_stage_equals_transformers_under_settings_that_never_ran(run):
    session = run(grammar=GRAMMAR, sampling=SAMPLING)
    row = saved_logits(session, 4)
    logits = torch.tensor(row["logit"].copy())[None]
    scores = logits.masked_fill(torch.tensor(row["allowed"] == 0), -math.inf)
    left = {"grammar": scores.isfinite()[0]}
    scores = transformers.TemperatureLogitsWarper(1.5)(None, scores)
    for name, warper in (
        ("top_k", transformers.TopKLogitsWarper(15)),
        ("top_p", transformers.TopPLogitsWarper(0.9)),
        ("min_p", transformers.MinPLogitsWarper(0.3)),
    ):
        left[name] = (scores := warper(None, scores)).isfinite()[0]
    shown = funnel(session, 4, SamplingParams(1.5, 15, 0.9, 0.3))
    assert shown.exact and [stage.name for stage in shown.stages[1:]] == list(left)
    for stage in shown.stages[1:]:
        assert stage.tokens == left[stage.name].sum()
        assert stage.probability == pytest.approx(
            logits.softmax(-1)[0][left[stage.name]].sum().item(), rel=1e-4
        )
    for fate in shown.fates:
        assert fate.removed_by == next(
            (name for name in left if not left[name][fate.token_id]), None
        )
        assert fate.final_probability == pytest.approx(
            scores.softmax(-1)[0, fate.token_id].item(), abs=1e-6
        )


def test_without_full_logits_it_is_close_and_says_so(run):
    exact, rough = (run(grammar=GRAMMAR, sampling=SAMPLING, keep_logits=ids) for ids in ([5], []))
    truth, guess = (funnel(session, 5, SamplingParams(**SAMPLING)) for session in (exact, rough))
    assert (truth.exact, guess.exact) == (True, False)
    assert truth.stages[-1].tokens == exact.probes["kept_count"][5]
    for sure, near in zip(truth.stages, guess.stages, strict=True):
        assert abs(near.tokens - sure.tokens) <= 1 and near.probability == pytest.approx(
            sure.probability, rel=0.15
        )


@pytest.fixture(scope="module")
def tied_model(tmp_path_factory):
    """Its last 14 tokens tie for the first place, and all the others for the second."""
    model = tiny.make_model()
    with torch.no_grad():
        for name, weight in model.named_parameters():
            weight.fill_("norm" in name or "embed" in name)
        model.lm_head.weight[-14:, 0] = 2
    return tiny.save(tmp_path_factory.mktemp("tied"), model)


@pytest.mark.parametrize(
    "sampling",
    [{"top_p": 0.1}, {"top_k": 10}, {"top_k": 2, "sampler": f"{FAULTY_SAMPLERS}:higher_id_first"}],
)
def test_among_ties_the_chosen_token_is_never_shown_as_removed(run, tied_model, sampling):
    session = run(model=tied_model, sampling={"temperature": 1} | sampling, max_tokens=12)
    for index, token in enumerate(session.tokens["id"].tolist()):
        shown = funnel(session, index, session.spec_at(index).sampling.params)
        [fate] = [fate for fate in shown.fates if fate.token_id == token]
        assert fate.removed_by is None and fate.final_probability > 0
        if shown.exact and "sampler" not in sampling:
            assert shown.stages[-1].tokens == session.probes["kept_count"][index]
