"""`hf.generate` against stock transformers on one process."""

import copy
import random
import time
from itertools import product

import peft
import pytest
import torch
from torch.distributed.fsdp import fully_shard
from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig, MaxLengthCriteria, StoppingCriteria

import ringattn_nn as ra
from ringattn_nn import hf
from ringattn_nn.hf.generation import chunks
from tests.hf.models import FAMILIES, make_model, tokens
from tests.support.ranks import config_of, group_of
from tests.support.sweeps import only

WITH_LOGITS = {"return_dict_in_generate": True, "output_logits": True, "pad_token_id": 0}
GREEDY = WITH_LOGITS | {"do_sample": False, "max_new_tokens": 6}


def both_models(config, family="llama", **changes):
    stock = make_model(family, **changes).eval()
    return stock, hf.enable(copy.deepcopy(stock), config)


def left_padded(*lengths):
    mask = torch.arange(max(lengths), 0, -1) <= torch.tensor(lengths)[:, None]
    return (tokens(*mask.shape) % 60 + 1) * mask, mask.long()


def assert_same_output(found, expected, tolerance=1e-4):
    assert torch.equal(found.sequences, expected.sequences)
    torch.testing.assert_close(found.logits, expected.logits, atol=tolerance, rtol=tolerance)


def greedy_is_exact(family, degrees, prompts, **changes):
    if config := group_of(*degrees):
        stock, model = both_models(config, family, **changes)
        for lengths, chunk_size in prompts:
            ids, mask = left_padded(*lengths)
            found = hf.generate(model, ids, attention_mask=mask, prefill_chunk_size=chunk_size, **GREEDY)
            assert_same_output(found, stock.generate(ids, attention_mask=mask, **GREEDY))


@pytest.mark.parametrize(
    ("family", "degrees"),
    only(
        [("llama", (2, 2)), ("mistral", (2, 1)), ("qwen3", (1, 3))],
        list(product(["llama", "mistral", "qwen3"], [(2, 1), (3, 1), (1, 3), (2, 2)])),
    ),
    ids=str,
)
def test_greedy_tokens_and_logits(pool_for, family, degrees):
    prompts = [((14, 5, 1), None), ((14, 5, 1), 4), ((2,), None), ((1,), None)]
    pool_for(degrees).run(greedy_is_exact, family, degrees, prompts)


@pytest.mark.parametrize("family", only(["gemma2", "gpt_oss"], list(FAMILIES)))
def test_every_family_with_its_windows_softcap_and_sinks(ranks, family):
    ranks.run(greedy_is_exact, family, (4, 1), [((13, 6), 5)])


@pytest.mark.sweep
def test_any_chunk_size(pair):
    pair.run(greedy_is_exact, "mistral", (2, 1), [((11, 7), size) for size in (1, 2, 3, 7, 10, 11, 100)])


@pytest.mark.parametrize("rope_type", ["dynamic", "longrope"])
def test_rope_sees_the_whole_prompt_whatever_the_chunks(pair, rope_type):
    factors = {"short_factor": [1.0] * 4, "long_factor": [3.0] * 4, "original_max_position_embeddings": 8}
    rope = {"rope_type": rope_type, "rope_theta": 100.0, "factor": 2.0} | (factors if rope_type == "longrope" else {})
    pair.run(greedy_is_exact, "llama", (2, 1), [((14,), 4)], rope_parameters=rope, max_position_embeddings=8)


