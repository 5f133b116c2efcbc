"""The private parts of PyTorch that we rely on, each with its reason. Check them against every new torch release."""

import inspect
import operator
import sys
import traceback
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch._functorch.utils import enable_single_level_autograd_function
from torch._ops import OpOverload
from torch.autograd import forward_ad
from torch.autograd.function import _SingleLevelFunction
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import _disable_current_modes, _get_current_dispatch_mode_stack

# OpOverload is a type for annotations. torch.compile, torch.export and torch.func read this pytree registry.
__all__ = ["OpOverload", "enable_single_level_autograd_function", "pytree"]

# An autograd.Function that handles one level of torch.func at a time, as ATen's Autograd kernels do.
SingleLevelFunction = _SingleLevelFunction
# What such a kernel needs: to see torch.func, to step out of it, and to call the kernel below itself.
transforms_active = torch._C._are_functorch_transforms_active
disable_transforms = torch._C._DisableFuncTorch
below_autograd = torch._C._AutoDispatchBelowAutograd
set_forward_grad_enabled = forward_ad._set_fwd_grad_enabled
# What an Autocast kernel needs to call the kernel below itself.
DispatchKey, DispatchKeySet = torch._C.DispatchKey, torch._C.DispatchKeySet
exclude_dispatch_keys = torch._C._ExcludeDispatchKeyGuard
# Every product with a plan asks these. Their public forms are loops in Python.
any_requires_grad = torch._C._any_requires_grad
any_autocast_enabled = torch._C._is_any_autocast_enabled
# `torch.jit.is_tracing` without its two frames in Python, for the same reason.
is_tracing = torch._C._is_tracing
# Marks the gradients of `is_grads_batched`, whose vmap knows no rules of ours.
is_legacy_batched = torch._C._functorch.is_legacy_batchedtensor
# Loading a checkpoint rewrites a layer's indices with equal ones, which must not count as a change.
preserve_versions = torch.autograd._unsafe_preserve_version_counter
# A check that raises on the CPU and is a device-side assertion on CUDA, and one that accepts symbolic sizes.
assert_async = torch._assert_async
check = torch._check
# A tensor without memory, for a layer's `weight` until somebody reads it.
wrapper_subclass = Tensor._make_wrapper_subclass


def without_wrapper(operator: OpOverload) -> Callable[..., Any]:
    """What calling `operator` calls, without its frame in Python. Dynamo cannot trace it."""
    return operator._op


def is_transformed() -> bool:
    """Whether torch.func or forward mode is at work, where `requires_grad` does not tell what is differentiated."""
    return transforms_active() or forward_ad._current_level >= 0


def in_backward_pass() -> bool:
    return torch._C._current_graph_task_id() != -1


def is_exporting() -> bool:
    """Dynamo 2.11 takes `torch.compiler.is_exporting()` for true under torch.compile too."""
    return torch.compiler._is_exporting_flag


def hide_from_dynamo(function: Callable[..., Any]) -> Callable[..., Any]:
    """Keeps torch.compile out of `function` and all that it calls. `torch.compiler.disable` would import Dynamo."""
    frames = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    return function


def current_stream_handle(tensor: Tensor) -> int:
    """`torch.cuda.current_stream()` builds a Python object, which costs a fifth of a small product."""
    return torch._C._cuda_getCurrentRawStream(tensor.get_device())


def dispatch_mode_active() -> bool:
    """Whether a mode such as FakeTensorMode may change what operators return. Checkpointing's modes only watch."""
    return any(type(mode).__module__ != "torch.utils.checkpoint" for mode in _get_current_dispatch_mode_stack())


def hidden_from_checkpointing() -> AbstractContextManager[Any]:
    """Selective checkpointing expects the same calls in both passes, so it must not see those that only one makes."""
    return (
        _disable_current_modes() if _get_current_dispatch_mode_stack() and not dispatch_mode_active() else nullcontext()
    )


def loads_without_data() -> bool:
    """Whether torch.load has left the tensors unfilled: for good, or in its legacy format until the objects stand."""
    legacy_load = torch.serialization._legacy_load.__code__
    return (
        torch.serialization._serialization_tls.skip_data
        or torch._guards.active_fake_mode() is not None
        or any(frame.f_code is legacy_load for frame, _ in traceback.walk_stack(inspect.currentframe()))
    )


def version_of(tensor: Tensor) -> int:
    """Grows with each write to `tensor` or to a view of it."""
    return tensor._version


def has_hooks(module: torch.nn.Module) -> bool:
    """Whether skipping a call of `module` would skip hooks of its own."""
    return bool(
        module._forward_hooks or module._forward_pre_hooks or module._backward_hooks or module._backward_pre_hooks
    )


def inside_ddp_forward() -> bool:
    """Whether DistributedDataParallel is calling the model."""
    return torch.nn.parallel.DistributedDataParallel._active_ddp_module is not None


def storage_use_count(tensor: Tensor) -> int:
    """Grows with each tensor that shares the memory of `tensor`."""
    return torch._C._storage_Use_Count(tensor.untyped_storage()._cdata)


class TorchFunction(classmethod):  # type: ignore[type-arg]
    """Declares the `__torch_function__` of a class that is no tensor.

    Dynamo turns `obj - x` into `Tensor.__rsub__(x, obj)`, but its table lacks `@`: it turns `obj @ x` into
    `Tensor.matmul(x, obj)`, the same call as for `x @ obj`. It looks up this attribute just before it reads the table,
    so the entry can be added here, without importing Dynamo into programs that never compile.
    """

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        builtins = sys.modules.get("torch._dynamo.variables.builtin")
        reflected = getattr(builtins, "BUILTIN_TO_TENSOR_RFN_MAP", {})
        reflected[operator.matmul] = reflected[operator.imatmul] = Tensor.__rmatmul__
        return super().__get__(instance, owner)
