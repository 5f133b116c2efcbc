"""Turns a report's JSON into Markdown."""

import math
import statistics
from collections.abc import Iterable
from typing import Any

Cell = float | str | None  # None: the call failed or was not made.

# cuSPARSE is far off on a few inputs, and one such case would decide a mean.
RATIO_CAPS = {"cuSPARSE": 4}
TITLES = {
    "gpu": "Conversions, addition and products on the GPU",
    "survey": "Products against cuSPARSE, with int32 indices",
    "cpu": "Conversions, addition and products on the CPU",
    "cpu_int32": "Conversions, addition and products on the CPU, with int32 indices",
    "training": "Training steps and layers",
    "packed": "Layers with a cold cache",
    "pyg": "PyTorch Geometric with `accelerate`",
    "layout": "Building, selecting and padding",
    "reductions": "Sums, scaling and softmax on the GPU",
    "reductions_cpu": "Sums, scaling and softmax on the CPU",
    "indexing": "Selecting columns and sparse products on the GPU",
    "indexing_cpu": "Selecting columns and sparse products on the CPU",
    "dropin": "What PyTorch computes already, with and without enable()",
    "growth": "Growth of time and memory",
    "attention": "Attention on the GPU",
    "optimize": "Products after `prepare(optimize=True)`",
}
LEGEND = {
    "ours": "torch_csr",
    "stock": "PyTorch without torch_csr",
    "cuSPARSE": "cuSPARSE, called directly with everything prepared",
    "algorithm": "The fastest cuSPARSE algorithm for the case",
    "no plan": "torch_csr without `prepare(optimize=True)`",
    "ordered cuSPARSE": "cuSPARSE on a copy of the matrix with its rows in our order, in which the result stays",
    "plan / matrix": "The bytes of the larger plans, forward or backward, over the matrix's in bfloat16",
    "floor": "The time to move the same bytes at the speed of a plain fill or copy",
    "SciPy": "SciPy, on one thread and with its own int32 indices",
    "values.copy_": "Copying the values into a tensor that is already there",
    "all threads": "torch_csr on all threads",
    "workspace %": "Our extra memory, as a share of the output, or for a product of the operands",
    "peak / operands": "Peak memory of the first step, which builds the transpose, over the bytes of the operands",
    "peak / held": "Peak memory, the operand included, over the bytes of the operand and the result",
    "index_put": "The same layer in plain PyTorch: `F.linear` with `weight.index_put(...)`",
    "PyG": "PyTorch Geometric's own code",
    "new graph": "Our time if the `edge_index` is new in every step",
    "PyG MB": "PyG's peak memory in a step, beyond its inputs",
    "ours MB": "Our peak memory in a step on a new graph, beyond its inputs",
    "dense": "`nn.Linear` with the same weight",
    "packed": "`PackedLinear` with the same weight",
    "density": "Where our time crosses that of `nn.Linear`, interpolated between the measured densities",
    "pad_sequence": "`torch.nn.utils.rnn.pad_sequence`",
    "cat + jagged": "`torch.cat`, then PyTorch's private `_jagged_to_padded_dense_forward`",
    "dense kB": "The size of the dense result",
    "dense upload": "Copying the dense tensor to the device",
    "index_put_": "Uploading the edges, then `zeros(...).index_put_(...)`",
    "loss": "The mean squared error of the best net at the end",
    "baddbmm": "`torch.baddbmm` with dense weights",
    "MB moved": "The bytes of the layer's input and output",
    "small": "Our time on the smaller matrix",
    "large": "Our time on the larger matrix",
    "time factor": "The larger matrix's time over the smaller's",
    "memory factor": "The larger matrix's peak memory over the smaller's",
}


def format_cell(cell: Cell) -> str:
    if cell is None:
        return "–"
    if isinstance(cell, str):
        return cell
    return f"{cell:.0f}" if abs(cell) >= 100 else f"{cell:.3g}"


