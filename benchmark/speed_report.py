"""The tables and the chart of a speed.json, written beside it."""

import json
from pathlib import Path
from statistics import median
from typing import Any

from matplotlib.figure import Figure

PEERS = {"torch": "SB3", "jax": "SBX"}


def compute_ratios(row: dict[str, Any]) -> list[float]:
    return [ours / peer for ours, peer in zip(row["ours"]["turns"], row["peer"]["turns"], strict=True)]


def format_script_name(row: dict[str, Any]) -> str:
    return f"{row['algorithm'].upper()} {'JAX' if row['framework'] == 'jax' else 'PyTorch'}"


def write_report(path: Path) -> None:
    results = json.loads(path.read_text())
    setting, ceiling = results.pop("setting"), results.pop("ceiling")
    versions = ", ".join(f"{package} {version}" for package, version in setting["versions"].items())
    lines = [f"{setting['hardware']}; {versions}. The processor's ceiling is {ceiling / 1e9:.0f} GFLOP/s.", ""]
    lines += [
        "| Scenario | Script | Steps/s | Peer | Ratio (range) | First update, s | Peak MB | Of ceiling |",
        "|---" * 8 + "|",
    ]
    for scenario, rows in results.items():
        for row in sorted(rows, key=lambda row: row["framework"] == "jax"):
            ours, peer, each = row["ours"], row["peer"], compute_ratios(row)
            cells = [
                scenario,
                format_script_name(row),
                ours["rate"],
                peer["rate"],
                f"**{median(each):.2f}** ({min(each):.1f}–{max(each):.1f})",
            ]
            cells += [f"{ours[key]} / {peer[key]}" for key in ("first_update", "peak_mb")]
            lines.append("| " + " | ".join(map(str, [*cells, f"{ours['rate'] * row['flops'] / ceiling:.0%}"])) + " |")
    path.with_suffix(".md").write_text("\n".join(lines) + "\n")
    if "defaults" in results:
        draw_chart(results["defaults"], setting["hardware"]).savefig(path.with_suffix(".png"), dpi=130)


def draw_chart(rows: list[dict[str, Any]], hardware: str) -> Figure:
    figure = Figure(figsize=(8, 2.7), layout="constrained")
    for axes, (framework, peer) in zip(figure.subplots(1, 2, sharex=True), PEERS.items(), strict=True):
        mine = [row for row in rows if row["framework"] == framework][::-1]
        bars = axes.barh(
            [row["algorithm"].upper() for row in mine], [median(compute_ratios(row)) for row in mine], color="#0072B2"
        )
        axes.bar_label(bars, fmt=" %.1f×")
        axes.axvline(1, color="#E69F00", linestyle="--")
        axes.set(title="JAX" if framework == "jax" else "PyTorch", xlabel=f"Steps per second, relative to {peer}")
        axes.margins(x=0.15)
        axes.spines[["top", "right"]].set_visible(False)
    figure.suptitle(f"HalfCheetah-v4, same work, float32; {hardware}", fontsize=10)
    return figure
