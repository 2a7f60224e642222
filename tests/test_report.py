"""Tables for a paper, the aggregate across envs, and the options of a figure."""

import csv
import json
from pathlib import Path

import imageio.v2 as imageio
import numpy as np
import pytest
from helpers import ROOT, make_curve, run_tool
from scipy.stats import trim_mean

from cleanrl.tools import plot, report

CURVES = ROOT / "benchmark/results/curves/defaults"
NAME = '=1+1,"a"_b\\c&{d}%'


@pytest.fixture
def run_report(monkeypatch, capsys):
    def run(curves, *flags):
        monkeypatch.setattr(report, "read_curves", lambda *_: curves)
        run_tool("report", "runs", *flags)
        return capsys.readouterr().out.splitlines()

    return run


def test_names_stay_text_and_numbers_stay_numbers(run_report):
    curves = [make_curve([60], [score], exp_name=NAME, seed=score) for score in (-1, -3)]
    [row] = csv.DictReader(run_report(curves, "--format", "csv"))
    assert (row["experiment"], row["runs"], row["score_mean"], row["iqm"]) == ("'" + NAME, "2", "-2.0", "")
    assert float(row["score_std"]) == pytest.approx(2**0.5)
    lines = run_report(curves, "--format", "latex")
    assert lines[0] == r"\begin{tabular}{llrrrrr}" and r"IQM (95\% interval)" in lines[2]
    assert lines[4] == r'A-v0 & =1+1,"a"\_b\textbackslash{}c\&\{d\}\% & 2 & 60 & -2 $\pm$ 1.41 &  & 1.0 \\'


def test_interquartile_mean_agrees_with_scipy():
    for size in range(1, 12):
        scores = np.random.default_rng(size).normal(size=size)
        assert report.compute_interquartile_mean(scores) == pytest.approx(trim_mean(scores, 0.25))


def test_aggregate_by_hand(run_report):
    scores = {("x", "A"): [0, 0, 0], ("y", "A"): [5, 10, 10], ("x", "B"): [-100] * 3, ("y", "B"): [-300, -200, -100]}
    scores["x", "only x"] = [1e6]
    curves = [
        make_curve([60], [score], exp_name=name, env_id=env, seed=seed)
        for (name, env), values in scores.items()
        for seed, score in enumerate(values)
    ]
    x, y = csv.DictReader(run_report(curves, "--aggregate", "--format", "csv"))
    # x is 0 in A and 1 in B, so only a bootstrap that mixed the envs would give it an interval.
    assert [float(x[key]) for key in ("envs", "runs", "iqm", "iqm_low", "iqm_high")] == [2, 6, 0.5, 0.5, 0.5]
    assert float(y["iqm_low"]) < float(y["iqm"]) == np.mean([0.5, 0.5, 1, 1]) < float(y["iqm_high"])
    with pytest.raises(SystemExit, match="two or more finished experiments"):
        run_report(curves, "--aggregate", "--experiments", "x")


def test_figure_options():
    labels = "ppo_continuous_action=PPO, $a=b$", "Hopper-v4=Hopper"
    options = ["--experiments", "ppo*", "--labels", *labels, "--published", ROOT / "benchmark/results/published.csv"]
    run_tool("plot", CURVES, *options, "--output", "curves.svg")
    text = Path("curves.svg").read_text()
    assert all(words in text for words in ("PPO, $a=b$ (n=7)", "<!-- Hopper -->", "Published")) and "td3" not in text
    run_tool("plot", CURVES, "--size", 4, 9, "--columns", 1)
    assert imageio.imread("curves.png").shape[:2] == (1800, 800)


def test_published_line_is_at_its_scripts_mean():
    curve = make_curve([0, 100], [1, 1])
    curve.source["script"] = "td3"
    layout = plot.Layout(published_means={("td3", "A-v0"): 7.0, ("sac", "A-v0"): 9.0})
    [axes] = plot.draw_curves([curve], layout=layout).axes
    assert [line.get_ydata()[0] for line in axes.lines if line.get_linestyle() == ":"] == [7]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--experiments", "pop*"], "no experiment matches pop.*there are ddpg"),
        (["--labels", "PPO"], "--labels takes NAME=LABEL"),
        (["--size", 0, 3], "--size"),
        (["--published", ROOT / "README.md"], "cannot read .* as a table"),
    ],
)
def test_bad_figure_option_is_one_line(flags, message):
    with pytest.raises(SystemExit, match=message):
        run_tool("plot", CURVES, *flags)


def test_curve_without_a_run_id_is_one_error():
    content = json.loads(min(CURVES.iterdir()).read_text())
    del content["source"]["run_id"]
    Path("edited.curve.json").write_text(json.dumps(content))
    with pytest.raises(SystemExit, match=r"edited\.curve\.json has no run_id"):
        run_tool("report", "edited.curve.json")
