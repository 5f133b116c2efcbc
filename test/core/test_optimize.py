"""`prepare(optimize=True)`: the row order, and the products and attention that follow it."""

import copy
import functools
import pickle

import pytest
import torch
from support.checks import assert_equal, assert_same_bits
from support.matrices import entry_rows, from_lengths, parts, whole_numbers
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.aot_autograd import make_boxed_func
from torch.autograd import forward_ad
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

import torch_csr
from torch_csr import CSRMatrix
from torch_csr._core import row_order
from torch_csr._core.plans import schedule_in

ops = torch.ops.aten_csr
ROWS, COLS, GROUPS = 5003, 4500, 50


@pytest.fixture(autouse=True)
def _small_matrices_get_plans(monkeypatch):
    monkeypatch.setattr(row_order, "LEAST_ENTRIES", 1)
    monkeypatch.setattr(row_order, "RUN_ENTRIES", 1)
    monkeypatch.setattr(row_order, "LEAST_LINES", 1)
    monkeypatch.setattr(row_order, "LEAST_ROW", {"cpu": 1, "cuda": 1})


@functools.cache
def indices(groups=GROUPS, hubs=(9000, 700, 129)):
    """Row i draws from the columns of group i % groups, unsorted and repeated. Some rows and a column are hubs."""
    torch.manual_seed(0)
    lengths = torch.randint(81, (ROWS,))
    lengths[[7, 2000, ROWS - 1]] = torch.tensor(hubs)
    crow = torch.cat([lengths.new_zeros(1), lengths.cumsum(0)])
    col = torch.randint(COLS // groups, (int(crow[-1]),)) * groups + entry_rows(crow) % groups
    col[::200] = 3
    return crow, col


def matrix(device, dtype=torch.float32, index_dtype=torch.int32, **options):
    crow, col = (each.to(device, index_dtype, copy=True) for each in indices(**options))
    return CSRMatrix.from_parts(crow, col, whole_numbers(col.shape, dtype, device), (ROWS, COLS))


def without_plans(m):
    return CSRMatrix.from_parts(m.crow_indices(), m.col_indices(), m.values(), m.shape)


class Calls(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function.namespace == "aten_csr":
            self.names.append(function._opname)
        return function(*args, **(kwargs or {}))


def test_the_order_finds_the_groups_and_repeats(device):
    first, second = (matrix(device)._pattern for _ in range(2))
    state = torch.get_rng_state()
    first.optimize()
    assert_equal(torch.get_rng_state(), state)
    with torch.autocast(device):
        second.optimize()
    for ours, theirs in zip(first.plans(), second.plans(), strict=True):
        assert ours is theirs is None or torch.equal(ours, theirs)
    order = first.plans()[3 if device == "cpu" else 5].long().cpu()
    assert_equal(order.sort().values, torch.arange(ROWS))
    assert (order[1:] % GROUPS == order[:-1] % GROUPS).float().mean() > 0.7


def test_an_order_that_would_not_help_is_not_kept(device):
    grouped = matrix(device)
    for m in (
        matrix(device, groups=1),
        grouped[(torch.arange(ROWS, device=device) % GROUPS).argsort()],
        grouped[:0],
        grouped[:1],
        grouped[:, :0],
    ):
        assert schedule_in(m.prepare(optimize=True)._pattern.plans()) is None


def test_short_rows_get_no_order(monkeypatch, device):
    m = matrix(device)
    monkeypatch.setitem(row_order.LEAST_ROW, device, m.nnz // COLS)
    plans = m.prepare(optimize=True)._pattern.plans()
    assert schedule_in(plans) is None and schedule_in(plans, transposed=True) is not None


def test_no_order_is_looked_for_if_rows_and_columns_are_short(monkeypatch):
    m = matrix("cpu")
    monkeypatch.setitem(row_order.LEAST_ROW, "cpu", m.nnz // COLS + 1)
    monkeypatch.setattr(row_order, "embed", lambda *sides: pytest.fail("an order was looked for"))
    assert not m.prepare(optimize=True)._pattern.has_row_order


def test_plans_are_shared_but_not_stored(device):
    m = matrix(device)
    stored = len(pickle.dumps(m))
    assert m.prepare(optimize=True) is m
    schedule = schedule_in(m._pattern.plans())
    assert schedule_in(m.with_values(-m.values()).prepare(optimize=True)._pattern.plans()) is schedule is not None
    assert abs(len(pickle.dumps(m)) - stored) < 100 and not copy.deepcopy(m)._pattern.has_row_order
    own = sum(x.nbytes for x in (m.crow_indices(), m.col_indices(), m.values()))
    assert sum(x.nbytes for x in m._pattern.plans() if x is not None) <= 2 * 1.5 * own


@pytest.mark.parametrize("transpose_first", [False, True])
def test_planning_the_other_direction_frees_no_plan(device, transpose_first):
    """A CUDA graph may hold their addresses."""
    m = matrix(device)
    first, second = (m.T, m) if transpose_first else (m, m.T)
    first.prepare(optimize=True)
    before = m.T._pattern.plans()
    second.prepare(optimize=True)
    assert schedule_in(before) is not None
    assert all(old is None or old is new for old, new in zip(before, m.T._pattern.plans(), strict=True))
    b = whole_numbers((ROWS, 128), device=device)
    assert_equal(m.T @ b, without_plans(m.T) @ b)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16, torch.float64], ids=str)
def test_products_are_exact(device, dtype, index_dtype):
    m = matrix(device, dtype, index_dtype).prepare(optimize=True)
    for width in (1, 24, 47, 64, 136, 600) if device == "cuda" else (1, 264):
        for planned in (m, m.T):
            plain, (rows, cols) = without_plans(planned), planned.shape
            b, c = whole_numbers((cols, width), dtype, device), whole_numbers((rows, width), dtype, device)
            assert_equal(planned @ b, plain @ b)
            assert_equal(*(torch_csr.addmm(c, a, b, beta=2, alpha=-1) for a in (planned, plain)))
            assert_equal(*(torch_csr.sampled_mm(a, c, b.T).values() for a in (planned, plain)))


def test_any_view_and_batch(device):
    m = matrix(device).prepare(optimize=True)
    plain, wide = without_plans(m), whole_numbers((2, COLS, 260), device=device)
    for b in (wide[0, :, 1:129], wide[0, :, ::2], wide[0].T.contiguous().T, wide[0, :1].expand(COLS, -1), wide):
        assert_equal(m @ b, plain @ b)
        assert_equal(b.mT @ m.T, b.mT @ plain.T)
        x = whole_numbers((b.shape[-1], ROWS), device=device).T
        assert_equal(*(torch_csr.sampled_mm(a, x, b.mT).values() for a in (m, plain)))
    b, values = wide[0], whole_numbers((2, m.nnz), device=device)
    assert_equal(m.with_values(values) @ b, plain.with_values(values) @ b)
    assert_equal(torch_csr.addmm(b[0], m, b), plain @ b + b[0])
    frame = torch.ones(ROWS, 263, device=device)
    for out in (frame[:, 1:261], torch.ones(260, ROWS, device=device).T):
        assert_equal(torch_csr.addmm(out, m, b, out=out), plain @ b + 1)
    assert frame[:, [0, 261, 262]].eq(1).all()


def test_an_absent_entry_takes_no_part(device):
    m, b = matrix(device).prepare(optimize=True), whole_numbers((COLS, 140), device=device)
    b[0] = torch.inf
    x = whole_numbers((ROWS, 140), device=device)
    assert_equal(m @ b, without_plans(m) @ b)
    assert_equal(*(torch_csr.sampled_mm(a, x, b.T).values() for a in (m, without_plans(m))))


def step(m, values, b, c):
    m = m.with_values(values)
    return torch_csr.addmm(c, m, b, alpha=2), m @ b, torch_csr.sampled_mm(m, c, b.T).values()


def leaves(m):
    shapes = (m.nnz,), (COLS, 128), (ROWS, 128)
    return [whole_numbers(shape, device=m.device).requires_grad_() for shape in shapes]


def with_gradients(function, m, given):
    results = function(m, *given)
    return *results, *torch.autograd.grad(results, given, [x.detach().sign() for x in results])


def test_every_product_of_a_training_step_follows_the_order(device):
    m = matrix(device).prepare(optimize=True)
    given = leaves(m)
    with Calls() as calls:
        found = with_gradients(step, m, given)
    assert len(calls.names) == 9 and all(name.endswith("_scheduled") for name in calls.names)
    assert_close(found, with_gradients(step, without_plans(m), given), rtol=0, atol=0)


def test_a_backward_pass_under_autocast_rounds_as_without_the_order(device):
    m = matrix(device).prepare(optimize=True)
    given = leaves(m)

    def gradients(a):
        results = step(a, *given)
        with torch.autocast(device, torch.bfloat16):
            # 257 is 256 in bfloat16.
            return torch.autograd.grad(results, given, [257 * x.detach().sign() for x in results])

    assert_close(gradients(m), gradients(without_plans(m)), rtol=0, atol=0)


def test_the_kernels_visit_the_rows_that_the_schedule_names(device):
    m, b = matrix(device).prepare(optimize=True), whole_numbers((COLS, 128), device=device)
    schedule, expected = schedule_in(m._pattern.plans()).view(-1), m @ b
    row = int(schedule[(schedule if device == "cpu" else schedule[::3].repeat_interleave(3)).lt(ROWS).nonzero()[0]])
    schedule[int(schedule.eq(row).nonzero()[0])] = -1 if device == "cuda" else schedule[1]
    expected[row] = 0.5
    assert_equal(torch_csr.mm(m, b, out=torch.full_like(expected, 0.5)), expected)


@pytest.mark.cuda
@pytest.mark.parametrize(("length", "width", "is_followed"), [(20, 64, True), (20, 47, False), (40, 47, True)], ids=str)
def test_short_rows_follow_their_order_at_round_widths_alone(length, width, is_followed):
    crow, col, values = parts(from_lengths([length] * 100, 300, device="cuda"))
    schedule, b = row_order.schedule(crow, torch.arange(100, device="cuda")), torch.ones(300, width, device="cuda")
    schedule[:, 2] = 0  # Every row ends before it begins.
    result = ops._mm_scheduled(crow, col, values.abs(), (100, 300), False, b, False, "auto", schedule)
    assert bool(result.any()) != is_followed


@pytest.mark.cuda
def test_cuda_kernels_run_and_repeat():
    m = matrix("cuda").prepare(optimize=True)
    given = [x.detach().normal_() for x in leaves(m)]
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA], acc_events=True) as profile:
        first = step(m, *given)
        torch.cuda.synchronize()
    for kernel in ("multiply_scheduled", "join_pieces", "sample_scheduled"):
        assert any(kernel in event.name for event in profile.events())
    for _ in range(5):
        for ours, again in zip(first, step(m, *given)):
            assert_same_bits(ours, again)


