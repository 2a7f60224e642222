"""`cleanrl report`: a table of returns and times."""

import sys
from contextlib import redirect_stdout
from pathlib import Path

import numpy as np

from cleanrl.runtime.errors import require
from cleanrl.runtime.run_directory import sanitize_file_name
from cleanrl.tools._curves import CURVE_SUFFIX, EXACT_POINT_COUNT, RETURN_TAG, Curve, read_curves, write_compact_curve
from cleanrl.tools._experiments import group_experiments, select_experiments
from cleanrl.tools._output import write_output
from cleanrl.tools._tables import Row, Statistic, TableFormat, format_rows

MIN_BOOTSTRAP_RUNS = 5
BOOTSTRAP_RESAMPLES = 10_000


def format_number(value: float) -> str:
    return f"{value:.0f}" if abs(value) >= 100 else f"{value:.3g}"


def format_mean_and_std(scores: np.ndarray, ddof: int = 1) -> str:
    return format_number(scores.mean()) + (f" ± {format_number(scores.std(ddof=ddof))}" if len(scores) > 1 else "")


def summarize_scores(scores: np.ndarray, name: str) -> Statistic:
    std = float(scores.std(ddof=1)) if len(scores) > 1 else None
    return Statistic(format_mean_and_std(scores), {f"{name}_mean": float(scores.mean()), f"{name}_std": std})


def compute_interquartile_mean(scores: np.ndarray) -> np.ndarray:
    """Over the last axis, without the lowest and the highest quarter."""
    cut = scores.shape[-1] // 4
    return np.sort(scores)[..., cut : scores.shape[-1] - cut].mean(-1)


def summarize_interquartile_mean(strata: list[np.ndarray]) -> Statistic:
    """With a 95% percentile interval from a bootstrap that resamples each stratum's runs separately."""
    scores = np.concatenate(strata)
    if len(scores) < MIN_BOOTSTRAP_RUNS:
        return Statistic("", dict.fromkeys(["iqm", "iqm_low", "iqm_high"]))
    iqm = float(compute_interquartile_mean(scores))
    if min(map(len, strata)) == 1:  # resampling one run would claim that it has no variance
        return Statistic(format_number(iqm), {"iqm": iqm, "iqm_low": None, "iqm_high": None})
    rng = np.random.default_rng(0)
    resamples = np.concatenate([rng.choice(stratum, (BOOTSTRAP_RESAMPLES, len(stratum))) for stratum in strata], 1)
    low, high = np.percentile(compute_interquartile_mean(resamples), [2.5, 97.5]).tolist()
    text = f"{format_number(iqm)} ({format_number(low)} to {format_number(high)})"
    return Statistic(text, {"iqm": iqm, "iqm_low": low, "iqm_high": high})


def summarize_success(runs: list[Curve], last: int) -> Statistic:
    """An env that sets its key only on a success logs no rate before the first, so absent points count as failures."""
    if not any(run.successes for run in runs):
        return Statistic("", dict.fromkeys(["success_percent_mean", "success_percent_std"]))
    rates = [sum(run.successes[-last:]) / max(len(run.values[-last:]), len(run.successes[-last:])) for run in runs]
    return summarize_scores(100 * np.array(rates), "success_percent")


def get_scores(runs: list[Curve], last: int) -> np.ndarray:
    return np.array([run.values[-last:].mean() for run in runs])


def list_experiment_rows(curves: list[Curve], last: int, tag: str = RETURN_TAG) -> list[Row]:
    is_return = tag.endswith("episodic_return")
    shows_success = is_return and any(curve.successes for curve in curves)
    rows = []
    for env, experiments in group_experiments(curves).items():
        for name, runs in experiments.items():
            steps = [int(run.steps[-1]) for run in runs]
            rounded_steps = sorted({float(f"{count:.2g}") for count in (min(steps), max(steps))})
            steps_text = " to ".join(f"{count:,.0f}" for count in rounded_steps)
            minutes = float(np.mean([run.seconds[-1] for run in runs])) / 60
            row: Row = {
                "Env": env,
                "Experiment": name,
                "Runs": Statistic(str(len(runs)), {"runs": len(runs)}),
                "Steps": Statistic(steps_text, {"min_steps": min(steps), "max_steps": max(steps)}),
                "Return" if is_return else tag: summarize_scores(get_scores(runs, last), "score"),
                "IQM (95% interval)": summarize_interquartile_mean([get_scores(runs, last)]),
                "Minutes": Statistic(f"{minutes:.1f}", {"minutes": minutes}),
            }
            if shows_success:
                row["Success, %"] = summarize_success(runs, last)
            rows.append(row)
    return rows


