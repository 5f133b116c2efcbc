"""A subclass of each covered layer. Its `forward` decides whether we cover the call, and prepares the edges."""

import warnings
from typing import Any

import torch
import torch_geometric
from torch import Tensor
from torch_geometric import EdgeIndex
from torch_geometric import nn as pyg

from .. import _native
from .._core.torch_private import has_hooks, is_exporting
from ._graphs import normalized, with_loops
from ._messages import (
    FEW_ELEMENTS,
    REDUCTIONS,
    Additive,
    Aggregating,
    DotProduct,
    Normalized,
    StandIn,
    has_few_messages,
)

# The releases whose layers the tests have been compared with.
VERSIONS = ("2.6.", "2.7.", "2.8.")
_STEPS = ("propagate", "message", "aggregate", "message_and_aggregate", "edge_update")
_HOOKS = tuple(f"_{step}_forward_{kind}" for step in _STEPS for kind in ("pre_hooks", "hooks"))
_METHODS = ("message", "aggregate", "update", "edge_update", "edge_updater")

# PyG's classes, and ours for them.
LAYERS: dict[type, type["Accelerated"]] = {}


def unknown_version() -> str | None:
    if torch_geometric.__version__.startswith(VERSIONS):
        return None
    return f"PyG {torch_geometric.__version__} is not among the known releases, {VERSIONS[0]}x to {VERSIONS[-1]}x"


@torch.compiler.assume_constant_result  # So it runs while tracing, and breaks no graph.
def _warn(message: str) -> None:
    warnings.warn(message, stacklevel=2)


@torch.compiler.assume_constant_result
def _missing_kernels(gpu: int) -> str:
    return _native.missing_kernels(torch.device("cuda", gpu))


class Accelerated(pyg.MessagePassing):
    """A layer changes its class to become one of these, so copies, pickles and replicas of it are accelerated too."""

    _torch_csr_label = "a layer"
    _torch_csr_warned: tuple[str, ...] = ()

    def __init_subclass__(cls) -> None:
        if Accelerated in cls.__bases__:
            LAYERS[cls.__bases__[-1]] = cls

    @classmethod
    def adopt(cls, layer: Any, label: str) -> None:
        layer.__class__, layer._torch_csr_label = cls, label

    def release(self) -> None:
        for original, ours in LAYERS.items():
            if type(self) is ours:
                self.__class__ = original
                for name in ("_torch_csr_label", "_torch_csr_warned"):
                    self.__dict__.pop(name, None)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """PyG generates a layer's `propagate` here, and must do so for its own class."""
        ours = type(self)
        self.release()
        pyg.MessagePassing.__setstate__(self, state)
        self.__class__ = ours

    def __prepare_scriptable__(self) -> "Accelerated":
        self.warn("torch.jit.script restores it")
        self.release()
        return self

    @staticmethod
    def notice(label: str, reason: str) -> str:
        return f"torch_csr.pyg: {label} runs PyG's own code, because {reason}"

    def warn(self, reason: str) -> None:
        if reason not in self._torch_csr_warned:
            if not torch.compiler.is_compiling():
                self._torch_csr_warned += (reason,)
            _warn(self.notice(self._torch_csr_label, reason))

    def covers(self, edge_index: Any, own_reason: str | None = None) -> bool:
        """Whether we take this call. If not, it warns."""
        reason = self._obstacle(edge_index) or own_reason
        if reason:
            self.warn(reason)
        return not reason

    def _obstacle(self, edge_index: Any) -> str | None:
        state, aggregation = self.__dict__, self.aggr_module
        if reason := unknown_version():
            return reason
        if self.explain:
            return "it is in explain mode"
        if any(map(state.get, _HOOKS)) or (aggregation is not None and has_hooks(aggregation)):
            return "it has hooks on its message passing"
        if self.decomposed_layers != 1:
            return "decomposed_layers is not covered"
        # PyG itself sets propagate on a layer that has been explained.
        is_replaced = "propagate" in state and getattr(state["propagate"], "__func__", None) is not type(self).propagate
        if is_replaced or any(map(state.get, _METHODS)):
            return "a step of its message passing was replaced"
        if type(aggregation) not in REDUCTIONS:
            return f"aggr={self.aggr!r} is not covered"
        if not isinstance(edge_index, Tensor) or edge_index.layout != torch.strided:
            return "its graph is no edge_index (torch_csr.enable() speeds up CSR tensors)"
        if edge_index.dtype not in (torch.int64, torch.int32) or edge_index.dim() != 2 or edge_index.shape[0] != 2:
            return "edge_index is not int32 or int64 of shape [2, edges]"
        if edge_index.device.type not in FEW_ELEMENTS:
            return f"it is on {edge_index.device}"
        if torch.jit.is_tracing() or is_exporting():
            return "it is being exported or traced"
        if edge_index.is_cuda and (reason := _missing_kernels(edge_index.device.index)):
            return reason
        # In that flow PyG's general propagate takes a pair of tensors the other way round than its generated one.
        if self.flow != "source_to_target" and type(self).propagate is pyg.MessagePassing.propagate:
            return "it has flow='target_to_source', and PyG could not generate its propagate"
        return None

    def _attention_obstacle(self, has_edge_features: bool, returns_weights: bool | None) -> str | None:
        if returns_weights:
            return "return_attention_weights needs a number for each edge and head"
        if has_edge_features:
            return "edge features are not covered"
        if type(self.aggr_module) is not pyg.aggr.SumAggregation:
            return f"aggr={self.aggr!r} is not covered"
        return None

    def _additive_obstacle(self, x: Any, has_edge_features: bool, returns_weights: bool | None) -> str | None:
        if self.flow != "source_to_target" and not isinstance(x, Tensor) and len(_node_counts(x)) > 1:
            return "it has flow='target_to_source' between two sets of nodes of different sizes"
        return self._attention_obstacle(has_edge_features, returns_weights)

    def _normalized(self, x: Tensor, edge_index: Tensor, weights: Any, improved: bool, loops: bool) -> Any:
        """The edges and weights that the layer propagates along. It keeps PyG's own cache as PyG does."""
        if not self.normalize:
            return edge_index, weights
        if (graph := self.__dict__.get("_cached_edge_index")) is None:
            graph = normalized(edge_index, weights, x.shape[self.node_dim], improved, loops, self.flow, x.dtype)
            if self.__dict__.get("cached"):
                self._cached_edge_index = graph
        return graph


