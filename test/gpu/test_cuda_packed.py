"""The tensor-core product of PackedLinear: how it divides the work, and what only CUDA can get wrong."""

import re

import pytest
import torch
from support.checks import Cases, assert_equal, assert_same_bits, no_sync, run_python
from support.matrices import whole_numbers
from torch import nn

from torch_csr._installation import build_record
from torch_csr.nn import PackedLinear

pytestmark = pytest.mark.cuda
TOKENS = (1, 7, 8, 9, 16, 17, 32, 33, 64, 65, 128, 129, 193, 300)


def layer_of(weight, bias=None):
    linear = nn.Linear(1, 1, bias=False)
    linear.weight.data, linear.bias = weight, None if bias is None else nn.Parameter(bias)
    return PackedLinear.from_dense(linear)


def loads_ampere_code():
    """Older code unpacks, even on a newer GPU."""
    device, built = torch.cuda.get_device_capability()[0], build_record()["architectures"]
    majors = [int(major) for major in re.findall(r"(\d+)\.\d", built)] or [device]
    return any(8 <= major <= device for major in majors)


@pytest.fixture(autouse=True)
def exact_dense_products(monkeypatch):
    monkeypatch.setattr(torch.backends.cuda.matmul, "allow_bf16_reduced_precision_reduction", False)
    monkeypatch.setattr(torch.backends.cuda.matmul, "allow_fp16_reduced_precision_reduction", False)


def uneven(rows, cols, dtype):
    """Whole numbers, in tiles that range from empty to full."""
    density = (torch.rand(rows // 32 + 1, cols // 64 + 1, device="cuda") * 1.6 - 0.3).clamp(0, 1)
    density = density.repeat_interleave(32, 0).repeat_interleave(64, 1)[:rows, :cols]
    return (
        torch.randint(-3, 4, (rows, cols), device="cuda").to(dtype).add_(0.5).mul_(torch.rand_like(density) < density)
    )


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.half], ids=str)
@pytest.mark.parametrize("shape", [(1, 70_001), (257, 30_016), (70_001, 5), (40_000, 192), (4100, 4099)], ids=str)
def test_spans_that_cut_and_cross_bands(shape, dtype):
    weight, bias = uneven(*shape, dtype), whole_numbers(shape[:1], dtype, "cuda")
    layer = layer_of(weight, bias)
    assert_equal(layer.weight, weight)
    with Cases() as case:
        for tokens in TOKENS:
            x = whole_numbers((tokens, shape[1]), dtype, "cuda")
            with case(f"{tokens} tokens"):
                found, exact = layer(x), x.double() @ weight.double().T
                # Some of cuBLAS's kernels round before they add the bias.
                if (tokens <= 64 and loads_ampere_code()) or not torch.equal(found, exact.to(dtype) + bias):
                    assert_equal(found, (exact + bias).to(dtype))


def test_spans_of_more_tiles_than_a_warp_has_lanes():
    weight = uneven(3, 4_000_000, torch.bfloat16)
    layer = layer_of(weight)
    for tokens in (1, 9):
        x = whole_numbers((tokens, weight.shape[1]), torch.bfloat16, "cuda")
        assert_equal(layer(x), (x.double() @ weight.double().T).bfloat16())


def test_few_tokens_repeat_and_need_no_dense_weight():
    weight = torch.randn(4096, 8192, device="cuda", dtype=torch.bfloat16) * (
        torch.rand(4096, 8192, device="cuda") < 0.5
    )
    layer, x = layer_of(weight), torch.randn(16, 8192, device="cuda", dtype=torch.bfloat16)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    first = layer(x)
    assert (torch.cuda.max_memory_allocated() - before < weight.nbytes / 4) == loads_ampere_code()
    assert_equal(first, (x.double() @ weight.double().T).bfloat16(), rtol=2**-7, atol=1e-3)
    for _ in range(20):
        assert_same_bits(layer(x), first)


@pytest.mark.parametrize("tokens", [3, 300])
def test_a_chain_of_layers_replays_with_new_inputs_and_weights(tokens):
    """Each kernel may start before the last has ended, and must wait for its input."""
    size = 2048
    orders = [torch.randperm(size, device="cuda") for _ in range(7)]
    layers = [layer_of(torch.eye(size, device="cuda", dtype=torch.half)[order]) for order in orders]
    model, x = nn.Sequential(*layers[:-1]), torch.randn(tokens, size, device="cuda", dtype=torch.half)
    with no_sync():
        model(x)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = model(x)
    model[-1].load_state_dict(layers[-1].state_dict())
    for _ in range(5):
        expected = x.normal_()
        graph.replay()
        for order in (*orders[:-2], orders[-1]):
            expected = expected[:, order]
        assert_equal(y, expected)
        assert_equal(model(x), expected)


def test_a_weight_that_the_kernel_before_has_written():
    """The product may start before that kernel ends. Each buffer takes its turn as the one that is written last."""
    weight, x = uneven(4096, 2048, torch.half), whole_numbers((1, 2048), torch.half, "cuda")
    weights = weight, weight.roll(32, 0)
    layer, sources = layer_of(weight), [list(layer_of(each).buffers()) for each in weights]
    graph, found = torch.cuda.CUDAGraph(), []
    layer(x)
    with torch.cuda.graph(graph):
        for turn in range(6):
            pairs = list(zip(sources[turn % 2], layer.buffers()))
            for source, buffer in pairs[turn % 3 :] + pairs[: turn % 3]:
                torch.mul(source, 1, out=buffer)  # A copy would be no kernel.
            found.append(layer(x))
    graph.replay()
    for turn, y in enumerate(found):
        assert_equal(y, (x.double() @ weights[turn % 2].double().T).half())


@pytest.mark.parametrize("call", ["layer.to_dense()", "layer(torch.ones(128).half().cuda())"])
def test_corrupt_tiles_are_a_device_side_assertion(call):
    process = run_python(
        "import torch, torch_csr\n"
        "layer = torch_csr.nn.PackedLinear(128, 64, 5000, device='cuda', dtype=torch.half)\n"
        "layer.tile_offsets[1:3] = torch.tensor([2**40, -5])\n"
        f"{call}.cpu()"
    )
    # The error may come from cuBLAS, in its own words.
    assert process.returncode != 0 and "torch_csr.validate" in process.stderr and "illegal" not in process.stderr


@pytest.mark.large
def test_more_than_two_to_the_31_values():
    weight = torch.ones(2**15 + 40, 2**16, device="cuda", dtype=torch.bfloat16)
    weight[-40:] = uneven(40, 2**16, torch.bfloat16)
    layer, x = layer_of(weight), whole_numbers((2, 2**16), torch.bfloat16, "cuda")
    assert layer.nnz > 2**31 and torch.equal(layer.weight, weight)
    assert_equal(layer(x)[:, -100:], (x.double() @ weight[-100:].double().T).bfloat16())