def list_aggregate_rows(curves: list[Curve], last: int) -> list[Row]:
    """In each env, the lowest run's score is 0 and the highest 1. Only envs that every experiment has count."""
    finished = [curve for curve in curves if curve.finished]
    groups = group_experiments(finished)
    names = sorted({name for experiments in groups.values() for name in experiments})
    shared_envs = [env for env, experiments in groups.items() if len(experiments) == len(names)]
    require(len(names) > 1, "--aggregate compares two or more finished experiments, since it normalizes by their runs")
    require(shared_envs, f"--aggregate needs an env that all of {', '.join(names)} have: choose with --experiments")
    if len(shared_envs) < len(groups):
        skipped_envs = ", ".join(env for env in groups if env not in shared_envs)
        print(f"Skipped {skipped_envs}, which not every experiment has.", file=sys.stderr)
    strata: dict[str, list[np.ndarray]] = {name: [] for name in names}
    for env in shared_envs:
        scores = {name: get_scores(runs, last) for name, runs in groups[env].items()}
        all_scores = np.concatenate(list(scores.values()))
        for name in names:
            strata[name].append((scores[name] - all_scores.min()) / (np.ptp(all_scores) or 1))
    rows: list[Row] = []
    for name in names:
        run_count = sum(map(len, strata[name]))
        rows.append(
            {
                "Experiment": name,
                "Envs": Statistic(str(len(shared_envs)), {"envs": len(shared_envs)}),
                "Runs": Statistic(str(run_count), {"runs": run_count}),
                "Normalized score": summarize_scores(np.concatenate(strata[name]), "score"),
                "IQM (95% interval)": summarize_interquartile_mean(strata[name]),
            }
        )
    return rows


def main(
    runs: list[Path],
    /,
    last: int | None = None,
    tag: str = RETURN_TAG,
    save_curves: Path | None = None,
    format: TableFormat = "markdown",
    aggregate: bool = False,
    experiments: tuple[str, ...] = (),
) -> None:
    """Print each experiment's final return: the mean and the sample standard deviation over its seeds.

    Args:
        runs: Run directories, compact curves, or directories that hold them.
        last: A run's score is the mean of this many of its last points: by default 100, or 1 for an eval/ tag.
        tag: The logged value to report.
        save_curves: Also write each run's curve to this directory, small enough to commit.
        format: The table's markup.
        aggregate: One row per experiment, from its normalized scores in all envs.
        experiments: Only those whose --exp-name matches one of these patterns, such as 'td3*'.
    """
    if last is None:
        last = 1 if tag.startswith("eval/") else EXACT_POINT_COUNT
    require(last >= 1, "--last must be 1 or more")
    curves = select_experiments(read_curves(runs, tag), experiments)
    is_exact = last <= EXACT_POINT_COUNT or not any(curve.thinned for curve in curves)
    remedy = "lower --last, or give the run directories"
    require(is_exact, f"a compact curve keeps only its last {EXACT_POINT_COUNT} points: {remedy}")
    rows = list_aggregate_rows(curves, last) if aggregate else list_experiment_rows(curves, last, tag)
    print(format_rows(rows, format))
    if save_curves:
        for curve in sorted(curves, key=lambda curve: curve.steps[-1]):  # of a run's copies, the longest is kept
            name = sanitize_file_name("{env_id}__{exp_name}__{seed}__".format(**curve.args) + tag)
            path = save_curves / f"{name}__{sanitize_file_name(curve.source['run_id'][:8])}{CURVE_SUFFIX}"
            with redirect_stdout(sys.stderr), write_output(path, ".json") as temporary_path:
                write_compact_curve(curve, tag, temporary_path)
