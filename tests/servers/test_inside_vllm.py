"""The plug-in, inside the real vLLM."""

import ast
import json
import re
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import decodescope
from decodescope.analysis.breakdown.breakdown import breakdown
from decodescope.analysis.findings import findings
from decodescope.analysis.speculation.acceptance import acceptance
from decodescope.worker.vllm_plugin import hooks, scheduler
from install_servers import PREFIXES
from real_servers import ask, ask_for_text, free_port, vllm, vllm_command

pytestmark = pytest.mark.servers
EXTRAS = Path(__file__).parents[1] / "vllm_extras"
WORDS = {"structured_outputs": {"regex": "[a-z ]{400}"}}
SAMPLED = {"temperature": 0.9, "top_p": 0.9, "seed": 7}
PLANTED_MS = 40


def complete(url, prompt="Once upon a time", tokens=16, **fields):
    body = {"prompt": prompt, "max_tokens": tokens, "temperature": 0, "return_token_ids": True}
    return ask(f"{url}/v1/completions", body | fields)["choices"][0]


def counter(url, name):
    values = re.findall(rf"^vllm:{name}_total\S* (\S+)$", ask_for_text(f"{url}/metrics"), re.M)
    return sum(map(float, values))


@contextmanager
def recorded(folder, *options, detail="full", **variables):
    seen, command = SimpleNamespace(), vllm_command(free_port(), *options, **variables)
    with decodescope.record_vllm(command, folder / "inside.h5", detail=detail) as seen.url:
        yield seen
    seen.session = decodescope.load(folder / "inside.h5")
    assert not seen.session.info.notes and not seen.session.outcome.message


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    """Requests 0 to 2 are plain, sampled and constrained. 3 to 5 are 2 again, with delays."""
    folder = tmp_path_factory.mktemp("inside")
    (delays := folder / "delays.json").write_text("{}")
    with recorded(folder, PYTHONPATH=EXTRAS, PLANTED_DELAYS=delays) as seen:
        seen.replies = [complete(seen.url, logprobs=5, **own) for own in ({}, SAMPLED, WORDS)]
        for planted in ({}, {"sampler": PLANTED_MS}, {"grammar": PLANTED_MS}, None):
            delays.write_text(json.dumps(planted or {}))
            if planted is not None:
                complete(seen.url, tokens=24, **WORDS)
        with ThreadPoolExecutor() as pool:
            pool.submit(complete, seen.url, tokens=150, ignore_eos=True)
            time.sleep(0.8)
            complete(seen.url, "The quick brown fox jumps over a dog. " * 180, 2)
        for stamp in ("12:00", "12:01"):
            complete(seen.url, f"It is {stamp}. " + "Always answer in plain words. " * 150, 2)
        complete(seen.url, "It is 12:01. " + "Always answer in plain words. " * 150, 2)
        seen.stopped = complete(seen.url, "1, 2, 3, 4,", stop=["7"])
    return seen


def test_the_tokens_are_the_same_with_and_without_it(served):
    with vllm() as url:
        plain = [complete(url, logprobs=5, **own) for own in ({}, SAMPLED, WORDS)]
    for request, (reply, without) in enumerate(zip(served.replies, plain, strict=True)):
        ours = served.session.output_ids(request).tolist()
        assert ours == reply["token_ids"] == without["token_ids"]


def check_logprobs(session, request, reply, tolerance=1e-3):
    """vLLM's are of the masked logits."""
    probes = session.probes[session.tokens_by_request[request]]
    theirs = reply["logprobs"]["token_logprobs"]
    assert np.allclose(probes["logprob"] - probes["allowed_logprob"], theirs, atol=tolerance)


def test_the_probabilities_agree_with_vllms_own(served):
    for request, reply in enumerate(served.replies):
        check_logprobs(served.session, request, reply)
    candidates = served.session.distribution(0)["candidate_logprob"][0, :5]
    theirs = sorted(served.replies[0]["logprobs"]["top_logprobs"][0].values(), reverse=True)
    assert np.allclose(candidates, theirs[:5], atol=1e-3)
    assert served.session.probes["allowed_logprob"].min() < -0.5


def test_a_planted_delay_comes_back_in_its_stage(served):
    session = served.session
    usual, slow_sampler, slow_grammar = (
        session.steps[session.tokens["step"][session.tokens_by_request[request]][1:]]
        for request in (3, 4, 5)
    )

    def added(steps, *columns):
        return np.diff([np.median(sum(own[name] for name in columns)) for own in (usual, steps)])[0]

    mask = ("grammar_mask_ms", "grammar_hidden_ms")
    assert added(slow_sampler, "sampling_ms") == pytest.approx(PLANTED_MS, rel=0.05)
    assert added(slow_grammar, *mask) == pytest.approx(PLANTED_MS, rel=0.05)
    assert abs(added(slow_sampler, *mask)) + abs(added(slow_grammar, "sampling_ms")) < 2


