"""`scaled_dot_product_attention` and `MultiheadAttention`, against torch's own on the whole sequence."""

import copy
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import ringattn_nn as ra
from tests.support.ranks import config_of
from tests.support.sweeps import only

DEGREES = only([(2, 2)], [(4, 1), (1, 4), (2, 2)])
LENGTHS = [(21, 21), (10, 23), (23, 10)]  # of queries and keys
BATCH, HEADS, WIDTH = 2, 4, 16
close = partial(assert_close, atol=2e-5, rtol=2e-5)
pytestmark = pytest.mark.filterwarnings("ignore:.*nested tensors is in prototype")


def random_mask(*shape):
    seen = torch.rand(shape) < 0.6
    seen[..., 0] = True
    return seen


def additive(seen, hidden=-torch.inf):
    return torch.zeros(seen.shape).masked_fill(~seen, hidden)


def padding(length, *real):
    return torch.arange(length) >= torch.tensor(real)[:, None]


# The arguments, given the numbers of queries and keys.
SDPA_CASES = {
    "plain": lambda queries, keys: {"scale": 0.3},
    "causal": lambda queries, keys: {"is_causal": True},
    "grouped heads": lambda queries, keys: {"enable_gqa": True, "is_causal": True},
    "padding": lambda queries, keys: {"attn_mask": ~padding(keys, keys, 5)[:, None, None]},
    "holes": lambda queries, keys: {"attn_mask": additive(random_mask(BATCH, 1, 1, keys), -1e4)},
    "one mask": lambda queries, keys: {"attn_mask": random_mask(queries, keys)},
    "a mask by row": lambda queries, keys: {"attn_mask": additive(random_mask(BATCH, 1, queries, keys))},
    "a mask by head": lambda queries, keys: {"attn_mask": random_mask(HEADS, queries, keys), "enable_gqa": True},
    "queries that see nothing": lambda queries, keys: {"attn_mask": torch.rand(queries, 1) < 0.5},
}


def compare_sdpa(lengths, config=None):
    for case, arguments_for in SDPA_CASES.items():
        for queries, keys in lengths:
            torch.manual_seed(0)
            arguments = arguments_for(queries, keys)
            kv_heads = 2 if arguments.get("enable_gqa") else HEADS
            shapes = (HEADS, queries, 8), (kv_heads, keys, 8), (kv_heads, keys, 6)
            q, k, v = tensors = [torch.randn(BATCH, *shape, requires_grad=True) for shape in shapes]
            expected = F.scaled_dot_product_attention(q, k, v, **arguments)
            if config is None:
                found = ra.scaled_dot_product_attention(q, k, v, **arguments)
            else:
                plan = config.plan(queries)
                kv_plan = plan if keys == queries else config.plan(keys)
                shards = plan.shard(q, 2), kv_plan.shard(k, 2), kv_plan.shard(v, 2)
                arguments |= {"plan": plan} | ({} if kv_plan is plan else {"kv_plan": kv_plan})
                found = plan.gather(ra.scaled_dot_product_attention(*shards, **arguments), 2)
            dout = torch.randn_like(expected)
            ours, theirs = (torch.autograd.grad(out, tensors, dout) for out in (found, expected))
            ours = [grad if config is None else config.all_reduce(grad) for grad in ours]
            close([found, *ours], [expected, *theirs], msg=f"{case}, {queries} x {keys}: {{}}".format)


def sdpa_on_shards(lengths, ring, ulysses):
    compare_sdpa([lengths], config_of(ring, ulysses))


def test_sdpa_on_one_device():
    compare_sdpa(LENGTHS)


@pytest.mark.parametrize(("ring", "ulysses"), DEGREES)
@pytest.mark.parametrize(("queries", "keys"), only([(21, 21)], LENGTHS))
def test_sdpa_on_shards(ranks, queries, keys, ring, ulysses):
    ranks.run(sdpa_on_shards, (queries, keys), ring, ulysses)


@pytest.mark.parametrize(
    "shapes",
    [
        [(5, 8), (7, 8), (5, 7)],
        [(3, 5, 8), (3, 7, 8), (3, 1, 7)],
        [(2, 3, 4, 5, 8), (2, 3, 4, 7, 8), (3, 1, 5, 7)],
        [(2, 4, 5, 8), (1, 1, 7, 8), (7,)],
    ],
    ids=str,
)
def test_sdpa_broadcasts(shapes):
    q, k, mask = torch.randn(shapes[0]), torch.randn(shapes[1]), random_mask(*shapes[2])
    expected = F.scaled_dot_product_attention(q, k, k, torch.atleast_2d(mask))
    close(ra.scaled_dot_product_attention(q, k, k, mask), expected)