def later_turns_equal_each_row_alone(degrees):
    config = config_of(*degrees)
    (stock, model), cache = both_models(config, "qwen2"), hf.ShardedCache(config)
    ids, mask = left_padded(9, 4)
    first = hf.generate(model, ids, attention_mask=mask, past_key_values=cache, **GREEDY)
    assert first.past_key_values is cache
    # The second row drops the end of its answer, and the first row's next turn is padded: their padding moves left.
    answer_mask = torch.tensor([[1] * 6, [1, 1, 0, 0, 0, 0]])
    turn, turn_mask = left_padded(3, 12)
    ids, mask = torch.cat([first.sequences, turn], 1), torch.cat([mask, answer_mask, turn_mask], 1)
    mask, order = mask.sort(stable=True)
    ids = ids.gather(1, order)
    fed = []
    model.get_input_embeddings().register_forward_hook(lambda _, args, out: fed.append(args[0].shape[1]))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(chunks, "QUERIES_PER_EXCHANGE", 8)
        second = hf.generate(model, ids, attention_mask=mask, past_key_values=cache, **GREEDY)
    assert fed[-7] <= 4, "only the new turn is computed"
    assert cache.lengths.tolist() == (mask.sum(1) + 5).tolist()
    for row in range(2):
        alone = stock.generate(ids[row, mask[row] == 1][None], **GREEDY | {"pad_token_id": None})
        assert torch.equal(second.sequences[row, -6:], alone.sequences[0, -6:])
        torch.testing.assert_close(torch.stack(second.logits)[:, row], torch.cat(alone.logits), atol=1e-4, rtol=1e-4)
    with pytest.raises(ValueError, match="whole conversation"):
        hf.generate(model, torch.zeros(2, 3, dtype=torch.long), attention_mask=torch.ones(2, 3), cache=cache, **GREEDY)


@pytest.mark.parametrize(("ring", "ulysses"), only([(2, 2)], [(4, 1), (2, 2), (1, 4)]))
def test_later_turns(ranks, ring, ulysses):
    ranks.run(later_turns_equal_each_row_alone, (ring, ulysses))


class Recorder:
    def __init__(self):
        self.pieces, self.ended = [], False

    def put(self, piece):
        self.pieces.append(piece.view(len(piece), -1))

    def end(self):
        self.ended = True


def first_rank_samples():
    config = config_of(2, 2)
    stock, model = both_models(config)
    ids, mask = left_padded(7, 3)
    options = WITH_LOGITS | {"attention_mask": mask, "do_sample": True, "top_p": 0.9, "max_new_tokens": 12}
    options |= {"repetition_penalty": 1.3, "eos_token_id": [5, 17, 23], "num_return_sequences": 2}
    torch.manual_seed(0)
    expected = stock.generate(ids, **options)
    state, streamer = torch.manual_seed(config.rank).get_state(), Recorder()
    assert_same_output(hf.generate(model, ids, streamer=streamer, **options), expected)
    assert streamer.ended and torch.equal(torch.cat(streamer.pieces, 1), expected.sequences)
    assert torch.equal(torch.get_rng_state(), state) == (config.rank > 0)


def test_sampling_is_rank_0s(ranks):
    ranks.run(first_rank_samples)


class StopsAt(StoppingCriteria):
    def __init__(self, length):
        self.length = length

    def __call__(self, input_ids, scores, **_):
        return torch.full((len(input_ids),), input_ids.shape[1] >= self.length)


def ranks_with_minds_of_their_own():
    config = config_of(4)
    _, model = both_models(config)
    noise = random.Random(config.rank)
    processors = [lambda _, scores: scores.roll(noise.randrange(50), 1)]
    options = {"logits_processor": processors, "stopping_criteria": [StopsAt(9 - config.rank)], "max_new_tokens": 20}
    stopped = hf.generate(model, tokens(1, 5), **options)
    slow = [lambda _, scores: time.sleep(0.05 * config.rank) or scores]
    timed = hf.generate(
        model, tokens(1, 5), logits_processor=slow, generation_config=GenerationConfig(max_time=0.2, max_new_tokens=500)
    )
    return stopped.tolist(), timed.tolist()


def test_processors_criteria_and_clocks_follow_rank_0(ranks):
    results = ranks.run(ranks_with_minds_of_their_own)
    assert all(each == results[0] for each in results)
    assert len(results[0][0][0]) == 9 and len(results[0][1][0]) < 500


