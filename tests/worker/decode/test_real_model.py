import json

import jsonschema
import pytest
import transformers

import tiny
from decodescope.analysis.requests.outputs import request_reports
from decodescope.spec.groups.model import DEFAULT_MODEL
from decodescope.spec.run_file import read_run_file
from decodescope_assets import EXAMPLES

pytestmark = pytest.mark.real_model


@pytest.mark.parametrize("dtype", ["auto", "float32"])
def test_greedy_output_and_prompt_equal_generate(run, dtype):
    question = "Why is the sky blue?"
    session = run(model=DEFAULT_MODEL, dtype=dtype, prompt=question, sampling={"temperature": 0})
    (request,) = request_reports(session)
    tokenizer = transformers.AutoTokenizer.from_pretrained(DEFAULT_MODEL)
    model = transformers.AutoModelForCausalLM.from_pretrained(DEFAULT_MODEL, dtype=dtype)
    messages = [{"role": "user", "content": question}]
    prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    expected = tiny.greedy(model, prompt, 24)
    assert (request.prompt_ids, request.token_ids) == (prompt, expected)
    assert request.text == tokenizer.decode(expected, skip_special_tokens=True)
    assert len(session.info.model.revision) == 40


@pytest.mark.parametrize("engine_name", ["llguidance", "xgrammar"])
def test_the_example_passes_jsonschema(run, engine_name):
    settings = read_run_file(EXAMPLES / "recipe.yaml")
    settings["grammar"]["engine"] = engine_name
    (request,) = request_reports(run(model=DEFAULT_MODEL, max_tokens=1500, **settings))
    jsonschema.validate(json.loads(request.text), json.loads(settings["grammar"]["text"]))
    assert (request.finish_reason, request.valid, request.flags) == ("eos", True, [])
