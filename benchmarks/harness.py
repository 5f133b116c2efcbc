"""What every benchmark shares: its options, the clock, and a report that is saved as it grows."""

import argparse
import json
import platform
import sys
import time
import warnings
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import torch

from benchmarks import tables
from torch_csr._cli.timing import measure


def parser(description: str | None) -> argparse.ArgumentParser:
    options = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    options.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    options.add_argument("--budget", type=float, default=0.03, help="seconds to spend on one timing (%(default)s)")
    options.add_argument("--out", type=Path, metavar="DIR", help="write the results there as JSON and Markdown")
    return options


def sections_parser(description: str | None, sections: Iterable[str]) -> argparse.ArgumentParser:
    options = parser(description)
    options.add_argument("--section", nargs="+", choices=list(sections), default=list(sections))
    options.add_argument("--shrink", type=int, default=1, help="divides the sizes, for a quick trial")
    return options


def peak_bytes(call: Callable[[], object], device: str) -> int:
    """The most CUDA memory that `call` holds at once, its result included, before the allocator's rounding."""
    torch.cuda.reset_peak_memory_stats(device)
    before: int = torch.cuda.memory_stats(device)["requested_bytes.all.current"]
    call()
    peak: int = torch.cuda.memory_stats(device)["requested_bytes.all.peak"]
    return peak - before


class Table:
    """Cases by contestants. Made by `Report.table`."""

    def __init__(self, report: "Report", key: str) -> None:
        self._report, self._key = report, key

    def add(self, case: str, cells: dict[str, tables.Cell]) -> None:
        """Adds cells to the row `case`, shows them as progress, and saves the report."""
        self._report.data["tables"][self._key]["rows"].setdefault(case, {}).update(cells)
        shown = ", ".join(f"{column} {tables.format_cell(cell)}" for column, cell in cells.items())
        self._report.progress(f"{self._key} {case}: {shown}")
        self._report.save()


class Report:
    """A run's tables. With `--out DIR` they are kept in DIR/NAME.json and DIR/NAME.md."""

    def __init__(self, name: str, args: argparse.Namespace) -> None:
        warnings.filterwarnings("ignore", "Sparse (.* tensor support is in beta|invariant checks are implicitly)")
        self.name, self.device, self.budget, self.out = name, args.device, args.budget, args.out
        self.data: dict[str, Any] = {"device": _describe(self.device), "torch": str(torch.__version__), "tables": {}}
        self._start = time.perf_counter()

    def table(
        self,
        key: str,
        title: str,
        *,
        peers: Sequence[str],
        uncounted: dict[str, str] | None = None,
        tuning: bool = False,
    ) -> Table:
        """The table `key`. Each column in `peers` also appears divided by the column "ours", with the geometric
        mean and the worst case below. `uncounted` maps a peer to a case that its summary leaves out. A table for
        `tuning` is not published."""
        empty = {"title": title, "peers": list(peers), "uncounted": uncounted or {}, "rows": {}}
        self.data["tables"].setdefault(key, empty | ({"tuning": True} if tuning else {}))
        return Table(self, key)

    def time(self, call: Callable[[], object]) -> float | None:
        """`measure`, or None where the call raises, so that one failure costs one cell."""
        try:
            return measure(call, self.device, self.budget)
        except Exception as error:
            self.failed(error)
            return None

    def run(self, sections: Iterable[Callable[[], None]]) -> None:
        """Runs each section from the same seed, so that one failure costs one section. Prints the tables."""
        for section in sections:
            torch.manual_seed(0)
            try:
                section()
            except Exception as error:
                self.failed(error)
        self.finish()

    def failed(self, error: Exception) -> None:
        first_line = str(error).partition("\n")[0]
        self.progress(f"failed: {type(error).__name__}: {first_line:.200}")

    def progress(self, message: str) -> None:
        print(f"[{time.perf_counter() - self._start:5.1f} s] {message}", file=sys.stderr, flush=True)

    def save(self) -> None:
        if self.out:
            self.out.mkdir(parents=True, exist_ok=True)
            (self.out / f"{self.name}.json").write_text(json.dumps(self.data, indent=1) + "\n")

    def finish(self) -> None:
        """Prints the tables as Markdown, and saves them."""
        text = tables.render(self.name, self.data)
        print(text)
        self.save()
        if self.out:
            (self.out / f"{self.name}.md").write_text(text)


def _describe(device: str) -> str:
    if torch.device(device).type == "cuda":
        return torch.cuda.get_device_name(device)
    threads = torch.get_num_threads()
    return f"{platform.machine()} CPU, {threads} thread{'s' * (threads > 1)}"
