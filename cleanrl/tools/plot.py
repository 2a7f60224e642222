"""`cleanrl plot`: learning curves, one panel per env, with a band over each experiment's seeds."""

import math
import textwrap
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import numpy as np

from cleanrl.runtime.errors import require, require_extra
from cleanrl.tools._curves import RETURN_TAG, Curve, read_curves
from cleanrl.tools._experiments import group_experiments, select_experiments
from cleanrl.tools._output import write_output
from cleanrl.tools._published import read_published_means

with require_extra("plot"):
    import matplotlib
    from matplotlib.figure import Figure
    from matplotlib.lines import Line2D
    from matplotlib.ticker import EngFormatter

STYLE: Any = {
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "grid.alpha": 0.25,
    "font.size": 10,
    "pdf.fonttype": 42,  # embeds TrueType, which publishers ask for
    "text.parse_math": False,  # a $ in a name is a $
}
COLORS = ["#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000", "#7F7F7F"]
MARKERS = ["", "o", "s", "^", "D", "v"]  # for when the colours run out
LABELS = {
    "charts/episodic_return": "Episodic return",
    "eval/episodic_return": "Evaluation return",
    "charts/success_rate": "Success rate",
    "eval/success_rate": "Evaluation success rate",
}


def resample_curve(x: np.ndarray, y: np.ndarray, grid: np.ndarray, width: float) -> np.ndarray:
    """At each grid point, the mean of the points up to `width` before it. NaN where the run has no data."""
    sums = np.concatenate([[0], np.cumsum(y)])
    first = np.searchsorted(x, x - width)
    last = np.arange(1, len(x) + 1)
    means = np.interp(grid, x, (sums[last] - sums[first]) / (last - first))
    tolerance = np.diff(x).max(initial=0) if width else 0  # runs of one length end their last episodes a little apart
    return np.where((grid >= x[0] - tolerance) & (grid <= x[-1] + tolerance), means, np.nan)


def draw_experiment(axes: Any, xs: list[np.ndarray], ys: list[np.ndarray], smoothing: float, **style: Any) -> Any:
    """The mean over runs, one standard deviation either side. It is dashed where some of the runs have no data."""
    end = max(x[-1] for x in xs)
    grid = np.linspace(min(x[0] for x in xs), end, 300)
    grid = np.union1d(grid, [x[edge] for x in xs for edge in (0, -1)])
    runs = np.ma.masked_invalid([resample_curve(x, y, grid, smoothing * end) for x, y in zip(xs, ys, strict=True)])
    mean = runs.mean(0)
    std = runs.std(0, ddof=1)
    count = runs.count(0)
    axes.fill_between(grid, mean - std, mean + std, color=style["color"], alpha=0.18, linewidth=0)
    axes.plot(grid, mean, linestyle="--", linewidth=1, color=style["color"])
    style["marker"] = style["marker"] or ("o" if all(len(x) == 1 for x in xs) else "")
    return axes.plot(grid, np.ma.masked_where(count < len(xs), mean), linewidth=1.8, markevery=30, **style)[0]


@dataclass(frozen=True)
class Layout:
    columns: int | None = None
    size: tuple[float, float] | None = None  # in inches
    labels: Mapping[str, str] = field(default_factory=dict)  # by experiment or env
    published_means: Mapping[tuple[str, str], float] = field(default_factory=dict)  # by (script, env)


def parse_labels(pairs: Sequence[str], curves: list[Curve]) -> dict[str, str]:
    """NAME=LABEL pairs. A name can contain = itself, so the longest one that fits applies."""
    envs = group_experiments(curves)
    names = {*envs, *(name for experiments in envs.values() for name in experiments)}
    labels = {}
    for pair in pairs:
        matches = [name for name in names if pair.startswith(f"{name}=")]
        require(matches, f"--labels takes NAME=LABEL, not {pair}: the names are {', '.join(sorted(names))}")
        name = max(matches, key=len)
        labels[name] = pair.removeprefix(f"{name}=")
    return labels


