"""The plug-in, in this process, inside the mock engine. tests/servers has it in the real vLLM."""

import gc
import json
import sys
import time
import weakref
from itertools import count
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import decodescope
import mock_vllm
from decodescope.analysis.breakdown.breakdown import breakdown
from decodescope.analysis.breakdown.prefixes import cache_losses
from decodescope.analysis.findings import findings
from decodescope.analysis.requests.latency import throughput
from decodescope.analysis.requests.slo import check_slo
from decodescope.backends.inside.messages import DETAIL_VARIABLE, FOLDER_VARIABLE
from decodescope.errors import DecodescopeError
from decodescope.spec.groups.slo import SLO
from decodescope.worker.vllm_plugin import entry, log, probing
from mock_vllm import MockEngine, expected_output, logits_after


@pytest.fixture
def vllm(tmp_path, monkeypatch):
    """Its logs are written only when the session is asked for."""
    (folder := tmp_path / "logs").mkdir()
    logs, classes, numbers = [], mock_vllm.make_classes(), count()
    monkeypatch.setattr(log.Log, "start", lambda own: logs.append(own))
    monkeypatch.setenv(FOLDER_VARIABLE, str(folder))

    def load(detail="timing", **options):
        monkeypatch.setenv(DETAIL_VARIABLE, detail)
        for name, module in mock_vllm.modules(classes, **options).items():
            monkeypatch.setitem(sys.modules, name, module)
        entry.register.__wrapped__()
        return classes

    def write():
        for own in logs * 2:
            own.write()

    def session():
        write()
        with decodescope.record_vllm([], path := tmp_path / f"{next(numbers)}.h5", folder=folder):
            pass
        # Whatever was lost on the way, the report is sound JSON.
        json.dumps(decodescope.report(path), allow_nan=False)
        return decodescope.load(path)

    return SimpleNamespace(
        classes=classes, load=load, write=write, session=session, folder=folder, logs=logs
    )


def check_probabilities(session, prompts):
    for request, (prompt, is_constrained) in enumerate(prompts):
        ids = session.output_ids(request).tolist()
        assert ids == expected_output(prompt, len(ids), is_constrained)
        logprobs = torch.stack(list(map(logits_after, [prompt[-1], *ids[:-1]]))).log_softmax(-1)
        probes = session.probes[session.tokens_by_request[request]]
        assert np.allclose(probes["logprob"], logprobs[range(len(ids)), ids], atol=1e-4)
        allowed = logprobs[:, ::2].logsumexp(-1) if is_constrained else 0
        assert np.allclose(probes["allowed_logprob"], allowed, atol=1e-4)
        assert (probes["allowed_count"] == (48 if is_constrained else 96)).all()
        assert np.isnan(probes["final_probability"]).all()


def test_it_records_each_step_and_the_exact_probabilities(vllm):
    engine = MockEngine(vllm.load("full"))
    engine.add([1, 2, 3], 6)
    engine.step()
    engine.add([4, 5], 3, is_constrained=True)
    engine.finish()
    session = vllm.session()
    check_probabilities(session, [([3], False), ([5], True)])
    steps = decodescope.table(session, "steps")
    assert steps["batch"].tolist() == [1, 2, 2, 2, 1, 1]
    assert steps["prefill_tokens"].tolist() == [3, 2, 0, 0, 0, 0]
    assert (steps["mask_apply_ms"] > 0).tolist() == [False, True, True, True, False, False]
    assert (steps["kv_usage"] == 0.25).all() and (steps["unaccounted_ms"] > -1e-6).all()
    assert session.prompt_ids(1).tolist() == [4, 5] and session.grammar_of(1).text == ".*"
    for request in decodescope.report(session)["requests"]:
        assert sum(request["breakdown"].values()) == pytest.approx(request["total_ms"])


@pytest.mark.simulated_cuda
def test_on_cuda_it_never_waits_and_reads_only_what_has_finished(vllm, simulated_cuda):
    engine = MockEngine(vllm.load("full"), "cuda:0")
    engine.add([1, 2, 3], 3)
    engine.add([4, 5], 3, is_constrained=True)
    vllm.write()
    while engine.scheduler.requests:
        waits, sizes = simulated_cuda.waits, [one.stat().st_size for one in vllm.folder.iterdir()]
        batch, tokens = engine.launch()
        vllm.write()
        assert simulated_cuda.waits == waits
        assert sizes == [one.stat().st_size for one in vllm.folder.iterdir()]
        engine.scheduler.update_from_output(batch, tokens.cpu().tolist())
        vllm.write()
    session = vllm.session()
    assert session.info.clock == "CUDA events" and (session.steps["sampling_ms"] > 0).all()
    check_probabilities(session, [([3], False), ([5], True)])


