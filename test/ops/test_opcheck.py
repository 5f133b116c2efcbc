"""`torch.library.opcheck` of every operator, on the calls that the cases of the table make."""

import functools
from collections import defaultdict

import pytest
import torch
from cases import ALL
from support.checks import describe
from support.samples import Make, MakeSmooth
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only

from torch_csr import CSRMatrix

OPERATORS = sorted(
    schema.name.removeprefix("aten_csr::")
    for schema in torch._C._jit_get_all_schemas()
    if schema.name.startswith("aten_csr::") and any("Tensor" in str(argument.type) for argument in schema.arguments)
)
# These run on CUDA alone, where gpu/test_cuda_attention.py checks them.
OPERATORS = [name for name in OPERATORS if name not in ("_attention", "_attention_backward")]
# core/test_optimize.py checks the scheduled ones, and test_private_operators.py the shortcut for `m @ b`.
OPERATORS = [name for name in OPERATORS if not name.endswith("_scheduled") and name != "_csr_mm"]


class Recorder(TorchFunctionMode):
    """Notes the arguments of the operators that Python calls. A dispatch mode would miss the composite ones."""

    def __init__(self):
        super().__init__()
        self.calls = defaultdict(list)

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if CSRMatrix in types:
            return NotImplemented  # The matrix then handles the call, with this mode still on.
        namespace, _, name = str(function).removesuffix(".default").partition(".")
        if namespace == "aten_csr":
            self.calls[name].append(args)
        return function(*args, **(kwargs or {}))


@functools.cache
def recorded_calls(device, eager_only=False):
    torch.manual_seed(0)
    recorder = Recorder()
    for case in ALL:
        dtype = torch.bfloat16 if case.name.startswith("packed") else torch.float32
        if case.overrides is None and case.eager_only == eager_only and dtype in case.dtypes:
            for sample in case.samples(Make(device, dtype, torch.int32)):
                outs = [{"out": case.expect(sample).to(device)}] if case.out else []
                with recorder:
                    for out in ({}, *outs):
                        case.run(sample, **out)
            # Only a CSRMatrix has plans, and some are used only if a gradient is wanted.
            for sample in case.differentiable(MakeSmooth(device, torch.float32)) if case.differentiable else ():
                sample = sample.map(CSRMatrix.prepare, CSRMatrix).map(lambda x: tracked(x).clone())
                with recorder:
                    case.run(sample)
    return recorder.calls


def tracked(x):
    return x.detach().requires_grad_(x.layout == torch.strided and x.is_floating_point())


def traits(args):
    """What a fake kernel or a derivative may branch on, for each argument."""
    for i, x in enumerate(args):
        if torch.is_tensor(x):
            yield from (
                (i, min(x.dim(), 3)),
                (i, x.dtype),
                (i, "contiguous", x.layout == torch.strided and x.is_contiguous()),
            )
        elif isinstance(x, list | tuple):
            yield i, frozenset(map(type, x))
        else:
            yield i, x if isinstance(x, bool | str | torch.dtype | None) else x in (0, 1)


def covering(calls):
    """A few of the calls that have all their traits between them."""
    calls = [args for args in calls if all(x.numel() for x in tree_leaves(args) if torch.is_tensor(x))] or calls
    missing = {trait for args in calls for trait in traits(args)}
    while missing:
        best = max(calls, key=lambda args: len(missing.intersection(traits(args))))
        missing.difference_update(traits(best))
        yield best


@pytest.mark.parametrize("name", OPERATORS)
@pytest.mark.usefixtures("fresh_compiler")
def test_every_operator_has_a_case_and_passes_opcheck(name, device):
    if (name, device) == ("_gated_sums", "cuda"):
        pytest.skip("in float32 the fused kernels take its place")
    operator, traced = getattr(torch.ops.aten_csr, name).default, recorded_calls(device)[name]
    calls = traced or recorded_calls(device, eager_only=True)[name]
    assert calls, f"no entry of test/cases/ calls torch.ops.aten_csr.{name}"
    # With a gradient, opcheck would try to add the values of from_dense to its integer outputs in place.
    # Packed values have none.
    constant = operator._schema.is_mutable or name.startswith(("from_dense", "_sparse_mm", "_packed")) or not traced
    for args in covering(calls):
        print(describe(args))
        args = tree_map_only(torch.Tensor, torch.detach if constant else tracked, args)
        torch.library.opcheck(operator, args, **({} if traced else {"test_utils": "test_schema"}))
