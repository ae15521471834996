"""Reads a Llama-like config, and refuses whatever the graph would compute wrongly."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from untuned.errors import ModelError, UnsupportedModel

MODEL_TYPES = ("llama", "mistral", "qwen2", "qwen3")


@dataclass(frozen=True, slots=True)
class Architecture:
    layers: int
    heads: int
    kv_heads: int
    head_size: int
    norm_epsilon: float
    tied: bool
    windows: tuple[int | None, ...]
    """For each layer, how many tokens a query sees, if not all."""
    rope: dict[str, Any]

    @classmethod
    def of(cls, name: str, config: dict[str, Any]) -> "Architecture":
        def refuse(what: str) -> UnsupportedModel:
            return UnsupportedModel(f"The onnx engine cannot run '{name}': it has {what}.")

        if (kind := config.get("model_type")) not in MODEL_TYPES:
            raise refuse(f"the architecture {kind}, not one of {', '.join(MODEL_TYPES)}")
        if config.get("quantization_config"):
            raise refuse("quantized weights")
        if config.get("hidden_act", "silu") != "silu":
            raise refuse(f"the activation {config['hidden_act']}")
        # transformers 5 writes rope_parameters; earlier releases wrote the other two.
        rope = {"rope_theta": config.get("rope_theta", 10_000)}
        rope |= config.get("rope_scaling") or config.get("rope_parameters") or {}
        rope.setdefault("rope_type", rope.get("type", "default"))
        if rope["rope_type"] not in ("default", "linear", "llama3"):
            raise refuse(f"{rope['rope_type']} RoPE scaling")
        if rope.get("partial_rotary_factor", config.get("partial_rotary_factor", 1)) != 1:
            raise refuse("partial RoPE")
        try:
            layers, heads = config["num_hidden_layers"], config["num_attention_heads"]
            size = config.get("head_dim") or config["hidden_size"] // heads
        except KeyError as error:
            raise ModelError(f"The config.json of '{name}' lacks {error}. Restore it.") from error
        if size % 16:
            raise refuse(f"attention heads of size {size}, not a multiple of 16")
        return cls(
            layers,
            heads,
            config.get("num_key_value_heads") or heads,
            size,
            config.get("rms_norm_eps", 1e-6),
            config.get("tie_word_embeddings", False),
            tuple(_window(config, layer) for layer in range(layers)),
            rope,
        )

    @property
    def kv_bytes(self) -> int:
        """The memory that one token takes in the KV cache."""
        return self.layers * 2 * self.kv_heads * self.head_size * 4

    def rotations(self, tokens: int) -> dict[str, NDArray[np.float32]]:
        """RoPE's cosine and sine tables."""
        rope = self.rope
        speeds = rope["rope_theta"] ** -(np.arange(0, self.head_size, 2) / self.head_size)
        if rope["rope_type"] == "linear":
            speeds /= rope["factor"]
        elif rope["rope_type"] == "llama3":
            # Slow rotations are slowed by the factor, fast ones kept, and those between blended.
            turns = rope["original_max_position_embeddings"] * speeds / (2 * np.pi)
            low, high = rope["low_freq_factor"], rope["high_freq_factor"]
            kept = np.clip((turns - low) / (high - low), 0, 1)
            speeds *= kept + (1 - kept) / rope["factor"]
        angles = np.outer(np.arange(tokens), speeds)
        return {"cos": np.cos(angles).astype(np.float32), "sin": np.sin(angles).astype(np.float32)}


def _window(config: dict[str, Any], layer: int) -> int | None:
    window: int | None = config.get("sliding_window", 4096)
    if config["model_type"] == "mistral":
        return window
    if config["model_type"] == "llama" or not config.get("use_sliding_window"):
        return None
    if kinds := config.get("layer_types"):
        return window if kinds[layer] == "sliding_attention" else None
    return window if layer >= config.get("max_window_layers", 28) else None