def draw_curves(
    curves: list[Curve],
    x: str = "steps",
    smoothing: float = 0.02,
    label: str = "Episodic return",
    layout: Layout | None = None,
) -> Figure:
    layout = layout or Layout()
    envs = group_experiments(curves)
    names = sorted({name for experiments in envs.values() for name in experiments})
    columns = min(layout.columns or (2 if len(envs) == 4 else 3), len(envs))
    rows = math.ceil(len(envs) / columns)
    legend_height = 0.22 * (max(map(len, envs.values())) + bool(layout.published_means))
    figure = Figure(
        figsize=layout.size or (max(4.2 * columns, 5.5), (3.1 + legend_height) * rows), layout="constrained"
    )
    for panel, (env, experiments) in enumerate(envs.items(), 1):
        axes = figure.add_subplot(rows, columns, panel)
        legend = {}
        has_published_line = False
        for name, runs in experiments.items():
            marker, color = divmod(names.index(name), len(COLORS))
            xs = [run.steps if x == "steps" else run.seconds / 60 for run in runs]
            style = dict(color=COLORS[color], marker=MARKERS[marker % len(MARKERS)], markersize=4)
            line = draw_experiment(axes, xs, [run.values for run in runs], smoothing, **style)
            legend[line] = textwrap.fill(f"{layout.labels.get(name, name)} (n={len(runs)})", 52)
            published_mean = layout.published_means.get((runs[0].source.get("script", ""), env))
            if published_mean is not None:
                axes.axhline(published_mean, color=COLORS[color], linestyle=":")
                has_published_line = True
        if has_published_line:
            legend[Line2D([], [], color="gray", linestyle=":")] = "Published"
        title = textwrap.fill(layout.labels.get(env, env), 40)
        axes.set(title=title, ylabel=label, xlabel="Steps" if x == "steps" else "Minutes")
        axes.set_xlim(left=0)
        if x == "steps":
            axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        axes.legend(
            list(legend),
            list(legend.values()),
            loc="upper center",
            bbox_to_anchor=(0.5, -0.2),
            frameon=False,
            fontsize=9,
        )
    return figure


def main(
    runs: list[Path],
    /,
    output: Path = Path("curves.png"),
    x: Literal["steps", "time"] = "steps",
    tag: str = RETURN_TAG,
    smoothing: float = 0.02,
    experiments: tuple[str, ...] = (),
    labels: tuple[str, ...] = (),
    size: tuple[float, float] | None = None,
    columns: int | None = None,
    published: Path | None = None,
) -> None:
    """Draw learning curves: the mean over seeds, with a band of one standard deviation.

    Args:
        runs: Run directories, or directories that hold them.
        output: A .png, .pdf or .svg file.
        x: Plot against env steps, or against training time.
        tag: The logged value to plot.
        smoothing: Width of the trailing average, as a fraction of the longest run; 0 for none.
        experiments: Only those whose --exp-name matches one of these patterns, such as 'td3*'.
        labels: NAME=LABEL pairs that rename experiments and envs.
        size: The figure's width and height, in inches.
        columns: Panels per row.
        published: A CSV file of returns by script and env, to draw as dotted lines.
    """
    require(0 <= smoothing <= 1, "--smoothing must be between 0 and 1")
    require(size is None or all(1 <= length <= 50 for length in size), "--size must be from 1 to 50 inches each way")
    require(columns is None or columns >= 1, "--columns must be 1 or more")
    require(
        published is None or tag.endswith("episodic_return"), f"--published has returns, so it cannot go with {tag}"
    )
    published_means = read_published_means(published) if published else {}
    with write_output(output, ".png", ".pdf", ".svg") as temporary_path, matplotlib.rc_context(STYLE):
        curves = select_experiments(read_curves(runs, tag), experiments)
        layout = Layout(columns, size, parse_labels(labels, curves) if labels else {}, published_means)
        draw_curves(curves, x, smoothing, LABELS.get(tag, tag), layout).savefig(temporary_path, dpi=200)
