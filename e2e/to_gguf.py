"""Fetch a SmolLM2 model and write it as a Q8_0 GGUF for llama.cpp, without PyTorch.

Usage: to_gguf.py REPOSITORY DIRECTORY. It writes to DIRECTORY model.gguf and the tokenizer's files.
"""

import json
import sys
from pathlib import Path

import gguf
import numpy as np
from huggingface_hub import hf_hub_download

QUANTIZATION_TYPE = gguf.GGMLQuantizationType.Q8_0
HEADER_LENGTH_BYTES = 8
BOS_TOKEN_ID = 1
EOS_TOKEN_ID = 2


def add_hyperparameters(writer, config):
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])


def add_tokenizer(writer, tokenizer, template):
    vocabulary = tokenizer["model"]["vocab"]
    merges = tokenizer["model"]["merges"]
    special_ids = {token["id"] for token in tokenizer["added_tokens"]}
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(sorted(vocabulary, key=vocabulary.get))
    writer.add_token_types(
        [
            gguf.TokenType.CONTROL if token_id in special_ids else gguf.TokenType.NORMAL
            for token_id in range(len(vocabulary))
        ]
    )
    writer.add_token_merges([merge if isinstance(merge, str) else " ".join(merge) for merge in merges])
    writer.add_bos_token_id(BOS_TOKEN_ID)
    writer.add_eos_token_id(EOS_TOKEN_ID)
    writer.add_add_bos_token(False)
    writer.add_chat_template(template)


def read_tensors(path):
    """Yield the bfloat16 tensors of a safetensors file, widened to float32, since NumPy has no bfloat16."""
    raw = np.memmap(path, mode="r")
    data_start = HEADER_LENGTH_BYTES + int(raw[:HEADER_LENGTH_BYTES].view("<u8")[0])
    for name, entry in json.loads(bytes(raw[HEADER_LENGTH_BYTES:data_start])).items():
        if name != "__metadata__":
            start, end = entry["data_offsets"]
            high_bits = np.asarray(raw[data_start + start : data_start + end]).view("<u2")
            yield name, (high_bits.astype("<u4") << 16).view("<f4").reshape(entry["shape"])


def add_tensors(writer, path, config):
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    rotary_head_counts = {"q_proj": config["num_attention_heads"], "k_proj": config["num_key_value_heads"]}
    for name, values in read_tensors(path):
        # llama.cpp rotates neighbouring rows of a head, where Hugging Face pairs its two halves.
        if head_count := rotary_head_counts.get(name.split(".")[-2]):
            values = values.reshape(head_count, 2, -1, values.shape[1]).swapaxes(1, 2).reshape(values.shape)
        name = names.get_name(name, try_suffixes=(".weight",))
        if values.ndim == 2:
            writer.add_tensor(name, gguf.quantize(values, QUANTIZATION_TYPE), raw_dtype=QUANTIZATION_TYPE)
        else:
            writer.add_tensor(name, values)


def convert_model(repository, output_directory):
    def download_file(name):
        return Path(hf_hub_download(repository, name, local_dir=output_directory))

    config, tokenizer, tokenizer_config = (
        json.loads(download_file(f"{name}.json").read_bytes()) for name in ("config", "tokenizer", "tokenizer_config")
    )
    weights_path = download_file("model.safetensors")
    partial_path = output_directory / "model.partial"
    writer = gguf.GGUFWriter(partial_path, "llama")
    add_hyperparameters(writer, config)
    add_tokenizer(writer, tokenizer, tokenizer_config["chat_template"])
    add_tensors(writer, weights_path, config)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    partial_path.replace(output_directory / "model.gguf")
    weights_path.unlink()


if __name__ == "__main__":
    convert_model(sys.argv[1], Path(sys.argv[2]))
