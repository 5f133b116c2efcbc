"""The fused kernels of attention, against the composed version in float64. ops/test_attention.py runs them too."""

import re
from unittest import mock

import pytest
import torch
from cases.attention import COUNTS, attend
from support.checks import Cases, assert_same_bits, no_sync, run_python
from support.explicit import value_and_gradients
from support.matrices import csr, from_lengths, parts
from support.views import VIEWS
from torch.testing import assert_close

import torch_csr
from benchmarks.harness import peak_bytes
from torch_csr import CSRMatrix
from torch_csr._ops import attention_fused
from torch_csr._ops.composed_attention import Attention, composed_attention

pytestmark = pytest.mark.cuda
each_score = pytest.mark.parametrize("score", COUNTS)
ops = torch.ops.aten_csr

# Rows that span shares and tiles, and tiles of empty rows.
SKEWED = [0, 3, 2600, 0, 0, 1] + [5] * 70 + [0] * 700 + [40, 300, 0]
SMALL = [0, 3, 70, 0, 1, 9]


def matrix(lengths, cols, index_dtype=torch.int64):
    """Has parallel edges, and long and empty columns."""
    crow, col, values = parts(from_lengths(lengths, cols, order="duplicates"))
    col = (torch.rand(len(col)) ** 4 * cols).long() // 2 * 2
    return CSRMatrix(csr(crow, col, values, (len(lengths), cols), index_dtype=index_dtype, device="cuda"))


def operands(score, m, heads=2, depth=8, width=8, dtype=torch.float32, bias=False):
    (rows, cols), last = m.shape, () if score == "gat" else (depth,)
    shapes = [(rows, heads, *last), (cols, heads, *last), (cols, heads, width)]
    dense = [torch.randn(shape).transpose(0, 1) for shape in shapes]
    dense += [torch.randn(heads, depth) / depth**0.5] * (score == "gatv2")
    dense += [torch.randn(heads, len(m.values()))] * bias
    return [x.to("cuda", dtype).requires_grad_() for x in dense]


def composed(score, m, *dense, seed=None, dropout_p=0.0):
    q, k, v, *rest = dense
    q, k = (q[..., None], k[..., None]) if score == "gat" else (q, k)
    weight, factor = rest.pop(0) if score == "gatv2" else None, q.shape[-1] ** -0.5 if score == "dot" else 0.2
    keep = attention_fused.dropout_factors(seed, len(v), len(m.values()), dropout_p) if dropout_p else None
    pattern = (m.crow_indices(), m.col_indices(), tuple(m.shape))
    return composed_attention(Attention(*pattern, score, q, k, v, weight, rest[0] if rest else None, factor, ()), keep)


def without_plans(m):
    """Its calls are differentiated by the Python rule, and not by attention_node.cpp."""
    return csr(m.crow_indices(), m.col_indices(), m.values(), m.shape)


def watch(name):
    return mock.patch.object(attention_fused, name, wraps=getattr(attention_fused, name))


def assert_near(found, expected, tolerance):
    for i, (ours, wide) in enumerate(zip(found, expected, strict=True)):
        atol = tolerance * max(wide.abs().max().item(), 1)
        assert_close(ours.double(), wide, rtol=0, atol=atol, msg=lambda text: f"result {i}: {text}")


def check(score, m, dense, dropout_p=0.0):
    """The result and gradients come from the kernels, and are as exact as their dtype allows."""
    grad = torch.randn(len(dense[2]), m.shape[0], dense[2].shape[-1]).to(dense[2])
    with watch("_attention") as forward, watch("composed_attention") as fallback:
        result = attend(score, m, *dense, dropout_p=dropout_p)
        found = result, *torch.autograd.grad(result, dense, grad)
    assert (forward.call_count, fallback.call_count) == (1, 0)
    wide = [x.detach().double().requires_grad_() for x in dense]
    result = composed(score, m, *wide, seed=forward.call_args.args[11], dropout_p=dropout_p)
    expected = result, *torch.autograd.grad(result, wide, grad.double())
    assert_near(found, expected, 2e-5 + torch.finfo(grad.dtype).eps / 2)
    return found


@each_score
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_each_layout_of_threads(score, dtype):
    sizes = [(8, 16, 16), (4, 32, 32), (1, 1, 1), (3, 7, 20), (2, 256, 132), (1, 64, 3), (35, 4, 4), (5, 100, 128)]
    with Cases() as case:
        for i, size in enumerate(sizes):
            m = matrix(SKEWED, 150, [torch.int32, torch.int64][i % 2])
            for bias, p in ((False, 0), (i % 3 != 0, 0.3 * (i % 3 != 1))):
                with case(f"heads, D, E = {size}, bias {bias}, dropout {p}"):
                    check(score, m, operands(score, m, *size, dtype, bias), p)