def test_higher_derivatives_and_transforms(device):
    m = matrix(device).prepare(optimize=True)
    values, b, c = leaves(m)

    def derivatives(a):
        product = lambda v, x=b: a.with_values(v) @ x
        (of_b,) = torch.autograd.grad(product(values), b, c, create_graph=True)
        with forward_ad.dual_level():
            tangent = forward_ad.unpack_dual(product(forward_ad.make_dual(values.detach(), values), b.detach()))[1]
        mapped = torch.vmap(lambda x: product(values, x))(torch.stack([b, -b]))
        grad = torch.func.grad(lambda v: (product(v) * c).sum())(values)
        return *torch.autograd.grad(of_b, (values, c), b), tangent, mapped, grad

    assert_close(derivatives(m), derivatives(without_plans(m)), rtol=0, atol=0)


@pytest.mark.usefixtures("fresh_compiler")
def test_compiled_code_follows_the_order(device):
    m, graphs = matrix(device).prepare(optimize=True), []
    keep = lambda graph, _: graphs.append(graph.code) or make_boxed_func(graph)
    compiled = torch.compile(step, fullgraph=True, backend=aot_autograd(fw_compiler=keep))
    for _ in range(2):
        given = leaves(m)
        assert_close(with_gradients(compiled, m, given), with_gradients(step, without_plans(m), given), rtol=0, atol=0)
    assert [code.count("_scheduled.default(") for code in graphs] == [3, 6]


