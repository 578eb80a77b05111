import json
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from decodescope.backends.local.location import Location
from decodescope.errors import DecodescopeError
from decodescope.results.kinds import read_result
from decodescope.spec.run_spec import RunSpec
from decodescope.studies.sampler_check.contract import SamplerCheckSpec
from decodescope.studies.sampler_check.judging.verdict import conclusive_draws
from decodescope.studies.solution_check.batch_checks import run_solution_check
from decodescope.studies.solution_check.solution import read_solution
from decodescope.studies.solution_check.workloads import built_in_batch, read_workloads
from decodescope.worker.studies.solution_check.check import check_solution
from in_process import LocalJob
from solutions import RIGHT, TRITON, probs, tensors, write_solution, write_workloads

IMPORT = "import time, torch\nfrom .lib.helper import draw\n"
TOP_K = "top_k_sampling_from_probs_v16"


@pytest.fixture
def checked(tmp_path, monkeypatch):
    """Checks a solution in this process, on one workload or on the built-in rows."""
    monkeypatch.setenv("TRITON_INTERPRET", "1")

    def check(code, workload=None, order=None, seconds=600, draws=None, **written):
        solution = read_solution(write_solution(tmp_path, code, **written))
        batch = built_in_batch(solution, {})
        if workload:
            file = write_workloads(tmp_path, [workload], solution.definition)
            [batch] = read_workloads(file, solution, 0)
        job = LocalJob()
        job.send = lambda *_: None
        spec = SamplerCheckSpec(sampler="solution.json", device="cpu", seconds=seconds, order=order)
        case = batch.load()
        # Each draw is a call, so it gets no more than a pass needs.
        [enough] = conclusive_draws(spec.model_copy(update={"workloads": 2}), [case])
        spec = spec.model_copy(update={"draws": draws or enough})
        return check_solution(spec, solution, case, batch.scalars, job)

    return check


def returning(expression):
    return f"{IMPORT}def run(probs, top_k, top_p):\n    return {expression}"


@pytest.mark.parametrize(
    ("code", "written"),
    [
        (RIGHT, {}),
        (RIGHT.replace(".lib", "lib"), {"destination_passing_style": None}),
        (returning("(draw(probs, top_k, top_p).int(),)"), {}),
        (
            f"{IMPORT}def run(p, k, top, out):\n    out.copy_(draw(p, k, top)); p.zero_()",
            {"destination_passing_style": True},
        ),
        (
            f"{IMPORT}def run(probs, top_p, out):\n    out[:] = draw(probs, None, top_p)",
            {"definition": "top_p_sampling_from_probs_v128256", "destination_passing_style": None},
        ),
        (f"{IMPORT}def run(probs):\n    return draw(probs)", {"definition": "plain"}),
    ],
)
def test_a_right_solution_passes_in_each_style(checked, code, written):
    result = checked(code, **written)
    assert result["verdict"] == "pass" and result["latency_ms"] > 0


def test_a_workloads_values_reach_the_solution_as_they_are(checked):
    code = returning("draw(probs, top_k, top_p) if top_k[:3].tolist() == [-1, 0, 2**30] else None")
    result = checked(code, tensors([-1, 0, 2**30, 3], [0.7, 0, 1.5, 0.9]))
    assert result["verdict"] == "pass"
    assert [row.valid_tokens for row in result["rows"]][1:3] == [1, 16]


def test_a_kernel_that_filters_jointly_passes_only_under_that_order(checked):
    cut = "probs * (probs >= probs.topk(3).values[:, -1:])"
    code = returning(f"draw({cut}, None, top_p)")
    workload = tensors([3, 3], [0.6, 0.7])
    assert checked(code, workload, draws=1000)["verdict"] == "fail"
    assert checked(code, workload, order="sglang")["verdict"] == "pass"


def test_scalar_and_random_inputs(checked):
    code = returning("draw(probs, top_k, top_p) if type(top_k) is int else None")
    given = {"top_k": {"type": "scalar", "value": 4}, "top_p": {"type": "random"}}
    result = checked(code, given | {"probs": {"type": "random"}})
    assert result["verdict"] == "pass" and [row.top_k for row in result["rows"]] == [4, 4]


def test_the_latency_is_that_of_the_workloads_own_batch(checked):
    code = returning("time.sleep(0.02 * (len(probs) == 3)) or draw(probs, top_k, top_p)")
    result = checked(code, tensors([3, 4, 5], [1, 1, 1]), seconds=0.3)
    assert result["latency_ms"] >= 20
    # Larger batches would be quick, but say nothing of this one.
    assert result["verdict"] == "inconclusive"