def test_a_rounds_rows_get_their_own_tokens(cuda):
    """Request a has two drafts, of which the second is rejected, and b has none."""
    prober = probing.Prober(mock_vllm.make_config(), cuda)
    logits = torch.stack(list(map(logits_after, range(4))))
    prober.keep(logits.to(cuda))
    sampled = torch.tensor([[7, 8, 10**6], [9, -1, -1]]).to(cuda)
    probed = prober.probe(["a", "b"], np.array([3, 1]), sampled, ())
    torch.cuda.current_stream().synchronize()
    assert probed.first_rows == {"a": 0, "b": 3}
    expected = logits.log_softmax(-1)[[0, 1, 3], [7, 8, 9]]
    assert np.allclose(probed.rows()["probes"]["logprob"][[0, 1, 3]], expected, atol=1e-4)


def test_rows_past_the_limit_have_no_probabilities_and_are_counted(vllm, monkeypatch):
    monkeypatch.setattr(probing, "MAX_ROWS", 1)
    engine = MockEngine(vllm.load("full"))
    engine.add([1], 2)
    engine.add([2], 2)
    engine.finish()
    session = vllm.session()
    assert np.isnan(session.probes["logprob"]).tolist() == [False, True, False, True]
    assert "probabilities of 2 tokens are missing" in session.outcome.message


def test_an_error_of_ours_turns_it_off_and_vllm_goes_on(vllm, monkeypatch):
    engine = MockEngine(vllm.load("full"))
    request = engine.add([1], 5, is_constrained=True)
    engine.step()
    monkeypatch.setattr(probing, "probe", None)
    engine.finish()
    assert request.output == expected_output([1], 5, is_constrained=True)
    with pytest.raises(DecodescopeError, match="turned itself off: TypeError"):
        vllm.session()
    session = decodescope.load(vllm.folder.parent / "0.h5")
    assert np.isnan(session.steps["forward_ms"]).tolist() == [False, *[True] * 4]
    assert "Time per step" in decodescope.markdown(session)


def test_an_error_of_vllms_passes_through(vllm):
    engine = MockEngine(vllm.load())
    engine.add([10**6], 1)
    with pytest.raises(IndexError):
        engine.step()
    assert all(own.is_on for own in vllm.logs)


def test_a_missing_hook_leaves_its_stage_absent_and_says_so(vllm):
    del vllm.classes.Masker.apply_grammar_bitmask
    engine = MockEngine(vllm.load("full"))
    engine.add([1], 3)
    engine.finish()
    session = vllm.session()
    assert np.isnan(session.steps["mask_apply_ms"]).all() and not len(session.probes)
    assert (session.steps["sampling_ms"] > 0).all()
    assert "has no StructuredOutputsWorker.apply_grammar_bitmask" in " ".join(session.info.notes)


def test_a_full_buffer_drops_and_counts(vllm, monkeypatch):
    monkeypatch.setattr(log, "BUFFER_BYTES", 20_000)
    engine = MockEngine(vllm.load())
    engine.add([1], 40)
    engine.finish()
    vllm.write()
    engine.add([2], 3)
    engine.finish()
    report = decodescope.report(session := vllm.session())
    assert [one["finish_reason"] for one in report["requests"]] == ["unread", "length"]
    assert session.output_ids(1).tolist() == expected_output([2], 3)
    assert "dropped" in session.outcome.message


def test_it_is_idle_unless_a_folder_is_named(vllm, monkeypatch):
    monkeypatch.delenv(FOLDER_VARIABLE)
    original = vllm.classes.Scheduler.__init__
    assert vllm.load().Scheduler.__init__ is original


def test_only_the_first_tensor_parallel_rank_reports(vllm):
    engine = MockEngine(vllm.load(tensor_parallel_rank=1))
    assert "execute_model" not in vars(engine.runner) and "schedule" in vars(engine.scheduler)


def slowed(owner, name, seconds):
    """`seconds` is given the call's arguments."""
    original = getattr(owner, name)
    setattr(owner, name, lambda *given: (time.sleep(seconds(*given)), original(*given))[1])


def test_a_request_is_not_charged_for_another_engines_steps(vllm):
    slowed(vllm.classes.Sampler, "__call__", lambda _, logits, batch: 0.02 * (len(logits) > 1))
    classes = vllm.load()
    quick, slow = (MockEngine(classes, rank=rank) for rank in (0, 1))
    for engine in (quick, slow, slow):
        engine.add([1], 5)
    for _ in range(5):
        quick.step()
        slow.step()
    session = vllm.session()
    assert session.tables["schedules"]["engine"].tolist() == [0, 1] * 5
    own_ms = session.steps["sampling_ms"][2:].reshape(4, 2).sum(0)
    assert breakdown(session).parts["sampling"] == pytest.approx(own_ms[[0, 1, 1]])


