"""A Llama-like decoder in few kernels, with no step that waits for the host."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import groupby
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import embedding, linear, rms_norm, silu

from untuned.engines.local.torch.attention import Attend, best_attention
from untuned.engines.local.torch.pages import PAGE

_ARCHITECTURES = ("llama", "mistral", "qwen2", "qwen3")
# "dynamic" changes only past the model's stated context, which is never exceeded.
_FIXED_ROPES = ("default", "linear", "dynamic", "yarn", "llama3")


def is_llama_like(config: Any) -> bool:
    """Whether `Llama` computes just what transformers would for this config."""
    return (
        config.model_type in _ARCHITECTURES
        and config.hidden_act == "silu"
        and config.rope_parameters.get("rope_type") in _FIXED_ROPES
        and config.rope_parameters.get("partial_rotary_factor", 1) == 1
        and not getattr(config, "is_heterogeneous", False)
        and not getattr(config, "quantization_config", None)
    )


@dataclass(frozen=True, slots=True)
class Projection:
    """Linear layers that read the same input, fused into one."""

    weight: Tensor
    bias: Tensor | None

    @classmethod
    def of(cls, place: Callable[[Tensor], Tensor], *parts: Any) -> "Projection":
        def fused(name: str) -> Tensor:
            tensors = [place(getattr(part, name)) for part in parts]
            return torch.cat(tensors) if len(parts) > 1 else tensors[0]

        return cls(fused("weight"), None if parts[0].bias is None else fused("bias"))

    def __call__(self, inputs: Tensor) -> Tensor:
        return linear(inputs, self.weight, self.bias)

    def add_to(self, residual: Tensor, inputs: Tensor) -> None:
        residual.addmm_(inputs, self.weight.T)
        if self.bias is not None:
            residual += self.bias


class Layer:
    """One decoder layer's weights, on one device."""

    def __init__(self, source: Any, config: Any, device: torch.device, dtype: torch.dtype) -> None:
        def place(weight: Tensor) -> Tensor:
            return weight.detach().to(device, dtype)

        attention, mlp = source.self_attn, source.mlp
        self.device = device
        self.heads, self.size = config.num_attention_heads, attention.head_dim
        self.epsilon = config.rms_norm_eps
        shared_window = config.sliding_window if config.model_type == "mistral" else None
        self.window: int | None = getattr(attention, "sliding_window", shared_window)
        self.attention_norm = place(source.input_layernorm.weight)
        self.qkv = Projection.of(place, attention.q_proj, attention.k_proj, attention.v_proj)
        self.out = Projection.of(place, attention.o_proj)
        self.mlp_norm = place(source.post_attention_layernorm.weight)
        self.gate_up = Projection.of(place, mlp.gate_proj, mlp.up_proj)
        self.down = Projection.of(place, mlp.down_proj)
        self.qk_norm = None
        if hasattr(attention, "q_norm"):
            of_queries = attention.q_norm.weight.expand(self.heads, -1)
            of_keys = attention.k_norm.weight.expand(config.num_key_value_heads, -1)
            self.qk_norm = place(torch.cat([of_queries, of_keys]))

    def add_attention(
        self, residual: Tensor, turn: Tensor, slots: Tensor, pool: Tensor, attend: Attend
    ) -> None:
        qkv = self.qkv(self._norm(residual, self.attention_norm)).unflatten(1, (-1, self.size))
        if self.qk_norm is not None:
            qk = qkv[:, : len(self.qk_norm)]
            torch.mul(self._norm(qk, None), self.qk_norm, out=qk)
        first, second = qkv.unflatten(2, (2, -1)).split(1, dim=2)
        qkv = torch.addcmul(first * turn[0], second, turn[1]).flatten(2)
        pool.flatten(0, 1)[slots] = qkv[:, self.heads :]
        self.out.add_to(residual, attend(qkv[:, : self.heads], pool).flatten(1))

    def add_mlp(self, residual: Tensor) -> None:
        gate, up = self.gate_up(self._norm(residual, self.mlp_norm)).chunk(2, dim=1)
        self.down.add_to(residual, silu(gate).mul_(up))

    def _norm(self, hidden: Tensor, weight: Tensor | None) -> Tensor:
        return rms_norm(hidden, hidden.shape[-1:], weight, self.epsilon)


