"""`cleanrl benchmark`, on this machine and on a Ray cluster, and the compact curves of its runs."""

import errno
import json
import secrets
import shlex
import signal
import subprocess
import sys
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np
import psutil
import pytest
from helpers import (
    ROOT,
    find_differences,
    get_free_address,
    get_venv_environment,
    load_script,
    make_short_argv,
    run_python,
    train,
    wait_until,
)

from cleanrl.__main__ import main
from cleanrl.tools import _machine
from cleanrl.tools._curves import read_curves

TARGET, RETURN = "toy_envs:Target-v0", "charts/episodic_return"
LONG = dict(total_timesteps=6000, checkpoint_frequency=500)


def make_command(**flags):
    words = make_short_argv(load_script("ppo"), **flags)[2:]  # without --env-id
    return shlex.join([sys.executable, "-m", "cleanrl.ppo_continuous_action", *words])


def make_sweep_argv(command, *words, env_ids=(TARGET,), seeds=1):
    return ["benchmark", "--command", command, "--env-ids", *env_ids, "--num-seeds", str(seeds), *map(str, words)]


def wait_until_midway():
    """The one run's directory, once it is past its second checkpoint."""
    events = wait_until(lambda: [path for path in Path("runs").rglob("events*") if path.stat().st_size > 14_000])
    return events[0].parent


def assert_resumed_exactly(run):
    assert len(list(run.glob("events*"))) == 2 and len(list(Path("runs").rglob("config.json"))) == 1
    assert not find_differences(run, train(load_script("ppo"), runs_dir="whole", **LONG).directory)


def test_sweep_continues_after_a_failure_and_then_skips_what_finished(capsys):
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.com"]
    subprocess.run([*git, "init", "-q"], check=True)
    subprocess.run([*git, "commit", "-qm", "Start", "--allow-empty"], check=True)
    commit = subprocess.check_output([*git, "rev-parse", "HEAD"], text=True)[:12]
    words = make_sweep_argv(
        make_command(runs_dir="my $runs"), "--workers", 2, "--start-seed", 7, env_ids=["No-v0", TARGET], seeds=2
    )
    with pytest.raises(SystemExit, match="2 of 4 runs failed: No-v0 seed"):
        main(words)
    assert "No-v0 seed 8 failed: error: cannot make No-v0" in capsys.readouterr().out
    curves = read_curves([Path("my $runs")], RETURN)
    assert [(curve.args["seed"], curve.source["commit"]) for curve in curves] == [(7, [commit]), (8, [commit])]
    main([*words, "--dry-run"])
    left = [shlex.split(line)[-6:-2] for line in capsys.readouterr().out.splitlines()]
    assert left == [["--env-id", "No-v0", "--seed", seed] for seed in "78"]


def test_dry_run_lines_run_the_sweep_in_a_shell(capsys):
    words = make_sweep_argv(make_command(env_kwargs='{\n  "center": 5\n}', exp_name="a 'b' $c"))
    main([*words, "--dry-run"])
    assert not Path("runs").exists()
    [line] = capsys.readouterr().out.splitlines()
    subprocess.run(line, shell=True, check=True)
    main(words)
    assert capsys.readouterr().out.startswith("0 of 1 runs to do")
    assert read_curves([Path("runs")], RETURN)[0].args["exp_name"] == "a 'b' $c"