def ratios(table: dict[str, Any], peer: str) -> dict[str, float]:
    """The peer's figure over ours, for each case that has both."""
    return {case: row[peer] / row["ours"] for case, row in table["rows"].items() if row.get(peer) and row.get("ours")}


def summary(table: dict[str, Any], peer: str) -> tuple[float, float, str] | None:
    """The geometric mean of `ratios`, each capped by `RATIO_CAPS`, the worst of them, and its case."""
    counted = {case: ratio for case, ratio in ratios(table, peer).items() if case != table["uncounted"].get(peer)}
    if not counted:
        return None
    worst, cap = min(counted, key=counted.__getitem__), RATIO_CAPS.get(peer, math.inf)
    return statistics.geometric_mean(min(ratio, cap) for ratio in counted.values()), counted[worst], worst


def markdown(header: list[str], rows: Iterable[list[str]], align: str = "---:") -> str:
    rule = ["---"] + [align] * (len(header) - 1)
    return "".join(f"| {' | '.join(line)} |\n" for line in [header, rule, *rows])


def render_table(table: dict[str, Any]) -> str:
    columns = list(dict.fromkeys(column for row in table["rows"].values() for column in row))
    peers = {peer: found for peer in table["peers"] if (found := summary(table, peer))}
    by_peer = [ratios(table, peer) for peer in peers]
    rows = [
        [case, *(format_cell(row.get(column)) for column in columns)]
        + [f"{of_peer[case]:.2f}" if case in of_peer else "–" for of_peer in by_peer]
        for case, row in table["rows"].items()
    ]
    if peers and len(rows) > 1:
        for place, label in enumerate(["Geometric mean", "Worst case"]):
            rows.append([f"**{label}**", *[""] * len(columns), *(f"**{of[place]:.2f}**" for of in peers.values())])
    text = markdown(["Case", *columns, *(f"{peer} / ours" for peer in peers)], rows)
    notes = [
        f"\nThe summary for {peer} leaves out `{table['uncounted'][peer]}`.\n"
        for peer in peers
        if peer in table["uncounted"]
    ]
    return text + "".join(notes)


def render_speedups(tables: Iterable[dict[str, Any]]) -> str:
    """One line for each table and peer, or nothing if no table has a peer."""
    rows = []
    for table in tables:
        for peer in table["peers"]:
            if peer != "floor" and (found := summary(table, peer)):
                mean, worst, case = found
                each = ratios(table, peer).values()
                lost = f"{sum(ratio < 1 for ratio in each)} of {len(each)}"
                rows.append([table["title"], peer, f"{mean:.2f}×", f"{worst:.2f}× ({case})", f"{max(each):.2f}×", lost])
    return (
        markdown(["Speed-up", "Over", "Geometric mean", "Worst case", "Best case", "Cases lost"], rows) if rows else ""
    )


def render(name: str, report: dict[str, Any]) -> str:
    filled = [table for table in report["tables"].values() if table["rows"]]
    columns = {column for table in filled for row in table["rows"].values() for column in row}
    parts = [
        f"# {TITLES[name]}\n",
        f"{report['device']}, torch {report['torch']}. Times are microseconds per call, unless a heading names\n"
        "another unit. [Performance](../performance.md#method) gives the method and the commands.\n",
        markdown(["Column", "Meaning"], ([key, text] for key, text in LEGEND.items() if key in columns), "---"),
    ]
    if speedups := render_speedups(filled):
        caps = [
            f" In a mean over {peer}, a ratio counts as {cap} at most."
            for peer, cap in RATIO_CAPS.items()
            if peer in columns
        ]
        note = f"A speed-up is the peer's figure over ours, so below 1 we lose.{''.join(caps)}\n"
        parts += ["## Summary\n", note, speedups]
    return "\n".join(parts + [f"## {table['title']}\n\n{render_table(table)}" for table in filled])
