import json
import re
import shutil
import subprocess

import pytest
from tests import real_servers, tiny
from tests.ggufs import save_gguf

import decodescope
from decodescope.errors import DecodescopeError
from decodescope.spec.like import with_stack
from decodescope.spec.pasted import llama_options
from decodescope.spec.pasted.reading import is_pasted, read_pasted
from decodescope.spec.pasted.shell import commands_in
from decodescope.spec.prompt_sets.reading import read_prompts
from decodescope.spec.run_file import read_run_file
from decodescope_app.cli.run import spec_from

HI = [{"role": "user", "content": "Hi"}]


def read(text, **changes):
    """With the stack's defaults filled in, as the engine does."""
    assert is_pasted(text)
    spec, notes = read_pasted(text).resolve(changes)
    return with_stack(spec, spec.like, {}), " ".join(notes)


@pytest.mark.parametrize(
    "text",
    [
        """llama-cli -m m.gguf -p 'Say "hi"' --temp 0.7 --top-k 20""",
        '$ ./llama-cli -m m.gguf \\\n> -p "Say \\"hi\\"" \\ \n  --temp=0.7 --top_k 20 # mine',
        """me@box:~$ A=1 bin/llama-server --model=m.gguf -p 'Say "hi"' --temp .7 --top-k 20 &""",
        'C:\\x>llama-cli.exe -m m.gguf ^\r\n -p "Say ""hi""" ^\r\n --temp 0.7 --top-k 20\r\n',
        'PS C:\\x> & "a b\\llama-cli.exe" -m m.gguf `\n>> -p "Say `"hi`"" --temp 0.7 --top-k 20',
        '```sh\ncd x; llama-completion -m m.gguf\n -p Say\\ \\"hi\\"\n --temp 0.7 --top-k 20\n```',
        'llama-cli -m m.gguf -p \u2018Say "hi"\u2019 \u2013temp\xa00.7 --top-k 20 2>&1 | tee log',
        """docker run -p 80:80 ghcr.io/ggml-org/llama.cpp:light -m m.gguf -p 'Say "hi"' --temp 0.7\\
           --top-k 20""",
        """-m m.gguf --temp 2 -p 'Say "hi"' --temp 0.7 --top-k 20""",
    ],
)
def test_a_command_is_read_however_it_was_copied(text):
    spec, _ = read(text)
    assert (spec.model, spec.prompt, spec.like, spec.raw) == ("m.gguf", 'Say "hi"', "llama.cpp", 0)
    assert spec.sampling.params == (0.7, 20, 0.95, 0.05)


def test_all_gpu_layers_needs_no_gpu():
    assert read("llama-cli -p Hi -ngl 99")[0].gpu_layers is None


def test_backslashes_stay_in_a_windows_path():
    spec, _ = read(r'llama-cli.exe -m D:\new\test.gguf -p "a\nb"')
    assert (spec.model, spec.prompt) == (r"D:\new\test.gguf", "a\nb")


@pytest.mark.skipif(not shutil.which("bash"), reason="needs bash")
def test_words_are_split_as_bash_splits_them():
    words = r"""a\ b "c\"d\e" 'f\g'h"i" '' $'j\n\u00e9é' 'it'\''s' k#l "m
n" o\
p "\$5 50%" 'q''r' """
    printed = subprocess.run(["bash", "-c", f"printf '%s\\0' {words}"], capture_output=True)
    (command,) = commands_in(words.replace(r"\u00e9", "é"))
    expected = printed.stdout.decode().replace(r"\u00E9", "é").split("\0")[:-1]
    assert [word.text for word in command] == expected