@pytest.mark.skipif(len(_machine.get_cores()) < 2, reason="needs two cores")
def test_each_worker_gets_its_own_cores_gpus_and_tags(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,5,6,7")
    monkeypatch.setattr("cleanrl.tools.benchmark.get_git_commit", lambda: "abc")
    monkeypatch.setenv("WANDB_TAGS", "mine")
    probe = "import os; e = os.environ; print(*os.sched_getaffinity(0), e['CUDA_VISIBLE_DEVICES'], e['WANDB_TAGS'])"
    with pytest.raises(SystemExit, match="2 of 2 runs failed"):  # it trains nothing
        main(make_sweep_argv(shlex.join([sys.executable, "-c", probe]), "--workers", 2, seeds=2))
    seen = [log.read_text().splitlines()[-1].split() for log in Path("runs").rglob("output.log")]
    assert sorted(int(core) for words in seen for core in words[:-2]) == _machine.get_cores()
    assert sorted(words[-2:] for words in seen) == [["4,5", "mine,abc"], ["6,7", "mine,abc"]]
    assert _machine.partition_evenly([0, 1], 4) == [[0], [0], [1], [1]] and _machine.partition_evenly([], 2) == [[], []]


def test_stopped_sweep_resumes_exactly():
    words = ["-m", "cleanrl", *make_sweep_argv(make_command(**LONG))]
    with subprocess.Popen([sys.executable, *words]) as launcher:
        run = wait_until_midway()
        launcher.send_signal(signal.SIGTERM)
    assert launcher.returncode == 130 and not (run / "summary.json").exists()
    assert run_python(*words).returncode == 0
    assert_resumed_exactly(run)


def test_run_that_cannot_be_resumed_does_not_count_twice(capsys):
    main([*make_sweep_argv(make_command(save_model=False)), "--dry-run"])
    train(load_script("ppo"), stop_at=60, save_model=False, runs_dir=shlex.split(capsys.readouterr().out)[-1])
    main(make_sweep_argv(make_command(save_model=False)))
    assert len(read_curves([Path("runs")], RETURN)) == 1 and len(list(Path("runs").rglob("config.json"))) == 2


@pytest.fixture
def cluster(monkeypatch):
    with tempfile.TemporaryDirectory() as home:  # a short path, because sockets go in it
        # Without this file, Ray asks cloud metadata servers where it is, even when usage reporting is off.
        Path(home, "ray_bootstrap_config.yaml").write_text("provider: {type: local}")
        monkeypatch.setenv("HOME", home)
        monkeypatch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")  # loopback only, on Linux too
        monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "0")
        monkeypatch.setenv("RAY_USAGE_STATS_REPORT_URL", f"http://{get_free_address()}")  # it reports that it is off
        monkeypatch.setenv("RAY_AUTH_MODE", "token")
        monkeypatch.setenv("RAY_AUTH_TOKEN", secrets.token_hex())
        address = get_free_address()
        flags = f"--head --block --node-ip-address 127.0.0.1 --port {address.split(':')[1]} --num-cpus 1 --temp-dir"
        flags += f" {home} --include-dashboard false --disable-usage-stats --object-store-memory 100000000"
        with open("ray.log", "w") as log:
            head = psutil.Popen([Path(sys.executable).with_name("ray"), "start", *flags.split()], stdout=log)
        try:
            wait_until(lambda: head.poll() is not None or "Ray runtime started" in Path("ray.log").read_text())
            yield address, head
        finally:
            processes = [head, *head.children(recursive=True)]
            head.terminate()
            for process in psutil.wait_procs(processes, timeout=10)[1]:
                process.kill()


@pytest.mark.needs("ray")
def test_on_ray_a_killed_workers_run_is_resumed(cluster):
    address, head = cluster
    words = make_sweep_argv(make_command(**LONG), "--ray-address", address)
    with subprocess.Popen([sys.executable, "-m", "cleanrl", *words]) as launcher:
        run = wait_until_midway()
        [script] = [child for child in head.children(recursive=True) if "--runs-dir" in child.cmdline()]
        assert script.environ()["CUDA_VISIBLE_DEVICES"] == ""  # it reserved no GPU
        for process in script.parent(), script:  # as when a node is lost
            process.kill()
    assert launcher.returncode == 0
    assert_resumed_exactly(run)


