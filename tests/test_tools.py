"""The `cleanrl` command: eval, video, export and plot."""

import json
import shutil
import sys
import time
from pathlib import Path

import gymnasium as gym
import imageio.v2 as imageio
import numpy as np
import pytest
from helpers import (
    for_both_backends,
    get_error_line,
    load_script,
    make_curve,
    read_scalars,
    resume,
    run_python,
    run_tool,
    train,
)

from cleanrl.runtime.env_factory import EnvFactory
from cleanrl.runtime.files import ArrayFile, write_arrays
from cleanrl.tools._curves import read_curve
from cleanrl.tools._experiments import group_experiments
from cleanrl.tools.plot import draw_curves

RETURN = "charts/episodic_return"


@pytest.fixture
def directory():
    return train(load_script("td3"), env_kwargs={"spread": 2}).directory


@for_both_backends
def test_eval_repeats_the_runs_own_score_with_its_kwargs(script, capsys):
    result = train(script, env_kwargs={"ends": 0, "center": 5}, eval_episodes=4, seed=3)
    capsys.readouterr()
    run_tool("eval", result.directory, "--episodes", 4, "--json")
    report = json.loads(capsys.readouterr().out)
    assert report["mean"] == pytest.approx(result.summary["eval_return"], rel=1e-5) and report["lengths"] == [20] * 4
    margin = 3.1824 * np.std(report["returns"], ddof=1) / 2
    assert report["ci95"] == pytest.approx([report["mean"] - margin, report["mean"] + margin], rel=1e-5)


def test_eval_takes_overrides(directory, capsys):
    def evaluate(*flags):
        capsys.readouterr()
        run_tool("eval", directory, "--json", "--episodes", 1, *flags)
        return json.loads(capsys.readouterr().out)

    assert evaluate("--seed", 7) == evaluate("--seed", 7) != evaluate("--seed", 8)
    assert evaluate("--env-kwargs", '{"ends": 1}')["env_kwargs"] == {"spread": 2, "ends": 1}
    assert evaluate("--env-kwargs", '{"spread": null}')["env_kwargs"] == {}
    assert (
        evaluate("--env-id", "toy_envs:Faulty-v0", "--env-kwargs", '{"spread": null, "fault": ""}')["lengths"][0] <= 20
    )


@pytest.mark.parametrize("name", ["a video; $x.mp4", "-video.GIF"])
def test_video(directory, name):
    run_tool("video", directory, f"--output={name}", "--episodes", 3, "--seconds", 1.5, "--env-kwargs", '{"ends": 0}')
    frames = np.array(imageio.mimread(Path(name).resolve()))
    assert len(frames) == 30 and frames[0].std() > 50 and (frames[0] != frames[1]).any()


@for_both_backends
def test_curves_of_a_killed_and_resumed_run_match_tensorboards(script):
    directory = train(script, stop_at=60, total_timesteps=240).directory
    early = (directory / "checkpoint.safetensors").read_bytes()
    resume(script, directory)
    (directory / "checkpoint.safetensors").write_bytes(early)
    with pytest.MonkeyPatch.context() as patch:  # a day later
        patch.setattr(time, "time", lambda now=time.time: now() + 86_400)
        resume(script, directory)
    with max(directory.glob("events*")).open("ab") as file:
        file.write(min(directory.glob("events*")).read_bytes()[:20])  # a record that is still being written
    curve = read_curve(directory, RETURN)
    assert list(zip(curve.steps, curve.values, strict=True)) == read_scalars(directory)[RETURN]
    assert (np.diff(curve.seconds) >= 0).all() and curve.seconds[-1] < 3600


def test_only_runs_that_differ_by_seed_share_a_band():
    flags = [{}, {"seed": 2}, {"gamma": 0.9}, {"exp_name": "y"}, {"env_kwargs": {"g": 1}}]
    groups = group_experiments([make_curve([1], [1], **each) for each in flags])
    assert {env: {name: len(runs) for name, runs in named.items()} for env, named in groups.items()} == {
        "A-v0": {"x gamma=0.99": 2, "x gamma=0.9": 1, "y": 1},
        'A-v0 {"g": 1}': {"x": 1},
    }


def test_run_from_before_a_flag_joins_those_that_leave_it_alone():
    groups = group_experiments(
        [make_curve([1], [1], **each) for each in ({}, {"layer_norm": False, "seed": 2}, {"layer_norm": True})]
    )
    assert {name: len(runs) for name, runs in groups["A-v0"].items()} == {
        "x layer_norm=False": 2,
        "x layer_norm=True": 1,
    }


