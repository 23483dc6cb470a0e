"""Stock diffusers, on a copy of the model that was never enabled."""

import copy

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from ringattn_nn import diffusion

TOLERANCE = 2e-5


def flat(output):
    return torch.cat([x.flatten() for x in tree_leaves(output) if isinstance(x, torch.Tensor)])


def loss_of(output):
    return (output * torch.randn(output.shape, generator=torch.Generator().manual_seed(1)).to(output.device)).sum()


def output_of(model, inputs):
    return flat(model(**tree_map_only(torch.Tensor, torch.clone, inputs)))


def gradients(model):
    found = (torch.zeros_like(x) if x.grad is None else x.grad for x in model.parameters() if x.requires_grad)
    return flat([x.full_tensor() if hasattr(x, "full_tensor") else x for x in found])


def step(model, *calls):
    output = torch.cat([output_of(model, inputs) for inputs in calls])
    loss_of(output).backward()
    return output.detach(), gradients(model)


def error(found, expected):
    assert found.shape == expected.shape and expected.norm() > 0
    return ((found - expected).norm() / expected.norm()).item()


def errors(model, config, *calls, stock=None):
    """Of the output, and of the gradient averaged over the ranks."""
    expected = step(stock or copy.deepcopy(model), *calls)
    output, gradient = step(diffusion.enable(model, config), *calls)
    return error(output, expected[0]), error(config.all_reduce(gradient) / config.size, expected[1])
