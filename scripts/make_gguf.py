"""Write a SmolLM2 checkpoint of any size as a Q8_0 GGUF file, for the tests and benchmarks.

Other models need llama.cpp's own converter, which knows their tokenizers.
"""

import argparse
import sys
from pathlib import Path

import gguf
import ml_dtypes  # noqa: F401  Lets numpy read bfloat16.
import numpy as np
from safetensors import safe_open

from untuned.errors import UnsupportedModel, UntunedError
from untuned.hub import SAFETENSORS_FILES, Checkpoint, read_json
from untuned.paths import replacing

Q8_0 = gguf.GGMLQuantizationType.Q8_0


def convert(model: str, out: Path, add_bos: bool) -> None:
    checkpoint = Checkpoint.open(model)
    config = checkpoint.config
    if (config.get("model_type"), config.get("vocab_size")) != ("llama", 49152):
        raise UnsupportedModel(f"'{model}' is not a SmolLM2. Use llama.cpp's converter.")
    with replacing(out) as scratch:
        writer = gguf.GGUFWriter(scratch, "llama")
        writer.add_name(Path(model).name)
        add_shape(writer, config)
        add_tokenizer(writer, checkpoint, add_bos)
        add_weights(writer, checkpoint)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()


def add_shape(writer: gguf.GGUFWriter, config: dict) -> None:
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_Q8_0)
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    writer.add_vocab_size(config["vocab_size"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_rope_dimension_count(config["hidden_size"] // config["num_attention_heads"])
    writer.add_rope_freq_base(config.get("rope_parameters", config)["rope_theta"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])


def add_tokenizer(writer: gguf.GGUFWriter, checkpoint: Checkpoint, add_bos: bool) -> None:
    tokenizer = read_json(checkpoint.folder / "tokenizer.json")
    vocabulary, merges = tokenizer["model"]["vocab"], tokenizer["model"]["merges"]
    tokens = sorted(vocabulary, key=vocabulary.get)
    special = {token["content"] for token in tokenizer["added_tokens"] if token["special"]}
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokens)
    writer.add_token_types(
        [gguf.TokenType.CONTROL if token in special else gguf.TokenType.NORMAL for token in tokens]
    )
    writer.add_token_merges([pair if isinstance(pair, str) else " ".join(pair) for pair in merges])
    writer.add_bos_token_id(checkpoint.config["bos_token_id"])
    writer.add_eos_token_id(checkpoint.config["eos_token_id"])
    writer.add_add_bos_token(add_bos)
    if template := read_json(checkpoint.folder / "tokenizer_config.json").get("chat_template"):
        writer.add_chat_template(template)


def add_weights(writer: gguf.GGUFWriter, checkpoint: Checkpoint) -> None:
    config = checkpoint.config
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    rotated = {"q_proj": config["num_attention_heads"], "k_proj": config["num_key_value_heads"]}
    for path in sorted(checkpoint.fetch(SAFETENSORS_FILES).glob("model*.safetensors")):
        with safe_open(path, "numpy") as file:
            for name in file.keys():  # noqa: SIM118  It is not a dict.
                weight = file.get_tensor(name).astype(np.float32)
                if heads := rotated.get(name.split(".")[-2]):
                    # transformers rotates the two halves of a head; llama.cpp, adjacent pairs.
                    halves = weight.reshape(heads, 2, -1, weight.shape[1])
                    weight = halves.swapaxes(1, 2).reshape(weight.shape)
                known_as = names.get_name(name, try_suffixes=(".weight",))
                if weight.ndim == 1:
                    writer.add_tensor(known_as, weight)
                else:
                    writer.add_tensor(known_as, gguf.quantize(weight, Q8_0), raw_dtype=Q8_0)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="hub name or folder")
    parser.add_argument("out", type=Path, help="the file to write")
    parser.add_argument("--add-bos", action="store_true", help="ask for a BOS, as Llama does")
    arguments = parser.parse_args()
    try:
        convert(arguments.model, arguments.out, arguments.add_bos)
    except UntunedError as error:
        sys.exit(f"Error: {error}")
