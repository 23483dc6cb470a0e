"""Decoding from a graph, with windows that drop their keys, and with prompts that are kept once."""

import contextlib
import copy
import functools

import pytest
import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

import ringattn_nn as ra
from ringattn_nn import hf
from ringattn_nn.hf.generation import forward, graphs
from ringattn_nn.hf.generation.fused import FusedLayers
from tests.hf import references
from tests.hf.models import make_model, tokens
from tests.hf.test_cache_reuse import LONGROPE
from tests.hf.test_generation import GREEDY, assert_same_output, both_models, left_padded
from tests.hf.tiny import PAD, tiny_model
from tests.support.graphs import DenseBackend, graphs_on_the_cpu
from tests.support.ranks import RankPool, config_of

sweep = pytest.mark.sweep
SAMPLING = GREEDY | {"do_sample": True}
HYBRID = {"layer_types": ["conv", "full_attention"]}


@contextlib.contextmanager
def in_short_spans(steps=5):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(forward, "MOST_STEPS", steps)
        yield


def assert_samples_as_stock(stock, model, ids, cache=None, **options):
    options = SAMPLING | {"attention_mask": torch.ones_like(ids)} | options
    torch.manual_seed(1)
    expected = stock.generate(ids, **options | {"prefill_chunk_size": None})
    torch.manual_seed(1)
    assert_same_output(hf.generate(model, ids, past_key_values=cache, **options), expected)
    return expected.sequences


@contextlib.contextmanager
def counting(model):
    """The tokens that this rank's first layer takes for a prompt."""
    counts = []

    def count(module, args):
        if hasattr(model.ringattn_adapter.call, "chunk_size"):
            counts.append(args[0].shape[:2].numel())

    with model.model.layers[0].register_forward_pre_hook(count):
        yield counts


@pytest.mark.parametrize(
    ("family", "changes", "replays"),
    [
        ("llama", {}, 8),
        pytest.param("gemma2", {}, 8, marks=sweep),
        ("lfm2", HYBRID, 8),
        ("mistral", {"sliding_window": 11}, 8),  # the model's own cache begins to drop keys, after one step ahead
        pytest.param(
            "llama",
            {"rope_parameters": LONGROPE | {"factor": 2.0, "original_max_position_embeddings": 11}},
            None,
            marks=sweep,
        ),
        ("llama", {"rope_parameters": {"rope_type": "dynamic", "rope_theta": 100.0, "factor": 2.0}}, 0),
    ],
    ids=["llama", "gemma2", "hybrid", "window", "longrope", "dynamic"],
)
def test_replayed_steps_give_stocks_samples(family, changes, replays):
    stock, model = both_models(ra.SPConfig(backend=DenseBackend()), family, max_position_embeddings=22, **changes)
    ids, mask = left_padded(9, 4)
    with graphs_on_the_cpu() as count, in_short_spans():
        assert_samples_as_stock(stock, model, ids, attention_mask=mask, num_return_sequences=2, max_new_tokens=11)
        assert replays in (None, count())


@sweep
@pytest.mark.parametrize("kind", sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES))
def test_every_model_type_decodes_alike_with_a_graph(kind):
    """No model may keep on the host what changes from step to step, or take the fused layers amiss."""
    options = references.prompt() | references.GREEDY | {"pad_token_id": PAD, "min_new_tokens": 6, "max_new_tokens": 6}
    try:
        model = hf.enable(tiny_model(kind).eval(), ra.SPConfig(backend=DenseBackend()))
        expected = hf.generate(model, **options)
    except Exception as error:
        pytest.skip(f"the model sweep says why it does not run: {error!r:.100}")
    with graphs_on_the_cpu() as count:
        assert references.generation_error(hf.generate(model, **options), expected) <= 1e-4
        print(f"\n{kind}: {count()} replays")


def test_a_step_that_ran_ahead_of_the_end_is_not_kept():
    config = ra.SPConfig(backend=DenseBackend())
    (stock, model), cache, ids = both_models(config), hf.ShardedCache(config), tokens(1, 5)
    end = int(assert_samples_as_stock(stock, model, ids)[0, 8])
    with graphs_on_the_cpu() as count:
        found = assert_samples_as_stock(stock, model, ids, cache, eos_token_id=end)
        assert (found.shape[1], count(), cache.get_seq_length()) == (9, 3, 8)
        assert_samples_as_stock(stock, model, torch.cat([found[:, :-1], ids], 1), cache)


def test_a_step_that_ran_ahead_on_other_positions_is_run_again():
    stock, model = both_models(ra.SPConfig(backend=DenseBackend()))
    for twin in (stock, model):

        def doubled(*args, prepare=twin.prepare_inputs_for_generation, **kwargs):
            inputs = prepare(*args, **kwargs)
            return inputs | {"position_ids": 2 * inputs["position_ids"]}

        twin.prepare_inputs_for_generation = functools.wraps(twin.prepare_inputs_for_generation)(doubled)
    with graphs_on_the_cpu() as count:
        assert_samples_as_stock(stock, model, tokens(1, 5))
        assert count() == 4 + 1


