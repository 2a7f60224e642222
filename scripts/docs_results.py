"""The parts of the docs that come from benchmark/results: tables of timings and returns, and learning curves."""

import json
import zlib
from pathlib import Path

import matplotlib
import numpy as np
from docs_source import ROOT, format_table

from cleanrl.tools import plot, report
from cleanrl.tools._curves import EXACT_POINT_COUNT, RETURN_TAG, Curve, read_curves
from cleanrl.tools._experiments import group_experiments, select_experiments
from cleanrl.tools._published import read_published_means, read_published_returns
from cleanrl.tools._tables import format_rows

RESULTS = ROOT / "benchmark/results"
PUBLISHED = RESULTS / "published.csv"
CORE_ALGORITHMS = ("ddpg", "td3", "sac", "ppo")
ASSETS = ROOT / "docs/assets"


def read_result_file(name: str) -> str:
    return (RESULTS / name).read_text(encoding="utf-8").strip()


def format_figures(name: str, file_name: str = "other.json") -> str:
    recorded = json.loads(read_result_file(file_name))
    versions = ", ".join(f"{package} {recorded['setting']['versions'][package]}" for package in ("torch", "jax"))
    return format_table(recorded[name]) + f"\n\nOn {recorded['setting']['hardware']}; {versions}."


def read_result_curves(name: str) -> list[Curve]:
    return read_curves([RESULTS / "curves" / name], RETURN_TAG)


def format_chart_and_provenance(name: str) -> str:
    sources = [curve.source for curve in read_result_curves(name)]
    hardware = "; ".join(sorted({item for source in sources for item in source["hardware"]}))
    commits = ", ".join(sorted({f"`{commit[:7]}`" for source in sources for commit in source["commit"]}))
    versions = ", ".join(sorted({" ".join(item) for source in sources for item in source["versions"].items()}))
    return f"![Learning curves](assets/{name}.png)\n\nOn {hardware}. Built from {commits}, with {versions}."


def format_returns(name: str, last: str = str(EXACT_POINT_COUNT)) -> str:
    table = format_rows(report.list_experiment_rows(read_result_curves(name), int(last)), "markdown")
    return f"{table}\n\n{format_chart_and_provenance(name)}"


def format_returns_beside_published(name: str) -> str:
    """Each core script above CleanRL's row for it. Both use the population standard deviation."""
    published = read_published_returns(PUBLISHED)
    experiments = group_experiments(read_result_curves(name))

    def format_cell(script: str, env: str) -> str:
        curves = experiments.get(env, {}).pop(script, [])
        if any(curve.args["total_timesteps"] != 1_000_000 for curve in curves):
            raise SystemExit(f"the runs of {script} on {env} in curves/{name} do not have a million steps")
        scores = np.array([curve.values[-EXACT_POINT_COUNT:].mean() for curve in curves])
        return f"**{report.format_mean_and_std(scores, ddof=0)}** (n={len(scores)})" if curves else "not run"

    rows = []
    for algorithm in CORE_ALGORITHMS:
        for framework, suffix in ("PyTorch", ""), ("JAX", "_jax"):
            script = f"{algorithm}_continuous_action{suffix}"
            cells = {env: format_cell(script, env) for env in next(iter(published.values()))}
            rows.append({"Script": f"**{algorithm.upper()} {framework}**"} | cells)
            if script in published:
                rows.append({"Script": f"CleanRL's {algorithm.upper()} {framework}"} | published[script])
    unused = [label for by_label in experiments.values() for label in by_label]
    if unused:
        raise SystemExit(f"curves/{name} has runs that are unfinished or have other flags: {', '.join(unused)}")
    return f"{format_table(rows)}\n\n{format_chart_and_provenance(name)}"


def update_charts(should_write: bool) -> list[Path]:
    """The stale charts. Each records a checksum of its curves, since its pixels depend on Matplotlib's version."""
    charts = {directory.name: (directory, "*") for directory in sorted((RESULTS / "curves").iterdir())}
    charts |= {algorithm: (RESULTS / "curves/defaults", f"{algorithm}_*") for algorithm in CORE_ALGORITHMS}
    stale_paths = []
    for name, (directory, pattern) in charts.items():
        checksum = f"curves {zlib.crc32(''.join(path.read_text() for path in sorted(directory.iterdir())).encode())}"
        path = ASSETS / f"{name}.png"
        if not path.exists() or checksum.encode() not in path.read_bytes():
            stale_paths.append(path)
            if should_write:
                curves = select_experiments(read_result_curves(directory.name), [pattern])
                layout = plot.Layout(published_means=read_published_means(PUBLISHED) if name in CORE_ALGORITHMS else {})
                x = "time" if name == "wall-clock" else "steps"
                with matplotlib.rc_context(plot.STYLE):
                    plot.draw_curves(curves, x, layout=layout).savefig(path, dpi=110, metadata={"Source": checksum})
    speed_chart = (RESULTS / "speed.png").read_bytes()
    if not (ASSETS / "speed.png").exists() or (ASSETS / "speed.png").read_bytes() != speed_chart:
        stale_paths.append(ASSETS / "speed.png")
        if should_write:
            (ASSETS / "speed.png").write_bytes(speed_chart)
    return stale_paths
