"""Sample inputs for the table in `opinfos`. Each function takes `Make` and yields `SampleInput`s."""

import dataclasses

import torch
from torch.testing._internal.opinfo.core import SampleInput

from .matrices import FLOAT8, random_sparse, whole_numbers
from .reference import densify

CSC = torch.sparse_csc


@dataclasses.dataclass
class Make:
    """Builds operands of one device and dtype."""

    device: str
    dtype: torch.dtype
    index_dtype: torch.dtype

    def dense(self, *shape):
        return whole_numbers(shape, self.dtype, self.device)

    def sparse(self, *args, **options):
        return random_sparse(*args, **options, dtype=self.dtype, index_dtype=self.index_dtype, device=self.device)

    def matrices(self, csc=True):
        """Single matrices. The first is an ordinary one."""
        yield self.sparse(13, 22)
        yield self.sparse(7, 5, 1.0)
        yield self.sparse(1, 1, 1.0)
        yield self.sparse(4, 6, 0.0)
        yield self.sparse(0, 3)
        yield self.sparse(3, 0)
        yield self.sparse(9, 11, order="unsorted")
        # Eight bits cannot hold the partial sums of duplicates exactly.
        repeats = "unsorted" if self.dtype in FLOAT8 else "duplicates"
        yield self.sparse(9, 11, 0.6, order=repeats)
        if csc:
            yield self.sparse(13, 22, layout=CSC)
            yield self.sparse(6, 5, 0.6, layout=CSC, order=repeats)

    def batches(self):
        yield self.sparse(5, 7, batch=(3,))
        yield self.sparse(4, 6, batch=(2, 3), order="unsorted")
        yield self.sparse(5, 7, batch=(2,), layout=CSC)
        yield self.sparse(5, 7, 0.0, batch=(2,))

    def tensors(self):
        yield from self.matrices()
        yield from self.batches()
        yield self.sparse(4, 6, dense=(3,))
        yield self.sparse(4, 6, dense=(0,))
        yield self.sparse(4, 5, batch=(2,), dense=(2, 3), layout=CSC)

    def scalars(self):
        """An alpha and a beta that the dtype can hold."""
        if self.dtype == torch.bool:
            return True, False
        return (2 - 1j, 3j) if self.dtype.is_complex else (-0.5, 2) if self.dtype.is_floating_point else (2, 3)


def to_dense(make):
    return (SampleInput(a) for a in make.tensors())


def from_dense(make):
    sources = [*make.matrices(csc=False), make.sparse(5, 7, batch=(3,)), make.sparse(4, 70, batch=(2, 2))]
    return (SampleInput(densify(a).to(make.device)) for a in sources)


def transpose(make):
    return (SampleInput(a) for a in (*make.matrices(), *make.batches()))


def change_layout(make):
    yield SampleInput(make.sparse(13, 22))
    yield SampleInput(make.sparse(4, 6, 0.0))
    yield SampleInput(make.sparse(5, 7, batch=(3,)))


def add_in_place(make):
    alpha, _ = make.scalars()
    for a in make.tensors():
        yield SampleInput(make.dense(*a.shape), a)
        yield SampleInput(make.dense(*a.shape), a, alpha=alpha)
    yield SampleInput(make.dense(2, 3, 5, 7), make.sparse(5, 7), alpha=alpha)
    yield SampleInput(make.dense(2, 3, 5, 7), make.sparse(5, 7, batch=(3,)))
    yield SampleInput(make.dense(2, 3, 5, 7), make.sparse(5, 7, batch=(2, 1)))
    yield SampleInput(make.dense(5, 7), make.sparse(1, 7, 0.6))
    yield SampleInput(make.dense(5, 7), make.sparse(5, 1, 0.6))
    yield SampleInput(make.dense(5, 7, 3), make.sparse(5, 7, dense=(1,)))


def add(make):
    yield from add_in_place(make)
    for shape in ((), (7,), (5, 1), (2, 1, 1), (0, 5, 7)):
        yield SampleInput(make.dense(*shape), make.sparse(5, 7), alpha=make.scalars()[0])
    yield SampleInput(make.dense(2, 1, 5, 7), make.sparse(5, 7, batch=(3,)))


