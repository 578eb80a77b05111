"""Whatever drafts, the output is the target's."""

import itertools
import random
import string

import numpy as np
import pytest
import torch
import transformers
from transformers.cache_utils import MtpCache

import tiny
from decodescope.analysis.requests.outputs import request_reports
from decodescope.analysis.speculation.acceptance import acceptance
from decodescope.errors import DecodescopeError
from decodescope.session.records import Origin
from decodescope.worker.decode.runner import Runner
from decodescope.worker.grammars.adapters.xgrammar_engine import XGrammarMatcher
from decodescope.worker.models.transformers.runtimes.static import StaticRuntime
from decodescope.worker.speculation.mtp_loading import load_heads
from decodescope.worker.speculation.suffix import SuffixAutomaton
from in_process import run_here
from tiny_mtp import FAMILIES, damped_model, save_with_heads

PROMPTS = ["abab abab", "A longer prompt", "cat", "Short", "de de de", "ok", "Hi"]
# Drafts are not masked, so a grammar must be this wide for some to be accepted.
PRINTABLE = {"format": "regex", "text": "[ -~]{3,20}[0-9]"}
GREEDY = {"temperature": 0}
ALPHABET = tiny.ids(" ".join(string.ascii_letters))[::2]
NEXT_LETTER = dict(itertools.pairwise(ALPHABET))


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    return save_with_heads(tmp_path_factory.mktemp("target"), "glm4_moe", damped=True)[0]


@pytest.fixture(scope="module")
def drafters(tmp_path_factory):
    """The draft model is the target with some noise, and so is right about half of the time."""
    model = damped_model("glm4_moe")
    model.lm_head.weight.data += torch.randn_like(model.lm_head.weight) * 0.1
    near = tiny.save(tmp_path_factory.mktemp("near"), model)
    common = {"max_draft_len": 3, "baseline": False}
    return {
        "ngram": common | {"draft": "ngram", "suffix_threshold": 1},
        "mtp": common | {"draft": "mtp"},
        "model": common | {"draft": near},
        "model with copying": common | {"draft": near, "suffix_threshold": 1},
    }


def outputs(session):
    return [request.token_ids for request in request_reports(session)]


@pytest.mark.parametrize("drafter", ["ngram", "mtp", "model", "model with copying"])
@pytest.mark.parametrize("grammar", [None, PRINTABLE], ids=["free", "grammar"])
@pytest.mark.parametrize("batch_size", [1, 4])
def test_greedy_output_is_that_of_plain_decoding(
    run, target, drafters, drafter, grammar, batch_size, device
):
    sampling = GREEDY | {"repetition_penalty": 1.05}
    common = {"model": target, "prompts": PROMPTS, "grammar": grammar, "sampling": sampling}
    common |= {"batch_size": batch_size, "device": device, "min_tokens": 5}
    plain, drafted = run(**common), run(speculation=drafters[drafter], **common)
    assert outputs(drafted) == outputs(plain) and drafted.steps["batch"].max() == batch_size
    figures = acceptance(drafted)
    assert figures.drafted > figures.accepted > 0
    assert (figures.rejected_by_grammar > 0) == bool(grammar)
    for column in ("logprob", "allowed_count"):
        own, other = (
            session.probes[column][session.tokens["request"].argsort(kind="stable")]
            for session in (drafted, plain)
        )
        assert own == pytest.approx(other, abs=2e-3)


@pytest.mark.parametrize("strategy", ["mask-first", "sample-first", "truncate-first"])
def test_copied_drafts_leave_each_seeds_text_as_it_was(run, drafters, engine_name, strategy):
    grammar = {
        "format": "json",
        "text": '{"type": "array", "items": {"enum": ["dd", "de"]}, "minItems": 3}',
    }
    if engine_name == "llama.cpp":
        grammar = {"format": "gbnf", "text": "root ::= [d-g]{3,20} [0-9]"}
    common = {"prompts": PROMPTS, "batch_size": 3, "sampling": {"top_k": 100, "seed": 3}}
    common["grammar"] = grammar | {"engine": engine_name, "strategy": strategy}
    plain, drafted = run(**common), run(speculation=drafters["ngram"], **common)
    assert outputs(drafted) == outputs(plain)
    figures = acceptance(drafted)
    assert min(figures.accepted, figures.rejected_by_grammar) > 0
    assert (drafted.probes["allowed_count"] > 0).all() and drafted.steps[
        "grammar_rollback_ms"
    ].max() > 0


@pytest.mark.parametrize("drafter", ["mtp", "model with copying"])
def test_a_full_batch_fits_the_padded_shapes_up_to_the_context(
    monkeypatch, tiny_spec, target, drafters, drafter
):
    build = StaticRuntime.__init__

    def padded(self, *arguments):
        build(self, *arguments)
        self.fix_shapes(lambda step, progress: step)

    prompts = [{"ids": [7, 8, 9] * 80 + [10] * number} for number in range(5)]
    common = {
        "model": target,
        "prompts": prompts,
        "batch_size": 3,
        "max_tokens": 12,
        "sampling": GREEDY,
    }
    plain = run_here(tiny_spec(**common))
    monkeypatch.setattr(StaticRuntime, "__init__", padded)
    drafted = run_here(tiny_spec(speculation=drafters[drafter], **common))
    assert outputs(drafted) == outputs(plain) and drafted.info.runtime == "static cache"


def test_drafts_stop_at_the_end_of_learned_positions(run, tmp_path):
    folder = tiny.save(
        tmp_path / "gpt2", tiny.make_model(transformers.GPT2Config, max_position_embeddings=80)
    )
    common = {"model": folder, "prompts": ["a" * 60, "b" * 70], "batch_size": 2, "sampling": GREEDY}
    drafted = run(speculation={"draft": folder, "max_draft_len": 6}, **common)
    assert outputs(drafted) == outputs(run(**common))
    assert [request.finish_reason for request in request_reports(drafted)] == ["context"] * 2