def test_mean_of_unequal_runs_is_solid_only_where_all_have_data():
    [axes] = draw_curves([make_curve([0, 100], [1, 1]), make_curve([0, 50], [3, 3], seed=2)], smoothing=0).axes
    dashed, solid = (line.get_data() for line in axes.lines)
    assert set(dashed[1][dashed[0] <= 50]) == {2} and set(dashed[1][dashed[0] > 50]) == {1}
    assert solid[0][~solid[1].mask].max() == 50
    assert axes.collections[0].get_paths()[0].vertices[:, 1].max() == pytest.approx(2 + 2**0.5)


def test_plot_takes_a_parent_folder_and_keeps_names_as_text(directory):
    train(load_script("ppo"), stop_at=70, exp_name=r"_$\bad$")
    run_tool("plot", "runs", directory, "--output", "curves.svg", "--x", "time")
    assert (
        r"_$\bad$ (unfinished) (n=1)" in Path("curves.svg").read_text()
        and "(n=2)" not in Path("curves.svg").read_text()
    )
    run_tool("plot", "runs", "--tag", "eval/episodic_return")
    assert imageio.imread("curves.png").std() > 5


def test_no_tool_imports_a_training_framework(directory):
    program = """
import sys
from cleanrl.__main__ import main
for command in "eval", "video", "export", "plot":
    main([command, sys.argv[1]])
assert not {"torch", "jax", "flax"} & set(sys.modules)"""
    result = run_python("-c", program, directory)
    assert result.returncode == 0, result.stderr
    assert all(path.exists() for path in (directory / "video.mp4", Path("policy.onnx"), Path("curves.png")))


@pytest.mark.parametrize(("tool", "module"), [("export", "onnx"), ("plot", "matplotlib"), ("video", "imageio_ffmpeg")])
def test_missing_extra_is_named(directory, tool, module, monkeypatch):
    monkeypatch.setitem(sys.modules, module, None)
    monkeypatch.delitem(sys.modules, f"cleanrl.tools.{tool}", raising=False)
    with pytest.raises(SystemExit, match=r'pip install ".\[\w+\]"'):
        run_tool(tool, directory)


def test_report_by_hand(monkeypatch, capsys):
    curves = [make_curve([60, 120, 6000], [-99, x - 1, x + 1], exp_name="a|b", seed=x) for x in (1, 2, 3, 4, 100)]
    monkeypatch.setattr("cleanrl.tools.report.read_curves", lambda *_: [*curves, make_curve([60], [7])])
    run_tool("report", "runs", "--last", 2)
    _, _, many, one = capsys.readouterr().out.splitlines()
    assert many.startswith(r"| A-v0 | a\|b | 5 | 6,000 | 22 ± 43.6 | 3 (1.") and many.endswith("| 100.0 |")
    assert one == "| A-v0 | x | 1 | 60 | 7 |  | 1.0 |"


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["eval", "nowhere"], "give a run directory"),
        (["export", "RUN/config.json"], "not a policy"),
        (["eval", "RUN", "--episodes", "0"], "--episodes"),
        (["eval", "RUN", "--env-kwargs", "{a: 1}"], "JSON object"),
        (["eval", "RUN", "--env-id", "Pendulun-v1"], "Did you mean"),
        (["eval", "RUN", "--env-kwargs", '{"high": [1, 5, 15]}'], "matching env"),
        (["video", "RUN", "--output", "old.mp4", "--env-kwargs", '{"size": 3}'], r"\[2\].*\[3\].*matching env"),
        (["video", "RUN", "--output", "video.avi"], ".mp4 or .gif"),
        (["export", "RUN", "--output", "old.mp4/policy.onnx"], "cannot write"),
        (["plot", "nowhere"], "there is no run"),
        (["plot", "RUN", "--tag", "losses/typo"], "losses/typo"),
    ],
)
def test_invalid_input_gets_one_line_and_overwrites_nothing(directory, words, message):
    Path("old.mp4").write_text("original")
    with pytest.raises(SystemExit, match=f"^error: .*{message}.*$"):
        run_tool(*(word.replace("RUN", str(directory)) for word in words))
    assert Path("old.mp4").read_text() == "original"


def test_unreadable_event_file_is_one_error_line(directory):
    next(directory.glob("events*")).write_bytes(b"not an event file at all")
    assert "corrupt" in get_error_line(run_python("-m", "cleanrl", "plot", directory))


@pytest.mark.parametrize(("kwargs", "is_tracking"), [({}, True), ({"default_camera_config": {"distance": 9}}, False)])
def test_camera_tracks_a_mujoco_robot_unless_one_is_chosen(kwargs, is_tracking):
    env = EnvFactory("Hopper-v5", kwargs).make_env().env.unwrapped
    gymnasium_choice = gym.make("Hopper-v5", **kwargs).unwrapped.mujoco_renderer.camera_id  # depends on its version
    assert env.mujoco_renderer.camera_id == (env.model.camera("track").id if is_tracking else gymnasium_choice)


