"""The llama.cpp runtime, against llama.cpp's own calls and against transformers."""

import threading
import time

import numpy as np
import pytest

pytest.importorskip("llama_cpp")

import decodescope
import tiny
from decodescope.analysis.requests.outputs import request_reports
from decodescope.errors import DecodescopeError
from decodescope.llama_cpp_build import pip_arguments
from decodescope.spec.resolving import changed
from decodescope.studies.experiment import plans
from decodescope.studies.model_info.inspection import inspect_model
from decodescope.worker.decode.runner import Runner
from decodescope.worker.measure.recorder import StepRecorder
from decodescope.worker.models.llama_cpp import library, runtime
from decodescope.worker.models.llama_cpp.runtime import LlamaCppRuntime
from decodescope.worker.tokenization.jinja import render_chat
from ggufs import own_greedy, quantised, save_gguf
from gpu_mocks import T4, fake_nvidia_smi, fake_program, isolate
from in_process import run_here, uncached_logits

GREEDY = {"temperature": 0}
PROMPTS = ["cat cat cat", "ok", "The tide is high", "Low"]
SCHEMA = {"format": "json", "text": '{"enum": ["cat", "okay"]}', "other_stacks": "off"}


@pytest.fixture(scope="module")
def model():
    # K-quants need rows of 256.
    return tiny.make_model(hidden_size=256, intermediate_size=256, initializer_range=0.1)


@pytest.fixture(scope="module")
def gguf(tmp_path_factory, model):
    return save_gguf(tmp_path_factory.mktemp("gguf") / "tiny.gguf", model)


def outputs(session):
    return [session.output_ids(request).tolist() for request in range(len(session.requests))]


@pytest.mark.parametrize("kind", ["F16", "Q8_0", "Q4_0", "Q4_K_M"])
def test_prompt_ids_and_greedy_tokens_are_llama_cpps_own(run, gguf, kind):
    session = run(model=(path := quantised(gguf, kind)), prompt="a cat €", sampling=GREEDY)
    expected = own_greedy(path, "<s><|user|>a cat €<|assistant|>", 24)
    assert (session.prompt_ids(0).tolist(), outputs(session)[0]) == expected
    assert (session.info.runtime, session.info.model.dtype) == ("llama.cpp", kind)
    assert (
        0
        < session.tables["memory"]["cache_bytes"][-1]
        < session.tables["memory"]["cache_reserved_bytes"][-1]
    )


def test_probabilities_are_those_of_the_checkpoint(run, gguf, model):
    session = run(model=gguf, kv_cache_type="f32", flash_attention="off", max_tokens=6)
    ids = session.prompt_ids(0).tolist()
    for token, logprob in zip(outputs(session)[0], session.probes["logprob"], strict=True):
        assert logprob == pytest.approx(
            uncached_logits(model, ids).log_softmax(-1)[token].item(), abs=2e-3
        )
        ids.append(token)


def test_batches_and_drafts_change_no_token(run, gguf, tmp_path):
    # Requests of different lengths free their slots out of order.
    prompts = [
        {"text": text, "settings": {"max_tokens": 3 + 5 * (at % 3)}}
        for at, text in enumerate(PROMPTS * 2)
    ]
    common = {
        "model": gguf,
        "prompts": prompts,
        "sampling": GREEDY,
        "kv_cache_type": "f32",
        "flash_attention": "off",
    }
    expected = outputs(run(**common))
    assert outputs(run(batch_size=3, **common)) == outputs(run(rate=1e6, **common)) == expected
    for draft in ("ngram", quantised(gguf, "Q4_0")):
        session = run(batch_size=3, speculation={"draft": draft}, **common)
        assert outputs(session) == expected
    rounds = session.tables["rounds"]
    assert 0 < rounds["accepted"].sum() < rounds["drafted"].sum()


def test_a_prompt_longer_than_llama_cpps_batch(run, gguf, model):
    session = run(model=gguf, prompt="x" * 2100 + "cat", sampling=GREEDY, max_tokens=1)
    expected = uncached_logits(model, session.prompt_ids(0).tolist()).log_softmax(-1).max().item()
    assert session.probes["logprob"][0] == pytest.approx(expected, abs=0.05)


@pytest.mark.parametrize("strategy", ["mask-first", "sample-first", "truncate-first"])
def test_every_engine_and_strategy(run, gguf, engine_name, strategy):
    grammar = SCHEMA | {"engine": engine_name, "strategy": strategy, "max_blanks": 1}
    session = run(model=gguf, grammar=grammar, sampling={"top_k": 20}, batch_size=2)
    assert [report.valid for report in request_reports(session)] == [True, True]
    assert (session.probes["allowed_count"] > 0).all()