def test_operators(device):
    m = matrix(device).prepare(optimize=True)
    (values, b, c), schedule = leaves(m), schedule_in(m._pattern.plans())
    crow, col, size = m.crow_indices(), m.col_indices(), (ROWS, COLS)
    for operator, args in (
        (ops._mm_scheduled, (crow, col, values, size, False, b, False, "auto")),
        (ops._addmm_scheduled, (c, crow, col, values, size, False, b, False, 2, 3, "auto")),
        (ops._sampled_mm_scheduled, (crow, col, size, False, c, b.detach().T)),
    ):
        checks = ("test_schema", "test_faketensor", "test_autograd_registration")
        torch.library.opcheck(operator.default, (*args, schedule), test_utils=checks)
        with torch.no_grad(), pytest.raises(RuntimeError, match="schedule does not belong"):
            operator(*args, schedule[:5])


@pytest.mark.parametrize("grows", [False, True], ids=["fewer pieces", "more pieces"])
def test_indices_that_change(device, grows):
    """`refresh` rewrites the plans in place, for a CUDA graph that holds them. Without it they are dropped."""
    few, many = matrix(device, hubs=(9827, 1, 1)), matrix(device, hubs=(9000, 700, 129))
    items = lambda a: len(row_order.work_items(a.crow_indices(), torch.arange(ROWS, device=device)))
    assert items(few) < items(many)
    m, other = (few, many) if grows else (many, few)
    m, original = m.prepare(optimize=True), m.crow_indices().clone()
    given = [x.detach() for x in leaves(m)]
    run = lambda a: (*step(a, *given), a.with_values(given[0]).T @ given[2])
    found = run(m)
    if device == "cuda":
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            found = run(m)
    m.crow_indices().copy_(other.crow_indices()), m.col_indices().copy_(other.col_indices())
    m._pattern.refresh()
    given[0].neg_()
    if device == "cuda":
        graph.replay()
        assert_close(found, run(other), rtol=0, atol=0)
    assert m._pattern.has_row_order
    assert_close(run(m), run(other), rtol=0, atol=0)
    m.crow_indices().copy_(original)
    assert_close(run(m), run(without_plans(m)), rtol=0, atol=0)
    assert not m._pattern.has_row_order


def test_malformed_indices_get_no_plan(device):
    crow, col = (each.to(device, copy=True) for each in indices())
    col[5] = COLS
    m = CSRMatrix.from_parts(crow, col, torch.ones(len(col), device=device), (ROWS, COLS), check=False)
    with pytest.raises((RuntimeError, ValueError), match=r"col_indices\[5\]"):
        m.prepare(optimize=True)


@pytest.mark.parametrize("biased", [False, True])
def test_attention(device, biased):
    m = matrix(device).prepare(optimize=True)
    q, k, v = (torch.randn(n, 4, 16, device=device).transpose(0, 1).requires_grad_() for n in (ROWS, COLS, COLS))
    bias = torch.randn(4, m.nnz, device=device) if biased else None
    found, expected = (torch_csr.attention(a, q, k, v, bias=bias) for a in (m, without_plans(m)))
    assert_close(found, expected, rtol=1e-4, atol=1e-4)
    assert_close(*(torch.autograd.grad(x, (q, k, v), q) for x in (found, expected)), rtol=1e-3, atol=1e-3)
    # In another order the fused kernel splits other rows, so the bits tell that it followed the plan.
    assert device == "cpu" or torch.equal(found, expected) == biased
