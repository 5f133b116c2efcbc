"""The benchmarks run, refuse to time a wrong result, and their figures reach the docs unchanged."""

import argparse
import json
import shutil
from pathlib import Path

import pytest
import torch
from support.checks import run_main

from benchmarks import (
    attention,
    contest,
    conversions,
    dropin,
    gpu,
    harness,
    indexing,
    optimize,
    products,
    publish,
    reductions,
    survey,
    tables,
    workloads,
)


def results(rows, **more):
    table = {"title": "to_dense", "peers": ["stock", "floor"], "uncounted": {"floor": "small"}, "rows": rows}
    return {"device": "a GPU", "torch": "2.11.0", "tables": {"to_dense": table}, **more}


def test_every_section_runs_and_is_published(monkeypatch, tmp_path, device):
    tiny = {"tiny": lambda device: workloads.uniform(40, 50, 0.1, device)}
    monkeypatch.setattr(workloads, "DENSIFY", tiny)
    monkeypatch.setattr(conversions, "AWKWARD", tiny)
    monkeypatch.setattr(workloads, "MULTIPLY", tiny)
    options = ["--matrix", "tiny", "--width", 1, 16, "--budget", 0, "--device", device]
    run_main(gpu, *options, "--out", tmp_path)
    measured = json.loads((tmp_path / "gpu.json").read_text())["tables"]
    assert list(measured) == [*conversions.SECTIONS, *conversions.AWKWARD_SECTIONS, *products.SECTIONS]
    for key, table in measured.items():
        assert table["rows"] and all(row["ours"] for row in table["rows"].values()), key
    if device == "cuda":
        assert all(row["cuSPARSE"] for key in ("to_dense", "mm") for row in measured[key]["rows"].values())

    (tmp_path / "README.md").write_text("before\n<!-- begin gpu/mm -->\nstale\n<!-- end gpu/mm -->\nafter\n")
    run_main(publish, tmp_path / "gpu.json", "--root", tmp_path)
    page = (tmp_path / "README.md").read_text()
    assert "| tiny N=16 |" in page and "stale" not in page and page.endswith("after\n")
    assert "to_dense" in (tmp_path / "docs/results/conversions.svg").read_text()


def test_products_with_a_row_order_are_right_and_timed(monkeypatch, tmp_path, device):
    tiny = {"tiny": lambda device: workloads.communities(300, 3000, 0.3, {30: 0.8}, device)}
    monkeypatch.setattr(workloads, "CLUSTERED", tiny)
    monkeypatch.setattr(workloads, "MULTIPLY", tiny)
    monkeypatch.setattr(optimize, "SHORT_ROWS", {})
    run_main(optimize, "--matrices", tmp_path, "--budget", 0, "--device", device, "--out", tmp_path)
    measured = json.loads((tmp_path / "optimize.json").read_text())["tables"]
    assert measured.pop("planning")["rows"]["tiny"]["row order"] == "none"
    assert [len(table["rows"]) for table in measured.values()] == [3, 2, 2, 2, 3, 6]
    assert all(row["ours"] for table in measured.values() for row in table["rows"].values())


@pytest.mark.parametrize("module", [reductions, indexing], ids=["reductions", "indexing"])
def test_operations_on_a_csr_matrix_are_right_and_timed(module, monkeypatch, tmp_path, device):
    monkeypatch.setattr(indexing, "SQUARED", ["cora-like"])
    run_main(module, "--matrices", "cora-like", "--budget", 0, "--device", device, "--out", tmp_path)
    measured = json.loads(next(tmp_path.glob("*.json")).read_text())["tables"].values()
    cells = [cell for table in measured for cell in table["rows"]["cora-like"].values()]
    assert len(cells) >= 4 and all(cells)


def test_the_survey_times_named_and_sampled_matrices(monkeypatch, tmp_path, device):
    def tiny(device):
        return workloads.uniform(40, 50, 0.1, device)

    monkeypatch.delenv("TORCH_CSR_MATRICES", raising=False)
    monkeypatch.setattr(workloads, "MULTIPLY", {"cora-like": tiny})
    monkeypatch.setattr(workloads, "CLUSTERED", {})
    monkeypatch.setattr(workloads, "sample", lambda seed: (tiny, seed))
    monkeypatch.setattr(survey, "LEAST_MICROSECONDS", 0)
    run_main(survey, "--seeds", 3, 4, "--width", 8, "--budget", 0, "--device", device, "--out", tmp_path)
    measured = json.loads((tmp_path / "survey.json").read_text())["tables"].values()
    timed = [case for table in measured for case, row in table["rows"].items() if row["ours"]]
    assert timed == ["cora-like N=16", "cora-like N=128"] + ["cora-like N=8"] * 2 + ["seed 3 N=3"] * 2