@pytest.mark.parametrize(
    ("family", "heads"), [*((family, 1) for family in FAMILIES), ("deepseek_v3", 2)]
)
def test_heads_that_are_always_right(run, tmp_path, family, heads, device):
    if family.startswith("qwen"):
        pytest.importorskip("transformers", "5.27", reason="5.17 cannot load Qwen's heads")
    folder, _ = save_with_heads(tmp_path / family, family, NEXT_LETTER, heads)
    settings = {"model": folder, "prompt": "a", "raw": True, "sampling": GREEDY, "device": device}
    session = run(max_tokens=41, speculative_config={"num_nextn_predict_layers": 3}, **settings)
    figures = acceptance(session)
    assert outputs(session) == [ALPHABET[1:42]]
    assert (figures.draft_length, figures.rounds, figures.drafted, figures.accepted) == (
        3,
        10,
        30,
        30,
    )
    assert run(speculation={"draft": "mtp"}, **settings).info.draft.length == heads


@pytest.mark.parametrize(("family", "heads"), [("qwen3_next", 1), ("deepseek_v3", 2)])
def test_random_heads_draft_as_transformers_own_module_does(tiny_spec, tmp_path, family, heads):
    folder, model = save_with_heads(tmp_path / family, family, heads=heads)
    spec = tiny_spec(model=folder, sampling=GREEDY, max_tokens=12, speculation={"draft": "mtp"})
    session = run_here(spec, runner := Runner())
    (request,) = request_reports(session)
    assert request.token_ids == tiny.greedy(model, request.prompt_ids, 12)
    loaded, _ = runner.model_cache.model(spec, print)
    module, rounds = load_heads(spec, loaded), session.tables["rounds"]
    drafts = np.split(session.tables["drafts"]["id"], rounds["drafted"].cumsum())
    for step, own in zip(rounds["step"][:7], drafts, strict=False):
        ids = torch.tensor(
            [request.prompt_ids + request.token_ids[: (session.tokens["step"] < step).sum()]]
        )
        with torch.inference_mode():
            states = model(ids[:, :-1], output_hidden_states=True).hidden_states[-1]
            positions = torch.arange(1, ids.shape[1])[None]
            expected, *_ = module(
                ids[:, 1:],
                states,
                torch.ones_like(positions),
                positions,
                MtpCache(config=module.config),
            )
        assert own.tolist() == expected[0].tolist()


def test_the_longest_earlier_match_against_a_plain_search():
    chance, text, automaton = random.Random(0), [], SuffixAutomaton()
    for _ in range(300):
        text.append(chance.randrange(3))
        automaton.extend(text[-1:])
        whole = bytes(text)
        length = max(n for n in range(len(text)) if whole[len(text) - n :] in whole[:-1])
        assert automaton.match_length == length
        if length:
            assert automaton.continuation(1) == [text[whole.find(whole[-length:]) + length]]
    automaton.extend([7, 8, 7, 8])
    assert automaton.continuation(5) == [7, 8, 7, 8, 7]


@pytest.mark.parametrize(
    ("grammar", "earlier", "emitted", "origins", "masks"),
    [
        ("ok", "ok</s>x", "ok</s>", [Origin.ACCEPTED] * 2, 2),
        (r"\{\}", "{]x", "{}</s>", [Origin.ACCEPTED, Origin.CORRECTED_BY_GRAMMAR, Origin.PLAIN], 3),
    ],
)
def test_drafts_under_a_grammar(
    monkeypatch, tiny_spec, tmp_path, grammar, earlier, emitted, origins, masks
):
    """The output begins with Q, after which the prompt has the drafts."""
    fill, calls = XGrammarMatcher.fill_mask, []
    monkeypatch.setattr(XGrammarMatcher, "fill_mask", lambda *it: calls.append(fill(*it)))
    monkeypatch.setattr("decodescope.worker.decode.passes.Passes.warm_up", lambda *_: None)
    folder = tiny.save(tmp_path / "model", tiny.make_chain({tiny.ids("Q")[0]: tiny.ids("ok")[0]}))
    drafting = {"draft": "ngram", "suffix_threshold": 1, "max_draft_len": 3, "baseline": False}
    settings = {"model": folder, "prompt": f"Q{earlier}.", "raw": True, "sampling": GREEDY}
    grammar = {"format": "regex", "text": f"Q{grammar}", "engine": "xgrammar"}
    session = run_here(tiny_spec(grammar=grammar, speculation=drafting, **settings))
    assert outputs(session) == [tiny.ids(f"Q{emitted}")]
    assert session.tokens["origin"][1:].tolist() == origins and len(calls) == 1 + masks


def test_what_is_refused_before_the_run(run, tmp_path):
    tokenizer = tiny.make_tokenizer(["<more>"])
    other = tiny.save(tmp_path / "other", tiny.make_model(vocab_size=len(tokenizer)), tokenizer)
    config_class, changes = FAMILIES["glm4_moe"]
    headless = tiny.save(tmp_path / "headless", tiny.make_model(config_class, **changes))
    for settings, message in (
        ({"speculation": {"draft": other}}, "another vocabulary: it has 268 tokens"),
        ({"speculation": {"draft": "mtp"}, "model": headless}, "no multi-token prediction heads"),
        ({"speculation": {"draft": "ngram", "relaxed": True}}, "no token <think>"),
    ):
        with pytest.raises(DecodescopeError, match=message):
            run(**settings)
    assert not list(tmp_path.glob("*.h5"))