@pytest.mark.servers
@pytest.mark.parametrize(
    "options",
    [
        "",
        "--temp 0.3 --top_k 7 --top-p 0.5 --min-p 0.2 --typical 0.9 --top-nsigma 1.5 -s 5 "
        "--repeat-penalty 1.2 --presence-penalty -0.5 --frequency-penalty 0.25 --repeat-last-n 9 "
        "--dry-multiplier 0.8 --dry-base 2 --dry-allowed-length 3 --xtc-probability 0.5 "
        "--xtc-threshold 0.2 --sampler-seq edtskypmx",
    ],
)
def test_a_command_means_what_it_means_to_llama_server(tmp_path, options):
    with real_servers.llama_server(
        save_gguf(tmp_path / "a.gguf", tiny.make_model()), *options.split()
    ) as url:
        theirs = real_servers.ask(f"{url}/props")["default_generation_settings"]["params"]
    sampling = read(f"llama-server -m m.gguf {options}", prompt="Hi")[0].sampling
    theirs |= {"repetition_penalty": theirs["repeat_penalty"]}
    theirs |= {"top_n_sigma": max(0, theirs["top_n_sigma"])}
    names = theirs.keys() & dict(sampling).keys() - {"dry_penalty_last_n", "logit_bias"}
    names -= set() if options else {"seed", "repeat_last_n"}
    assert len(names) >= 17
    for name in names:
        assert getattr(sampling, name) == pytest.approx(theirs[name]), name
    order = [stage.replace("typ_p", "typical_p") for stage in theirs["samplers"]]
    assert list(sampling.stage_order[1:-1]) == order


@pytest.mark.servers
def test_each_of_llama_servers_options_is_treated_alike_in_all_its_spellings():
    shown = subprocess.run([real_servers.find("llama-server"), "--help"], capture_output=True)
    lines = re.findall(r"(?m)^(-[\w.-]+(?:,\s+-[\w.-]+)*)(?: |$)", shown.stdout.decode())
    assert len(lines) > 150

    def treatment(name):
        main = llama_options.MAIN_SPELLING.get(name, name)
        is_read = main in llama_options.WITH_A_VALUE | llama_options.SWITCHES | {"--flash-attn"}
        return "read" if is_read else bool(llama_options.UNUSED.fullmatch(name))

    assert [line for line in lines if len(set(map(treatment, re.split(r",\s+", line)))) > 1] == []


def test_what_cannot_matter_is_named_and_no_key_is_shown():
    _, notes = read(
        "llama-server -m m.gguf --port 80 --color -c 4096 --api-key SECRET --host $HOST "
        "--xtc-threshold 0.2 --dynatemp-range 0",
        prompt="Hi",
    )
    assert "no effect here: --port, --color, -c, --api-key, --host, xtc_threshold." in notes
    assert "SECRET" not in notes


def test_stages_that_llama_cpp_would_not_run_are_off():
    spec, notes = read("llama-cli -p Hi --samplers 'temperature;min_p' --top-k 5")
    assert spec.sampling.params == (0.8, 0, 1, 0.05) and "top_k" in notes
    assert spec.sampling.stage_order.index("temperature") < spec.sampling.stage_order.index("min_p")
    spec, _ = read("llama-cli -p Hi --mirostat 2 --mirostat-ent 4 --repeat-penalty 1.3")
    assert spec.sampling.params == (0.8, 0, 1, 0)
    assert (spec.sampling.mirostat_tau, spec.sampling.repetition_penalty) == (4, 1)
    spec, _ = read("llama-cli -p Hi --repeat-penalty 1.3 --repeat-last-n 0")
    assert spec.sampling.repetition_penalty == 1


def test_the_rest_of_a_command_and_the_files_beside_it(tmp_path):
    (tmp_path / "p.txt").write_text("Hi\n")
    (tmp_path / "g.py").write_text('root ::= "a"')
    (path := tmp_path / "run.sh").write_text(
        "#!/bin/sh\nllama-completion -hf a/b -f p.txt --grammar-file g.py -no-cnv -r '\\n' -n 9 "
        "--ignore-eos -l 5-inf -l 6+1 -fa -ngl 20 -t 3 -ctk q8_0 -ctv q8_0 -md d.gguf --draft 5"
    )
    spec = spec_from(path, {"max_tokens": 7})
    assert (spec.model, spec.prompt, spec.raw, spec.stop) == ("a/b:Q4_K_M", "Hi", True, ("\n",))
    assert (spec.grammar.text, spec.max_tokens, spec.min_tokens) == ('root ::= "a"', 7, 7)
    assert spec.sampling.chain_params.logit_bias == ((5, float("-inf")), (6, 1))
    assert (spec.flash_attention, spec.gpu_layers, spec.threads) == ("on", 20, 3)
    assert (spec.speculation.draft, spec.speculation.max_draft_len) == ("d.gguf", 5)


