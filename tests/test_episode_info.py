"""Success rates and --log-info, from the env to the logs and the tools."""

import numpy as np
import pytest
from helpers import for_both_backends, for_runtime, read_scalars, resume, run_eval, run_tool, train

from cleanrl.runtime.episode_info import EpisodeInfo


@pytest.mark.parametrize(
    ("infos", "expected"),
    [
        ([{"is_success": True}, {"is_success": False}], 0),
        ([{"is_success": 0.0}, {"is_success": np.array([1.0])}], 1),
        ([{"success": 1.0}, {"success": 0.0}], 1),
        ([{"success": True, "is_success": False}], 0),
        ([{"success": {"left": True}}, {"is_success": None}, {"success": "yes"}], None),
    ],
)
def test_success_conventions(infos, expected):
    episode_info = EpisodeInfo()
    for info in infos:
        episode_info.add(info)
    assert episode_info.get_scalars().get("charts/success_rate") == expected


@for_both_backends
@pytest.mark.parametrize("kwargs", [{}, {"key": "success", "at": 3, "omits_failures": True}])
def test_success_rate_reaches_the_logs_and_the_tools(script, kwargs, capsys):
    result = train(script, env_id="task_envs:Succeeding", env_kwargs=kwargs, num_envs=2, eval_episodes=5)
    logged = read_scalars(result.directory)
    returns = dict(logged["charts/episodic_return"])  # 1 for a success, and otherwise 0
    assert {value for _, value in logged["charts/success_rate"]} == {0, 1}
    assert all(value == returns[step] for step, value in logged["charts/success_rate"])
    assert logged["eval/success_rate"] == [(120, pytest.approx(0.4))] and result.summary["success_rate"] == 0.4
    assert run_eval(capsys, result.directory, "--episodes", 3, "--seed", 2)["success_rate"] == 2 / 3

    run_tool("report", result.directory, "--save-curves", "curves")
    table = capsys.readouterr().out
    assert table.endswith(f" | {100 * np.mean(list(returns.values())):.3g} |\n") and "Success, %" in table
    run_tool("report", "curves")
    assert capsys.readouterr().out == table
    run_tool("report", result.directory, "--tag", "eval/episodic_return")
    assert capsys.readouterr().out.endswith(" | 40 |\n")


@for_runtime
def test_info_means_survive_workers_and_a_resume(script, capsys):
    stopped = train(script, env_id="task_envs:Succeeding", log_info=("step", "absent"), async_envs=True, stop_at=64)
    assert capsys.readouterr().out.count("no key 'absent'") == 1
    logged = read_scalars(resume(script, stopped.directory, async_envs=False).directory)
    assert logged["info/step"] == [(step, 5.5) for step in range(10, 121, 10)]
    assert logged["eval/info/step"] == [(120, 5.5)]
    run_tool("plot", stopped.directory, "--tag", "charts/success_rate")
    assert "Wrote curves.png" in capsys.readouterr().out


@for_runtime
def test_logging_text_is_one_error(script):
    with pytest.raises(script.RunError, match=r"expected info\['name'\] for --log-info to be one number"):
        train(script, env_id="task_envs:Succeeding", log_info="name")