def cache_bytes(degrees, prompt, decoded, chunk_size):
    config = config_of(*degrees)
    _, model = both_models(config, num_hidden_layers=1, num_attention_heads=2, max_position_embeddings=9000)
    cache, widths, storages = hf.ShardedCache(config), [], set()
    model.lm_head.register_forward_hook(lambda _, args, out: widths.append(out.shape[1]))
    processors = [lambda _, scores: storages.add(cache.stores[None].layers[0][0].data_ptr()) or scores]
    options = {"max_new_tokens": decoded + 1, "prefill_chunk_size": chunk_size, "logits_processor": processors}
    hf.generate(model, tokens(1, prompt), past_key_values=cache, **options)
    assert sum(widths) == decoded + 1, "only the last position's logits are computed"
    assert len(storages) <= 2, "the storage is not copied per token"
    total = (prompt + decoded) * 2 * model.config.num_key_value_heads * model.config.head_dim * model.dtype.itemsize
    assert abs(cache.nbytes * config.size / total - 1) < 0.1
    return int(cache.stores[None].slots_below(cache.lengths[:, None]))


@pytest.mark.parametrize(
    ("degrees", "prompt", "decoded", "chunk_size"),
    [((2, 2), 2048, 16, None), ((4, 1), 2048, 16, 251), pytest.param((2, 2), 8192, 256, None, marks=pytest.mark.sweep)],
    ids=str,
)
def test_each_rank_keeps_its_share(ranks, degrees, prompt, decoded, chunk_size):
    held = ranks.run(cache_bytes, degrees, prompt, decoded, chunk_size)
    assert sum(held) == prompt + decoded and max(held) - min(held) <= 2


