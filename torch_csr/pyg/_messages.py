"""Stand-ins for a layer, which PyG's own `forward` gets as `self`. They replace the steps that run along the edges.

So all that a layer does at its nodes stays PyG's code, and the layer itself is not changed while it runs.
"""

from typing import Any

import torch
from torch import Tensor
from torch_geometric.nn import aggr

from .._matrix import CSRMatrix
from .._ops.attention import additive_attention, attention
from .._ops.broadcast import FLOATS, Lines, wide_dtype
from .._ops.mm import mm
from ._graphs import pattern, plain, remembered

REDUCTIONS = {aggr.SumAggregation: "sum", aggr.MeanAggregation: "mean"}
# If the messages have fewer elements, it costs less to gather and scatter them than to sort a new graph.
FEW_ELEMENTS = {"cuda": 2**26, "cpu": 2**18}


def has_few_messages(edge_index: Tensor, width: int) -> bool:
    """A narrow message costs about as much as one of 32 elements."""
    limit = FEW_ELEMENTS[edge_index.device.type]
    return not torch.compiler.is_compiling() and edge_index.shape[1] * max(width, 32) < limit


class StandIn:
    add_self_loops = False  # The caller has added them.

    def __init__(self, layer: Any) -> None:
        self.layer, self.target_row = layer, int(layer.flow == "source_to_target")

    def __getattr__(self, name: str) -> Any:
        return getattr(self.layer, name)

    def shape(self, edge_index: Tensor, size: Any, *nodes: tuple[Tensor | None, Tensor | None]) -> tuple[int, int]:
        """The numbers of targets and sources, with PyG's checks. `nodes` are tensors for each row of `edge_index`."""
        sizes = self.layer._check_input(edge_index, size)
        for pair in nodes:
            for row, x in enumerate(pair):
                if x is not None:
                    self.layer._set_size(sizes, row, x)
        targets, sources = sizes[self.target_row], sizes[1 - self.target_row]
        return sources if targets is None else targets, sources