def test_sdpa_drops_weights():
    q, ones = torch.randn(1, 2, 200, 8), torch.ones(1, 2, 200, 8)
    out = ra.scaled_dot_product_attention(q / 4, q / 4, ones, dropout_p=0.5)
    assert abs(out.mean() - 1) < 0.03 and 0.04 < out.std() < 0.12


def test_sdpa_sees_a_mask_that_was_changed_in_place():
    q, mask, plan = torch.randn(1, 2, 9, 8), random_mask(9, 9), ra.SPConfig().plan(9)
    for _ in range(2):
        close(ra.scaled_dot_product_attention(q, q, q, mask, plan=plan), F.scaled_dot_product_attention(q, q, q, mask))
        mask[:, 1:].logical_not_()


def test_both_compile_to_one_graph():
    x, module, hidden = torch.randn(9, BATCH, WIDTH), ra.MultiheadAttention(WIDTH, HEADS), padding(9, 9, 4)

    def attend(x):
        y = module(x, x, x, hidden)[0]
        return ra.scaled_dot_product_attention(y, y, y, is_causal=True)

    close(torch.compile(attend, backend="eager", fullgraph=True)(x), attend(x))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"attn_mask": torch.rand(5, 5)}, "attn_mask is an additive bias"),
        ({"attn_mask": torch.zeros(5, 5, requires_grad=True)}, "learned bias"),
        ({"attn_mask": torch.ones(5, 5, dtype=torch.long)}, "boolean or floating-point"),
        ({"attn_mask": torch.zeros(5, 4)}, r"must broadcast to \[1, 4, 5, 5\]"),
        ({"key": torch.zeros(1, 2, 5, 8)}, "enable_gqa=True"),
        ({"plan": 5}, "config.plan"),
        ({"attn_mask": torch.zeros(5, 5), "plan": ra.SPConfig().plan(5, cu_seqlens=[0, 2, 5])}, "masks of its own"),
    ],
)
def test_sdpa_refuses(arguments, message):
    with pytest.raises((ValueError, TypeError), match=message):
        ra.scaled_dot_product_attention(**dict.fromkeys(("query", "key", "value"), torch.zeros(1, 4, 5, 8)) | arguments)


def causal(length):
    return torch.ones(length, length, dtype=torch.bool).triu(1)


# The module's arguments, the number of keys for 21 queries, and the call's arguments.
MODULE_CASES = {
    "plain": ({"batch_first": True}, 21, dict),
    "padding": ({"bias": False}, 21, lambda: {"key_padding_mask": ~random_mask(BATCH, 21)}),
    "causal": ({}, 21, lambda: {"attn_mask": causal(21), "is_causal": True, "key_padding_mask": padding(21, 21, 9)}),
    "a mask by head": ({}, 21, lambda: {"attn_mask": additive(random_mask(BATCH * HEADS, 21, 21))}),
    "cross": ({"kdim": 6, "vdim": 6}, 10, lambda: {"attn_mask": ~random_mask(21, 10)}),
    "added keys": ({"add_bias_kv": True, "add_zero_attn": True}, 21, lambda: {"attn_mask": causal(21)}),
}


def twin_of(stock, config=None, **settings):
    ours = ra.MultiheadAttention(WIDTH, HEADS, config=config, **settings)
    ours.load_state_dict(stock.state_dict())
    return ours


def randomised(module):
    for weight in module.parameters():
        nn.init.normal_(weight, std=0.3)
    return module


def compare_gradients(config, ours, found, stock, expected, case=""):
    dout = torch.randn(expected.shape) / 4
    grads = [config.all_reduce(grad) for grad in torch.autograd.grad(found, list(ours.parameters()), dout)]
    wanted = torch.autograd.grad(expected, list(stock.parameters()), dout)
    close([found, *grads], [expected, *wanted], msg=f"{case}: {{}}".format)


def compare_modules(config):
    for case, (settings, keys, arguments_for) in MODULE_CASES.items():
        torch.manual_seed(0)
        stock, arguments = randomised(nn.MultiheadAttention(WIDTH, HEADS, **settings)), arguments_for()
        ours, dim = twin_of(stock, config, **settings), int(stock.batch_first)
        x = torch.randn(21, BATCH, WIDTH).transpose(0, dim)
        memory = x if keys == 21 else torch.randn(keys, BATCH, stock.kdim)
        expected = stock(x, memory, memory, **arguments)[0]
        if config.size == 1:
            found, weights = ours(x, memory, memory, **arguments)
        else:
            plan = config.plan(21)
            kv_plan = plan if memory is x else config.plan(keys)
            shards = plan.shard(x, dim), *[kv_plan.shard(memory, dim)] * 2
            found, weights = ours(*shards, **arguments, plan=plan, kv_plan=None if memory is x else kv_plan)
            found = plan.gather(found, dim)
        assert weights is None
        compare_gradients(config, ours, found, stock, expected, case)


def module_on_shards(ring, ulysses):
    compare_modules(config_of(ring, ulysses))


