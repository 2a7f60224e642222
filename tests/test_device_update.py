"""An update is one device call: one transfer in, and no read. None of this needs a GPU."""

from collections import Counter
from unittest import mock

import jax
import numpy as np
import pytest
import torch
from agents import get_actor_output_bias, make_agent, make_update_inputs
from helpers import JAX, OFF_POLICY, TORCH, find_differences, for_scripts, get_algorithm, resume, slow_except, train
from torch._subclasses import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from cleanrl.runtime.torch_backend import InputBuffer
from cleanrl.runtime.vector_envs import Transition

TRANSITION = Transition(np.ones((1, 4)), np.ones((1, 4)), np.ones(1), np.zeros(1, bool), np.zeros(1, int))


def make_device_update(script, agent):
    """A function that adds a transition and runs one update."""
    if get_algorithm(script) == "ppo":
        update = script.DeviceUpdate(agent.args, agent)
        return lambda: update(1.0, *make_update_inputs(script).fields)
    replay_buffer = script.ReplayBuffer(agent.args, 4, 3, agent.device)
    update = script.DeviceUpdate(agent.args, agent, replay_buffer)

    def run_round():
        replay_buffer.add(TRANSITION, np.zeros((1, 3)))
        return update(1.0, np.ones((2, 4)), np.ones(2), *make_update_inputs(script).others)

    return run_round


@for_scripts(*TORCH, "td7")
def test_torch_update_stays_on_its_device_and_reads_nothing(script, monkeypatch):
    # Meta tensors have a device but no data, so reading one raises. Under FakeTensorMode, so does mixing devices.
    def fused_adam(*lists, **options):  # the kernel has no meta implementation
        assert {x.device.type for tensors in lists for x in tensors} == {"meta"}

    monkeypatch.setattr(torch, "_fused_adam_", fused_adam)
    agent_class = getattr(script, get_algorithm(script).upper())
    agent = agent_class(make_agent(script).args, 4, -np.ones(3), np.ones(3), torch.device("meta"))
    run_round = make_device_update(script, agent)
    run_round()
    with FakeTensorMode(allow_non_fake_inputs=True):
        metrics = run_round()
    tensors = [*metrics.values(), *agent.actor.state_dict().values()]
    assert len(metrics) >= 4 and {x.device.type for x in tensors} == {"meta"}


class OperationCounter(TorchDispatchMode):
    """Counts operations, and the transfers between the host and the meta device, which stands in for a GPU."""

    def __init__(self):
        super().__init__()
        self.counts = Counter()
        self.operations = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        devices = {x.device.type for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor) and x.ndim}
        if operator is torch.ops.aten.copy_.default and len(devices) == 2:
            direction = "to host" if args[0].is_cpu else "to device"
            self.counts[direction if args[2:] == (True,) else f"blocking {direction}"] += 1
            self.operations.append(direction)
            return args[0]
        result = None if "fused_adam" in operator.name() else operator(*args, **kwargs)  # it has no meta kernel
        if isinstance(result, torch.Tensor) and len(devices | {result.device.type}) == 2:
            self.counts[operator.name()] += 1
        if "meta" in devices:
            self.operations.append(operator.name())
        return result


@pytest.mark.parametrize(
    ("script", "overlap"),
    [*((name, False) for name in (*TORCH, "td7")), ("td3", True), ("sac", True)],
    indirect=["script"],
)
def test_torch_round_is_one_transfer_each_way_and_the_same_operations(script, overlap):
    args = make_agent(script, **dict(overlap=True) if overlap else {}).args
    agent_class = getattr(script, get_algorithm(script).upper())
    with OperationCounter():
        agent = agent_class(args, 4, -np.ones(3), np.ones(3), torch.device("meta"))
        run_round = make_device_update(script, agent)
        run_round()
        agent.select_action(np.zeros((1, 4), np.float32))
    rounds = [OperationCounter(), OperationCounter()]
    for counter in rounds:
        with counter:
            run_round()
            for _ in range(3):
                agent.scale_action(agent.select_action(np.zeros((1, 4), np.float32)))
    assert rounds[0].counts == {"to device": 1, "to host": 1}
    assert rounds[0].operations == rounds[1].operations  # so one CUDA graph can replay them
    # With --overlap the weights are queued for the host before the update, so acting does not wait for it.
    operations = rounds[0].operations
    assert (operations.index("to host") < operations.index("aten::addmm")) == overlap