@pytest.mark.parametrize(("kind", "norms", "has_rope"), [("qwen3", 9, True), ("gemma2", 0, True), ("glm4", 9, False)])
def test_only_copies_of_llamas_code_are_fused(kind, norms, has_rope):
    model, ids = tiny_model(kind).eval(), tokens(2, 5)
    fused = FusedLayers(model.model)
    assert (len(fused.norms), bool(fused.functions)) == (norms, has_rope)
    with torch.no_grad():
        with fused.in_place():
            found = model(ids).logits
        torch.testing.assert_close(found, model(ids).logits)


def test_a_hook_runs_at_every_step_and_disable_compile_is_honoured():
    stock, model = both_models(ra.SPConfig(backend=DenseBackend()))
    with graphs_on_the_cpu() as count:
        assert_samples_as_stock(stock, model, tokens(1, 5), disable_compile=True)
        calls = []
        model.model.norm.register_forward_hook(lambda *_: calls.append(model.ringattn_adapter.call))
        assert_samples_as_stock(stock, model, tokens(1, 5))
        assert count() == 0 and sum(getattr(call, "is_step", False) for call in calls) == 5


def windows_keep_their_window(family, chunk_size):
    config = config_of(2)
    stock, model = both_models(config, family, sliding_window=6, max_position_embeddings=999)
    cache, (ids, mask) = hf.ShardedCache(config), left_padded(200, 90)
    with in_short_spans():
        assert_samples_as_stock(
            stock, model, ids, cache, attention_mask=mask, max_new_tokens=24, prefill_chunk_size=chunk_size
        )
    held = config.all_reduce(cache.stores[5].slots_below(cache.lengths[:, None]))[:, 0]
    assert held.tolist() == [2 * (5 + 12), 2 * (5 + 8)], "at the ends of the prompt and of the answer"
    assert cache.stores[5].positions.shape[1] <= 24

    for cut, is_kept in ((8, True), (60, False)):  # another question, and another end of the document
        ids = torch.cat([ids[:, :-cut], tokens(2, cut, seed=cut) % 60 + 1], 1)
        with counting(model) as counts:
            assert_samples_as_stock(stock, model, ids, cache, attention_mask=mask)
        assert (sum(counts) < 30) == is_kept


@pytest.mark.parametrize(("family", "chunk_size"), [("gemma2", 64), pytest.param("mistral", None, marks=sweep)])
def test_a_layer_with_a_window_keeps_only_that_and_can_go_back_a_question(pair, family, chunk_size):
    pair.run(windows_keep_their_window, family, chunk_size)