def test_pytorchs_own_expressions_are_timed_both_ways(tmp_path, device):
    run_main(dropin, "--rows", 20, "--rounds", 1, "--budget", 0, "--device", device, "--out", tmp_path)
    measured = json.loads((tmp_path / "dropin.json").read_text())["tables"].values()
    rows = [row for table in measured for row in table["rows"].values()]
    assert len(rows) == len(dropin.SPARSE + dropin.DENSE) and all(row["stock"] and row["ours"] for row in rows)


def test_attention_is_right_and_timed(monkeypatch, tmp_path, device):
    tiny = {"tiny": lambda device: workloads.communities(50, 200, 0.5, {5: 0.4}, device)}
    monkeypatch.setattr(workloads, "CLUSTERED", tiny)
    run_main(attention, "--budget", 0, "--device", device, "--out", tmp_path)
    measured = json.loads((tmp_path / "attention.json").read_text())["tables"].values()
    assert [bool(row["with backward / product"]) for table in measured for row in table["rows"].values()] == [True] * 6


def test_a_wrong_or_failing_call_gets_no_time():
    report = harness.Report("test", argparse.Namespace(device="cpu", budget=0, out=None))
    ours = contest.Contest(report, widths=()).ours
    assert ours(lambda: torch.zeros(2), torch.ones(2)) == {"ours": None, "note": "wrong result"}
    assert ours(lambda: torch.zeros(-1), torch.ones(2)) == {"ours": None, "note": "raised"}
    assert ours(lambda: torch.ones(2), torch.ones(2))["note"] == "fell back"


def test_a_mean_caps_only_ratios_over_cusparse_and_the_extremes_stay():
    rows = {"a": {"stock": 100, "cuSPARSE": 100, "ours": 1}, "b": {"stock": 1, "cuSPARSE": 1, "ours": 4}}
    text = tables.render_speedups([{"title": "mm", "peers": ["stock", "cuSPARSE"], "uncounted": {}, "rows": rows}])
    assert "| stock | 5.00× | 0.25× (b) | 100.00× | 1 of 2 |" in text
    assert "| cuSPARSE | 1.00× | 0.25× (b) | 100.00× | 1 of 2 |" in text


def test_a_mean_leaves_out_the_uncounted_case():
    rows = {"small": {"floor": 1, "ours": 9}, "a": {"floor": 10, "ours": 8}, "b": {"floor": 8, "ours": 10}}
    assert tables.summary(results(rows)["tables"]["to_dense"], "floor") == (pytest.approx(1), 0.8, "b")


def test_the_peak_memory_is_the_largest_of_all_cases():
    rows = {"a": {"peak / operands": 3}, "b": {"peak / operands": 4.5}, "failed": {"ours": None}}
    assert "4.50 times" in publish.block("peak_memory", {"training": {"tables": {"gradients": {"rows": rows}}}})


def test_tables_for_tuning_are_not_published(tmp_path):
    report = results({"a": {"ours": 1}})
    report["tables"]["to_dense"]["tuning"] = True
    (tmp_path / "gpu.json").write_text(json.dumps(report))
    run_main(publish, tmp_path / "gpu.json", "--root", tmp_path)
    page = (tmp_path / "docs/results/gpu.md").read_text()
    assert page.startswith("# Conversions") and "to_dense" not in page and "Summary" not in page


def test_the_docs_hold_the_stored_results(tmp_path, monkeypatch):
    root = Path(__file__).parents[2]
    shutil.copytree(root / "docs", tmp_path / "docs")
    shutil.copy(root / "README.md", tmp_path)
    monkeypatch.setattr(publish.charts, "draw_all", lambda report, folder: None)
    run_main(publish, "--root", tmp_path)
    for page in tmp_path.rglob("*.md"):
        assert page.read_text() == (root / page.relative_to(tmp_path)).read_text(), page.name


def test_only_comparable_runs_are_merged(tmp_path):
    def merge(report):
        (tmp_path / "gpu.json").write_text(json.dumps(report))
        publish.merge(tmp_path / "gpu.json", tmp_path / "kept")

    (tmp_path / "kept").mkdir()
    merge(results({"a": {"ours": 1}, "b": {"ours": 2}}))
    merge(results({"b": {"ours": 3}}))
    with pytest.raises(SystemExit, match="is from a GPU"):
        merge(results({"b": {"ours": 4}}, device="another GPU"))
    with pytest.raises(SystemExit, match="peers from another run"):
        merge(results({"b": {"ours": 5}}, peers_reused=True))
    assert json.loads((tmp_path / "kept/gpu.json").read_text()) == results({"a": {"ours": 1}, "b": {"ours": 3}})
