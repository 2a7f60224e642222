"""`cleanrl eval`: a policy's mean return, with its standard deviation and confidence interval."""

import sys
from contextlib import redirect_stdout
from json import dumps
from pathlib import Path

import numpy as np
from scipy.special import stdtrit

from cleanrl.runtime.errors import require
from cleanrl.runtime.evaluation import evaluate_policy
from cleanrl.runtime.redaction import redact
from cleanrl.tools._saved_run import SavedRun


def main(
    run: Path,
    /,
    episodes: int = 10,
    seed: int | None = None,
    env_id: str | None = None,
    env_kwargs: str = "{}",
    json: bool = False,
    env_wrappers: tuple[str, ...] | None = None,
    script: Path | None = None,
    log_info: tuple[str, ...] = (),
) -> None:
    """Evaluate a run's policy, without exploration noise.

    Args:
        run: A run directory, or a policy file.
        episodes: Episodes to run.
        seed: The first episode's seed; the others count up from it. By default the run's seed.
        env_id: Another env to evaluate in. By default the run's.
        env_kwargs: A JSON object of changes to the run's env kwargs; null removes one.
        json: Print the result as JSON.
        env_wrappers: Wrappers in place of the run's. The flag alone removes them.
        script: The script that trained the policy, if its actor was edited.
        log_info: Keys of the env's info, whose episode means to report. By default the run's.
    """
    require(episodes >= 1, "--episodes must be 1 or more")
    with redirect_stdout(sys.stderr):  # what the user's code prints is not the result
        saved_run = SavedRun(run, script)
        factory = saved_run.get_env_factory(env_id, env_kwargs, env_wrappers, log_info)
        seed = saved_run.get_seed(seed)
        with saved_run.open_env(factory) as env:
            evaluation = evaluate_policy(env, saved_run.policy.select_action, seed, episodes)
    saved_run.report_status()

    count = len(evaluation.returns)
    mean = float(np.mean(evaluation.returns))
    text = f"{factory.env_id}: mean return {mean:.6g}"
    std = interval = None
    if count > 1:
        std = float(np.std(evaluation.returns, ddof=1))
        margin = float(stdtrit(count - 1, 0.975)) * std / count**0.5  # Student's t
        interval = [mean - margin, mean + margin]
        text += f", standard deviation {std:.4g}, 95% interval {interval[0]:.6g} to {interval[1]:.6g}"
    if evaluation.success_rate is not None:
        text += f", success rate {evaluation.success_rate:.0%}"
    info_means = evaluation.get_info_means()
    text += "".join(f", mean {key} {value:.4g}" for key, value in info_means.items())
    for key in sorted(set(factory.info_keys) - info_means.keys()):
        print(f"No episode's info had the key {key!r}: check --log-info.", file=sys.stderr)
    result = {
        "env_id": factory.env_id,
        "env_kwargs": redact(factory.env_kwargs),
        "env_wrappers": factory.env_wrappers,
        "seed": seed,
        "episodes": count,
        "mean": mean,
        "std": std,
        "ci95": interval,
        "success_rate": evaluation.success_rate,
        "info": info_means,
        "returns": evaluation.returns,
        "lengths": evaluation.lengths,
        "truncated": evaluation.truncated,
        "global_step": saved_run.global_step,
        "finished": saved_run.is_finished,
    }
    print(dumps(result) if json else f"{text} ({evaluation.describe_episodes()})")
