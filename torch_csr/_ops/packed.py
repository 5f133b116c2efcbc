"""A matrix as a bit mask and its values: in row-major order, as it is stored, or in tiles, as the kernels read it.

aten_csr/backend/packed.h describes the tiles. Only the bytes of the mask move between the two orders, not its bits.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from .._core.registration import Arguments, MappedCall, ops, register_autocast, register_fake, register_vmap
from .._core.rule import Rule
from .._core.torch_private import check

packed_linear, packed_to_dense = ops._packed_linear.default, ops._packed_to_dense.default

TILE_ROWS, TILE_COLS, LANES = 32, 64, 32
# A row-major mask has the dimensions [panel, 8, 4, tile, 2, 4]. The lanes take the 8 and the last 4.
_TO_TILES, _TO_ROWS = (0, 3, 1, 5, 2, 4), (0, 2, 4, 1, 5, 3)
# Packing and reordering take about this many bytes of the mask at a time, which bounds their memory.
_CHUNK = 1 << 19
_CONSTANT = "PackedLinear: the weight has no derivative. Train a SparseLinear, and pack it afterwards"


class Tiles(NamedTuple):
    mask: Tensor
    values: Tensor  # Padded to a multiple of 8.
    offsets: Tensor


def mask_bits(keep: Tensor) -> Tensor:
    """uint8 `[rows, ceil(cols / 8)]` from bool `[rows, cols]`. A byte's lowest bit is its first column."""
    (rows, cols), places = keep.shape, torch.arange(8, dtype=torch.uint8, device=keep.device)
    octets = F.pad(keep.view(torch.uint8), (0, -cols % 8)).reshape(rows, (cols + 7) // 8, 8)
    return (octets << places).sum(2, dtype=torch.uint8)


def count_bits(mask: Tensor) -> Tensor:
    """For each byte."""
    pairs = mask - (mask >> 1 & 0x55)
    nibbles = (pairs & 0x33) + (pairs >> 2 & 0x33)
    return (nibbles & 0x0F) + (nibbles >> 4)


def to_tiles(mask: Tensor, values: Tensor, *, zeros: bool = False) -> Tiles:
    """Copies. `mask` must mark as many entries as there are `values`, which `zeros` takes for zeros."""
    rows, width = mask.shape
    panels, steps = -(-rows // TILE_ROWS), -(-width * 8 // TILE_COLS)
    padded = mask.new_zeros(panels, 8, 4, steps, 2, 4)
    padded.view(panels * TILE_ROWS, steps * 8)[:rows, :width] = mask
    tiled = mask.new_empty(panels, steps, LANES, dtype=torch.int64)
    _bytes(tiled).copy_(padded.permute(_TO_TILES))
    counts = count_bits(_bytes(tiled)).sum((2, 3, 4, 5), dtype=torch.int16)
    offsets = F.pad(counts.flatten().cumsum(0), (1, 0))
    result = Tiles(tiled, values.new_zeros(-(-len(values) // 8) * 8), offsets)
    if not zeros:
        _reorder(values, padded, _TO_TILES, offsets, result.values)
    return result


def to_rows(tiles: Tiles, size: tuple[int, int], nnz: int) -> tuple[Tensor, Tensor]:
    """Copies of the mask and the values, in row-major order."""
    (panels, steps, _), tiled = tiles.mask.shape, _bytes(tiles.mask)
    mask = tiled.permute(_TO_ROWS).reshape(panels * TILE_ROWS, steps * 8)[: size[0], : (size[1] + 7) // 8]
    values = tiles.values.new_empty(nnz)
    _reorder(tiles.values, tiled, _TO_ROWS, tiles.offsets, values)
    return mask.clone(memory_format=torch.contiguous_format), values


def pack(weight: Tensor) -> Tiles:
    """The non-zeros of a dense matrix."""
    parts = weight.detach().split(max(8 * _CHUNK // max(weight.shape[1], 1), 1))
    mask = torch.cat([mask_bits(part != 0) for part in parts])
    return to_tiles(mask, torch.cat([part.masked_select(part != 0) for part in parts]))


def _bytes(tiled: Tensor) -> Tensor:
    return tiled.view(torch.uint8).unflatten(2, (8, 4, 4, 2))


def _bools(mask: Tensor) -> Tensor:
    return (mask.unsqueeze(-1) >> torch.arange(8, dtype=torch.uint8, device=mask.device) & 1).view(torch.bool)


def _reorder(values: Tensor, mask: Tensor, order: tuple[int, ...], offsets: Tensor, out: Tensor) -> None:
    """Writes the values as they would lie if `mask` were permuted. Each panel's keep their range."""
    if values.is_meta or values.numel() == 0:
        return
    panels = mask.shape[0]
    starts, step = offsets[:: (len(offsets) - 1) // panels].tolist(), max(_CHUNK * panels // mask.numel(), 1)
    for first in range(0, panels, step):
        part, span = mask[first : first + step], slice(starts[first], starts[min(first + step, panels)])
        dense = values.new_zeros(*part.shape, 8).masked_scatter_(_bools(part), values[span])
        out[span] = dense.permute(*order, 6).contiguous().masked_select(_bools(part.permute(order).contiguous()))


class PackedProduct(Rule):
    """The weight is a constant. The backward pass unpacks it, so no dense copy is kept until then."""

    operator = packed_linear
    saves = ("mask", "values", "offsets")

    @staticmethod
    def gradients(args: Arguments, needs: Arguments, grad: Tensor) -> dict[str, Tensor]:
        if needs.values:
            raise RuntimeError(_CONSTANT)
        grads = {}
        if needs.x:
            grads["x"] = grad @ packed_to_dense(args.mask, args.values, args.offsets, args.size)
        if needs.bias:
            grads["bias"] = grad.sum_to_size(args.bias.shape)
        return grads

    @staticmethod
    def tangent(args: Arguments, tangents: Arguments) -> Tensor:
        if tangents.values is not None:
            raise RuntimeError(_CONSTANT)
        x = torch.zeros_like(args.x) if tangents.x is None else tangents.x
        return packed_linear(x, args.mask, args.values, args.offsets, args.size, tangents.bias)


register_autocast(packed_linear)


@register_vmap(packed_linear)
def _packed_linear_vmap(call: MappedCall) -> tuple[Tensor, int]:
    return packed_linear(*call.args.values()) if call.mapped == {"x"} else call.in_a_loop(), 0


@register_fake(packed_linear)
def _packed_linear_fake(args: Arguments) -> Tensor:
    x, (rows, cols) = args.x, args.size
    mismatch = lambda: f"expected an input of shape [..., {cols}], but got {list(x.shape)}"
    check(x.dim() > 0, mismatch)
    check(x.shape[-1] == cols, mismatch)
    return x.new_empty((*x.shape[:-1], rows))


register_fake(packed_to_dense)(lambda args: args.values.new_empty(args.size))
