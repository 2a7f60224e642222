"""Draw docs/assets/midpoint.png: `python scripts/midpoint_figure.py`."""

from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

noise = np.random.default_rng(0).normal(0, 0.1, 100_000)
panels = {"Midpoint added once": 5 + 5 * noise.clip(-1, 1), "Midpoint added twice": (5 + (5 + 5 * noise)).clip(0, 10)}
figure = Figure(figsize=(8, 2.6), layout="constrained")
for axes, (title, actions), color in zip(
    figure.subplots(1, 2, sharey=True), panels.items(), ("#0072B2", "#D55E00"), strict=True
):
    axes.hist(actions, bins=50, range=(0, 10), weights=np.full(len(actions), 100 / len(actions)), color=color)
    axes.axvline(5, color="black", linestyle=":")
    axes.set(title=title, xlabel="Action of a neutral actor, in a box from 0 to 10")
    axes.spines[["top", "right"]].set_visible(False)
figure.axes[0].set_ylabel("Share of actions, %")
figure.savefig(Path(__file__).parent.parent / "docs/assets/midpoint.png", dpi=130)
