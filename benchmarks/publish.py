"""Brings docs/ up to date with benchmark results. Needs no GPU.

    python -m benchmarks.publish results/gpu.json results/training.json

Each file's cases replace those of the same name in docs/results/NAME.json. From the files there it writes NAME.md and
the charts, and refills each block between `<!-- begin X -->` and `<!-- end X -->` in README.md and docs/*.md.
X is `speedups`, `headline`, `peak_memory`, a REPORT for its summary, or one table as REPORT/TABLE.
Tables for tuning are left out.
"""

import argparse
import json
import re
from pathlib import Path
from typing import Any

from benchmarks import charts, tables

BLOCK = re.compile(r"(<!-- begin (\S+) -->\n).*?(<!-- end \2 -->)", re.DOTALL)
# The tables that the block `speedups` sums up.
SPEEDUPS = {
    "gpu": ["to_dense", "add", "to_sparse_csr", "mm", "mm_bfloat16", "mm_real", "backward", "sampled_mm", "transpose"],
    "training": ["gradients", "geometric", "delta", "linear"],
    "layout": ["pad", "edges", "sparse_add"],
}


def merge(source: Path, folder: Path) -> None:
    new, stored = json.loads(source.read_text()), folder / source.name
    if new.get("peers_reused"):
        raise SystemExit(f"{source} took its peers from another run. Measure again without --peers-from")
    old = json.loads(stored.read_text()) if stored.exists() else {**new, "tables": {}}
    if (old["device"], old["torch"]) != (new["device"], new["torch"]):
        raise SystemExit(f"{stored} is from {old['device']} with torch {old['torch']}. Delete it to start anew")
    for key, table in new["tables"].items():
        if not table.get("tuning"):
            old["tables"][key] = {**table, "rows": old["tables"].get(key, {}).get("rows", {}) | table["rows"]}
    stored.write_text(json.dumps(old, indent=1) + "\n")


def headline(report: dict[str, Any]) -> str:
    def speedup(table: dict[str, Any], peer: str) -> str:
        found = tables.summary(table, peer)
        return f"{found[0]:.1f}×" if found else "–"

    measured = [report["tables"][key] for key in charts.HEADLINE if key in report["tables"]]
    rows = [[table["title"], speedup(table, "stock"), speedup(table, "cuSPARSE")] for table in measured]
    return tables.markdown([f"{report['device']}, geometric mean", "Over stock", "Over cuSPARSE"], rows)


def block(name: str, reports: dict[str, Any]) -> str:
    measured = {f"{of}/{key}": table for of, report in reports.items() for key, table in report["tables"].items()}
    if name == "speedups":
        names = [f"{of}/{key}" for of, keys in SPEEDUPS.items() for key in keys]
        return tables.render_speedups(measured[each] for each in names if each in measured)
    if name == "headline" and "gpu" in reports:
        return headline(reports["gpu"])
    if name == "peak_memory" and "training/gradients" in measured:
        rows = measured["training/gradients"]["rows"]
        peak, case = max((row.get("peak / operands", 0), case) for case, row in rows.items())
        return f"A first step peaks at up to {peak:.2f} times the memory of its operands ({case}).\n"
    if name in reports:
        return tables.render_speedups(reports[name]["tables"].values())
    if name in measured:
        return tables.render_table(measured[name])
    raise SystemExit(f"No results for the block {name!r}")


def main() -> None:
    options = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    options.add_argument("results", nargs="*", type=Path, help="JSON files that benchmarks wrote with --out")
    options.add_argument("--root", type=Path, default=Path(__file__).parent.parent, help="the repository to update")
    args = options.parse_args()
    folder = args.root / "docs" / "results"
    folder.mkdir(parents=True, exist_ok=True)
    for source in args.results:
        merge(source, folder)

    reports = {path.stem: json.loads(path.read_text()) for path in sorted(folder.glob("*.json"))}
    for name, report in reports.items():
        (folder / f"{name}.md").write_text(tables.render(name, report))
    if "gpu" in reports:
        charts.draw_all(reports["gpu"], folder)
    for page in [*args.root.glob("README.md"), *args.root.glob("docs/*.md")]:
        page.write_text(BLOCK.sub(lambda found: found[1] + block(found[2], reports) + found[3], page.read_text()))
    print(block("speedups", reports))


if __name__ == "__main__":
    main()