def _node_counts(x: Any) -> set[int]:
    return {each.shape[0] for each in x if each is not None}


def _looped(layer: Accelerated, x: Any, edge_index: Tensor, size: Any = None) -> Tensor:
    if not layer.add_self_loops:
        return edge_index
    return with_loops(edge_index, min(size) if size else x.shape[0] if isinstance(x, Tensor) else min(_node_counts(x)))


def _is_small(layer: Accelerated, edge_index: Tensor) -> bool:
    """Whether PyG's attention is the faster. On CUDA it never is, for it launches many more kernels."""
    is_sound = edge_index.dtype == torch.int64  # With int32, PyTorch's scatter has wrong gradients on the CPU.
    return edge_index.is_cpu and is_sound and has_few_messages(edge_index, layer.heads * layer.out_channels)


def _one_tensor(x: Any) -> str | None:
    return None if isinstance(x, Tensor) else "x is not one tensor"


class GATConv(Accelerated, pyg.GATConv):
    def forward(
        self, x: Any, edge_index: Any, edge_attr: Any = None, size: Any = None, return_attention_weights: Any = None
    ) -> Any:
        has_features = edge_attr is not None and self.lin_edge is not None
        if not self.covers(edge_index, self._additive_obstacle(x, has_features, return_attention_weights)):
            return super().forward(x, edge_index, edge_attr, size, return_attention_weights)
        layer = StandIn(self) if _is_small(self, edge_index) else Additive(self)
        return pyg.GATConv.forward(layer, x, _looped(self, x, edge_index, size), None, size)


class GATv2Conv(Accelerated, pyg.GATv2Conv):
    def forward(self, x: Any, edge_index: Any, edge_attr: Any = None, return_attention_weights: Any = None) -> Any:
        if not self.covers(edge_index, self._additive_obstacle(x, edge_attr is not None, return_attention_weights)):
            return super().forward(x, edge_index, edge_attr, return_attention_weights)
        layer = StandIn(self) if _is_small(self, edge_index) else Additive(self)
        return pyg.GATv2Conv.forward(layer, x, _looped(self, x, edge_index))


class TransformerConv(Accelerated, pyg.TransformerConv):
    def forward(self, x: Any, edge_index: Any, edge_attr: Any = None, return_attention_weights: Any = None) -> Any:
        has_features = edge_attr is not None or self.lin_edge is not None
        if not self.covers(edge_index, self._attention_obstacle(has_features, return_attention_weights is not None)):
            return super().forward(x, edge_index, edge_attr, return_attention_weights)
        return pyg.TransformerConv.forward(self if _is_small(self, edge_index) else DotProduct(self), x, edge_index)


class GCNConv(Accelerated, pyg.GCNConv):
    def forward(self, x: Tensor, edge_index: Any, edge_weight: Any = None) -> Tensor:
        if not self.covers(edge_index, _one_tensor(x)):
            return super().forward(x, edge_index, edge_weight)
        graph = self._normalized(x, edge_index, edge_weight, self.improved, self.add_self_loops)
        return pyg.GCNConv.forward(Normalized(self), x, *graph)


class APPNP(Accelerated, pyg.APPNP):
    def forward(self, x: Tensor, edge_index: Any, edge_weight: Any = None) -> Tensor:
        if not self.covers(edge_index, _one_tensor(x)):
            return super().forward(x, edge_index, edge_weight)
        graph = self._normalized(x, edge_index, edge_weight, False, self.add_self_loops)
        return pyg.APPNP.forward(Normalized(self), x, *graph)


class LGConv(Accelerated, pyg.LGConv):
    def forward(self, x: Tensor, edge_index: Any, edge_weight: Any = None) -> Tensor:
        if not self.covers(edge_index, _one_tensor(x)):
            return super().forward(x, edge_index, edge_weight)
        return pyg.LGConv.forward(Normalized(self), x, *self._normalized(x, edge_index, edge_weight, False, False))


class SAGEConv(Accelerated, pyg.SAGEConv):
    def forward(self, x: Any, edge_index: Any, size: Any = None) -> Tensor:
        return pyg.SAGEConv.forward(Aggregating(self) if self.covers(edge_index) else self, x, edge_index, size)


class GINConv(Accelerated, pyg.GINConv):
    def forward(self, x: Any, edge_index: Any, size: Any = None) -> Tensor:
        return pyg.GINConv.forward(Aggregating(self) if self.covers(edge_index) else self, x, edge_index, size)


class GraphConv(Accelerated, pyg.GraphConv):
    def forward(self, x: Any, edge_index: Any, edge_weight: Any = None, size: Any = None) -> Tensor:
        reason = None
        if self.flow != "source_to_target" and isinstance(edge_index, EdgeIndex) and edge_index.is_sorted_by_col:
            reason = "PyG ignores its flow for an EdgeIndex that is sorted by column"
        layer = Aggregating(self) if self.covers(edge_index, reason) else self
        return pyg.GraphConv.forward(layer, x, edge_index, edge_weight, size)
