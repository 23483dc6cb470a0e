"""Rows that start alike, against the stock model on the rows as they are, and with a count of the tokens computed."""

import contextlib
import copy
import warnings

import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.distributed.fsdp import fully_shard
from torch.nn.functional import pad
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

import ringattn_nn as ra
from ringattn_nn import hf
from ringattn_nn.hf.prefixes import sharing
from ringattn_nn.hf.prefixes.tree_call import TreeCall
from tests.hf.models import WIDE, assert_same, gradient_of, make_model, relative_error
from tests.hf.references import as_torchs, enabled_copy, error_of, text
from tests.hf.test_sweep import draws_noise
from tests.hf.tiny import PAD, tiny_model
from tests.support.ranks import config_of
from tests.support.sweeps import only

sweep = pytest.mark.sweep
PROMPT, OTHER, TURN, *ANSWERS = (
    [10 + seed, *text(length - 1, seed=seed).tolist()] for seed, length in enumerate((13, 7, 6, 3, 5, 2, 4))
)
# Two trees, one of them three deep, with a row that is another's start and one that repeats. Kin are no neighbours.
ROWS = [
    PROMPT + TURN + ANSWERS[0],
    OTHER + ANSWERS[1],
    PROMPT + ANSWERS[2],
    PROMPT + TURN + ANSWERS[3],
    PROMPT + TURN,
    OTHER + ANSWERS[1],
]


def batch_of(rows, side="right"):
    """With "both", as GRPO pads: the prompts on the left, and what follows on the right."""
    if side == "packed":
        positions = torch.cat([torch.arange(len(row)) for row in rows])
        return {"input_ids": torch.tensor([[token for row in rows for token in row]]), "position_ids": positions[None]}
    longest = max(map(len, rows))
    before = {"right": lambda row: 0, "left": lambda row: longest - len(row), "both": lambda row: 6 * (row[0] % 2)}[
        side
    ]
    width = max(before(row) + len(row) for row in rows)
    ids = torch.stack(
        [pad(torch.tensor(row), (before(row), width - before(row) - len(row)), value=PAD) for row in rows]
    )
    return {"input_ids": ids, "attention_mask": (ids != PAD).long()}


def distinct_prefixes(rows):
    return len({tuple(row[:end]) for row in rows for end in range(1, len(row) + 1)})


def some_loss(logprobs):
    """Each row and column has a weight of its own."""
    weights = torch.linspace(0.5, 1.5, logprobs.numel(), device=logprobs.device).view_as(logprobs)
    return ((weights * logprobs).sum(1) / 50).sigmoid().sum() + logprobs.square().mean()


def stock_result(model, batch):
    model.zero_grad()
    ids = batch["input_ids"]
    logits = model(**batch, use_cache=False).logits[:, :-1]
    is_first = batch["position_ids"][:, 1:] == 0 if "position_ids" in batch else ids[:, :-1] == PAD
    logprobs = (
        logits.float()
        .log_softmax(-1)
        .gather(2, ids[:, 1:, None])[..., 0]
        .masked_fill(is_first | (ids[:, 1:] == PAD), 0)
    )
    some_loss(logprobs := pad(logprobs, (1, 0))).backward()
    return logprobs.detach(), gradient_of(model)


def our_result(model, batch, config, **options):
    model.zero_grad()
    logprobs = hf.token_logprobs(model, batch, **options)
    some_loss(logprobs).backward()
    return logprobs.detach(), config.all_reduce(gradient_of(model))


@contextlib.contextmanager
def tree_sizes():
    """Without a hook, which would be the user's code."""
    sizes, stock = [], TreeCall.run_decoder
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(TreeCall, "run_decoder", lambda call, *args: sizes.append(call.tree.size) or stock(call, *args))
        yield sizes