def mm(make, csc=True):
    for a in make.matrices(csc):
        yield SampleInput(a, make.dense(a.shape[1], 5))
    for n in (0, 1, 16):
        yield SampleInput(make.sparse(13, 22), make.dense(22, n))


def mm_reduce(make):
    return mm(make, csc=False)


def mv(make):
    return (SampleInput(a, make.dense(a.shape[1])) for a in make.matrices())


def bmm(make):
    for a in make.batches():
        if a.dim() == 3:
            yield SampleInput(a, make.dense(len(a), a.shape[-1], 4))
            yield SampleInput(make.dense(len(a), 4, a.shape[-2]), a)


def dense_first(make):
    for a in make.matrices():
        yield SampleInput(make.dense(5, a.shape[0]), a)
    for m in (0, 1, 16):
        yield SampleInput(make.dense(m, 13), make.sparse(13, 22))


def mm_either_side(make):
    yield from mm(make)
    yield from dense_first(make)


def matmul(make):
    """Everything that the explicit `mm` takes."""
    for family in (mm_either_side, mv, bmm):
        yield from family(make)
    yield SampleInput(make.dense(13), make.sparse(13, 22))
    yield SampleInput(make.sparse(5, 7), make.dense(2, 3, 7, 4))
    yield SampleInput(make.sparse(5, 7, layout=CSC), make.dense(3, 7, 4))
    yield SampleInput(make.sparse(5, 7), make.dense(0, 7, 4))
    yield SampleInput(make.dense(2, 3, 4, 5), make.sparse(5, 7))
    yield SampleInput(make.sparse(5, 7, batch=(3,)), make.dense(7, 4))
    yield SampleInput(make.sparse(5, 7, batch=(3,)), make.dense(7))
    yield SampleInput(make.sparse(5, 7, batch=(3,)), make.dense(2, 1, 7, 4))
    yield SampleInput(make.sparse(5, 7, batch=(2, 1)), make.dense(3, 7, 4))


def transposed_mm(make):
    return (SampleInput(a, make.dense(a.shape[0], 5)) for a in make.matrices())


def linear(make):
    for a in make.matrices():
        yield SampleInput(make.dense(5, a.shape[1]), a)
        yield SampleInput(make.dense(5, a.shape[1]), a, make.dense(a.shape[0]))


def with_addend(products, broadcast=True):
    """Turns the samples of a product into those of `beta * c + alpha * product`."""

    def samples(make):
        alpha, beta = make.scalars()
        for i, sample in enumerate(products(make)):
            left, right = sample.input, sample.args[0]
            shape = (torch.empty(left.shape) @ torch.empty(right.shape)).shape
            yield SampleInput(make.dense(*shape), left, right, alpha=alpha, beta=beta)
            if i == 0:
                yield SampleInput(make.dense(*shape), left, right)
                yield SampleInput(make.dense(*shape), left, right, alpha=0, beta=beta)
                yield SampleInput(make.dense(*shape), left, right, alpha=alpha, beta=0)
                for smaller in ((), shape[-1:], (*shape[:-1], 1)) if broadcast else ():
                    yield SampleInput(make.dense(*smaller), left, right, beta=beta)

    return samples


def sampled_mm(make, csc=True):
    for a in (*make.matrices(csc), *make.batches()):
        if csc or a.layout != CSC:
            *batch, rows, cols = a.shape
            yield SampleInput(a, make.dense(*batch, rows, 5), make.dense(*batch, 5, cols))
    for k in (0, 1, 16):
        yield SampleInput(make.sparse(13, 22), make.dense(13, k), make.dense(k, 22))


def sampled_addmm(make):
    alpha, beta = make.scalars()
    for sample in sampled_mm(make, csc=False):
        yield SampleInput(sample.input, *sample.args, alpha=alpha, beta=beta)
        yield SampleInput(sample.input, *sample.args, beta=0)