@for_scripts(*TORCH, "td7")
def test_tensors_that_a_graph_captures_keep_their_addresses(script):
    def list_addresses(run):
        agent = run.components["agent"]
        values = [getattr(agent, name) for name in agent.state_names]
        tensors = tree_leaves([x.state_dict() if hasattr(x, "state_dict") else x for x in values])
        if "replay_buffer" in run.components:
            tensors += [run.components["replay_buffer"].storage]
        if run.envs.global_step >= 50:
            addresses.add(tuple(x.data_ptr() for x in tensors if isinstance(x, torch.Tensor)))

    addresses = set()
    train(script, step_hook=list_addresses, anneal_lr=True, checkpoint_frequency=30)
    assert len(addresses) == 1 and len(addresses.pop()) > 40


@slow_except("td3_jax", "ppo_jax", among=JAX)
def test_jax_round_is_one_call_with_one_host_array_and_no_read(script, monkeypatch):
    def put_buffer_explicitly(state, storage, finiteness, buffer, layout):
        assert all(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves((state, storage, finiteness)))
        return compiled_update(state, storage, finiteness, jax.device_put(buffer), layout)

    updates = []
    update_class = script.DeviceUpdate
    monkeypatch.setattr(script, "DeviceUpdate", lambda *args: updates.append(update_class(*args)) or updates[0])
    agent = make_agent(script, **{} if get_algorithm(script) == "ppo" else dict(buffer_size=100, overlap=True))
    run_round = make_device_update(script, agent)
    run_round()
    compiled_update = updates[0].compiled_update
    updates[0].compiled_update = mock.Mock(side_effect=put_buffer_explicitly)
    # The guard does not see a read on a CPU, where it needs no transfer.
    monkeypatch.setattr(type(jax.numpy.zeros(())), "_value", property(lambda _: pytest.fail("a blocking read")))
    with jax.transfer_guard_host_to_device("disallow"):
        run_round()
    assert updates[0].compiled_update.call_count == 1


@slow_except("td3", "td3_jax", among=OFF_POLICY)
def test_overlap_acts_one_round_behind_and_resumes_exactly(script):
    def record_biases(run):
        agent = run.components["agent"]
        if run.envs.global_step >= 20 and run.envs.global_step % run.args.policy_frequency == 0:
            trained.append(get_actor_output_bias(agent))
            acting.append(agent.get_actor_arrays().layers[-1][1].tolist())

    trained = []
    acting = []
    result = train(script, overlap=True, step_hook=record_biases)
    assert acting[1:] == trained[:-1] != trained[1:]
    resumed = resume(script, train(script, overlap=True, stop_at=60).directory)
    assert not find_differences(result.directory, resumed.directory)


def test_input_buffer_keeps_its_addresses_and_integers():
    buffer = InputBuffer((np.zeros((2, 3)), None, 0), torch.device("cpu"))
    addresses = [buffer.tensors[0].data_ptr(), buffer.tensors[2].data_ptr()]
    buffer.load((np.full((2, 3), 0.5), None, 2**24 + 1))
    floats, missing, integer = buffer.tensors
    assert (floats.tolist(), missing, integer.item()) == ([[0.5] * 3] * 2, None, 2**24 + 1)
    assert [floats.data_ptr(), integer.data_ptr()] == addresses


@for_scripts("td3_jax", "ppo_jax")
def test_jax_update_compiles_once_and_donates_its_state(script, caplog):
    agent = make_agent(script, **{} if get_algorithm(script) == "ppo" else dict(buffer_size=100))
    run_round = make_device_update(script, agent)
    run_round()
    old_weight = jax.tree.leaves(agent.get_actor_params())[0]
    with jax.log_compiles():
        metrics = run_round()
    assert old_weight.is_deleted() and not caplog.records
    assert np.isfinite(list(map(float, metrics.values()))).all()


@for_scripts("td3", "td3_jax")
@pytest.mark.filterwarnings("ignore:overflow")
def test_a_non_finite_loss_is_remembered_until_it_is_read(script):
    agent = make_agent(script, buffer_size=1, learning_rate=0.0)
    replay_buffer = script.ReplayBuffer(agent.args, 4, 3, agent.device)
    update = script.DeviceUpdate(agent.args, agent, replay_buffer)
    finiteness = []
    for reward in 1, 1e19, 1:  # the second overflows the loss but not the gradients
        replay_buffer.add(TRANSITION._replace(reward=np.array([2.0 * reward])), np.zeros((1, 3)))
        *losses, flag = sorted(update(1.0, None, None).items())
        finiteness.append((np.isfinite([float(x) for _, x in losses]).all(), np.isfinite(float(flag[1]))))
    assert finiteness == [(True, True), (False, False), (True, False)]