def layers_see_each_prefix_once(kind, side, degrees):
    config, batch, stock, seen = config_of(*degrees), batch_of(ROWS, side), tiny_model(kind).train(), []
    model = enabled_copy(stock, config, mlp_slice=8, keep_attention=True)
    (getattr(model, "activation_checkpointing_enable", None) or model.gradient_checkpointing_enable)()
    expected = stock_result(stock, batch)
    assert_same(our_result(model, batch, config), expected, 2e-5)

    model.model.layers[-1].register_forward_pre_hook(as_torchs(lambda _, args: seen.append(args[0].shape[:2].numel())))
    assert_same(our_result(model, batch, config), expected, 2e-5)
    assert seen[-1] == -(-distinct_prefixes(ROWS) // config.size)
    our_result(model, batch, config, share_prefixes=False)
    assert seen[-1] * config.size >= batch["input_ids"].numel()


TREES = [
    (kind, side, degrees)
    for kind in ("llama", "mistral", "gpt_oss")
    for side in ("right", "left", "both", "packed")
    for degrees in ((2, 1), (1, 2), (2, 2))
]


@pytest.mark.parametrize(
    ("kind", "side", "degrees"), only([("llama", "left", (2, 2)), ("mistral", "packed", (2, 1))], TREES), ids=str
)
def test_the_layers_see_each_prefix_once(pool_for, kind, side, degrees):
    pool_for(degrees).run(layers_see_each_prefix_once, kind, side, degrees)


def shares_exactly(kind, side):
    config, batch, stock = config_of(2), batch_of(ROWS, side), tiny_model(kind).eval()
    with tree_sizes() as sizes:
        found = our_result(enabled_copy(stock, config), batch, config, share_prefixes=True)
    assert_same(found, stock_result(stock, batch), 5e-5)
    assert len(sizes) == 1 and sizes[0] < batch["input_ids"].numel()


@pytest.mark.parametrize(
    ("kind", "side"),
    only(
        [("lfm2", "both"), ("hunyuan_v1_dense", "left")],
        [
            (kind, side)
            for kind in ("lfm2", "qwen3_next", "gpt2", "llama4_text", "hunyuan_v1_dense")
            for side in ("right", "left", "both")
        ],
    ),
)
def test_scans_chunks_and_positions_that_do_more_than_rotate(pair, kind, side):
    pair.run(shares_exactly, kind, side)


ROW = st.lists(st.sampled_from([10, 11]), min_size=2, max_size=9)


@pytest.mark.parametrize("examples", [8, pytest.param(300, marks=sweep)])
def test_any_tree(examples):
    stock, config = make_model("qwen2"), ra.SPConfig()
    model = enabled_copy(stock, config)

    @settings(max_examples=examples, deadline=None, derandomize=True, database=None)
    @given(st.lists(ROW, min_size=2, max_size=7), st.sampled_from(["right", "left", "both", "packed"]))
    def check(rows, side):
        batch = batch_of(rows, side)
        with tree_sizes() as sizes:
            assert_same(our_result(model, batch, config, share_prefixes=True), stock_result(stock, batch), 5e-5)
        assert sizes == ([] if distinct_prefixes(rows) == sum(map(len, rows)) else [distinct_prefixes(rows)])

    check()


def test_a_few_common_tokens_are_shared_only_on_request():
    model = hf.enable(make_model(), ra.SPConfig())
    batch = batch_of([[10, *text(30, seed=seed).tolist()] for seed in range(3)])
    with tree_sizes() as sizes:
        hf.token_logprobs(model, batch)
        hf.token_logprobs(model, batch, share_prefixes=True)
    assert sizes == [91]
    with pytest.raises(TypeError, match="share_prefixes"):
        hf.token_logprobs(model, batch, share_prefixes="auto")


def replace_forward(layer):
    def forward(self, hidden):
        output = type(self).__base__.forward(self, hidden)
        if output.requires_grad:
            output.register_hook(lambda gradient: gradient.clamp(-1e-3, 1e-3))
        return output

    layer.mlp.__class__ = type("Clipping", (type(layer.mlp),), {"forward": forward})


def clip_gradient(layer):
    layer.mlp.register_full_backward_hook(lambda _, into, out: (into[0].clamp(-1e-3, 1e-3),))


def clip_from_a_forward_hook(layer):
    def hook(module, args, output):
        if output.requires_grad:
            output.register_hook(lambda gradient: gradient.clamp(-1e-3, 1e-3))

    layer.mlp.register_forward_hook(hook)


@pytest.mark.parametrize(
    ("change", "cause"),
    [(replace_forward, "forward of its"), (clip_gradient, "hook of its"), (clip_from_a_forward_hook, "hook of its")],
)
def test_code_that_clips_gradients_gets_every_row(change, cause, caplog):
    config, batch, stock = ra.SPConfig(), batch_of(ROWS), make_model()
    model = enabled_copy(stock, config)
    for twin in (stock, model):
        change(twin.model.layers[0])
    sharing.say_once.cache_clear()
    with tree_sizes() as sizes:
        for _ in range(2):
            assert_same(our_result(model, batch, config), stock_result(stock, batch))
    assert not sizes and caplog.text.count(cause) == 1
    with pytest.raises(ValueError, match=f"share_prefixes=True would not be exact.*{cause}"):
        hf.token_logprobs(model, batch, share_prefixes=True)


@pytest.mark.parametrize("keep", [torch.clone, torch.Tensor.item])
def test_a_hook_that_collects_activations_only_in_training_gets_the_rows(keep):
    batch, stock, kept = batch_of(ROWS), make_model(), []

    def collect(module, args, output):
        if torch.is_grad_enabled():
            kept.append(keep(output.square().mean()))

    model = enabled_copy(stock, ra.SPConfig())
    for twin in (stock, model):
        twin.model.layers[0].register_forward_hook(collect)
    stock(**batch)
    hf.token_logprobs(model, batch)
    assert_same([torch.as_tensor(kept[-1])], [torch.as_tensor(kept[0])])


def test_each_row_gets_its_own_dropout():
    model, batch = hf.enable(tiny_model("gpt2", resid_pdrop=0.5).train(), ra.SPConfig()), batch_of(ROWS)
    logprobs = hf.token_logprobs(model, batch)
    assert not torch.allclose(logprobs[1], logprobs[5])
    with pytest.raises(ValueError, match="dropout"):
        hf.token_logprobs(model, batch, share_prefixes=True)


def compiled_and_own_forward():
    config, batch, stock = config_of(2), batch_of(ROWS, "both"), make_model()
    expected, compiled = stock_result(stock, batch), torch.compile(enabled_copy(stock, config), backend="aot_eager")
    subclass = copy.deepcopy(stock)
    subclass.__class__ = Subclass
    for model in (compiled, hf.enable(subclass, config)):
        with tree_sizes() as sizes:
            assert_same(our_result(model, batch, config), expected, 2e-5)
        assert len(sizes) == 1


class Subclass(transformers.LlamaForCausalLM):
    def forward(self, input_ids=None, **inputs):
        return super().forward(input_ids=input_ids, **inputs)


@sweep
def test_a_compiled_model_and_a_subclass_share_too(pair):
    pair.run(compiled_and_own_forward)


def compiled_with_new_lengths(ring):
    config, stock = config_of(ring) if ring > 1 else ra.SPConfig(), make_model()
    compiled = torch.compile(enabled_copy(stock, config), backend="aot_eager")
    for batch in (batch_of(ROWS), batch_of(ROWS[:4], "left"), batch_of(ROWS[1:])):
        assert_same(our_result(compiled, batch, config, share_prefixes=True), stock_result(stock, batch), 2e-5)


@sweep
@pytest.mark.parametrize("ring", [1, 2])
def test_a_compiled_model_takes_trees_of_new_sizes(pair, ring):
    pair.run(compiled_with_new_lengths, ring)


def only_one_group_folds():
    config, stock = config_of(2), make_model()
    model = enabled_copy(stock, config)
    for module in (*model.model.layers, model):
        fully_shard(module)
    batch = batch_of(ROWS if torch.distributed.get_rank() < 2 else [PROMPT, OTHER])
    logprobs = hf.token_logprobs(model, batch)
    some_loss(logprobs).backward()
    assert_same([logprobs], stock_result(stock, batch)[:1])


@sweep
def test_groups_that_share_weights_need_not_all_fold(ranks):
    ranks.run(only_one_group_folds)


@sweep
@pytest.mark.parametrize("kind", sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES))
def test_every_model_type_is_exact(kind):
    transformers.logging.set_verbosity_error()
    warnings.simplefilter("ignore")
    config, batch = ra.SPConfig(), batch_of(ROWS, "left")
    try:
        stock = tiny_model(kind)
        if getattr(stock.config.get_text_config(), "attn_logit_softcapping", None):  # which SDPA lacks
            stock = tiny_model(kind, attention="eager")
        model = hf.enable(copy.deepcopy(stock.train(not draws_noise(stock, batch))), config)
        expected = stock_result(stock, batch)
        with torch.no_grad():
            hf.token_logprobs(model, batch, share_prefixes=False)
    except Exception as error:
        pytest.skip(f"the model sweep says why it does not run: {error!r:.100}")
    with tree_sizes() as sizes:
        assert error_of(our_result(model, batch, config), expected) <= 1e-4
    print(f"\n{kind}: {sizes or 'not shared'} of {batch['input_ids'].numel()} tokens")


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs an NVIDIA GPU")
@pytest.mark.parametrize("family", ["llama", "mistral"])
def test_bf16_on_the_gpu_is_as_close_as_stock(family):
    stock = make_model(family, **WIDE, **{"sliding_window": 300} if family == "mistral" else {}).cuda().bfloat16()
    prompt = text(900).tolist()
    rows = [prompt[:cut] + text(length, seed=length).tolist() for cut, length in ((900, 130), (411, 77), (900, 260))]
    batch = {name: tensor.cuda() for name, tensor in batch_of(rows, "left").items()}
    exact, plain = stock_result(copy.deepcopy(stock).float(), batch), stock_result(stock, batch)
    ours = our_result(enabled_copy(stock, ra.SPConfig()), batch, ra.SPConfig(), share_prefixes=True)
    assert all(
        relative_error(ours[part], exact[part]) <= 2 * relative_error(plain[part], exact[part]) for part in (0, 1)
    )