def test_the_module_on_one_device():
    compare_modules(ra.SPConfig())
    stock, x, hidden = nn.MultiheadAttention(WIDTH, HEADS, dropout=0.5).eval(), torch.randn(5, WIDTH), padding(5, 3)[0]
    close(twin_of(stock, dropout=0.5).eval()(x, x, x, hidden)[0], stock(x, x, x, hidden)[0])
    assert not torch.allclose(twin_of(stock, dropout=0.5)(x, x, x)[0], stock(x, x, x)[0], atol=1e-3)


@pytest.mark.parametrize(("ring", "ulysses"), DEGREES)
def test_the_module_on_shards(ranks, ring, ulysses):
    ranks.run(module_on_shards, ring, ulysses)


def with_swapped_attention(stock, config):
    ours = copy.deepcopy(stock)
    for layer in ours.layers:
        for name in {"self_attn", "multihead_attn"} & set(dict(layer.named_children())):
            setattr(layer, name, twin_of(getattr(layer, name), config, batch_first=True))
    return ours


def encoder():
    torch.manual_seed(0)
    return randomised(nn.TransformerEncoder(nn.TransformerEncoderLayer(WIDTH, HEADS, 32, 0.0, batch_first=True), 2))


def compare_encoders(ring, ulysses):
    config, stock = config_of(ring, ulysses), encoder()
    ours = with_swapped_attention(stock, config)
    cases = {
        "plain": (24, None, {}),
        "causal": (24, None, {"mask": causal(24), "is_causal": True}),
        "a mask and a length that does not divide": (22, None, {"mask": ~random_mask(22, 22)}),
        "padding, which evaluation turns into nested tensors": (22, padding(22, 20, 7), {}),
        "a hole, which keeps only one rank from that": (24, padding(24, 24, 13) | (torch.arange(24) == 2), {}),
    }
    for case, (length, hidden, arguments) in cases.items():
        x, plan = torch.randn(BATCH, length, WIDTH), config.plan(length, layout="contiguous")
        shard_hidden = None if hidden is None else plan.shard(hidden, fill=True)
        real = slice(None) if hidden is None else ~hidden
        for is_training in (True, False):
            with torch.set_grad_enabled(is_training):
                expected = stock.train(is_training)(x, src_key_padding_mask=hidden, **arguments)
                found = plan.gather(
                    ours.train(is_training)(plan.shard(x), src_key_padding_mask=shard_hidden, **arguments)
                )
            if is_training:
                compare_gradients(config, ours, found, stock, expected, case)
            close(found[real], expected[real], msg=f"{case}: {{}}".format)


@pytest.mark.parametrize(("ring", "ulysses"), DEGREES)
def test_an_encoder_in_training_and_evaluation(ranks, ring, ulysses):
    ranks.run(compare_encoders, ring, ulysses)


def compare_decoders():
    torch.manual_seed(0)
    config = config_of(2, 2)
    stock = randomised(nn.TransformerDecoder(nn.TransformerDecoderLayer(WIDTH, HEADS, 32, 0.0, batch_first=True), 1))
    ours = with_swapped_attention(stock, config)
    x, memory, hidden = torch.randn(BATCH, 21, WIDTH), torch.randn(BATCH, 10, WIDTH), padding(10, 10, 4)
    plan, kv_plan = (config.plan(length, layout="contiguous") for length in (21, 10))
    masks = {"tgt_mask": causal(21), "tgt_is_causal": True, "memory_key_padding_mask": hidden}
    found = plan.gather(ours(plan.shard(x), kv_plan.shard(memory), **masks))
    compare_gradients(config, ours, found, stock, stock(x, memory, **masks))


def test_a_decoder(ranks):
    ranks.run(compare_decoders)


def forget_the_plan():
    config, x = config_of(4), torch.randn(BATCH, 24, WIDTH)
    ours = with_swapped_attention(encoder(), config)
    for length, layout, arguments_for in [
        (24, "zigzag", lambda plan: {"mask": ~torch.eye(24, dtype=torch.bool)}),
        (24, "zigzag", lambda plan: {"src_key_padding_mask": padding(24, 24, 5)}),
        (22, "contiguous", lambda plan: {}),
        (22, "contiguous", lambda plan: {"src_key_padding_mask": plan.shard(padding(22, 22, 5))}),
    ]:
        plan = config.plan(length, layout=layout)
        with pytest.raises(ValueError, match="called without a plan"):
            ours(plan.shard(x[:, :length]), **arguments_for(plan))
    with torch.no_grad(), pytest.raises(ValueError, match="enable_nested_tensor=False"):
        ours.eval()(plan.shard(x[:, :22]), src_key_padding_mask=plan.shard(padding(22, 9, 5), fill=True))


def test_shards_that_are_not_what_they_are_taken_for_are_refused(ranks):
    ranks.run(forget_the_plan)
