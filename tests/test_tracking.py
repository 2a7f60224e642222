"""W&B, offline and through its real client, and videos."""

import json
import os
import shutil
import sys
from collections import defaultdict
from pathlib import Path

import imageio.v2 as imageio
import numpy as np
import pytest
from helpers import (
    find_differences,
    for_both_backends,
    for_runtime,
    get_error_line,
    make_short_argv,
    read_scalars,
    resume,
    run_python,
    run_tool,
    run_training,
    train,
)
from wandb.proto.wandb_internal_pb2 import Record

from cleanrl.runtime.redaction import REDACTED, redact


def read_wandb_records(path):
    """The records of a .wandb file: 32 KiB blocks of chunks, each after a 7-byte header."""
    data, at, pending = path.read_bytes(), 7, b""
    while at + 7 <= len(data):
        if (left := 32768 - at % 32768) < 7:
            at += left
            continue
        size, kind = int.from_bytes(data[at + 4 : at + 6], "little"), data[at + 6]
        pending, at = pending + data[at + 7 : at + 7 + size], at + 7 + size
        if kind in (1, 4):  # a whole record, or a last chunk
            yield Record.FromString(pending)
            pending = b""


@for_both_backends
def test_tracked_run_keeps_its_id_and_points_across_a_resume(script, tmp_path):
    import wandb

    flags = dict(track=True, capture_video=True, wandb_project_name="project", wandb_entity="team", exp_name="mine")
    directory = train(script, stop_at=60, **flags).directory
    resume(script, directory)
    wandb.teardown()
    records = [
        record for path in sorted(tmp_path.glob("wandb/offline-*/*.wandb")) for record in read_wandb_records(path)
    ]
    runs = [record.run for record in records if record.HasField("run")]
    run_id = json.loads((directory / "config.json").read_text())["run_id"]
    assert len(runs) >= 2 and {(run.run_id, run.project, run.entity) for run in runs} == {(run_id, "project", "team")}
    config = {item.key: json.loads(item.value_json) for item in runs[0].config.update}
    assert (config["env_id"], config["exp_name"], config["seed"]) == ("toy_envs:Target-v0", "mine", 1)
    assert config["versions"]["numpy"] == np.__version__
    source = Path(script.__file__)
    assert next(tmp_path.glob(f"wandb/offline-*/files/{source.name}")).read_text() == source.read_text()
    assert any(source.name == file.path for record in records for file in record.files.files)
    points = defaultdict(list)
    for record in records:
        row = {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in record.history.item}
        assert "charts/episodic_return" not in row or {"global_step", "_runtime"} <= row.keys()  # for openrlbenchmark
        for tag in row:
            points[tag].append((row["global_step"], row[tag]))
    for tag, expected in read_scalars(directory).items():
        np.testing.assert_allclose(points[tag], expected, rtol=1e-6, err_msg=tag)
    assert list(tmp_path.glob("wandb/offline-*/files/media/videos/*.mp4"))
    assert not find_differences(directory, train(script).directory)


@for_runtime
def test_tracking_without_a_login_names_both_remedies(script, tmp_path):
    environment = {name: value for name, value in os.environ.items() if name not in ("WANDB_MODE", "WANDB_API_KEY")}
    environment |= dict(HOME=str(tmp_path), NETRC=str(tmp_path / "none"), WANDB_BASE_URL="http://127.0.0.1:9")
    line = get_error_line(run_python(script.__file__, *make_short_argv(script, track=True), env=environment, input=""))
    assert "wandb login" in line and "WANDB_MODE=offline" in line
    assert not Path("runs").exists()


@for_runtime
@pytest.mark.parametrize("backend", [None, pytest.param("osmesa", marks=pytest.mark.needs("OSMesa"))])
def test_mujoco_video_with_no_display(script, backend):
    environment = {name: x for name, x in os.environ.items() if name not in ("DISPLAY", "WAYLAND_DISPLAY", "MUJOCO_GL")}
    flags = dict(env_id="InvertedPendulum-v5", capture_video=True, env_kwargs=dict(width=96, height=96))
    result = run_python(
        script.__file__,
        *make_short_argv(script, **flags),
        env=environment | ({"MUJOCO_GL": backend} if backend else {}),
    )
    if backend:
        assert result.returncode == 0, result.stderr
        frames = np.array(imageio.mimread(next(Path("runs").glob("*/video-120.mp4"))))
        assert frames[0].std() > 10 and (frames[0] != frames[-1]).any()
    else:
        assert "MUJOCO_GL" in result.stderr.splitlines()[-1] and "Traceback" not in result.stderr
        assert not Path("runs").exists()


