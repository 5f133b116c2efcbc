"""The stored positions of a matrix, and the owner of the plans that are made from them."""

import torch
from torch import Tensor

from .entries import columns_rise
from .plans import Plan, RowOrder, Slots, Transpose, to_slots, transpose_in
from .row_order import could_help
from .torch_private import (
    current_stream_handle,
    dispatch_mode_active,
    hidden_from_checkpointing,
    is_exporting,
    transforms_active,
)


def holds_data(tensor: Tensor) -> bool:
    """Whether calls on `tensor` give ordinary tensors, and are not traced or transformed."""
    return not (
        torch.compiler.is_compiling()
        or transforms_active()
        or dispatch_mode_active()
        or torch.jit.is_tracing()
        or tensor.is_meta
    )


def may_cache(tensor: Tensor) -> bool:
    """Whether a tensor computed now, beside `tensor`, can be kept for later calls."""
    return holds_data(tensor) and not (
        torch.is_inference_mode_enabled() or (tensor.is_cuda and torch.cuda.is_current_stream_capturing())
    )


class Pattern:
    """One CSR pattern and its plans, which are never copied or stored."""

    _transposed: "Pattern | None"
    has_row_order: bool
    _is_optimized: bool  # A row order has been looked for.

    def __init__(self, crow: Tensor, col: Tensor, size: tuple[int, int]) -> None:
        self.crow, self.col, self.size = crow, col, size
        self._drop_plans()
        # The stamp at which the columns were found sorted and distinct, or were found not to be.
        self._order_stamp: tuple[int, ...] = ()
        self._is_canonical = False

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        return Pattern, (self.crow, self.col, self.size)

    def plans(self, along_columns: bool = True) -> Slots:
        """The plans, ready for the current stream. Work `along_columns` builds Transpose, if it can be kept."""
        if not (along_columns or self.has_row_order):
            return ()
        # An exported or traced program would store the plans as constants.
        if torch.compiler.is_compiling():
            return () if is_exporting() else self._slots
        if torch.jit.is_tracing():
            return ()
        self._ready_plans()
        if along_columns and Transpose not in self._plans and may_cache(self.col):
            with hidden_from_checkpointing():
                plan = Transpose.build(self.crow, self.col, self.size)
            self._transposed = Pattern(plan.crow, plan.col, (self.size[1], self.size[0]))
            if self._is_canonical and self._order_stamp == self._current_stamp():
                self._transposed.mark_canonical()
            self._keep_plans({**self._plans, Transpose: plan})
        return self._slots

    def optimize(self) -> None:
        """Builds the RowOrder plan, once, and keeps it if it helps."""
        transpose = transpose_in(self.plans())
        if self._is_optimized or not (transpose and may_cache(self.col) and could_help(self.col, self.size)):
            return
        with hidden_from_checkpointing():
            plan = RowOrder.build(self.crow, self.col, Transpose(*transpose))
        self._is_optimized = True
        if plan.schedule is not None or plan.transpose_schedule is not None:
            self._keep_row_order(plan)

    def transposed(self) -> "tuple[Pattern, Tensor]":
        """The transpose's pattern, which has plans of its own, and the order of its entries."""
        planned = transpose_in(self.plans())
        crow, col, order = planned or Transpose.build(self.crow, self.col, self.size)
        kept = self._transposed if planned else None
        return kept or Pattern(crow, col, (self.size[1], self.size[0])), order

    def is_known_canonical(self, *, may_sync: bool = False) -> bool:
        """Whether the columns are sorted and distinct. False if finding out would take a sync that is not allowed."""
        if torch.compiler.is_compiling():
            return self._is_canonical and not is_exporting()
        if not holds_data(self.col):
            return False
        if self._order_stamp != (stamp := self._current_stamp()):
            self._is_canonical = False
            if self.col.is_cpu or may_sync:
                with hidden_from_checkpointing():
                    self._is_canonical, self._order_stamp = columns_rise(self.crow, self.col), stamp
        return self._is_canonical

    def mark_canonical(self) -> None:
        if holds_data(self.col):
            self._is_canonical, self._order_stamp = True, self._current_stamp()

    def refresh(self) -> None:
        """After a write to the indices, rewrites the plans in place: compiled code and CUDA graphs hold them."""
        stamp = self._current_stamp()
        self._is_canonical &= self._order_stamp == stamp
        if self._stamp[:1] != stamp[:1]:  # Other memory, perhaps on another device.
            self._drop_plans()
        elif self._stamp != stamp:
            if self._ordered_streams:
                self._wait_for_plans()
            for plan in self._plans.values():
                for kept, new in zip(plan, plan.rebuilt(self.crow, self.col, self.size)):
                    if kept is not None and new is not None:
                        kept.copy_(new)
            self._keep_plans(self._plans)
            if isinstance(row_order := self._plans.get(RowOrder), RowOrder):
                self._keep_row_order(row_order)

    def _ready_plans(self) -> None:
        if self._plans and self._stamp != self._current_stamp():
            self._drop_plans()
        if self._ordered_streams and current_stream_handle(self.col) not in self._ordered_streams:
            self._wait_for_plans()

    def _drop_plans(self) -> None:
        self._plans: dict[type[Plan], Plan] = {}
        self._slots: Slots = ()
        self._transposed = None
        self._is_optimized = self.has_row_order = False
        self._stamp: tuple[int, ...] = ()
        # The CUDA streams whose further work runs after the plans were written.
        self._ordered_streams: tuple[int, ...] = ()

    def _keep_plans(self, plans: dict[type[Plan], Plan]) -> None:
        if self.col.is_cuda:
            self._written = torch.cuda.current_stream(self.col.device).record_event()
            self._ordered_streams = (current_stream_handle(self.col),)
        self._stamp, self._slots, self._plans = self._current_stamp(), to_slots(plans), plans

    def _keep_row_order(self, plan: RowOrder) -> None:
        """The transpose gets the same schedules, the other way round."""
        for pattern, own in ((self, plan), (self._transposed, RowOrder(plan.transpose_schedule, plan.schedule))):
            if pattern is not None:
                pattern._ready_plans()
                # What a pattern already has stays, since a CUDA graph may hold its address.
                pairs = zip(pattern._plans.get(RowOrder, own), own)
                merged = RowOrder(*(new if kept is None else kept for kept, new in pairs))
                pattern._keep_plans({**pattern._plans, RowOrder: merged})
                pattern.has_row_order = True

    def _wait_for_plans(self) -> None:
        # A capture cannot wait for work outside it, and torch.cuda.graph synchronizes before it begins.
        if torch.cuda.is_current_stream_capturing():
            return
        stream = torch.cuda.current_stream(self.col.device)
        stream.wait_event(self._written)
        with hidden_from_checkpointing():
            for tensor in self._slots:
                if tensor is not None:
                    tensor.record_stream(stream)
        self._ordered_streams += (stream.cuda_stream,)

    def _current_stamp(self) -> tuple[int, ...]:
        """Changes when the indices do. They are meant to stay, but checkpoint loaders and DDP write into buffers."""
        crow, col = self.crow, self.col
        if crow.is_inference() or col.is_inference():
            return (col.data_ptr(),)
        return col.data_ptr(), crow._version, col._version
