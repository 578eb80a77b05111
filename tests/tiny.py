"""A tiny random model with a byte-level tokenizer, so that any text can be spelled."""

import json

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

SPECIALS = ["<s>", "</s>", "<|user|>", "<|assistant|>"]
BOS, EOS = 0, 1
MERGES = [("o", "k"), ("c", "a"), ("ca", "t"), ("Ġ", "Ġ"), ("{", '"'), ('"', ":"), ("â", "Ĥ")]
CONTEXT = 4096
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}<|user|>{{ m.content }}{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>{% endif %}"
)
AGENT_TEMPLATE = (
    "{% for tool in tools or [] %}[{{ tool.function | tojson }}]{% endfor %}"
    "{% for m in messages %}<|{{ m.role }}|>{{ m.content }}"
    "{% for call in m.tool_calls %}{{ call.function | tojson }}{% endfor %}{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>"
    "{% if enable_thinking is false %}<think></think>{% endif %}{% endif %}"
)


def make_tokenizer(more_specials=(), template=TEMPLATE):
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    pieces = [*SPECIALS, *alphabet, *map("".join, MERGES), *more_specials]
    core = Tokenizer(models.BPE({piece: i for i, piece in enumerate(pieces)}, MERGES))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    core.decoder = decoders.ByteLevel()
    core.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", BOS)])
    core.add_special_tokens([*SPECIALS, *more_specials])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, bos_token="<s>", eos_token="</s>", chat_template=template
    )


def shape():
    return {
        "vocab_size": len(make_tokenizer()),
        "hidden_size": 32,
        "intermediate_size": 64,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "max_position_embeddings": CONTEXT,
        # Large weights make the distribution uneven and the context matter.
        "initializer_range": 0.3,
        "bos_token_id": BOS,
        "eos_token_id": EOS,
        "pad_token_id": None,
        "tie_word_embeddings": False,
    }


def make_model(config_class=transformers.LlamaConfig, **changes):
    torch.manual_seed(0)
    return transformers.AutoModelForCausalLM.from_config(config_class(**shape() | changes)).eval()


def make_chain(successors, size=None, config_class=transformers.LlamaConfig, **changes):
    """Follows each token with its successor, whatever came before, and the rest with EOS."""
    size = size or len(make_tokenizer())
    model = make_model(config_class, vocab_size=size, hidden_size=288, **changes)
    with torch.no_grad():
        for name, weight in model.named_parameters():
            if "o_proj" in name or "down_proj" in name or "out_proj" in name:
                weight.zero_()
        model.get_input_embeddings().weight.copy_(torch.eye(size, 288))
        model.lm_head.weight.zero_()
        for token in range(size):
            model.lm_head.weight[successors.get(token, EOS), token] = 0.5
    return model


def ids(text):
    return make_tokenizer().encode(text, add_special_tokens=False)


def save(folder, model=None, tokenizer=None):
    (model or make_model()).save_pretrained(folder)
    (tokenizer or make_tokenizer()).save_pretrained(folder)
    return str(folder)


def greedy(model, prompt_ids, count, **options):
    """What transformers' own loop generates."""
    ids = torch.tensor([prompt_ids], device=model.device)
    output = model.generate(
        ids, attention_mask=torch.ones_like(ids), do_sample=False, max_new_tokens=count, **options
    )
    return output[0, len(prompt_ids) :].tolist()


def save_with_code(folder, mark):
    """A model with Python code of its own, which makes the file `mark` when it runs."""
    save(folder)
    (folder / "own.py").write_text(
        f"import transformers\nopen({str(mark)!r}, 'w').close()\n"
        "class Config(transformers.LlamaConfig):\n    model_type = 'own'\n"
        "class Model(transformers.LlamaForCausalLM):\n    config_class = Config\n"
    )
    config = json.loads((folder / "config.json").read_text())
    classes = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}
    (folder / "config.json").write_text(
        json.dumps(config | {"model_type": "own", "auto_map": classes})
    )
    return str(folder)


def save_choosing(folder, probabilities):
    """After S, and after each of W, X, Y and Z, comes one of those four with these chances."""
    start, *letters = ids("SWXYZ")
    model = make_chain({ids("P")[0]: start})
    weights = model.lm_head.weight.data
    weights[:, ids("P")[0]] *= 10
    for column in (start, *letters):
        weights[:, column] = -5
        weights[letters, column] = torch.tensor(probabilities).log().clamp_min(-80) / 288**0.5
    return save(folder, model)
