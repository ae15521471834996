"""Attention over a paged KV cache: FlashAttention where the GPU has it, else a portable form."""

import logging
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from untuned.engines.local.torch.pages import PAGE

Attend = Callable[[Tensor, Tensor], Tensor]
"""From queries [rows * tokens, heads, size] and a layer's pool, to values of the same shape."""
Attention = Callable[[Tensor, Tensor, int | None, float], Attend]
"""From positions [rows, tokens], page table, window and scale: work that all layers share."""


def portable(positions: Tensor, table: Tensor, window: int | None, scale: float) -> Attend:
    """Gathers the rows' pages and masks them. Runs on any device, at any precision."""
    rows, tokens = positions.shape
    ages = positions[:, :, None] - torch.arange(table.shape[1] * PAGE, device=table.device)
    hidden = (ages < 0) | (ages >= window) if window else ages < 0
    pages = table.flatten()
    mask = None

    def attend(queries: Tensor, pool: Tensor) -> Tensor:
        nonlocal mask
        gathered = pool.index_select(0, pages).view(rows, -1, *pool.shape[2:])
        keys, values = gathered.transpose(1, 2).chunk(2, dim=1)
        # The queries that share a KV head pose as more tokens, so that it is not repeated.
        grouped = queries.view(rows, tokens, keys.shape[1], -1, keys.shape[3]).transpose(1, 2)
        if mask is None:
            spread = hidden[:, None, :, None].expand(-1, -1, -1, grouped.shape[3], -1)
            mask = queries.new_zeros(spread.shape).masked_fill_(spread, -torch.inf).flatten(2, 3)
        mixed = scaled_dot_product_attention(grouped.flatten(2, 3), keys, values, mask, scale=scale)
        return mixed.unflatten(2, (tokens, -1)).transpose(1, 2).reshape(queries.shape)

    return attend


def flash(positions: Tensor, table: Tensor, window: int | None, scale: float) -> Attend:
    """Reads the pages in place, and only as far as each row goes."""
    from torch.nn.attention.varlen import varlen_attn

    rows, tokens = positions.shape
    longest = table.shape[1] * PAGE
    bounds = torch.arange(rows + 1, dtype=torch.int32, device=table.device)
    shapes = (bounds * tokens, bounds * longest, tokens, longest)
    lengths = (positions[:, -1] + 1).int()
    pages = table.int().contiguous()
    # One token needs no causal bound, and only without it is a long row split over the GPU.
    reach = (-1, -1) if tokens == 1 else (-1, 0)
    if window and window < longest:
        reach = (window - 1, 0)

    def attend(queries: Tensor, pool: Tensor) -> Tensor:
        return varlen_attn(
            queries,
            *pool.chunk(2, dim=2),
            *shapes,
            scale=scale,
            window_size=reach,
            enable_gqa=True,
            seqused_k=lengths,
            block_table=pages,
        )

    return attend


def best_attention(page: Tensor, heads: int) -> Attention:
    """`flash` if it works for a pool like `page` and agrees with `portable`."""
    if not _has_flash(page):
        return portable
    try:
        _compare_flash(page, heads)
    except Exception as error:  # Builds of torch differ in what they offer, and in how they refuse.
        reason = str(error).strip().partition("\n")[0]
        logging.getLogger("untuned").warning(
            f"Paged FlashAttention does not work here ({reason}). Using a slower attention."
        )
        return portable
    return flash


def _has_flash(page: Tensor) -> bool:
    is_nvidia_half = page.is_cuda and not torch.version.hip and page.itemsize == 2
    return bool(is_nvidia_half and torch.cuda.get_device_capability(page.device) >= (8, 0))


def _compare_flash(page: Tensor, heads: int) -> None:
    draw = torch.Generator().manual_seed(0)
    *_, kv_heads, size = page.shape
    pool = torch.randn(5, PAGE, kv_heads, size, generator=draw).to(page)
    table = torch.tensor([[3, 1, 4], [2, 0, 0], [3, 1, 0]], device=page.device)
    for listed in ([[600]], [[600], [0], [256]], [[*range(20)]], [[*range(500, 520)]]):
        positions = torch.tensor(listed, device=page.device)
        projected = torch.randn(positions.numel(), heads + kv_heads, size, generator=draw)
        queries = projected.to(page)[:, :heads]
        for window in (None, 5):
            step = (positions, table[: len(listed)], window, size**-0.5)
            found, wanted = flash(*step)(queries, pool), portable(*step)(queries, pool)
            torch.testing.assert_close(found, wanted, atol=0.03, rtol=0.03)