class Aggregating(StandIn):
    """For layers whose message is the source's features, times the edge's weight if it has one."""

    # APPNP propagates many times in one call, and some patterns cannot be remembered.
    sorted_edges: tuple[CSRMatrix, Tensor] | None = None

    def propagate(self, edge_index: Tensor, x: Any, size: Any = None, **weighted: Tensor | None) -> Tensor:
        layer, weights = self.layer, weighted.get("edge_weight")
        pair = (x, None) if self.target_row else (None, x)
        pair, features = (pair, x) if isinstance(x, Tensor) else (x, x[0])
        if reason := self.obstacle(features, weights, edge_index.shape[1]):
            layer.warn(reason)
            return layer.propagate(edge_index, x=x, size=size, **weighted)
        targets, _ = self.shape(edge_index, size, pair)
        reduce, nodes = REDUCTIONS[type(layer.aggr_module)], features.shape[-2]
        if has_few_messages(edge_index, features.numel() // max(nodes, 1)):
            return self.scatter(edge_index, features, weights, targets, reduce)

        shape, dtype = (targets, nodes), features.dtype
        if weights is None:
            # A sum has its derivative in C++, which the host runs faster. Half cannot hold the shares of a hub.
            has_shares = reduce == "mean" and dtype != torch.float16
            make = lambda: _unweighted(self.pattern(edge_index, shape)[0], has_shares, dtype)
            a = remembered(edge_index, ("unweighted", self.target_row, shape, has_shares, dtype), make)
            reduce = "sum" if has_shares else reduce
        else:
            (a, order), dtype = self.pattern(edge_index, shape), torch.promote_types(weights.dtype, dtype)
            a, features = a.with_values(weights.reshape(-1).index_select(0, order).to(dtype)), features.to(dtype)
        if not torch.is_autocast_enabled(device_type := features.device.type):
            return mm(a, features, reduce=reduce)
        with torch.autocast(device_type, enabled=False):  # It does not lower PyG's sums either.
            return mm(a, features, reduce=reduce)

    def pattern(self, edge_index: Tensor, shape: tuple[int, int]) -> tuple[CSRMatrix, Tensor]:
        self.sorted_edges = self.sorted_edges or pattern(edge_index, self.target_row, shape)
        return self.sorted_edges

    def scatter(self, edge_index: Tensor, x: Tensor, weights: Tensor | None, targets: int, reduce: str) -> Tensor:
        """PyG's way, but the layers share the count of each target's edges."""
        ends = plain(edge_index).long().unbind()  # On the CPU, PyTorch misreads an expanded int32 index.
        target, messages = ends[self.target_row].unsqueeze(1), self.layer._index_select(x, ends[1 - self.target_row])
        messages = messages if weights is None else weights.view(-1, 1) * messages
        sums = messages.new_zeros(*x.shape[:-2], targets, x.shape[-1])
        sums.scatter_add_(-2, target.expand_as(messages), messages)
        if reduce == "sum":
            return sums
        count = lambda: sums.new_zeros(targets, 1).scatter_add_(0, target, sums.new_ones(target.shape)).clamp_(min=1)
        return sums / remembered(edge_index, ("counts", self.target_row, targets, sums.dtype), count)

    def obstacle(self, x: Any, weights: Tensor | None, edges: int) -> str | None:
        if not isinstance(x, Tensor) or x.layout != torch.strided or x.dtype not in FLOATS:
            return "its features are not dense and of a real floating-point dtype"
        if x.dim() < 2 or self.layer.node_dim not in (-2, x.dim() - 2):
            return f"its nodes do not lie along the last dimension but one (node_dim={self.layer.node_dim})"
        if weights is not None and (weights.numel() != edges or weights.is_complex()):
            return "edge_weight is not one real number for each edge"
        return None


def _unweighted(a: CSRMatrix, has_shares: bool, dtype: torch.dtype) -> CSRMatrix:
    """Each entry is 1, or as a share one over the length of its row."""
    rows = Lines(a.crow_indices(), a.col_indices(), (a.shape[0], a.shape[1]), False)
    values = rows.expand(rows.crow.diff().to(wide_dtype(dtype)).reciprocal_()) if has_shares else a.values()
    return a.with_values(values.to(dtype))


class Normalized(Aggregating):
    normalize = False


class Attending(StandIn):
    """PyG stores heads as `[nodes, heads, ...]`."""

    def attend(self, function: Any, edge_index: Tensor, targets: int, *nodes: Tensor, **options: Any) -> Tensor:
        """`nodes` are the three dense operands of `function`. The result has the dtype that PyG's would have."""
        a, _ = pattern(edge_index, self.target_row, (targets, nodes[2].shape[0]))
        dtype = torch.promote_types(nodes[0].dtype, options.get("weight", nodes[2]).dtype)
        if not torch.is_autocast_enabled(edge_index.device.type):
            nodes = tuple(x if x.dtype == dtype else x.to(dtype) for x in nodes)
        elif edge_index.is_cuda:  # Its exp gives float32.
            dtype = torch.promote_types(dtype, torch.float32)
        p = self.layer.dropout if self.layer.training else 0.0
        result = function(a, *(x.transpose(0, 1) for x in nodes), dropout_p=p, **options)
        return result.transpose(0, 1).to(dtype).contiguous()


class DotProduct(Attending):
    def propagate(self, edge_index: Tensor, query: Tensor, key: Tensor, value: Tensor, **_: Any) -> Tensor:
        targets, _sources = self.shape(edge_index, None, (key, query) if self.target_row else (query, key))
        return self.attend(attention, edge_index, targets, query, key, value)


class Additive(Attending):
    def edge_updater(self, edge_index: Tensor, alpha: Any = None, **_: Any) -> Any:
        """Leaves the work to `propagate`, which gets this result as `alpha`: GAT's scores of nodes, or None."""
        return alpha

    def propagate(self, edge_index: Tensor, x: Any, alpha: Any, size: Any = None) -> Tensor:
        targets, _ = self.shape(edge_index, size, x)
        source, target = alpha or x
        if target is None:
            target = source.new_zeros(targets, source.shape[1])
        options = {"negative_slope": self.layer.negative_slope} | ({} if alpha else {"weight": self.layer.att[0]})
        return self.attend(additive_attention, edge_index, targets, target, source, x[0], **options)
