"""A class that nobody has seen is exact, or refused by name."""

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from diffusers import ModelMixin
from diffusers.models._modeling_parallel import ContextParallelInput
from torch import nn
from torch.utils.checkpoint import checkpoint

import ringattn_nn as ra
from ringattn_nn import diffusion
from tests.diffusion import tiny
from tests.diffusion.references import TOLERANCE, errors
from tests.support.ranks import config_of

WIDTH, TOKENS = 8, 21


def attend(x, **options):
    heads = x.unflatten(2, (2, -1)).transpose(1, 2)
    return F.scaled_dot_product_attention(heads, heads.flip(3), heads, **options).transpose(1, 2).flatten(2)


class Part(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function, self.memory = function, []

    def forward(self, x):
        return self.function(self, x)


class Block(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.linear, self.part = nn.Linear(WIDTH, WIDTH), Part(function)
        self.gate = nn.Parameter(torch.zeros(WIDTH))  # hides the part from any comparison of outputs

    def forward(self, x):
        y = self.linear(x)
        return x + attend(y) + self.gate * self.part(y)


class Unseen(ModelMixin):
    def __init__(self, inside=lambda _, x: x, between=lambda block, x: block(x)):
        super().__init__()
        torch.manual_seed(0)
        self.stack, self.head = nn.ModuleList(Block(inside) for _ in range(3)), nn.Linear(WIDTH, 3)
        self.between = between

    def forward(self, latents):
        for block in self.stack:
            latents = self.between(block, latents)
        return self.head(latents)


def latents():
    return {"latents": torch.randn(2, TOKENS, WIDTH, generator=torch.Generator().manual_seed(0))}


def remember(part, x):
    part.memory.append(x)
    return x


class NormalisedGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return grad - grad.mean(1, keepdim=True)


MIXES, PLACE = r"stack.0.part \(Part\) mixes tokens", r"stack.0.part \(Part\) depends on a token's place"
FAULTS = {
    "a mean": (lambda _, x: x + 1e-6 * x.mean(1, keepdim=True), MIXES),
    "a convolution": (lambda _, x: F.avg_pool1d(x.mT, 3, 1, 1).mT, MIXES),
    "a running sum": (lambda _, x: x.cumsum(1), MIXES),
    "attention by hand": (lambda _, x: (x @ x.mT).softmax(-1) @ x, MIXES),
    "a decision": (lambda _, x: x / 2 if x.abs().max() > 100 else x, MIXES),
    "a shift": (lambda _, x: x.roll(1, 1), MIXES),
    "a first frame": (lambda _, x: torch.cat([2 * x[:, :4], x[:, 4:]], 1), PLACE),
    "the length": (lambda _, x: x / x.shape[1], PLACE),
    "positions": (lambda _, x: x + (torch.arange(x.shape[1]) > 9999)[:, None], r"part \(Part\) numbers the tokens"),
    "frames": (lambda _, x: attend(x.reshape(6, 7, -1)).reshape(x.shape), "fails on a part of its tokens"),
    "a bias": (lambda _, x: attend(x, attn_mask=torch.ones(1, x.shape[1])), r"part \(Part\) gives attention a mask"),
    "a memory": (remember, r"part \(Part\) keeps tokens"),
    "in training": (lambda part, x: x / x.shape[1] ** part.training, PLACE),
    "a gradient": (lambda _, x: NormalisedGradient.apply(x), r"stack.0 \(Block\) mixes the gradients"),
    "a checkpoint": (lambda _, x: checkpoint(attend, x, use_reentrant=False), "checkpoints attention by itself"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_block_that_does_not_go_token_by_token_is_refused(fault):
    inside, message = FAULTS[fault]
    with pytest.raises(ValueError, match=f"Unseen cannot be sharded: .*{message}"):
        diffusion.enable(Unseen(inside), ra.SPConfig())(**latents())


def switched(part, x):
    return x.cumsum(1) if part.switch else x


@pytest.mark.parametrize(
    "change",
    [
        lambda part: setattr(part, "function", lambda _, x: x.cumsum(1)),
        lambda part: setattr(part, "switch", torch.ones(1)),
        lambda part: setattr(part, "switch", (1, 2)),
        lambda part: (delattr(part, "switch"), part.register_buffer("switch", torch.ones(1))),
    ],
    ids=["a function", "a tensor", "a tuple", "a buffer"],
)
def test_a_block_that_comes_to_differ_from_the_first_is_probed(change):
    model = Unseen(switched)
    for block in model.stack:
        block.part.switch = None
    diffusion.enable(model, ra.SPConfig())(**latents())
    change(model.stack[2].part)
    with pytest.raises(ValueError, match=r"stack.2.part \(Part\) mixes tokens"):
        model(**latents())


def test_a_hook_that_comes_later_is_probed():
    model = diffusion.enable(Unseen(), ra.SPConfig())
    model(**latents())
    model.stack[2].linear.register_forward_hook(lambda _, __, x: x - x.mean(1, keepdim=True))
    with pytest.raises(ValueError, match=r"stack.2.* mixes tokens"):
        model(**latents())
    assert isinstance(model.stack, nn.ModuleList)


def in_place(block, x):
    x = block(x) * 1
    x[:, 3:] += 1
    x += x.mean(1, keepdim=True)
    return x


BETWEEN = {
    "mixing": lambda block, x: block(x).cumsum(1) / x.shape[1],
    "positions": lambda block, x: 1 - block(x) * torch.arange(x.size(1))[:, None] / TOKENS,
    "a growing sequence": lambda block, x: torch.cat([block(x), x[:, :2]], 1),
    "writing in place": in_place,
    "its own checkpoint": lambda block, x: checkpoint(block, x, use_reentrant=False),
    "asking for the class": lambda block, x: block(x) if isinstance(block, Block) else x,
}


def compare_unseen(between):
    return max(errors(Unseen(lambda _, x: attend(x, is_causal=False), BETWEEN[between]), config_of(2), latents()))


@pytest.mark.parametrize("between", BETWEEN)
def test_anything_between_the_blocks_is_exact(pair, between):
    assert max(pair.run(compare_unseen, between)) < TOLERANCE


class TokensFirst(Block):
    def forward(self, scale, x):
        return scale * super().forward(x.transpose(0, 1)).transpose(0, 1)


def with_a_cp_plan():
    model = Unseen(between=lambda block, x: block(torch.ones(1, WIDTH), x.transpose(0, 1)).transpose(0, 1))
    model.stack = nn.ModuleList([TokensFirst(lambda _, x: x)])
    model._cp_plan = {"stack.0": {"x": ContextParallelInput(split_dim=0, expected_dims=3)}}
    lengths = []
    model.stack[0].linear.register_forward_hook(lambda _, __, x: lengths.append(x.shape[1]))
    return max(errors(model, config_of(2), latents())), lengths


def test_a_cp_plan_says_where_the_tokens_are_and_a_hook_keeps_nothing_of_the_probe(pair):
    for worst, lengths in pair.run(with_a_cp_plan):
        assert worst < TOLERANCE and lengths == [TOKENS, 11]


def with_other(name):
    model, inputs = tiny.build("Wan")
    inputs[name].view(-1)[-1] += dist.get_rank()
    with pytest.raises(ra.RankMismatchError, match=rf"WanTransformer3DModel: {name} is .* torch.manual_seed\(seed\)"):
        diffusion.enable(model, config_of(2))(**inputs)


@pytest.mark.parametrize("name", ["hidden_states", "timestep", "encoder_hidden_states"])
def test_ranks_with_other_inputs_are_told_how_to_seed(pair, name):
    pair.run(with_other, name)


def test_another_attention_backend_is_refused():
    model, inputs = tiny.build("Wan")
    diffusion.enable(model, ra.SPConfig())
    model.blocks[1].attn1.set_attention_backend("flex")
    with pytest.raises(ValueError, match=r"attention backend is 'flex'.*set_attention_backend\('native'\)"):
        model(**inputs)


def test_bad_arguments():
    with pytest.raises(TypeError, match="it must be an SPConfig"):
        diffusion.enable(Unseen(), 2)
    with pytest.raises(TypeError, match=r"such as pipe\.transformer"):
        diffusion.enable(object(), ra.SPConfig())
    with pytest.raises(ValueError, match=r"Linear cannot be sharded: it has no nn\.ModuleList"):
        diffusion.enable(nn.Linear(2, 2), ra.SPConfig())
    with pytest.raises(ValueError, match=r"call diffusion\.enable"):
        diffusion.verify(Unseen(), latents())


def verified():
    model, inputs = tiny.build("Flux")
    right = diffusion.verify(diffusion.enable(model, config_of(2)), inputs)
    with torch.no_grad():
        assert diffusion.verify(model, **inputs)
    assert all(weight.grad is None for weight in model.parameters())
    # What no probe can see: a block that mixes tokens only with its real weights.
    model = Unseen(lambda part, x: x)
    model.stack[0].register_forward_hook(lambda block, _, x: x if block.gate.any() else x.cumsum(1))
    return right, diffusion.verify(diffusion.enable(model, config_of(2)), latents())


def test_verify(pair):
    for right, wrong in pair.run(verified):
        assert right and right.output_error < TOLERANCE and right.gradient_error < TOLERANCE
        assert not wrong and "MISMATCH" in str(wrong)