class Llama:
    """A transformers model's weights, with layer `i` on `device_map[i]`. Empties that model."""

    def __init__(self, model: Any, device_map: Sequence[torch.device], dtype: torch.dtype) -> None:
        config, body, first, last = model.config, model.model, device_map[0], device_map[-1]
        self.dtype = dtype
        # Each layer is let go once it is fused, so that the weights are never held twice.
        self.layers = [Layer(body.layers.pop(0), config, device, dtype) for device in device_map]
        self.embedding = body.embed_tokens.weight.detach().to(first, dtype)
        is_tied = model.lm_head.weight is body.embed_tokens.weight
        self.head = (self.embedding if is_tied else model.lm_head.weight.detach()).to(last, dtype)
        self._norm = body.norm.weight.detach().to(last, dtype)
        self._epsilon = config.rms_norm_eps

        heads, kv_heads = config.num_attention_heads, config.num_key_value_heads
        self._page_shape = (1, PAGE, 2 * kv_heads, self.layers[0].size)
        # Values turn by an angle of zero, so that queries, keys and values stay one tensor.
        rates = body.rotary_emb.inv_freq.float().repeat(heads + 2 * kv_heads, 1)
        rates[-kv_heads:] = 0
        self._rates = {device: rates.to(device) for device in dict.fromkeys(device_map)}
        # YaRN scales both queries and keys, which is the same as scaling their product.
        self._scale = self.layers[0].size ** -0.5 * body.rotary_emb.attention_scaling**2
        self.attention = {
            device: best_attention(self._page(device), heads) for device in self._rates
        }

    def new_pools(self) -> list[Tensor]:
        """A KV pool of one page for each layer."""
        return [self._page(layer.device) for layer in self.layers]

    def hidden(self, batch: Tensor, tokens: int, pools: Sequence[Tensor]) -> Tensor:
        """Run a batch, writing its KV. Each row is `tokens` ids, their positions, then pages."""
        residual = embedding(batch[:, :tokens].flatten(), self.embedding)
        pairs = zip(self.layers, pools, strict=True)
        for device, shard in groupby(pairs, lambda pair: pair[0].device):
            residual, batch = residual.to(device), batch.to(device)
            turn, slots, attend_within = self._prepare(batch, tokens, device)
            for layer, pool in shard:
                layer.add_attention(residual, turn, slots, pool, attend_within(layer.window))
                layer.add_mlp(residual)
        return residual

    def logits(self, hidden: Tensor) -> Tensor:
        return linear(rms_norm(hidden, hidden.shape[-1:], self._norm, self._epsilon), self.head)

    def _prepare(
        self, batch: Tensor, tokens: int, device: torch.device
    ) -> tuple[Tensor, Tensor, Callable[[int | None], Attend]]:
        """What a device's layers share: rotation matrices, where KV goes, and attention."""
        positions, table = batch[:, tokens : 2 * tokens], batch[:, 2 * tokens :]
        slots = table.gather(1, positions // PAGE) * PAGE + positions % PAGE
        angles = positions.reshape(-1, 1, 1) * self._rates[device]
        cos, sin = angles.cos(), angles.sin()
        turn = torch.stack([torch.stack([cos, sin], dim=2), torch.stack([-sin, cos], dim=2)])

        @cache
        def attend_within(window: int | None) -> Attend:
            return self.attention[device](positions, table, window, self._scale)

        return turn.to(self.dtype), slots.flatten(), attend_within

    def _page(self, device: torch.device) -> Tensor:
        return torch.zeros(self._page_shape, device=device, dtype=self.dtype)
