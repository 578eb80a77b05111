"""Writes Llama models as GGUF files, and has llama.cpp quantise and run them."""

import json
import os
from pathlib import Path

import gguf
import llama_cpp
import transformers

import tiny


def save_gguf(path, model, amend=lambda writer: None, tokenizer=None, splitting="gpt-2", **options):
    """`options` are GGUFWriter's, such as `split_max_tensors`."""
    config, tokenizer = model.config, tokenizer or tiny.make_tokenizer()
    writer = gguf.GGUFWriter(path, "llama", **options)
    writer.add_name("tiny")
    writer.add_vocab_size(config.vocab_size)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_dimension_count(config.head_dim)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    add_tokenizer(writer, tokenizer, splitting)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, weight in model.named_parameters():
        if "q_proj" in name or "k_proj" in name:
            # llama.cpp interleaves the two halves of each rotary head.
            halves = weight.reshape(-1, 2, config.head_dim // 2, config.hidden_size)
            weight = halves.swapaxes(1, 2).reshape(weight.shape)
        writer.add_tensor(names.get_name(name, try_suffixes=[".weight"]), weight.detach().numpy())
    amend(writer)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return str(path)


def add_tokenizer(writer, tokenizer, splitting):
    ids, merges = (
        range(len(tokenizer)),
        json.loads(tokenizer.backend_tokenizer.to_str())["model"]["merges"],
    )
    special = set(tokenizer.added_tokens_decoder)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(splitting)
    writer.add_token_list(tokenizer.convert_ids_to_tokens(ids))
    writer.add_token_types([3 if token in special else 1 for token in ids])
    writer.add_token_merges(list(map(" ".join, merges)))
    writer.add_bos_token_id(tokenizer.bos_token_id)
    writer.add_eos_token_id(tokenizer.eos_token_id)
    writer.add_chat_template(tokenizer.chat_template)


def quantised(source, kind):
    target = Path(source).with_name(f"{Path(source).stem}-{kind}.gguf")
    options = llama_cpp.llama_model_quantize_default_params()
    options.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{kind}")
    assert target.exists() or not llama_cpp.llama_model_quantize(
        os.fsencode(source), bytes(target), options
    )
    return str(target)


def own_greedy(path, text, count):
    """The prompt's ids and the tokens after it, by llama-cpp-python's own high-level calls."""
    model = llama_cpp.Llama(path, n_ctx=256, flash_attn=True, verbose=False)
    prompt, tokens = model.tokenize(text.encode(), add_bos=False, special=True), []
    for token in model.generate(prompt, temp=0, repeat_penalty=1):
        tokens.append(token)
        if token == model.token_eos() or len(tokens) == count:
            return prompt, tokens


def save_smollm(folder, size="135M"):
    """The real model, in float32."""
    name = f"HuggingFaceTB/SmolLM2-{size}-Instruct"
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype="float32")
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    return save_gguf(folder / f"{size}.gguf", model, tokenizer=tokenizer, splitting="smollm")
