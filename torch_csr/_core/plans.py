"""Plans: tensors that follow from a pattern's indices alone, and make repeated operations on it faster.

The private `_NAME_prepared` operators take them as one list, `Tensor?[] plans`. It has a slot for each field of each
kind in `KINDS`, and None where a plan is absent. aten_csr/ops/product_node.cpp reads the first five slots.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, TypeAlias

import torch
from torch import Tensor

from . import row_order
from .registration import ops

# Empty if there is no plan at all.
Slots: TypeAlias = Sequence[Tensor | None]


class Transpose(NamedTuple):
    """The indices of the transposed matrix, and for each of its entries the position in the original."""

    crow: Tensor
    col: Tensor
    order: Tensor

    @staticmethod
    def build(crow: Tensor, col: Tensor, size: tuple[int, int]) -> "Transpose":
        crow, col, order = ops.transpose.default(crow, col, size)
        # Every backward pass reads the order, so it is kept narrow.
        if not torch.compiler.is_compiling() and order.shape[-1] < 2**31:
            order = order.int()
        return Transpose(crow, col, order)

    def rebuilt(self, crow: Tensor, col: Tensor, size: tuple[int, int]) -> "Transpose":
        """The plan of other indices, in tensors of the same shapes."""
        return Transpose.build(crow, col, size)


class RowOrder(NamedTuple):
    """Orders in which neighbouring rows share columns. A field is None where it would not help."""

    schedule: Tensor | None = None
    transpose_schedule: Tensor | None = None
    # For the attention kernels: the order itself, and the indices with their rows in that order.
    rows: Tensor | None = None
    crow: Tensor | None = None
    col: Tensor | None = None

    @staticmethod
    def build(crow: Tensor, col: Tensor, transpose: Transpose, like: "RowOrder | None" = None) -> "RowOrder":
        """It syncs. Given `like`, the result has the same fields with the same shapes, helpful or not."""
        sides = (crow, col), (transpose.crow, transpose.col)
        is_symmetric = all(map(torch.equal, *sides))
        with torch.autocast(col.device.type, enabled=False):
            of_rows, of_columns = row_order.embed(*sides)
            order = row_order.bisect(of_rows)
            orders = order, order if is_symmetric else row_order.bisect(of_columns)
        schedules: list[Tensor | None] = []
        for side, each, old in zip(sides, orders, like or RowOrder()):
            if schedules and is_symmetric and like is None:
                schedules.append(None if schedules[0] is None else schedules[0].clone())
            else:
                wanted = row_order.helps(*side, each) if like is None else old is not None
                schedules.append(row_order.schedule(side[0], each, old) if wanted else None)
        if schedules[0] is None or not col.is_cuda:
            return RowOrder(*schedules)
        return RowOrder(schedules[0], schedules[1], order.int(), *row_order.take_rows(crow, col, order))

    def rebuilt(self, crow: Tensor, col: Tensor, size: tuple[int, int]) -> "RowOrder":
        return RowOrder.build(crow, col, Transpose.build(crow, col, size), self)


Plan: TypeAlias = Transpose | RowOrder
KINDS = (Transpose, RowOrder)


def to_slots(plans: Mapping[type[Plan], Plan]) -> Slots:
    return [tensor for kind in KINDS for tensor in plans.get(kind, [None] * len(kind._fields))] if plans else ()


def transpose_in(slots: Slots) -> Sequence[Tensor]:
    """The fields of the Transpose plan, or nothing."""
    return slots[:3] if slots and slots[0] is not None else ()  # type: ignore[return-value]


def schedule_in(slots: Slots, *, transposed: bool = False) -> Tensor | None:
    """The schedule for the rows of the pattern, or for those of its transpose."""
    return slots[3 + transposed] if len(slots) > 3 else None


def reordered_in(slots: Slots) -> Slots:
    """The last three fields of the RowOrder plan, or nothing."""
    return slots[5:8]