def different_prompts_raise():
    config = config_of(4)
    with pytest.raises(ra.RankMismatchError, match=r"input_ids is .* on ranks 0, 1, 2 but .* on rank 3"):
        hf.generate(both_models(config)[1], tokens(1, 5, seed=config.rank // 3), max_new_tokens=2)


def test_ranks_with_different_prompts(ranks):
    ranks.run(different_prompts_raise)


@pytest.mark.parametrize(
    "options",
    [
        {"num_beams": 2},
        {"prompt_lookup_num_tokens": 2},
        {"guidance_scale": 2.0},
        {"output_attentions": True},
        {"use_cache": False},
        {"cache_implementation": "static"},
        {"position_ids": torch.arange(5)[None]},
        {"prefill_chunk_size": 0},
        {"past_key_values": ()},
        {"attention_mask": torch.ones(1, 7)},
        {"attention_mask": torch.tensor([[1, 1, 1, 1, 0]])},
        {"no_such_option": 1},
    ],
    ids=lambda options: next(iter(options)),
)
def test_refused_by_name(options):
    stock, model = both_models(ra.SPConfig())
    with pytest.raises(ValueError, match=next(iter(options))):
        hf.generate(model, tokens(1, 5), max_new_tokens=2, **options)
    assert_same_output(model.generate(tokens(1, 5), **GREEDY), stock.generate(tokens(1, 5), **GREEDY))


def test_beams_in_a_generation_config_are_refused():
    with pytest.raises(ValueError, match="num_beams"):
        hf.generate(both_models(ra.SPConfig())[1], tokens(1, 5), generation_config=GenerationConfig(num_beams=2))


def test_an_unknown_token_is_refused_before_any_rank_meets_it():
    with pytest.raises(ValueError, match="input_ids holds 61"):
        hf.generate(both_models(ra.SPConfig())[1], torch.tensor([[1, 61]]))


def test_a_callers_length_criterion_replaces_the_default():
    found = hf.generate(both_models(ra.SPConfig())[1], tokens(1, 5), stopping_criteria=[MaxLengthCriteria(40)])
    assert found.shape == (1, 40)


def test_a_forward_that_accelerate_wrapped_in_autocast():
    stock, model = both_models(ra.SPConfig())
    for each in (stock, model):
        each.forward = torch.autocast("cpu", torch.bfloat16)(each.forward)
    options = GREEDY | {"max_new_tokens": 1}
    assert_same_output(hf.generate(model, tokens(1, 5), **options), stock.generate(tokens(1, 5), **options), 0.1)


def test_a_cache_outlives_inference_mode_and_refuses_another_model():
    config = ra.SPConfig()
    (stock, model), cache = both_models(config), hf.ShardedCache(config)
    with torch.inference_mode():
        ids = hf.generate(model, tokens(1, 5), past_key_values=cache, max_new_tokens=2).tolist()
    ids = torch.tensor(ids)
    assert_same_output(hf.generate(model, ids, past_key_values=cache, **GREEDY), stock.generate(ids, **GREEDY))
    for layers in (1, 3):
        with pytest.raises(ValueError, match="another model"):
            hf.generate(both_models(config, num_hidden_layers=layers)[1], ids, past_key_values=cache, **GREEDY)


def test_peft_wrappers():
    def wrapped(method, **options):
        return peft.get_peft_model(both_models(ra.SPConfig())[1], method(task_type="CAUSAL_LM", **options)).eval()

    lora = wrapped(peft.LoraConfig, init_lora_weights=False)
    lora.generation_config = GenerationConfig(max_new_tokens=3)
    found = hf.generate(lora, tokens(1, 5))
    assert found.shape == (1, 8) and torch.equal(found, lora.generate(input_ids=tokens(1, 5)))
    with pytest.raises(ValueError, match="prompt learning"):
        hf.generate(wrapped(peft.PromptTuningConfig, num_virtual_tokens=2), tokens(1, 5))
    with pytest.raises(ValueError, match="alora_invocation_tokens"):
        hf.enable(wrapped(peft.LoraConfig, alora_invocation_tokens=[1, 2]), ra.SPConfig())


def instruct_model_answers_as_stock():
    if config := group_of(2, 1):
        name = "HuggingFaceTB/SmolLM2-135M-Instruct"
        tokenizer, model = (
            AutoTokenizer.from_pretrained(name),
            AutoModelForCausalLM.from_pretrained(name, dtype="float32"),
        )
        chat = [{"role": "user", "content": "What is the capital of France?"}]
        ids = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")["input_ids"]
        options = GREEDY | {"max_new_tokens": 12, "stop_strings": ["Paris"], "tokenizer": tokenizer}
        expected = model.generate(ids, **options)
        found = hf.generate(hf.enable(model, config), ids, prefill_chunk_size=16, **options)
        assert_same_output(found, expected, tolerance=1e-3)
        assert tokenizer.decode(found.sequences[0]).endswith("Paris")


@pytest.mark.sweep
def test_a_real_model(pair):
    pair.run(instruct_model_answers_as_stock)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs an NVIDIA GPU")
@pytest.mark.parametrize("family", ["llama", "gemma2", "gpt_oss"])
def test_on_hopper(family):
    shape = {"head_dim": 64, "initializer_range": 0.05, "sliding_window": 300}
    stock, model = (each.cuda() for each in both_models(ra.SPConfig(backend="hopper"), family, **shape))
    ids, mask = (each.cuda() for each in left_padded(700, 130))
    found = hf.generate(
        model.bfloat16(), ids, attention_mask=mask, prefill_chunk_size=256, **GREEDY | {"do_sample": True}
    )
    mask = torch.nn.functional.pad(mask, (0, 5), value=1)
    call = {"attention_mask": mask, "position_ids": (mask.cumsum(1) - 1).clamp(min=0), "logits_to_keep": 6}
    truth = stock(found.sequences[:, :-1], **call).logits
    plain = stock.bfloat16()(found.sequences[:, :-1], **call).logits
    assert (torch.stack(found.logits, 1) - truth).norm() <= 2 * (plain - truth).norm()


def replicas_with_different_prompts():
    config = config_of(2)
    stock, model = both_models(config)
    for module in (*model.model.layers, model):
        fully_shard(module)
    ids = tokens(1, 1 if torch.distributed.get_rank() < 2 else 9)
    assert_same_output(hf.generate(model, ids, prefill_chunk_size=3, **GREEDY), stock.generate(ids, **GREEDY))


def test_fsdp_over_groups_whose_prompts_take_different_numbers_of_passes(ranks):
    ranks.run(replicas_with_different_prompts)
