#!/usr/bin/env python3
"""Writes a series of four patches for a PyTorch checkout, which `git am` accepts. The checkout is only read."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

from benchmarks import tables
from tools.patches.edits import Misfit
from tools.patches.series import PARTS, SERIES, Patch, read_touched, write_touched


def figures(patch: Patch, results: dict[str, Any]) -> Iterator[str]:
    for key in patch.figures:
        table = results.get("tables", {}).get(key) if isinstance(results, dict) else None
        if not (found := table and tables.summary(table, "stock")):
            raise Misfit(f"the benchmark results lack the table {key}, which benchmarks.upstream measures")
        mean, worst, case = found
        average = f"{mean:.2f}x in the geometric mean of {len(tables.ratios(table, 'stock'))} cases"
        yield f"- {table['title']}: {average}, {worst:.2f}x at worst ({case})"


def message(patch: Patch, results: dict[str, Any]) -> str:
    subject, *paragraphs = (PARTS / patch.name / "message.txt").read_text().strip().split("\n\n")
    *body, references = [textwrap.fill(text, 72) for text in paragraphs[:-1]] + paragraphs[-1:]
    if measured := [textwrap.fill(line, 72, subsequent_indent="  ") for line in figures(patch, results)]:
        setting = f"Speed over torch {results['torch']} on {results['device']}, on torch_csr's benchmark matrices:"
        body += [textwrap.fill(setting, 72), "\n".join(measured)]
    return "\n\n".join([subject, *body, references])


def author(checkout: Path) -> list[str]:
    """Options that make git commit as whoever commits in `checkout`."""
    options = []
    for key, default in {"user.name": "torch_csr", "user.email": "torch_csr@localhost"}.items():
        known = subprocess.run(["git", "-C", checkout, "config", key], capture_output=True, text=True).stdout.strip()
        options += ["-c", f"{key}={known or default}"]
    return options


def write_series(checkout: Path, out: Path, results: dict[str, Any]) -> list[str]:
    """Commits the series in a scratch repository, and has git write it out."""
    if not (checkout / "aten/src/ATen").is_dir():
        raise Misfit(f"{checkout} is not a PyTorch checkout: it has no aten/src/ATen")
    files = read_touched(checkout)
    # The user's hooks, signing and diff settings have no place in the scratch repository.
    environment = {name: value for name, value in os.environ.items() if not name.startswith("GIT_")}
    environment |= {"GIT_CONFIG_GLOBAL": os.devnull, "GIT_CONFIG_NOSYSTEM": "1"}
    identity = author(checkout)

    with tempfile.TemporaryDirectory() as scratch:

        def git(*args: str) -> str:
            return subprocess.check_output(["git", *identity, *args], cwd=scratch, env=environment, text=True)

        def commit(text: str) -> None:
            write_touched(Path(scratch), files)
            git("add", "--force", "--all")
            git("commit", "--quiet", "--allow-empty", "--message", text)

        git("init", "--quiet", "--initial-branch=series")
        commit("Base")
        for patch in SERIES:
            for edit in patch.edits:
                edit.apply(files)
            commit(message(patch, results))
        return git("format-patch", f"-{len(SERIES)}", "--output-directory", str(out.resolve())).splitlines()


def main() -> None:
    options = argparse.ArgumentParser(description=__doc__)
    options.add_argument("checkout", type=Path, metavar="PYTORCH_CHECKOUT")
    options.add_argument("out", type=Path, metavar="OUT_DIR")
    results = PARTS / "results.json"
    options.add_argument("--results", type=Path, default=results, help="benchmark results to quote (%(default)s)")
    args = options.parse_args()
    try:
        print(*write_series(args.checkout, args.out, json.loads(args.results.read_text())), sep="\n")
    except (Misfit, OSError, ValueError, subprocess.CalledProcessError) as error:
        raise SystemExit(f"{options.prog}: {error}") from None


if __name__ == "__main__":
    main()