def read_offline_runs():
    """The records of each offline W&B run, in order."""
    import wandb

    wandb.teardown()
    return [list(read_wandb_records(path)) for path in sorted(Path("wandb").glob("offline-*/*.wandb"))]


@for_both_backends
@pytest.mark.parametrize(("ending", "expected"), [("finished", 0), ("stopped", 255), ("failed", 1)])
def test_wandb_exit_code(script, ending, expected, capfd):
    if ending == "failed":
        with pytest.raises(script.RunError, match="not finite"):
            train(script, track=True, env_id="toy_envs:Faulty-v0", env_kwargs={"fault": "reward"})
    else:
        train(script, track=True, stop_at=60 if ending == "stopped" else None)
    [records] = read_offline_runs()
    assert [record.exit.exit_code for record in records if record.HasField("exit")] == [expected]
    assert "Traceback" not in capfd.readouterr().err


@for_both_backends
def test_usage_error_starts_no_wandb_run(script):
    with pytest.raises(script.RunError, match="cannot make"):
        train(script, track=True, env_id="Missing-v0")
    assert not Path("wandb").exists()


@for_both_backends
def test_sweep_agent_arguments_and_variables(script, monkeypatch, request):
    request.addfinalizer(read_offline_runs)  # discards W&B's cached settings
    read_offline_runs()
    for name, value in dict(WANDB_RUN_ID="sweep123", WANDB_PROJECT="from_variable", WANDB_NAME="my name").items():
        monkeypatch.setenv(name, value)
    words = ["--track=True", "--normalize_obs=False", "--hidden_sizes=[6, 7]", "--env_kwargs={'center': 5}"]
    result = run_training(script, make_short_argv(script) + words)
    config = json.loads((result.directory / "config.json").read_text())
    assert (config["run_id"], config["args"]["hidden_sizes"], config["args"]["normalize_obs"]) == (
        "sweep123",
        [6, 7],
        False,
    )
    assert config["args"]["env_kwargs"] == {"center": 5}
    [records] = read_offline_runs()
    runs = {(x.run.run_id, x.run.project, x.run.display_name) for x in records if x.HasField("run")}
    assert runs == {("sweep123", "from_variable", "my name")}


@for_both_backends
def test_credentials_stay_in_the_private_config(script, monkeypatch, capsys):
    secret = "hunter2hunter2"
    kwargs = {"credentials": {"url": f"tcp://user:{secret}@localhost", "apiKey": secret}, "api_token": secret}
    monkeypatch.setattr(sys, "argv", [script.__file__, "--env-kwargs", json.dumps(kwargs)])
    directory = train(script, stop_at=60, track=True, env_id="toy_envs:Authenticated-v0", env_kwargs=kwargs).directory
    resume(script, directory)
    read_offline_runs()
    run_tool("eval", directory, "--json")  # the env checks the token
    run_tool("report", directory, "--save-curves", "curves")
    run_tool("plot", directory, "--output", "curves.svg")
    run_tool("export", directory)
    with pytest.raises(script.RunError) as refusal:
        resume(script, directory, env_kwargs={})
    with pytest.raises(script.RunError) as failure:
        train(script, env_kwargs=kwargs)
    assert secret not in str(capsys.readouterr()) + str(refusal.value) + str(failure.value)
    files = [path for path in Path().rglob("*") if path.is_file() and secret.encode() in path.read_bytes()]
    assert files == [directory / "config.json"] and files[0].stat().st_mode & 0o777 == 0o600
    Path("shared").mkdir()
    with pytest.raises(SystemExit, match="pass credentials, api_token in --env-kwargs"):
        run_tool("eval", shutil.copy(directory / "policy.safetensors", "shared"))


@pytest.mark.parametrize(
    ("kwargs", "expected"),
    [
        ({"key": "a", "db": {"Password": 1234}}, {"key": REDACTED, "db": {"Password": REDACTED}}),
        ({"aws_secret_access_key": "a", "hfToken": "b"}, {"aws_secret_access_key": REDACTED, "hfToken": REDACTED}),
        ({"urls": ["http://u:p@h/x?n=1&api_key=k"]}, {"urls": [f"http://u:{REDACTED}@h/x?n=1&api_key={REDACTED}"]}),
        ({"obs_key": "state", "keyframe": "home", "key": 3, "max_tokens": 9, "url": "http://h:80/a"}, None),
    ],
)
def test_redaction(kwargs, expected):
    assert redact(kwargs) == (expected or kwargs)
