"""The project's speed and memory targets, and a table of how the measurements meet them."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from benchmarks import tables

Reports = dict[str, dict[str, Any]]


class Speedup(NamedTuple):
    """The peer's time over ours, at least. `table` is REPORT/TABLE."""

    table: str
    peer: str
    mean: float | None
    worst: float | None


class Ceiling(NamedTuple):
    """A column's figure, at most: in one case, or in all."""

    table: str
    column: str
    most: float
    label: str
    case: str | None = None


SPEEDUPS = [
    Speedup("gpu/to_dense", "floor", 0.85, 0.7),
    Speedup("gpu/to_dense", "cuSPARSE", 1.4, 1.0),
    Speedup("gpu/add", "floor", 0.9, 0.8),
    Speedup("gpu/to_sparse_csr", "stock", 2.5, 1.3),
    Speedup("gpu/mm", "stock", 1.9, 1.0),
    Speedup("gpu/mm", "cuSPARSE", 1.2, 0.7),
    Speedup("gpu/mm_bfloat16", "stock", 2.7, 1.0),
    Speedup("gpu/mm_bfloat16", "cuSPARSE", 1.45, 0.7),
    Speedup("gpu/mm_real", "stock", 1.7, 1.0),
    Speedup("gpu/backward", "stock", 3.0, 1.8),
    Speedup("gpu/sampled_mm", "stock", 1.5, 1.0),
    Speedup("gpu/sampled_mm_row_major", "stock", 1.5, 1.0),
    Speedup("training/gradients", "stock", 3.5, None),
    Speedup("training/geometric", "stock", None, 1.3),
    Speedup("training/delta", "index_put", None, 1.0),
    Speedup("training/delta_memory", "index_put", None, 1.0),
    Speedup("training/linear", "dense", None, 1.0),
    Speedup("layout/pad", "pad_sequence", 20, None),
    Speedup("layout/pad", "cat + jagged", None, 1.0),
    Speedup("layout/edges", "index_put_", None, 1.5),
    Speedup("layout/rows", "floor", None, 0.7),
]
CEILINGS = [
    Ceiling("gpu/to_dense", "ours", 12, "µs on `small`", "small"),
    Ceiling("gpu/add", "ours", 12, "µs on `small`", "small"),
    Ceiling("gpu/to_dense", "workspace %", 1, "workspace, % of the output"),
    Ceiling("gpu/add", "workspace %", 1, "workspace, % of the output"),
    Ceiling("gpu/mm", "workspace %", 100, "workspace, % of the operands"),
    Ceiling("gpu/mm_bfloat16", "workspace %", 100, "workspace, % of the operands"),
    Ceiling("training/gradients", "peak / operands", 4, "peak memory over the operands'", "products-like"),
    Ceiling("layout/evolution", "ours", 270, "µs a generation"),
    Ceiling("layout/evolution", "loss", 0.02, "loss of the best seed", "best seed"),
]


def find(reports: Reports, name: str) -> dict[str, Any] | None:
    report, key = name.split("/")
    return reports.get(report, {}).get("tables", {}).get(key)


def _verdict(table: dict[str, Any], met: bool) -> str:
    if failures := sum(not row.get("ours") for row in table["rows"].values()):
        return f"**{failures} failed**"
    return "yes" if met else "**no**"


def _speedup_rows(reports: Reports) -> Iterator[list[str]]:
    for target in SPEEDUPS:
        if (table := find(reports, target.table)) and (found := tables.summary(table, target.peer)):
            mean, worst, case = found
            met = mean >= (target.mean or 0) and worst >= (target.worst or 0)
            goals = [f"≥ {goal}" if goal else "–" for goal in (target.mean, target.worst)]
            figures = [f"{mean:.2f}", goals[0], f"{worst:.2f} ({case})", goals[1]]
            yield [table["title"], target.peer, *figures, _verdict(table, met)]


def _ceiling_rows(reports: Reports) -> Iterator[list[str]]:
    for target in CEILINGS:
        if table := find(reports, target.table):
            cells = [row.get(target.column) for case, row in table["rows"].items() if target.case in (None, case)]
            if figures := [cell for cell in cells if cell is not None]:
                verdict = _verdict(table, max(figures) <= target.most)
                yield [table["title"], target.label, tables.format_cell(max(figures)), f"≤ {target.most}", verdict]


def render(reports: Reports) -> str:
    """The targets for which `reports` hold measurements."""
    header = ["Peer's time over ours", "Peer", "Geometric mean", "Target", "Worst case", "Target", "Met"]
    speedups = tables.markdown(header, _speedup_rows(reports))
    ceilings = tables.markdown(["Expression", "Measure", "Largest", "Target", "Met"], _ceiling_rows(reports))
    return f"{speedups}\n{ceilings}"