@pytest.mark.parametrize(
    ("expression", "rows"),
    [
        ("draw(probs, top_k + (len(probs) == 1), top_p)", 1),
        ("draw(probs ** (2 if len(probs) == 3 else 1), top_k, top_p)", 3),
        ("torch.manual_seed(len(probs)) and draw(probs, top_k, top_p)", 1),
    ],
)
def test_a_solution_that_is_wrong_at_the_timed_batch_size_fails(checked, expression, rows):
    result = checked(returning(expression), tensors([4] * rows, [1] * rows), draws=500)
    assert result["verdict"] == "fail" and "latency_ms" not in result
    assert len(result["rows"]) == rows and "copies" not in result["message"]


def test_a_solution_that_is_wrong_only_in_larger_batches_fails_and_says_so(checked):
    code = returning("draw(probs, top_k + (len(probs) > 1), top_p)")
    result = checked(code, tensors([4], [1]), draws=500)
    assert result["verdict"] == "fail" and "copies of the batch" in result["message"]


@pytest.mark.parametrize(
    ("expression", "failure", "words"),
    [
        ("draw(probs, top_k)", None, "top-p is ignored"),
        ("draw(probs, top_k, top_p)[:, None]", "INCORRECT_SHAPE", "shape"),
        ("draw(probs, top_k, top_p).float()", "INCORRECT_DTYPE", "integers"),
        ("draw(probs, top_k, top_p) + 16", "INCORRECT_NUMERICAL", "outside 0 to 15"),
        ("1 / 0", "RUNTIME_ERROR", "ZeroDivisionError: division by zero, at line 4 of main.py"),
    ],
)
def test_a_wrong_solution_fails_untimed(checked, expression, failure, words):
    result = checked(returning(expression), draws=1000)
    assert (result["verdict"], result.get("failure")) == ("fail", failure)
    assert words in f"{result['message']} {result.get('cause')}" and "latency_ms" not in result


def test_an_output_that_is_not_written_fails(checked):
    result = checked("def run(probs, k, p, out): pass", destination_passing_style=True)
    assert "the id -1" in result["message"]


@pytest.mark.parametrize(
    ("code", "written", "words"),
    [
        ("\nimport no_such_module", {}, "no_such_module', at line 2 of main.py"),
        ("other = 1", {}, "no function named run"),
        (RIGHT, {"destination_passing_style": True}, "take (probs, top_k, top_p, samples)"),
        (returning("exec('raise OSError(\"no CUDA\")')"), {}, "needs a CUDA device"),
        (RIGHT, {"language": "cuda"}, "Only Python and Triton"),
        (RIGHT, {"entry_point": "other.py::run"}, "not among its sources"),
        (RIGHT, {"helper": "./main.py"}, "the same path"),
        ("def run(x, weight): pass", {"definition": "rmsnorm_h128"}, "solves rmsnorm_h128"),
    ],
)
def test_a_solution_that_cannot_be_tried_gets_no_verdict(checked, code, written, words):
    with pytest.raises(DecodescopeError, match=re.escape(words)):
        checked(code, **written)


@pytest.mark.parametrize("path", ["../x.py", "a/../../x.py", "{}/x.py", "..\\x.py", "C:x.py", "."])
def test_a_source_cannot_leave_its_folder(tmp_path, path):
    with pytest.raises(DecodescopeError, match="inside the solution's folder"):
        read_solution(write_solution(tmp_path, helper=path.format(tmp_path)))


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"probs": probs(2) * 2}, "sum to 1"),
        ({"probs": probs(2) * np.nan}, "sum to 1"),
        ({"probs": probs(2)[:0]}, "It has 0 rows"),
        ({"probs": probs(2).astype(np.float16)}, "should be float32"),
        ({"top_k": np.int32([1, 2, 3])}, "one int32 for each of 2 rows"),
        ({"top_k": {"type": "scalar", "value": 2.5}}, "one int32"),
        ({"min_p": np.float32([0, 0])}, "It gives min_p"),
        ({"top_p": {"type": "file"}}, "Line 1 of"),
        ({"top_p": {"type": "safetensors", "path": "no", "tensor_key": "p"}}, "There is no no"),
        (
            {"top_p": {"type": "safetensors", "path": "blob/0.safetensors", "tensor_key": "p"}},
            "Cannot read p",
        ),
    ],
)
def test_a_bad_workload_is_refused(tmp_path, change, words):
    file = write_workloads(tmp_path, [tensors([1, 2], [1, 1]) | change])
    with pytest.raises(DecodescopeError, match=words):
        read_workloads(file, read_solution(write_solution(tmp_path)), 0)