def test_compact_curves_report_and_plot_as_their_runs_do(capsys):
    runs = [train(load_script("ppo"), seed=seed, total_timesteps=3000, num_steps=1000).directory for seed in (1, 2)]
    capsys.readouterr()
    main(["report", "runs", "--save-curves", "curves"])
    original = capsys.readouterr().out
    for paths in ["curves"], ["curves", "runs"]:
        main(["report", *paths])
        assert capsys.readouterr().out == original
    main(["plot", "curves"])
    files = sorted(Path("curves").iterdir())
    [uninterrupted], [compact] = read_curves(runs[:1], RETURN), read_curves(files[:1], RETURN)
    assert (
        len(compact.steps) <= 200 < len(uninterrupted.steps) and compact.source["versions"]["numpy"] == np.__version__
    )
    np.testing.assert_allclose(compact.values[-100:], uninterrupted.values[-100:], rtol=1e-5)
    assert "runs_dir" not in json.loads(files[0].read_text())["args"]
    with pytest.raises(SystemExit, match="lower --last"):
        main(["report", "curves", "--last", "101"])
    files[0].write_text("{")
    with pytest.raises(SystemExit, match="corrupt"):
        main(["report", str(files[0])])


@pytest.mark.parametrize("algorithm", ["ddpg", "td3", "sac", "ppo"])
def test_shell_scripts_cover_both_frameworks_six_tasks_and_three_seeds(algorithm):
    environment = get_venv_environment() | {"FLAGS": f"--track --runs-dir {Path.cwd()}"}
    lines = subprocess.check_output([ROOT / f"benchmark/{algorithm}.sh", "--dry-run"], env=environment, text=True)
    scripts = {f"cleanrl/{algorithm}_continuous_action{end}.py": load_script(algorithm + end) for end in ("", "_jax")}
    runs = [(words[1], scripts[words[1]].parse_args(words[2:])) for words in map(shlex.split, lines.splitlines())]
    assert len({(name, args.env_id, args.seed) for name, args in runs if args.track}) == 2 * 6 * 3


@pytest.mark.slow
def test_shell_script_ends_with_its_table_and_figures():
    flags = "--total-timesteps 600 --num-steps 200 --eval-episodes 1"
    environment = get_venv_environment() | {"FLAGS": f"{flags} --runs-dir {Path.cwd()}/runs"}
    words = ["--env-ids", "Hopper-v4", "--num-seeds", "1"]
    subprocess.run([ROOT / "benchmark/ppo.sh", *words], env=environment, check=True)
    assert Path("runs/ppo-results/table.md").read_text().count("| Hopper-v4 | ppo_continuous_action") == 2
    assert {path.name for path in Path("runs/ppo-results").glob("*.png")} == {"curves.png", "time.png"}


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (make_sweep_argv("python 'a"), "unclosed quote"),
        (make_sweep_argv(""), "needs a command"),
        (make_sweep_argv("python a.py --seed=3"), "leave --seed=3 out"),
        (make_sweep_argv("pithon a.py"), "pithon"),
        (make_sweep_argv("python a.py", seeds=0), "--num-seeds"),
        (make_sweep_argv("python a.py", "--workers", 0), "--dry-run"),
        (make_sweep_argv("python a.py", "--ray-gpus", 1), "need --ray-address"),
        (make_sweep_argv("python a.py --exp-name 'a\nb'", "--dry-run"), "line break"),
    ],
)
def test_invalid_sweep_is_refused(words, message):
    with pytest.raises(SystemExit, match=f"^error: .*{message}"):
        main(words)
    assert not Path("runs").exists()


@pytest.mark.needs("ray")
def test_unreachable_ray_cluster_is_an_error():
    with pytest.raises(SystemExit, match="^error: cannot join a Ray cluster"):
        main(make_sweep_argv(make_command(), "--ray-address", get_free_address()))
    assert not Path("runs").exists()


def test_sweep_runs_without_flock_and_logs_no_credentials():
    command = make_command(env_kwargs={"api_token": "hunter2hunter2"})
    with mock.patch("fcntl.flock", side_effect=OSError(errno.ENOSYS, "Function not implemented")):
        main(make_sweep_argv(command, env_ids=["toy_envs:Authenticated-v0"]))
    log = next(Path("runs").rglob("output.log")).read_text()
    assert "Evaluation return" in log and "hunter2" not in log