def test_the_findings_work_on_it(served):
    found = {finding.kind: finding for finding in findings(served.session)}
    assert found["blocked_by_prefill"].requests == [6, 7]
    assert found["prefix_changed"].requests == [9]
    requests = decodescope.report(served.session)["requests"]
    assert requests[10]["cached_tokens"] > 0.8 * requests[10]["prompt_tokens"]
    assert (requests[11]["finish_reason"], requests[11]["text"]) == ("stop", served.stopped["text"])


def test_rounds_and_preemptions_are_those_that_vllm_counts(tmp_path):
    drafter = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_max": 3}
    small = ("--max-model-len", 512, "--num-gpu-blocks-override", 6, "--no-enable-prefix-caching")
    prompt = "one two three four five. " * 20
    with recorded(tmp_path, "--speculative-config", json.dumps(drafter), *small) as seen:
        reply = complete(seen.url, "I like tea. I like rain. I like", 60, logprobs=1)
        with ThreadPoolExecutor() as pool:
            for _ in range(3):
                pool.submit(complete, seen.url, prompt, 250, ignore_eos=True)
        names = ("spec_decode_num_draft_tokens", "spec_decode_num_accepted_tokens")
        drafted, accepted, preempted = (
            counter(seen.url, one) for one in (*names, "num_preemptions")
        )
    drafts = acceptance(seen.session)
    assert (drafts.drafted, drafts.accepted) == (drafted, accepted) and 0 < accepted < drafted
    check_logprobs(seen.session, 0, reply)
    assert len(seen.session.tables["preemptions"]) == preempted > 0
    assert breakdown(seen.session).parts["preempted"].sum() > 0
    assert (seen.session.steps["verify_ms"] > 0).any() and (
        seen.session.steps["draft_ms"] > 0
    ).any()


def test_the_model_runner_that_gpus_use(tmp_path):
    small = ("--dtype", "float32", "--max-model-len", 256, "--max-num-seqs", 4)
    interpreted = {"TRITON_INTERPRET": 1, "VLLM_USE_V2_MODEL_RUNNER": 1, "PYTHONPATH": EXTRAS}
    with recorded(tmp_path, *small, "--max-num-batched-tokens", 256, **interpreted) as seen:
        replies = [complete(seen.url, tokens=5, **own) for own in ({}, WORDS)]
    session = seen.session
    assert "second" in session.info.runtime
    assert [session.output_ids(one).tolist() for one in (0, 1)] == [
        reply["token_ids"] for reply in replies
    ]
    assert (session.probes["rank"][:5] == 1).all()
    assert (session.probes["allowed_count"] < 49152).tolist() == [False] * 5 + [True] * 5
    assert (session.steps["mask_apply_ms"] > 0).tolist() == [False] * 5 + [True] * 5
    assert (session.steps["sampling_ms"] > 0).all()


def parsed(root, module):
    path = root.joinpath(*module.split("."))
    return ast.parse(
        (path / "__init__.py" if path.is_dir() else path.with_suffix(".py")).read_text()
    )


def definition(tree, name):
    if "." in name:
        holder, name = name.split(".")
        tree = definition(tree, holder)
    imported = [one for one in tree.body if isinstance(one, ast.ImportFrom)]
    if home := next((one for one in imported if name in [its.name for its in one.names]), None):
        return home.module
    return next(node for node in tree.body if getattr(node, "name", "") == name)


@pytest.mark.parametrize("release", ["vllm-source", "vllm/lib/*/site-packages"])
def test_every_hook_is_in_vllms_source(release):
    (root,) = PREFIXES.glob(release)
    tables = [hooks.START, hooks.SCHEDULER, {"fill": hooks.FILL}, hooks.SECOND_RUNNER]
    if (root / "vllm/v1/worker/gpu_model_runner.py").exists():
        tables.append(hooks.FIRST_RUNNER)
    for hook in (hook for table in tables for hook in table.values()):
        if isinstance(function := definition(parsed(root, hook.module), hook.function), str):
            function = definition(parsed(root, function), hook.function)
        parameters = [one.arg for one in function.args.args if one.arg != "self"]
        assert tuple(parameters[: len(hook.parameters)]) == hook.parameters, hook
    read = {
        "sampling_params.py": (
            *scheduler.SAMPLING_FIELDS,
            *scheduler.NAMED_FIELDS,
            *scheduler.GRAMMAR_FIELDS,
            "_backend",
        ),
        "v1/request.py": ("arrival_time", "prompt_token_ids", "structured_output_request"),
        "v1/core/sched/output.py": ("scheduled_new_reqs", "scheduled_spec_decode_tokens"),
        "v1/core/sched/scheduler.py": ("get_request_counts", "structured_output_manager"),
        "v1/worker/gpu/input_batch.py": ("req_ids", "cu_num_logits_np"),
        "v1/worker/gpu/model_runner.py": [one.owner for one in hooks.SECOND_RUNNER.values()],
        "config/parallel.py": ("data_parallel_index",),
    }
    for file, names in read.items():
        assert set(filter(None, names)) <= set(
            re.findall(r"\w+", (root / "vllm" / file).read_text())
        )