def test_masks_beside_a_gpu_change_no_token(tiny_spec, gguf, monkeypatch):
    grammar = {
        "format": "gbnf",
        "text": "root ::= [a-p]{12}",
        "strategy": "mask-first",
        "other_stacks": "off",
    }
    spec = tiny_spec(
        model=gguf, grammar=grammar, speculation={"draft": "ngram", "baseline": False}, batch_size=2
    )
    expected = run_here(spec)
    launches, launch = [], LlamaCppRuntime.launch
    monkeypatch.setattr(
        LlamaCppRuntime, "launch", lambda *given: launches.append(1) or launch(*given)
    )
    (runner := Runner()).model_cache.model(spec, lambda *_: None)[0]._is_all_on_gpu = True
    assert outputs(session := run_here(spec, runner)) == outputs(expected)
    assert len(launches) >= len(session.steps) - 2


def test_an_infill(run, tmp_path):
    tokenizer = tiny.make_tokenizer(marks := ["<fim_prefix>", "<fim_suffix>", "<fim_middle>"])
    path = save_gguf(
        tmp_path / "a.gguf", tiny.make_model(vocab_size=len(tokenizer)), tokenizer=tokenizer
    )
    session = run(model=path, prompt="", prefix="a<fim_suffix>", suffix="b", max_tokens=1)
    prefix, suffix, middle = tokenizer.convert_tokens_to_ids(marks)
    assert session.prompt_ids(0).tolist() == [
        prefix,
        *tiny.ids("a<fim_suffix>"),
        suffix,
        *tiny.ids("b"),
        middle,
    ]


def test_a_run_says_what_its_grammar_costs_under_each_stack(run, gguf):
    session = run(model=gguf, grammar={"format": "gbnf", "text": "root ::= [a-p]{12}"})
    report = decodescope.report(session)
    assert (report["run"]["grammar_engine"], report["grammar"]["strategy"]["name"]) == (
        "llama.cpp",
        "sample-first",
    )
    costs = report["grammar"]["stacks"]
    assert [(one["stack"], one["engine"]) for one in costs] == [
        ("llama.cpp",) * 2,
        ("ollama", "llama.cpp"),
        ("vllm", "xgrammar"),
    ]
    assert all(one["tokens"] == len(session.tokens) and one["mask_ms"] > 0 for one in costs)
    plan = plans.vary(session, plans.parse_variants(["like=ollama,vllm"]))
    ran = [run_here(spec) for spec in plan.specs.values()]
    assert all(outputs(one)[0] == outputs(session)[0] for one in ran)
    assert [(one.info.grammar_engine, one.info.spec.grammar.strategy) for one in ran] == [
        ("llama.cpp", "sample-first"),
        ("llama.cpp", "mask-first"),
        ("xgrammar", "mask-first"),
    ]


@pytest.mark.parametrize(
    ("more", "message"),
    [
        ({"dtype": "float16"}, "dtype has no effect on llama.cpp"),
        ({"device": "cuda:99"}, "not available to this build of llama.cpp"),
        ({"gpu_layers": 3}, "no effect on the device cpu"),
        ({"speculation": {"draft": "mtp"}}, "has no multi-token prediction heads"),
        ({"kv_cache_type": "q4_0", "flash_attention": "off"}, "cannot set up the cache: .*flash"),
    ],
)
def test_what_it_cannot_do_is_refused(run, gguf, more, message):
    with pytest.raises(DecodescopeError, match=message):
        run(model=gguf, **more)


def test_without_llama_cpp_a_gguf_is_not_dequantised(tiny_spec, gguf, monkeypatch):
    monkeypatch.setattr("decodescope.llama_cpp_build.find_spec", lambda _: None)
    with pytest.raises(DecodescopeError, match=r"not installed.* pip install .*llama-cpp-python"):
        run_here(tiny_spec(model=gguf))
    assert run_here(tiny_spec(model=gguf, runtime="transformers")).info.runtime == "eager"


@pytest.mark.parametrize(
    ("listing", "for_cuda"), [("GPU 0: NVIDIA L4", True), ("No devices were found", False)]
)
def test_it_is_built_for_cuda_only_beside_a_gpu(tmp_path, monkeypatch, listing, for_cuda):
    for tool in ("nvcc", "nvidia-smi"):
        (tmp_path / tool).write_text(f"#!/bin/sh\necho {listing}")
        (tmp_path / tool).chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    assert ("-Ccmake.define.GGML_CUDA=ON" in pip_arguments()) == for_cuda


