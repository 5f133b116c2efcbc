"""Times one expression with and without the drop-in, having checked its result and that our kernel ran."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

import torch_csr
from benchmarks.harness import Report, peak_bytes
from benchmarks.tables import Cell
from torch_csr import _dropin

Cells = dict[str, Cell]
Rows = Iterator[tuple[str, Cells]]  # What follows the matrix's name in the case's, and the cells.
Expression = Callable[[], Tensor]


def arrays(x: Tensor) -> list[Tensor]:
    return [x] if x.layout == torch.strided else [x.crow_indices(), x.col_indices(), x.values()]


def size_of(*tensors: Tensor) -> int:
    return sum(array.nbytes for tensor in tensors for array in arrays(tensor))


def agrees(result: Tensor, expected: Tensor, tolerance: float) -> bool:
    """Whether indices are equal, and values within `tolerance` of the largest expected one."""
    *indices, (values, right) = zip(arrays(result), arrays(expected))
    if values.shape != right.shape or not all(torch.equal(*pair) for pair in indices):
        return False
    return bool((values - right).abs_().max() <= tolerance * right.abs().max())


@dataclass
class Contest:
    report: Report
    widths: Sequence[int]
    with_peers: bool = True
    with_stock: bool = True
    with_strategies: bool = False

    @property
    def on_cuda(self) -> bool:
        return torch.device(self.report.device).type == "cuda"

    def stock(self, expression: Expression, column: str = "stock") -> Cells:
        return {column: self.report.time(expression)} if self.with_peers and self.with_stock else {}

    def ours(self, expression: Expression, expected: Tensor, tolerance: float = 0.0) -> Cells:
        """The time under `enable()`. A wrong result gets no time, and a fall-back gets a note."""
        with torch_csr.enabled():
            before = _dropin.total_hits()
            try:
                right = agrees(expression(), expected, tolerance)
            except Exception as error:
                self.report.failed(error)
                return {"ours": None, "note": "raised"}
            if not right:
                return {"ours": None, "note": "wrong result"}
            note: Cells = {"note": "fell back"} if _dropin.total_hits() == before else {}
            return {"ours": self.report.time(expression), **note}

    def strategies(self, expression: Expression, expected: Tensor, tolerance: float) -> Cells:
        """The time of each product kernel, forced in turn."""
        cells: Cells = {}
        if self.with_strategies and self.on_cuda:
            for name in torch.ops.aten_csr._mm_strategies():
                torch.ops.aten_csr._force_mm_strategy(name)
                cells[name] = self.ours(expression, expected, tolerance)["ours"]
            torch.ops.aten_csr._force_mm_strategy("auto")
        return cells

    def workspace(self, expression: Expression, output_bytes: int, whole: int) -> Cells:
        """What our call holds beyond its output, as a percentage of `whole`."""
        if not self.on_cuda:
            return {}
        with torch_csr.enabled():
            extra = peak_bytes(expression, self.report.device) - output_bytes
        return {"workspace %": round(100 * extra / whole, 3)}


@dataclass
class Section:
    """One table: `rows` measures it on a float32 matrix with int64 indices."""

    title: str
    rows: Callable[[Contest, Tensor], Rows]
    peers: Sequence[str] = ("stock",)
    uncounted: dict[str, str] = field(default_factory=dict)
