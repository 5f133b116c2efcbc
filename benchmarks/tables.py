"""Turns a report's JSON into Markdown."""

import statistics
from collections.abc import Iterable
from typing import Any

Cell = float | str | None  # None: the call failed or was not made.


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
    """The geometric mean of `ratios`, the worst of them, and its case."""
    counted = {case: ratio for case, ratio in ratios(table, peer).items() if case != table["uncounted"].get(peer)}
    if not counted:
        return None
    worst = min(counted, key=counted.__getitem__)
    return statistics.geometric_mean(counted.values()), counted[worst], worst


def markdown(header: list[str], rows: Iterable[list[str]]) -> str:
    rule = ["---"] + ["---:"] * (len(header) - 1)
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
    if peers:
        for place, label in enumerate(["Geometric mean", "Worst case"]):
            rows.append([f"**{label}**", *[""] * len(columns), *(f"**{of[place]:.2f}**" for of in peers.values())])
    text = markdown(["Case", *columns, *(f"{peer} / ours" for peer in peers)], rows)
    notes = [
        f"\nThe summary for {peer} leaves out `{table['uncounted'][peer]}`.\n"
        for peer in peers
        if peer in table["uncounted"]
    ]
    return f"### {table['title']}\n\n{text}{''.join(notes)}"


def render_summary(report: dict[str, Any]) -> str:
    rows = [
        [table["title"], peer, f"{found[0]:.2f}", f"{found[1]:.2f} ({found[2]})"]
        for table in report["tables"].values()
        for peer in table["peers"]
        if (found := summary(table, peer))
    ]
    return markdown(["Peer over ours", "Peer", "Geometric mean", "Worst case"], rows)


def render(report: dict[str, Any]) -> str:
    intro = f"{report['device']}, torch {report['torch']}. Microseconds per call unless a heading says otherwise.\n"
    filled = [render_table(table) for table in report["tables"].values() if table["rows"]]
    return "\n".join([intro, *filled, "### Summary\n", render_summary(report)])
