"""Switches PyTorch's own sparse operators over to our kernels, and back."""

import contextlib
import dataclasses
import functools
import threading
import warnings
from collections.abc import Iterator

import torch

from . import _installation
from ._routes.modules import convert_sparse_parameters
from ._routes.registration import define_routes


@dataclasses.dataclass(eq=False)
class _Block:
    """A running `with enabled():`."""

    was_enabled: bool


_lock = threading.RLock()
_enabled = False
_blocks: list[_Block] = []
_undo = contextlib.ExitStack()


def _switch(on: bool) -> None:
    global _enabled
    with _lock:
        if on:
            define_routes()
        torch.ops.aten_csr._set_overrides(on)
        if not on:
            _undo.close()
        elif not _enabled:
            _undo.callback(convert_sparse_parameters())
        _enabled = on


@functools.cache
def _warn_of_unused_gpu() -> None:
    if not _installation.has_cuda() and torch.cuda.device_count() > 0:
        advice = "Put nvcc on PATH or set CUDA_HOME, then rebuild it with TORCH_CSR_CUDA=1."
        warnings.warn(
            f"torch_csr was built without CUDA, so CUDA tensors keep PyTorch's kernels. {advice}", stacklevel=3
        )


def enable() -> None:
    """Runs PyTorch's CSR and CSC operators on our kernels, in the whole process. A second call does nothing.

    No other thread may be running sparse operators during the switch. A GPU that this build has no kernels for stays
    with PyTorch's, and the first sparse operator on it warns.

    Example:
        >>> torch_csr.enable()
        >>> torch.eye(2).to_sparse_csr() @ torch.ones(2)
        tensor([1., 1.])
        >>> torch_csr.disable()
    """
    _warn_of_unused_gpu()
    _switch(True)


def disable() -> None:
    """Gives the operators their original kernels back. No other thread may be running them meanwhile.

    Example:
        >>> torch_csr.disable()
        >>> torch_csr.is_enabled()
        False
    """
    _switch(False)


def is_enabled() -> bool:
    """Whether PyTorch's operators run on our kernels.

    Example:
        >>> with torch_csr.enabled():
        ...     torch_csr.is_enabled()
        True
    """
    return _enabled


@contextlib.contextmanager
def enabled() -> Iterator[None]:
    """Enables the kernels for a block, then restores the state it found. Blocks may nest.

    Example:
        >>> with torch_csr.enabled():
        ...     torch.ones(1, 1) + torch.eye(1).to_sparse_csr()
        tensor([[2.]])
    """
    with _lock:
        block = _Block(_enabled)
        enable()
        _blocks.append(block)
    try:
        yield
    finally:
        with _lock:
            position = _blocks.index(block)
            del _blocks[position]
            if position == len(_blocks):
                _switch(block.was_enabled)
            else:
                # A later block, in another thread or task, still runs. It restores the state in our place.
                _blocks[position].was_enabled = block.was_enabled


def counters() -> dict[str, tuple[int, int]]:
    """For each ATen operator, how many calls our kernels took and how many fell back, since import."""
    return {name: (hits, fallbacks) for name, (hits, fallbacks) in torch.ops.aten_csr._override_counters().items()}


def total_hits() -> int:
    """How many calls our kernels took, over all operators."""
    return sum(hits for hits, _ in counters().values())
