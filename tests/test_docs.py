"""The generated parts of the docs."""

import importlib

import pytest
from helpers import ROOT

from cleanrl.tools._curves import read_curves
from cleanrl.tools._published import read_published_returns


@pytest.fixture
def expand_docs(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "scripts")
    return importlib.import_module("expand_docs")


def test_committed_docs_are_current(expand_docs):
    with pytest.raises(SystemExit) as ending:
        expand_docs.main(check=True)
    assert ending.value.code is None


def test_stale_code_and_missing_names_are_found(expand_docs):
    page = (ROOT / "docs/td3.md").read_text(encoding="utf-8")
    assert expand_docs.expand_page(page.replace("amin(0)", "mean(0)")) == page != page.replace("amin(0)", "mean(0)")
    renamed = page.replace("# compute_td_target", "# get_target").replace("::test_td_target_by_hand", "::test_none")
    assert set(expand_docs.find_missing_names(renamed)) == {"get_target", "test_updates.py::test_none"}


def test_published_returns_accept_blank_lines(tmp_path):
    path = tmp_path / "published.csv"
    path.write_text("\ufeff# a comment\n\nscript,A-v0\n\ntd3,1 ± 2\n,\n", encoding="utf-8")
    assert read_published_returns(path) == {"td3": {"A-v0": "1 ± 2"}}


def test_table_beside_published_uses_the_population_standard_deviation(expand_docs):
    curves = read_curves([ROOT / "benchmark/results/curves/defaults"], "charts/episodic_return")
    scores = [
        curve.values[-100:].mean()
        for curve in curves
        if (curve.source["script"], curve.args["env_id"]) == ("ppo_continuous_action", "Hopper-v4")
    ]
    mean = sum(scores) / len(scores)
    std = (sum((score - mean) ** 2 for score in scores) / len(scores)) ** 0.5
    assert f"**{mean:.0f} ± {std:.0f}** (n={len(scores)})" in expand_docs.docs_results.format_returns_beside_published(
        "defaults"
    )