def samples_share_their_prompt(family, degrees, **changes):
    config = config_of(*degrees)
    (stock, model), cache, once = (
        both_models(config, family, **changes),
        hf.ShardedCache(config),
        hf.ShardedCache(config),
    )
    ids, mask = left_padded(81, 60)
    rows = torch.tensor([0, 1, 0, 0, 1])  # neither neighbours nor equally many
    hf.generate(model, ids, attention_mask=mask, past_key_values=once, **SAMPLING)
    with counting(model) as counts:
        found = assert_samples_as_stock(stock, model, ids[rows], cache, attention_mask=mask[rows])
    assert counts == [2 * 80 // config.size, 5]
    if family == "llama":
        assert cache.nbytes < 1.8 * once.nbytes

    # The rows go on apart, with turns of different lengths. Then they are given one question again.
    turn, turn_mask = left_padded(3, 9, 1, 6, 2)
    later, later_mask = (
        torch.cat([found, turn], 1),
        torch.cat([mask[rows], torch.ones_like(found[:, 81:]), turn_mask], 1),
    )
    if family != "llama":
        with pytest.raises(ValueError, match="move each row's padding to its left"):
            hf.generate(model, later, attention_mask=later_mask, **GREEDY)
        later_mask, order = later_mask.sort(stable=True)
        later = later.gather(1, order)
    with counting(model) as counts:
        second = hf.generate(model, later, attention_mask=later_mask, past_key_values=cache, **GREEDY)
    assert sum(counts) <= 5 * (9 // config.size + 3)
    for row in range(5):
        alone = stock.generate(later[row, later_mask[row] == 1][None], **GREEDY | {"pad_token_id": None})
        torch.testing.assert_close(torch.stack(second.logits)[:, row], torch.cat(alone.logits), atol=1e-4, rtol=1e-4)
    ids[:, -3:] = 7
    with counting(model) as counts:
        assert_samples_as_stock(stock, model, ids[rows], cache, attention_mask=mask[rows])
    assert sum(counts) <= 9 or family == "lfm2"
    ids = ids[rows]
    ids[0, -5:] = 9  # one row cuts the prompt that it shares
    assert_samples_as_stock(stock, model, ids, cache, attention_mask=mask[rows])


@pytest.mark.parametrize(
    ("family", "degrees", "changes"),
    [
        pytest.param("llama", (2, 2), {}, marks=sweep),
        ("gpt_oss", (2, 1), {}),
        pytest.param("lfm2", (1, 2), HYBRID, marks=sweep),
    ],
    ids=["llama", "gpt_oss", "hybrid"],
)
def test_a_prompt_is_read_and_kept_once_for_all_its_samples(pool_for, family, degrees, changes):
    pool_for(degrees).run(samples_share_their_prompt, family, degrees, **changes)


@pytest.mark.parametrize(("window", "is_refused"), [(25, False), (24, True)])
def test_padding_within_a_row_gives_stocks_result_or_is_refused(window, is_refused):
    stock, model = both_models(ra.SPConfig(), "mistral", sliding_window=window)
    ids, mask = tokens(2, 20), torch.ones(2, 20, dtype=torch.long)
    mask[0, :2] = mask[1, 14:18] = 0
    with pytest.raises(ValueError, match="padding between") if is_refused else contextlib.nullcontext():
        assert_samples_as_stock(stock, model, ids, attention_mask=mask)


def test_equal_rows_that_a_hook_or_dropout_sets_apart_are_not_shared():
    def steer_first_row(module, args, output):
        output[0] += strength

    stock, model = both_models(ra.SPConfig())
    for each in (stock, model):
        each.model.layers[0].register_forward_hook(steer_first_row)
    for strength in (0.0, 0.0, 0.5):  # noqa: B007 (the probe, which would refuse it, sees calls 1 and 2)
        assert_samples_as_stock(stock, model, tokens(1, 9), num_return_sequences=2)

    noisy = hf.enable(tiny_model("gpt2", attn_pdrop=0.0, resid_pdrop=0.5).train(), ra.SPConfig())
    cache = hf.generate(noisy, tokens(1, 9), num_return_sequences=2, **SAMPLING).past_key_values
    assert cache.shared is None and len(cache.lengths) == 2


def tensor_parallel_beside_the_ring():
    mesh, stock = init_device_mesh("cpu", (2, 2), mesh_dim_names=("ring", "tp")), make_model().eval()
    model, plan = copy.deepcopy(stock), {"gate_proj": ColwiseParallel(), "up_proj": ColwiseParallel()}
    parallelize_module(model.model.layers[0].mlp, mesh["tp"], plan | {"down_proj": RowwiseParallel()})
    hf.enable(model, ra.SPConfig.from_mesh(mesh, ring="ring"))
    assert_samples_as_stock(stock, model, tokens(1, 9), num_return_sequences=2)


def test_a_model_with_tensor_parallelism_on_other_ranks_generates_as_stock(ranks):
    ranks.run(tensor_parallel_beside_the_ring)


def generated_on_the_gpu(family, degrees, changes):
    """With a graph and without, the same kernels run on the same tensors."""
    config = config_of(*degrees) if degrees else ra.SPConfig()
    shape = {"head_dim": 64, "initializer_range": 0.05, "sliding_window": 100}
    model = both_models(config, family, **shape | changes)[1].cuda().bfloat16()
    ids, mask = (tensor.cuda() for tensor in left_padded(700, 130))
    options = SAMPLING | {"attention_mask": mask, "num_return_sequences": 3, "max_new_tokens": 14}
    results, replay, replays = [], torch.cuda.CUDAGraph.replay, []
    with in_short_spans(8), pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: replays.append(None) or replay(graph))
        for disable_compile in (False, True):
            torch.manual_seed(0)
            results.append(hf.generate(model, ids, disable_compile=disable_compile, **options))
    assert_same_output(*results, tolerance=0)
    return len(replays)


on_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs an NVIDIA GPU")
ON_GPU = [
    ("llama", {}, 11),
    ("gemma2", {}, 11),
    ("lfm2", HYBRID, 11),
    ("mixtral", {"num_local_experts": 4, "experts_implementation": "eager"}, 0),  # it reads the choice of experts
]


@on_gpu
@pytest.mark.parametrize(("family", "changes", "replays"), ON_GPU, ids=[case[0] for case in ON_GPU])
def test_a_cuda_graph_gives_the_same_bits(family, changes, replays):
    assert generated_on_the_gpu(family, None, changes) == replays


@on_gpu
@pytest.mark.parametrize("degrees", [(2, 1), (2, 2)], ids=str)
def test_a_cuda_graph_on_ranks_that_share_the_gpu(degrees):
    with RankPool(degrees[0] * degrees[1], "cuda") as pool:
        for family, changes, replays in reversed(ON_GPU):
            assert set(pool.run(generated_on_the_gpu, family, degrees, changes)) == {replays}


@on_gpu
def test_sampling_works_after_a_capture_that_the_driver_broke_off():
    device = torch.device("cuda", 0)
    with pytest.raises(RuntimeError):
        graphs.capture(torch.cuda.synchronize, device)
    assert torch.rand(3, device=device).isfinite().all() and torch.cuda.current_stream() == torch.cuda.default_stream()