def test_a_modelfile():
    text = (
        '# mine\nfrom llama3.2\nPARAMETER temperature 0.2\nPARAMETER stop "<|end|>"\n'
        'PARAMETER stop User:\nPARAMETER num_ctx 4096\nSYSTEM """Be "brief".\nFROM now on."""\n'
    )
    spec, notes = read(text, prompt="Hi")
    assert (spec.model, spec.system) == ("llama3.2:latest", 'Be "brief".\nFROM now on.')
    assert (spec.stop, spec.sampling.params) == (("<|end|>", "User:"), (0.2, 40, 0.9, 0))
    assert spec.sampling.repetition_penalty == 1.1 and "num_ctx" in notes
    spec, _ = read(f"{text}MESSAGE user 1+1?\nMESSAGE assistant 2", prompt="2+2?")
    assert [turn.content for turn in spec.prompts[0].messages] == ["1+1?", "2", "2+2?"]


@pytest.mark.parametrize(
    ("url", "body", "like", "raw", "params"),
    [
        ("https://x.test/v1/chat/completions", {"messages": HI}, None, False, (1, 0, 1, 0)),
        ("http://x.test/completion", {"prompt": "Hi"}, "llama.cpp", True, (0.8, 40, 0.95, 0.05)),
        ("http://x.test/api/generate", {"prompt": "Hi"}, "ollama", False, (0.8, 40, 0.9, 0)),
        ("x.test:11434/v1/chat/completions", {"messages": HI}, "ollama", False, (1, 40, 1, 0)),
        ("x.test:11434/v1/completions", {"prompt": "Hi"}, "ollama", False, (1, 40, 1, 0)),
        ("x.test:8000/v1/completions", {"prompt": "Hi", "top_k": -1}, "vllm", True, (1, 0, 1, 0)),
        ("", {"messages": HI, "options": {"top_k": 3}}, "ollama", False, (0.8, 3, 0.9, 0)),
        ("", {"messages": HI, "n_predict": 5}, "llama.cpp", False, (0.8, 40, 0.95, 0.05)),
    ],
)
def test_a_request_takes_its_stacks_defaults(url, body, like, raw, params):
    texts = [
        f"curl {url} -H \"Authorization: Bearer $KEY\" \\\n -d '{json.dumps(body)}'",
        f"curl.exe {url} --data {json.dumps(json.dumps(body))}",
        f"curl -s {url} -d @- <<'EOF' | jq .\n{json.dumps(body)}\nEOF",
    ]
    for text in texts if url else [json.dumps(body)]:
        spec, _ = read(text)
        assert (spec.prompt, spec.like, spec.raw, spec.sampling.params) == ("Hi", like, raw, params)