def test_rows_that_end_at_every_border():
    with Cases() as case:
        for length in (*range(1, 10), 28, 60, 61, 123, 124, 125, 252, 508):
            m = matrix([length] * (1100 // (length + 4)), 40)
            with case(f"rows of {length}"):
                check("dot", m, operands("dot", m, 2, 32, 32))


@each_score
def test_the_largest_tiles_and_narrow_slabs_repeat_their_bits(score):
    m = matrix((torch.rand(200_000) ** -0.7 * 6 - 6).long().clamp(max=50_000), 300_000, torch.int32)
    dense = operands(score, m, 8, 16, 16)
    runs = []
    for _ in range(2):
        torch.manual_seed(0)
        runs.append(check(score, m, dense, 0.1))
    for first, again in zip(*runs):
        assert_same_bits(again, first)


@each_score
def test_views(score):
    m = matrix(SMALL, 20)
    with Cases() as case:
        for view in VIEWS:
            with case(view.__name__):
                dense = operands(score, m, dtype=torch.bfloat16, bias=True)
                check(score, m, [view(x.detach()).detach().requires_grad_() for x in dense])
        with case("one head for all"):
            check(score, m, [x[:1].expand_as(x) for x in operands(score, m, bias=True)])


@pytest.mark.parametrize("bias", [-1e4, -1e9, torch.finfo(torch.float32).min])
def test_a_large_bias_on_a_whole_row_changes_no_gradient(bias):
    """A saved log-sum-exp would not hold the sum beside it."""
    m = matrix(SMALL, 20)
    q, k, v, _ = dense = operands("dot", m, bias=True)
    q.detach().zero_(), dense[-1].detach().fill_(bias)
    of_v = torch.autograd.grad(attend("dot", m, *dense).sum(), v)
    assert_close(of_v, torch.autograd.grad(attend("dot", m, q, k, v).sum(), v))


@each_score
def test_higher_and_batched_derivatives_keep_the_dropout_mask(score):
    m = matrix(SMALL, len(SMALL))
    dense = operands(score, m, bias=True)
    grads = torch.randn(3, *dense[2].shape, device="cuda")

    def derivatives(f, dense):
        # GATv2 passes one tensor twice.
        dense = dense if score == "gat" else dense[:1] + dense[2:]
        result = f(*dense) if score == "gat" else f(dense[0], dense[1], *dense[1:])
        gradients = lambda grad, **options: torch.autograd.grad(result, dense, grad, retain_graph=True, **options)
        first = gradients(grads[0].to(result), create_graph=True)
        second = torch.autograd.grad(sum(x.square().sum() for x in first), dense, retain_graph=True)
        return (
            *first,
            *second,
            *gradients(grads.to(result), is_grads_batched=True),
            *torch.vmap(gradients)(grads.to(result)),
        )

    with watch("_attention") as forward:
        found = derivatives(lambda *x: attend(score, m, *x, dropout_p=0.4), dense)
    reference = lambda *x: composed(score, m, *x, seed=forward.call_args.args[11], dropout_p=0.4)
    assert_near(found, derivatives(reference, [x.detach().double().requires_grad_() for x in dense]), 1e-4)


@each_score
def test_the_node_and_the_rule_agree_whichever_operands_train(score):
    m = matrix(SMALL, 20)
    dense = operands(score, m, bias=True)
    with Cases() as case:
        for i, trained in enumerate([*([x] for x in dense), dense]):
            given = [x if any(x is each for each in trained) else x.detach() for x in dense]
            gradients = lambda a, **options: torch.autograd.grad(attend(score, a, *given).sum(), trained, **options)
            with case(f"choice {i}"):
                with watch("_attention_backward") as rule:
                    found = gradients(m)
                    assert not rule.called
                    assert_close(found, gradients(without_plans(m)), rtol=0, atol=0)
                    assert rule.called
                assert_close(found, gradients(m, create_graph=True), rtol=1e-4, atol=1e-4)


def test_torch_func_and_great_depths_take_the_composed_version():
    m = matrix(SMALL, 20)
    q, k, v = operands("dot", m)
    loss = lambda q: torch_csr.attention(m, q, k, v).sin().sum()
    assert_close(torch.func.grad(loss)(q), torch.autograd.grad(loss(q), q)[0])
    assert_close(torch.func.jvp(loss, (q,), (q,))[1], (torch.func.grad(loss)(q) * q).sum(), rtol=1e-4, atol=1e-4)
    deep = operands("dot", m, 1, 257)
    assert_close(attend("dot", m, *deep), composed("dot", m, *deep))


def test_the_result_may_be_changed_in_place():
    m = matrix(SMALL, 20)
    dense = operands("dot", m)
    found = value_and_gradients(lambda *x: attend("dot", m, *x).relu_(), dense)
    assert_close(found, value_and_gradients(lambda *x: attend("dot", m, *x).relu(), dense))


@each_score
def test_a_captured_step_draws_a_new_mask_at_each_replay(score):
    m = matrix(SKEWED, 150).prepare()
    dense = operands(score, m, bias=True)

    def step():
        result = attend(score, m, *dense, dropout_p=0.5)
        return result.detach(), *torch.autograd.grad(result.square().sum(), dense)

    torch.manual_seed(1)
    with no_sync():
        expected = [step(), step()]
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        found = step()
    torch.manual_seed(1)
    for each in expected:
        graph.replay()
        assert_close(found, each, rtol=0, atol=0)
    assert not torch.equal(expected[0][0], expected[1][0])


@each_score
@pytest.mark.usefixtures("fresh_compiler")
def test_compile_and_autocast(score):
    m = matrix(SMALL, 20)
    m = m if score == "gat" else m.prepare()
    dense = operands(score, m, 3, 5, 6, bias=True)

    def layer(*dense):
        with torch.autocast("cuda", torch.bfloat16):
            return attend(score, m, *dense, dropout_p=0.25)

    results = []
    for f in (torch.compile(layer, fullgraph=True, dynamic=True, backend="aot_eager"), layer):
        torch.manual_seed(0)
        results.append(value_and_gradients(f, dense))
    assert results[0][0].dtype == torch.bfloat16
    assert_close(*results, rtol=0, atol=0)


@each_score
@pytest.mark.usefixtures("fresh_compiler")
def test_opcheck(score):
    m = without_plans(matrix(SMALL, 20))
    dense = operands(score, m, 3, 5, 6, bias=score != "dot")
    with watch("_attention") as forward, watch("_attention_backward") as backward:
        attend(score, m, *dense, dropout_p=0.25).sum().backward()
    for operator, call, tracked in ((ops._attention, forward, True), (ops._attention_backward, backward, False)):
        leaf = lambda x: x.detach().requires_grad_(tracked and x.is_floating_point()) if torch.is_tensor(x) else x
        torch.library.opcheck(operator.default, tuple(map(leaf, call.call_args.args)))


@each_score
def test_memory_holds_nothing_for_each_entry_and_head(score):
    m, heads = matrix([5000] * 2000, 2000).prepare(), 8
    dense = operands(score, m, heads, 16, 16)
    step = lambda: torch.autograd.grad(attend(score, m, *dense, dropout_p=0.1).sum(), dense)
    assert peak_bytes(step, "cuda") < len(m.values()) * heads


def test_the_operators_check_their_arguments():
    m = without_plans(matrix(SMALL, 20))
    with watch("_attention_backward") as backward:
        attend("gatv2", m, *operands("gatv2", m, bias=True), dropout_p=0.5).sum().backward()
    args = [x.detach() if torch.is_tensor(x) else x for x in backward.call_args.args]
    with Cases() as case:
        for i, x in enumerate(args):
            for wrong in (x.new_zeros(1, *x.shape[1:], 2), x.double(), x.cpu()) if torch.is_tensor(x) else ():
                with case(f"argument {i}"), pytest.raises(RuntimeError, match=r"attention|dtype"):
                    ops._attention_backward(*args[:i], wrong, *args[i + 1 :])


def test_a_plan_with_a_bad_position_is_an_assertion():
    code = """
import torch, torch_csr
crow, col, x = torch.tensor([0, 1]).cuda(), torch.tensor([0]).cuda(), torch.ones(1, 1, 4).cuda()
call = (crow, col, (1, 1), "dot", x, x, x, None, x[..., 0], 1.0, 0.0, None)
torch.ops.aten_csr._attention_backward(*call, crow, col, col + 1, x, True)
torch.cuda.synchronize()
"""
    printed = run_python(code).stderr
    assert "torch_csr.validate" in printed and re.search("device-side assert|unspecified launch failure", printed)