def read_report(capsys, *words):
    """Each experiment's (run count, return) cells, and what went to stderr."""
    capsys.readouterr()
    run_tool("report", *words)
    output = capsys.readouterr()
    rows = [line.split(" | ") for line in output.out.splitlines()[2:]]
    return {row[1]: (int(row[2]), row[4]) for row in rows}, output.err


def test_report_counts_a_seed_once_and_separates_scripts_budgets_and_unfinished_runs(capsys):
    script = load_script("ppo")
    directories = [train(script, seed=seed, exp_name="x").directory for seed in (1, 2, 3)]
    expected = read_report(capsys, "runs")[0]["x"]
    shutil.copytree(directories[0], "runs/copy")
    train(script, seed=2, exp_name="x")
    train(script, seed=4, exp_name="x", stop_at=50)
    rows, notes = read_report(capsys, "runs")
    assert expected[0] == 3 and rows["x"] == expected and rows["x (unfinished)"][0] == 1 and "Skipped 2 of 6" in notes
    train(load_script("ppo_jax"), exp_name="x")
    train(script, seed=5, exp_name="x", total_timesteps=60)
    rows, _ = read_report(capsys, "runs", "--save-curves", "curves")
    assert rows["x script=ppo_continuous_action total_timesteps=120"] == expected and len(rows) == 4
    assert read_report(capsys, "curves")[0] == rows


@for_both_backends
def test_report_of_evaluations_is_the_final_one(script, capsys):
    result = train(script, eval_frequency=30, learning_rate=0.03)
    [(_, cell)] = read_report(capsys, "runs", "--tag", "eval/episodic_return")[0].values()
    curve = np.array(read_scalars(result.directory)["eval/episodic_return"])[:, 1]
    assert cell == f"{result.summary['eval_return']:.3g}" != f"{curve.mean():.3g}"


@pytest.mark.parametrize("torn_bytes", [0, 3, 30])
def test_zero_padded_tail_of_an_event_file_is_dropped(directory, torn_bytes):
    expected = read_curve(directory, RETURN).values
    path = next(directory.glob("events*"))
    data = path.read_bytes()
    path.write_bytes(data[: len(data) - torn_bytes] + bytes(4096))
    assert read_curve(directory, RETURN).values.tolist() == expected.tolist()


@pytest.mark.parametrize("offset", [2, 600, -6])
def test_run_with_a_flipped_bit_is_named_and_the_others_are_reported(directory, offset, capsys):
    expected, _ = read_report(capsys, "runs")
    corrupt_directory = train(load_script("td3"), seed=2, env_kwargs={"spread": 2}).directory
    path = next(corrupt_directory.glob("events*"))
    data = bytearray(path.read_bytes())
    data[offset] ^= 16
    path.write_bytes(data)
    rows, notes = read_report(capsys, "runs")
    assert rows == expected and corrupt_directory.name in notes and "checksum mismatch" in notes


def test_report_keeps_names_as_text(capsys):
    train(load_script("td3"), exp_name="$a$ ~~b~~ &lt;")
    assert list(read_report(capsys, "runs")[0]) == [r"\$a\$ \~\~b\~\~ \&lt;"]


@pytest.mark.parametrize(("working_directory", "module"), [(".", "download.payload"), ("download", "payload")])
def test_stored_env_id_never_imports_from_the_run_directory(working_directory, module, monkeypatch, tmp_path):
    script = load_script("td3")
    source = train(script, stop_at=60).directory
    directory = shutil.copytree(source, tmp_path / "download")
    (directory / "payload.py").write_text(f"import toy_envs\nopen({str(tmp_path / 'executed')!r}, 'w').close()")
    policy = ArrayFile(source / "policy.safetensors", "")
    policy.config["args"]["env_id"] = env_id = f"{module}:Target-v0"
    write_arrays(directory / "policy.safetensors", policy, policy.config)
    monkeypatch.chdir(working_directory)
    for tool in "eval", "video":  # config.json still shows the harmless id
        with pytest.raises(SystemExit, match=f"pass --env-id {env_id}"):
            run_tool(tool, directory)
    (directory / "config.json").write_text(json.dumps(policy.config))
    with pytest.raises(script.RunError, match=f"pass --env-id {env_id}"):
        resume(script, directory)
    assert not (tmp_path / "executed").exists()
    run_tool("eval", directory, "--env-id", env_id)
    assert (tmp_path / "executed").exists()
