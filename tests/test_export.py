"""`cleanrl export`, run by ONNX Runtime."""

import os

import gymnasium as gym
import numpy as np
import onnx
import pytest
from helpers import for_both_backends, for_scripts, run_tool, train

from cleanrl import load_policy

pytestmark = pytest.mark.needs("onnxruntime")


def run_onnx(obs, path="policy.onnx"):
    import onnxruntime

    return onnxruntime.InferenceSession(path).run(["action"], {"obs": obs})[0]


def uses_float64(path="policy.onnx"):
    graph = onnx.shape_inference.infer_shapes(onnx.load(path)).graph
    types = [value.type.tensor_type.elem_type for value in [*graph.input, *graph.value_info, *graph.output]]
    return onnx.TensorProto.DOUBLE in types + [constant.data_type for constant in graph.initializer]


@for_scripts("td3", "sac", "ppo_jax", "td7")
@pytest.mark.parametrize(("flags", "tolerance"), [(["--float64"], 1e-5), (["--float32"], 1e-4), ([], 1e-4)])
@pytest.mark.parametrize(
    "box", [dict(center=1000, spread=50), dict(low=[[-100, 0], [1, 2]], high=[[100, 0.1], [2, 3]], dtype="float64")]
)
def test_onnx_agrees_with_predict(script, box, flags, tolerance):
    directory = train(script, normalize_obs=True, env_kwargs=box).directory
    obs = np.random.default_rng(0).normal(box.get("center", 0), 4 * box.get("spread", 1), (7, 2)).astype(np.float32)
    run_tool("export", directory, "--output", "out/policy.onnx", *flags)
    assert uses_float64("out/policy.onnx") == ("--float64" in flags)
    for batch in obs[:1], obs:
        expected = load_policy(directory).predict(batch)[0]
        expected = expected if "--float64" in flags else expected.astype(np.float32)
        np.testing.assert_allclose(run_onnx(batch, "out/policy.onnx"), expected, rtol=0, atol=tolerance, strict=True)
    assert os.listdir("out") == ["policy.onnx"]


@for_scripts("sac")
def test_onnx_takes_nested_observations_flattened(script):
    directory = train(script, env_id="toy_envs:Nested-v0").directory
    env = gym.make("Nested-v0")
    obs, _ = env.reset(seed=0)
    run_tool("export", directory)
    action = run_onnx(gym.spaces.flatten(env.observation_space, obs)[None].astype(np.float32))
    np.testing.assert_allclose(action[0], load_policy(directory).predict(obs)[0], atol=1e-5)


@for_both_backends
@pytest.mark.parametrize(("units", "needs_float64"), [(dict(obs_scale=1e-6), False), (dict(obs_offset=1e8), True)])
def test_onnx_input_is_float64_only_when_the_observations_need_it(script, units, needs_float64):
    flags = dict(env_id="toy_envs:Tracking-v0", env_kwargs=units | {"constant": 9.81}, learning_rate=0.01)
    directory = train(script, normalize_obs=True, **flags).directory
    run_tool("export", directory)
    policy = load_policy(directory)
    targets = units.get("obs_offset", 0) + units.get("obs_scale", 1) * np.linspace(-1, 1, 5)
    expected = policy.predict(np.c_[targets, np.full(5, 9.81)])[0]
    assert uses_float64() == needs_float64 and np.ptp(expected) > 1e-2
    np.testing.assert_allclose(run_onnx(policy.flatten(np.c_[targets, np.full(5, 9.811)])), expected, atol=1e-5)