def test_a_server_is_sent_the_stacks_defaults(tmp_path):
    (path := tmp_path / "a.txt").write_text("llama-cli -m x/m.gguf -p Hi --top-k 3 -ngl 20")
    spec = spec_from(path, {}, "http://127.0.0.1:1")
    assert spec.model == "m.gguf"
    assert (spec.like, spec.gpu_layers, spec.sampling.params) == (None, None, (0.8, 3, 0.95, 0.05))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("llama-cli -p Hi --dynatemp-range 0.5", "dynatemp_range, which is unsupported"),
        ("llama-cli -p Hi --lora a.gguf", "--lora is unsupported"),
        ("llama-cli -p Hi --temperture 1", "If you meant --temperature"),
        ("llama-cli -p Hi --samplers 'top_k;adaptive_p'", "adaptive_p, among the samplers, is uns"),
        ("llama-cli -p Hi -ctk q8_0", "Give both one type"),
        ("llama-cli -p Hi --temp 0.5,", "temperature is"),
        ("llama-cli -p Hi --temp", "--temp lacks its value"),
        ("llama-cli -p Hi there", "there belongs to no option"),
        ("llama-cli -p 'Hi", "does not close it"),
        ('llama-cli -p "$(cat p.txt)"', "nothing is run"),
        ("llama-cli.exe -m %MODEL% -p Hi", "nothing is run"),
        ("LLAMA_ARG_TOP_K=3 llama-cli -p Hi", "LLAMA_ARG_TOP_K is unsupported"),
        ("llama-cli -p a\nllama-cli -p b", "2 commands"),
        ("FROM a\nADAPTER b.gguf", "ADAPTER is unsupported"),
        ("FROM a\nRENDERER qwen3", "RENDERER is unsupported"),
        ("FROM a\nPARAMETER tfs_z 0.9", "tfs_z, which is unsupported"),
        ('FROM a\nSYSTEM """Hi', "Line 2"),
        ('{"prompt": "Hi", "top_k": 1, "n": 2}', "n is unsupported"),
        ('{"prompt": "Hi", "top_k": 1, "lora": [{"id": 0}]}', "lora is unsupported"),
        ('{"prompt": "Hi", "top_k": 1, "top_k": 2}', "given twice"),
        ('{"prompt": "Hi", "top_k": 1,}', "is not JSON"),
        ('{"prompt": "Hi", "top_p": NaN, "top_k": 1}', "top_p is 'NaN'"),
    ],
)
def test_what_would_change_the_output_is_refused(text, message):
    with pytest.raises(DecodescopeError, match=message):
        read(text)


@pytest.mark.parametrize(
    "text",
    [
        "prompt: |\n  Explain this:\n  llama-cli -m a.gguf --temp 0",
        '{"model": "a", "prompt": "Hi", "max_tokens": 5}',
        '{"prompt": "Hi", "temperature": 1, "sampling": {}}',
        "From here to there, how far is it?",
        "What does llama-cli do?",
        "How do I use curl -d to post a form?\nName a colour.",
    ],
)
def test_run_files_and_prompts_are_not_taken_for_settings(text):
    assert not is_pasted(text)


def test_a_run_file_calls_a_sampler_that_is_lacking_unsupported(tmp_path):
    (path := tmp_path / "a.yaml").write_text("sampling: {tfs_z: 0.9}")
    with pytest.raises(DecodescopeError, match="tfs_z is unsupported"):
        read_run_file(path)


def test_a_row_has_its_own_penalties_and_stages(tmp_path):
    (path := tmp_path / "a.csv").write_text(
        "prompt;presence_penalty;frequency_penalty;top_n_sigma;dry_multiplier\nHi;0,5;1;-1;2"
    )
    own = {key.removeprefix("sampling."): v for key, v in read_prompts(path)[0].settings.items()}
    assert own == {
        "presence_penalty": 0.5,
        "frequency_penalty": 1,
        "top_n_sigma": 0,
        "dry_multiplier": 2,
    }


def test_a_rows_stages_act_on_that_row_alone(run, tmp_path):
    row = {"prompt": "Hi", "temperature": 0}
    biased = row | {"logit_bias": {"70": 100}}
    rows = [row, biased, biased | {"frequency_penalty": 100, "repeat_last_n": 2}]
    (path := tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, rows)))
    session = run(prompts=read_prompts(path), max_tokens=6, min_tokens=6, batch_size=3)
    plain, forced, penalised = (one["token_ids"] for one in decodescope.report(session)["requests"])
    assert forced == [70] * 6 != plain
    # With its bias cancelled, the token has to wait until it has left the window.
    assert [token == 70 for token in penalised] == [True, False, False] * 2


def test_an_ngram_drafter_takes_its_length_from_its_own_option():
    options = "--spec-type ngram-mod --spec-draft-n-max 9 --spec-ngram-mod-n-max 3"
    spec, notes = read_pasted(f"llama-cli -p Hi {options}").resolve()
    assert spec.speculation.max_draft_len == 3 and notes[-1].endswith("here: --draft-max.")