@pytest.mark.parametrize(
    ("field", "value", "name"),
    [
        ("top_p", 0.5, "top-p"),
        ("min_tokens", 3, "a minimum length"),
        ("seed", 7, "a seed"),
        ("bad_words", ["no"], "bad_words"),
    ],
)
def test_it_names_whose_setting_slowed_the_step(vllm, field, value, name):
    def delay(*_):
        requests = engine.scheduler.requests.values()
        return 0.01 * any(getattr(one.sampling_params, field) == value for one in requests)

    slowed(vllm.classes.Sampler, "__call__", delay)
    engine = MockEngine(vllm.load())
    engine.add([1], 45, temperature=1)
    for settings in ({}, {field: value}, {}):
        engine.add([2], 15, temperature=1, **settings)
        for _ in range(15):
            engine.step()
    (finding,) = (one for one in findings(vllm.session()) if one.kind == "slow_sampler")
    assert finding.requests == [2] and f"a request with {name}, and" in finding.evidence
    assert "1 other request shared those steps" in finding.evidence


@pytest.mark.parametrize(
    "grammar", [{"regex": "a*"}, {"json_object": True}, {"json": {}}, {"structural_tag": "?"}]
)
def test_it_names_whose_grammar_slowed_the_step(vllm, grammar):
    slowed(vllm.classes.Grammar, "fill_bitmask", lambda own: getattr(own, "seconds", 0))
    engine = MockEngine(vllm.load())
    engine.add([1], 20, is_constrained=True)
    dear = engine.add([2], 20, is_constrained=True, grammar=grammar)
    dear.structured_output_request.grammar.seconds = 0.01
    engine.finish()
    (finding,) = (one for one in findings(vllm.session()) if one.kind == "slow_grammar")
    assert finding.requests == [1] and "1 other request shared those steps" in finding.evidence


def test_the_idle_time_after_an_abort_is_nobodys(vllm):
    engine = MockEngine(vllm.load())
    aborted = engine.add([1], 50)
    engine.step()
    engine.scheduler._free_request(aborted)
    time.sleep(0.3)
    engine.add([2], 3)
    engine.finish()
    assert vllm.session().steps["start_ms"][1] >= 300


def test_a_prompt_may_hold_ids_outside_the_vocabulary(vllm):
    engine = MockEngine(vllm.load())
    engine.add([-200, 1000, 1], 3)
    engine.finish()
    session = vllm.session()
    assert session.output_ids(0).tolist() == expected_output([1], 3)
    assert "ids outside the vocabulary" in session.prompt(0).unused


def test_a_requests_own_stop_token_does_not_break_its_grammar(vllm):
    first, second = expected_output([1], 2, is_constrained=True)
    engine = MockEngine(vllm.load())
    request = engine.add([1], 2, True, {"regex": f"<{first}>"}, stop_token_ids=[second])
    request.status.name = "FINISHED_STOPPED"
    engine.finish()
    assert vllm.session().tables["results"]["valid"].tolist() == [1]


def test_a_log_of_many_files_is_read_in_order(vllm, monkeypatch):
    monkeypatch.setattr(log, "FILE_BYTES", 100)
    engine = MockEngine(vllm.load())
    engine.add([1], 20)
    for _ in range(20):
        engine.step()
        vllm.write()
    assert len(list(vllm.folder.iterdir())) > 20
    assert vllm.session().output_ids(0).tolist() == expected_output([1], 20)


def test_it_does_not_keep_an_engine_alive(vllm):
    runner = weakref.ref(MockEngine(vllm.load("full")).runner)
    gc.collect()
    assert runner() is None


def test_a_request_that_its_client_gave_up_on_misses_the_limit(vllm):
    engine = MockEngine(vllm.load())
    engine.add([1], 3)
    engine.finish()
    abandoned = engine.add([2], 3)
    abandoned.status.name = "FINISHED_ABORTED"
    time.sleep(0.5)
    engine.scheduler._free_request(abandoned)
    session = vllm.session()
    judged = check_slo(session, SLO(ttft_ms=400))
    assert judged.verdict == "fail" and judged.goodput <= throughput(session).requests_per_second


def test_equal_prompts_on_two_engines_are_no_cache_miss(vllm):
    classes, prompt = vllm.load(), list(range(90)) * 4
    for engine in [MockEngine(classes, rank=rank) for rank in (0, 1)]:
        engine.add(prompt, 3)
        engine.finish()
    assert not cache_losses(vllm.session())
    engine.add(prompt, 3)
    engine.finish()
    assert [(loss.request, loss.earlier) for loss in cache_losses(vllm.session())] == [(2, 1)]