def test_a_gpu_that_it_cannot_use_is_named_unless_the_cpu_was_asked_for(
    tiny_spec, gguf, tmp_path, monkeypatch
):
    def notes(**settings):
        return run_here(tiny_spec(model=gguf, max_tokens=1, **settings)).info.notes

    if library.gpus():
        pytest.skip("needs a build of llama.cpp for the CPU")
    isolate(monkeypatch, tmp_path)
    fake_program(tmp_path, "nvidia-smi", "echo No devices were found")
    assert notes(device="auto") == ()
    fake_nvidia_smi(tmp_path, 580, T4)
    assert notes(device="cpu") == notes(device="auto", gpu_layers=0) == ()
    (note,) = notes(device="auto")
    assert "T4, because it was built without CUDA" in note
    assert "install the CUDA toolkit first" in note
    fake_program(tmp_path, "nvcc", "")
    with pytest.raises(DecodescopeError, match=r"without CUDA\. This builds .*GGML_CUDA=ON"):
        notes(device="cuda")
    monkeypatch.setattr(library, "back_ends", lambda: ["CUDA", "CPU"])
    assert "update the NVIDIA driver" in notes(device="auto")[0]


def test_inspect_uses_its_tokenizer(engine, tiny_spec, gguf):
    info = inspect_model(engine, tiny_spec(model=gguf, prompt="a cat"), with_prompts=True)
    assert list(info.prompt_ids) == own_greedy(gguf, "<s><|user|>a cat<|assistant|>", 1)[0]


def test_templates_render_as_in_transformers_and_stay_in_their_sandbox():
    template = (
        "{% for m in messages %}\n  {%- generation %}{{ m | tojson }}\n{% endgeneration -%}\n {% "
        "break %}{% endfor %}"
    )
    messages = [{"role": "user", "content": "<é> 'a'"}] * 2
    expected = tiny.make_tokenizer(template=template).apply_chat_template(messages, tokenize=False)
    assert render_chat(template, {"messages": messages}) == expected
    with pytest.raises(Exception, match="unsafe"):
        render_chat("{{ raise_exception.__globals__.keys() }}", {})


@pytest.mark.parametrize("more", [{}, {"grammar": {"format": "regex", "text": "[a-z ]+"}}])
def test_recording_beside_the_forward_pass_gives_the_same_figures(
    tiny_spec, gguf, monkeypatch, more
):
    def late(recorder):
        threads.add(threading.current_thread())
        # By now the next forward pass has overwritten llama.cpp's logits.
        time.sleep(0.01)
        flush(recorder)

    sampling = {"repetition_penalty": 1.3}
    spec = tiny_spec(model=str(gguf), prompts=PROMPTS, batch_size=2, threads=1, sampling=sampling)
    spec, flush, threads, sessions = changed(spec, more), StepRecorder.flush, set(), []
    monkeypatch.setattr(StepRecorder, "flush", late)
    for cores in (1, 2):
        monkeypatch.setattr(runtime, "usable_cores", lambda cores=cores: cores)
        sessions.append(run_here(spec))
        assert (len(threads) > 1) == (cores > 1)
    inline, beside = sessions
    assert outputs(inline) == outputs(beside)
    for name in set(inline.probes.dtype.names) - {"full_mask_ms"}:
        np.testing.assert_array_equal(inline.probes[name], beside.probes[name], name)
    logits = [one.tables["sampler_stages"]["logit"].tolist() for one in sessions]
    assert logits[0] == logits[1]


@pytest.mark.parametrize("library", ["llama.cpp", "transformers"])
@pytest.mark.parametrize(
    ("adds", "written", "count"), [(True, "", 1), (True, "{{ bos_token }}", 1), (False, "", 0)]
)
def test_a_chat_gets_the_bos_that_the_file_asks_for(run, tmp_path, library, adds, written, count):
    tokenizer = tiny.make_tokenizer(template=tiny.TEMPLATE.replace("{{ bos_token }}", written))
    path = save_gguf(
        tmp_path / "m.gguf", tiny.make_model(), lambda file: file.add_add_bos_token(adds), tokenizer
    )
    ids = run(model=path, runtime=library, max_tokens=1).prompt_ids(0).tolist()
    assert ids == [tiny.BOS] * count + tiny.ids("<|user|>Hello<|assistant|>")