def test_the_built_in_rows_are_as_wide_as_the_solution_needs(tmp_path):
    code = "def run(probs, top_k):\n    assert probs.shape[1] == 128_256"
    solution = read_solution(write_solution(tmp_path, code, "top_k_sampling_from_probs_v128256"))
    logits = built_in_batch(solution, {}).load().logits
    assert logits.shape[1] == 128_256 and np.isfinite(logits[:, -1]).any()
    for setting in ("temperature", "top_p", "typical_p"):
        with pytest.raises(DecodescopeError, match=f"takes only probs, top_k, so {setting} 0.5"):
            built_in_batch(solution, {setting: [0.5]})


def test_a_run_file_cannot_name_a_solution():
    with pytest.raises(ValueError, match=r"FILE\.py:FUNCTION"):
        RunSpec(model="any", sampling={"sampler": "solution.json"})


def test_each_workload_gets_its_own_trace_record(cli, tmp_path):
    code = returning("draw(probs, top_k + (top_k == 3), top_p) if top_k[0] != 7 else 1 / 0")
    write_solution(tmp_path, code)
    given = [tensors([5, 9], [0.9, 0.8]), tensors([3], [1]), tensors([7], [1])]
    file = write_workloads(tmp_path, given)
    options = ["--workloads", file, "--draws", 5000, "--trace", "t.jsonl", "-o", "r.h5", "--json"]
    done = cli("verify", "--sampler", "solution.json", "--device", "cpu", *options)
    assert done.returncode == 1, done.stderr
    report = json.loads(done.stdout)
    assert report["rows"][report["worst_row"]]["name"] == "w1 row 0"
    traces = [json.loads(line) for line in (tmp_path / "t.jsonl").read_text().splitlines()]
    assert traces == report["solution"]["traces"] == read_result(tmp_path / "r.h5").solution.traces
    asked = [json.loads(line)["workload"] for line in file.read_text().splitlines()]
    assert [trace["workload"] for trace in traces] == asked
    passed, wrong, raised = (trace["evaluation"] for trace in traces)
    assert passed["status"] == "PASSED" and passed["performance"]["latency_ms"] > 0
    assert len(passed["correctness"]["extra"]["tvds_per_batch"]) == 2
    assert wrong["status"] == "INCORRECT_NUMERICAL" and "performance" not in wrong
    assert wrong["correctness"]["max_absolute_error"] > 0.05
    assert raised["status"] == "RUNTIME_ERROR" and "correctness" not in raised


def run_on(tmp_path, file, workloads, **options):
    solution = read_solution(file)
    batches = read_workloads(write_workloads(tmp_path, workloads, solution.definition), solution, 0)
    spec = SamplerCheckSpec(sampler=str(file), device="cpu", draws=10_000, **options)
    return run_solution_check(Location(), spec, solution, batches, "workloads")


def test_triton_runs_in_its_interpreter_and_claims_no_latency(tmp_path):
    pytest.importorskip("triton")
    file = write_solution(
        tmp_path, TRITON, TOP_K, language="triton", destination_passing_style=True
    )
    result = run_on(tmp_path, file, [tensors([3, 8])])
    assert result.verdict == "pass", result.message
    assert result.solution.interpreted and result.solution.workloads[0].latency_ms is None
    assert result.solution.traces[0]["evaluation"]["performance"] == {}


def test_a_hang_is_a_timeout(tmp_path):
    file = write_solution(tmp_path, returning("time.sleep(600)"))
    result = run_on(tmp_path, file, [tensors([3], [1])], call_seconds=0.5)
    assert result.verdict == "fail"
    assert result.solution.traces[0]["evaluation"]["status"] == "TIMEOUT"


def test_the_files_are_saved_though_nothing_reads_the_report(tmp_path):
    write_solution(tmp_path, returning("draw(probs, top_k, top_p)"))
    file = write_workloads(tmp_path, [tensors([5], [0.9])])
    command = [Path(sys.executable).with_name("decodescope"), "verify", "--device", "cpu"]
    command += ["--sampler", "solution.json", "--workloads", file, "--draws", "5000"]
    command += ["--trace", "t.jsonl", "-o", "r.h5"]
    with subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE) as process:
        process.stdout.close()
    (trace,) = read_result(tmp_path / "r.h5").solution.traces
    assert json.loads((tmp_path / "t.jsonl").read_text()) == trace
