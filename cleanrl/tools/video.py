"""`cleanrl video`: record a policy's episodes."""

import itertools
import math
from pathlib import Path

from cleanrl.runtime.errors import require
from cleanrl.runtime.evaluation import record_video, require_rendering, run_episode
from cleanrl.tools._output import write_output
from cleanrl.tools._saved_run import SavedRun


def main(
    run: Path,
    /,
    output: Path | None = None,
    episodes: int = 1,
    seed: int | None = None,
    seconds: float | None = None,
    env_id: str | None = None,
    env_kwargs: str = "{}",
    env_wrappers: tuple[str, ...] | None = None,
    script: Path | None = None,
) -> None:
    """Record a video of a run's policy, without exploration noise.

    Args:
        run: A run directory, or a policy file.
        output: An .mp4 or .gif file. By default video.mp4 beside the policy.
        episodes: Episodes to record, one after another.
        seed: The first episode's seed; the others count up from it. By default the run's seed.
        seconds: Stop when the video is this long.
        env_id: Another env to record in. By default the run's.
        env_kwargs: A JSON object of changes to the run's env kwargs; null removes one.
        env_wrappers: Wrappers in place of the run's. The flag alone removes them.
        script: The script that trained the policy, if its actor was edited.
    """
    require(episodes >= 1, "--episodes must be 1 or more")
    require(seconds is None or 0 < seconds < math.inf, "--seconds must be above 0")
    saved_run = SavedRun(run, script)
    factory = saved_run.get_env_factory(env_id, env_kwargs, env_wrappers)
    seed = saved_run.get_seed(seed)
    output = output or saved_run.directory / "video.mp4"
    with write_output(output, ".mp4", ".gif") as temporary_path, saved_run.open_env(factory, render=True) as env:
        require_rendering(env)
        step_limit = None if seconds is None else math.ceil(seconds * env.get_description().frames_per_second)
        select_action = saved_run.policy.select_action
        steps = (step for index in range(episodes) for step in run_episode(env, select_action, seed + index))
        with record_video(env, temporary_path) as record_frame:
            for _ in itertools.islice(steps, step_limit):
                record_frame()
        saved_run.report_status()
