"""The faster PyTorch building blocks equal the stock ones."""

import copy

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad

from cleanrl.runtime import torch_kernels
from cleanrl.runtime.torch_backend import freeze


@pytest.fixture(params=[False, True], ids=["mkl", "onednn"])
def networks(request, monkeypatch):
    """A FastSequential and an equal nn.Sequential. oneDNN also runs without AVX-512."""
    if request.param and not torch.backends.mkldnn.is_available():
        pytest.skip("this build of torch has no oneDNN")
    monkeypatch.setattr(torch_kernels, "USES_ONEDNN", request.param)
    torch.manual_seed(0)
    stock = nn.Sequential(nn.Linear(5, 40), nn.ReLU(), nn.Linear(40, 70), nn.ReLU(), nn.Linear(70, 2))
    fast = torch_kernels.FastSequential(*copy.deepcopy(stock))
    assert ("OneDnn" in fast[:2](torch.randn(64, 5)).grad_fn.name()) == request.param
    return fast, stock


@pytest.mark.parametrize("max_grad_norm", [1e9, 0.05])
def test_training_agrees_with_stock_torch(networks, max_grad_norm):
    options = dict(lr=0.01, eps=1e-5, weight_decay=0.01)
    optimizers = (
        torch_kernels.Adam(networks[0].parameters(), **options),
        torch.optim.Adam(networks[1].parameters(), **options),
    )
    clip_functions = torch_kernels.clip_grad_norm_, nn.utils.clip_grad_norm_
    for _ in range(5):
        x = torch.randn(64, 9)[:, 2:7]
        for network, optimizer, clip_grad_norm in zip(networks, optimizers, clip_functions, strict=True):
            optimizer.zero_grad()
            network(x).square().mean().backward()
            clip_grad_norm(network.parameters(), max_grad_norm)
            optimizer.step()
    torch.testing.assert_close(*(list(network.parameters()) for network in networks), atol=1e-5, rtol=0)


def compute_gradient_penalty_grads(network, x):
    [input_grad] = torch.autograd.grad(network(x.requires_grad_()).sum(), x, create_graph=True)
    return torch.autograd.grad((input_grad.norm(dim=1) - 1).square().mean(), network[0].weight)


def compute_frozen_input_grad(network, x):
    with freeze(network):
        loss = network(x.requires_grad_()).square().sum()
    return torch.autograd.grad(loss, x)


def compute_forward_derivative(network, x):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(network(forward_ad.make_dual(x, torch.ones_like(x)))).tangent


def compute_with_hook(network, x):
    network[0].register_forward_hook(lambda layer, inputs, output: 2 * output)
    return network(x)


COMPUTATIONS = {
    "gradient_penalty": compute_gradient_penalty_grads,
    "frozen": compute_frozen_input_grad,
    "forward_mode": compute_forward_derivative,
    "hook": compute_with_hook,
    "vmap": lambda network, x: torch.vmap(network)(x.view(2, 32, 5)),
    "float64": lambda network, x: network.double()(x.double()),
}


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
@pytest.mark.parametrize("name", COMPUTATIONS)
def test_derivatives_and_transforms_agree_with_stock_layers(networks, name):
    x = torch.randn(64, 5)
    actual, expected = (COMPUTATIONS[name](network, x.clone()) for network in networks)
    assert expected[0].abs().max() > 1e-4
    torch.testing.assert_close(actual, expected, atol=1e-5, rtol=0)
