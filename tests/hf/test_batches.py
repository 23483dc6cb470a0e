"""Any batch gives what the stock model makes of that very batch: its labels, mask and positions as they are."""

import copy
import functools
import sys

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoModelForSequenceClassification, AutoModelForTokenClassification

import ringattn_nn as ra
from ringattn_nn import hf
from ringattn_nn.hf.enable.adapter import require_adapter
from tests.hf import references
from tests.hf.models import assert_same, gradient_of
from tests.hf.references import enabled_copy, sharded_loss_and_gradient, stock_loss_and_gradient, text
from tests.hf.test_images import model_of
from tests.hf.tiny import tiny_model
from tests.support.ranks import config_of
from tests.support.strategies import examples

TOLERANCE = 5e-5
# With a window, eager attention and a softcap, chunks, and positions from the mask.
MODELS = {"llama": None, "mistral": None, "gemma2": "eager", "llama4_text": None, "opt": None}


@functools.cache
def stock_and_enabled(kind):
    stock = tiny_model(kind, attention=MODELS[kind]).train()
    return stock, enabled_copy(stock, config_of(2))


def assert_as_stock(stock, model, batch, layout="zigzag", config=None):
    """The loss and the gradient, chunked or not, and the logits at every token."""
    config = config or config_of(2)
    stock.zero_grad()
    expected = stock(**batch, use_cache=False)
    expected.loss.backward()
    for chunked_loss in (False, True):
        found = sharded_loss_and_gradient(model, batch, config, layout, chunked_loss=chunked_loss)
        assert_same(found, (expected.loss.detach(), gradient_of(stock)), TOLERANCE)
    local = hf.shard_batch(batch, config, layout=layout)
    with torch.no_grad():
        assert_same([local["sp_plan"].gather(model(**local).logits)], [expected.logits], TOLERANCE)


def is_as_stock(kind, batch, layout="zigzag"):
    assert_as_stock(*stock_and_enabled(kind), batch, layout)


@st.composite
def batches(draw):
    rows, length = draw(st.integers(1, 3)), draw(st.integers(2, 20))

    def table(elements):
        row = st.lists(elements, min_size=length, max_size=length)
        return torch.tensor(draw(st.lists(row, min_size=rows, max_size=rows)))

    def column(largest):
        return torch.tensor(draw(st.lists(st.integers(0, largest), min_size=rows, max_size=rows)))[:, None]

    ids, index = text(rows, length, seed=draw(st.integers(0, 9))), torch.arange(length).expand(rows, -1)
    real = {
        "none": lambda: index >= 0,
        "left": lambda: index >= column(length - 1),
        "right": lambda: index < length - column(length - 1),
        "both": lambda: (index >= column(length // 2)) & (index < length - column(length // 2)),
        "anywhere": lambda: table(st.booleans()),
    }[padding := draw(st.sampled_from(["left", "right", "both", "anywhere", "none"]))]()
    counted = draw(st.sampled_from([real, index >= 0, ~real, None]))
    labels = ids.masked_fill(~(table(st.booleans()) if counted is None else counted), -100)
    labels[0, -1] = ids[0, -1] if (labels[:, 1:] == -100).all() else labels[0, -1]
    batch = {"input_ids": ids, "labels": labels}
    if padding != "none" or draw(st.booleans()):
        batch["attention_mask"] = real.to(draw(st.sampled_from([torch.long, torch.bool])))
    positions = {
        "none": lambda: None,
        "of real tokens": lambda: (real.cumsum(1) - 1).clamp(min=0),
        "restarting": lambda: index % (1 + column(length)),
        "repeating": lambda: index // 2 + 1,
        "any": lambda: table(st.integers(0, 30)),
    }[draw(st.sampled_from(["none", "of real tokens", "restarting", "repeating", "any"]))]()
    # Without a mask such positions are packed documents, which stock's OPT and Llama 4 do not run as each alone.
    is_packed = positions is not None and "attention_mask" not in batch and (positions.diff() != 1).any()
    kind = draw(st.sampled_from(list(MODELS)[: 3 if is_packed else None]))
    batch |= {} if positions is None else {"position_ids": positions}
    return kind, batch, draw(st.sampled_from(["auto", "zigzag", "contiguous", "striped"]))


@examples(10)
@given(case=batches())
def test_any_batch_is_as_in_stock(pair, case):
    pair.run(is_as_stock, *case)


def ordinary_batches():
    ids, end = text(2, 13), 7
    ids[0, 8:] = ids[1, -1] = end
    pad_is_the_end = {"attention_mask": (ids != end).long(), "labels": ids.clone()}
    pad_is_the_end["labels"][0, 9:] = -100
    repeating = {"attention_mask": torch.ones_like(ids), "position_ids": torch.arange(13)[None] // 2 + 1, "labels": ids}
    return [{"input_ids": ids, **pad_is_the_end}, references.left_padded()[0], {"input_ids": ids, **repeating}]


def ordinary_batches_are_as_in_stock():
    for batch in ordinary_batches():
        for kind in ("llama", "gemma2"):
            is_as_stock(kind, batch)
        stock, model = stock_and_enabled("llama")
        report = hf.verify(model, batch)
        assert report.ok and report.stock_loss == pytest.approx(stock(**batch).loss.item(), rel=1e-6)


def test_an_end_token_that_is_padding_left_padding_and_repeated_positions(pair):
    pair.run(ordinary_batches_are_as_in_stock)


def padding_of_packed_rows():
    (stock, model), ids = stock_and_enabled("mistral"), text(1, 13)
    numbers = torch.tensor([[0, 1, 1, 1, 2, 2, 0, 2, 2, 0, 0, 3, 0]])
    local = hf.shard_batch({"input_ids": ids, "attention_mask": numbers}, config_of(2), layout="zigzag")
    pieces = zip(ids.split([4, 7, 2], 1), (numbers != 0).split([4, 7, 2], 1), strict=True)
    alone = torch.cat([stock(*piece).logits for piece in pieces], 1)
    assert_same([local["sp_plan"].gather(model(**local).logits)], [alone])


def test_padding_sees_the_real_tokens_of_its_own_document(pair):
    pair.run(padding_of_packed_rows)


def test_padding_is_skipped_where_nothing_reads_it(monkeypatch):
    config, attend, kv_plans = ra.SPConfig(), ra.HybridSPAttention.forward, []
    model, batch = enabled_copy(tiny_model("llama"), config), ordinary_batches()[0]

    def noting(*args, kv_plan=None, **options):
        kv_plans.append(kv_plan)
        return attend(*args, kv_plan=kv_plan, **options)

    monkeypatch.setattr(ra.HybridSPAttention, "forward", noting)
    for chunked_loss in (True, False):
        model(**hf.shard_batch(batch, config), chunked_loss=chunked_loss)
        assert (kv_plans[-1] is None) == chunked_loss


def a_hook_on_one_rank():
    config, stock, batch = config_of(2), tiny_model("llama").train(), ordinary_batches()[0]
    model = enabled_copy(stock, config, chunked_loss=True)
    if config.rank == 0:
        model.model.norm.register_forward_hook(lambda *_: None)
    assert_same(sharded_loss_and_gradient(model, batch, config), stock_loss_and_gradient(stock, [batch]))


def test_a_hook_that_only_logs_may_be_on_one_rank_alone(pair):
    pair.run(a_hook_on_one_rank)


def test_under_flash_attention_padding_gets_nothing_and_a_mask_of_ones_does_not_join_documents():
    config, stock = ra.SPConfig(), tiny_model("llama").eval()
    model, ids = enabled_copy(stock, config), text(1, 9)
    require_adapter(model).stock_attention = "flash_attention_2"  # a CPU cannot load it
    packed = {"input_ids": ids, "position_ids": torch.arange(9)[None] % 5}
    found = model(**hf.shard_batch(packed | {"attention_mask": torch.ones_like(ids)}, config)).logits
    assert_same([found], [stock(**packed, use_cache=False).logits])
    real = torch.arange(9)[None] < 6
    sees = torch.ones(1, 1, 9, 9).tril().bool() & real & real.mT
    found = model(**hf.shard_batch({"input_ids": ids, "attention_mask": real}, config)).logits
    assert_same([found], [stock(ids, attention_mask=sees).logits])


def three_axes_that_restart():
    config, stock, ids = config_of(2), model_of("qwen2_5_vl"), text(1, 25)
    positions = torch.cat([torch.arange(11), torch.arange(14)])[None].repeat(3, 1, 1)
    positions[0, 0, 3:7], positions[1, 0, 3:7], positions[2, 0, 3:7] = (
        3,
        torch.tensor([3, 3, 4, 4]),
        torch.tensor([3, 4] * 2),
    )
    batch = {"input_ids": ids, "position_ids": positions, "labels": ids.index_fill(1, torch.tensor([11]), -100)}
    alone = [{name: value[..., cut] for name, value in batch.items()} for cut in (slice(11), slice(11, None))]
    found = sharded_loss_and_gradient(enabled_copy(stock, config), batch, config)
    assert_same(found, stock_loss_and_gradient(stock, alone))


def test_positions_with_three_axes_that_restart_keep_documents_apart(pair):
    pair.run(three_axes_that_restart)


def the_batchs_own_count():
    config, ids = config_of(2), text(2, 9)
    for stock, labels in (
        (tiny_model("llama"), ids),
        (tiny_model("llama", AutoModelForSequenceClassification), torch.tensor([0, 1])),
        (tiny_model("llama", AutoModelForTokenClassification), ids % 2),
    ):
        batch = {"input_ids": ids, "labels": labels, "num_items_in_batch": torch.tensor(50)}
        found = enabled_copy(stock.eval(), config)(**hf.shard_batch(batch, config)).loss
        assert_same([config.all_reduce(found.detach())], [stock(**batch).loss])


def test_a_count_in_the_batch_is_used_or_ignored_as_by_stock(pair):
    pair.run(the_batchs_own_count)


def masks_with_four_dimensions():
    generator, batch = torch.Generator().manual_seed(0), references.plain()[0]
    sees = torch.rand(2, 1, 19, 19, generator=generator) < 0.4
    sees[1, 0, 4] = False
    additive = torch.zeros(sees.shape).masked_fill(~sees, torch.finfo(torch.float32).min)
    # SDPA's own gradient is far off where an additive mask leaves a query no key.
    assert sees[0].any(-1).all()
    for kind, mask in (("mistral", sees), ("llama", additive[:1]), ("gemma2", additive)):
        is_as_stock(kind, batch | {"attention_mask": mask}, "auto")
    assert hf.verify(stock_and_enabled("mistral")[1], batch | {"attention_mask": sees})
    with pytest.raises(ValueError, match="eager attention adds a boolean"):
        is_as_stock("gemma2", batch | {"attention_mask": sees})


def test_a_4d_mask_takes_the_place_of_every_layers_own(pair):
    pair.run(masks_with_four_dimensions)


def first_keys_and_a_window(row, head, query, key):
    return (query - key < 4) | (key < 2)


def a_mask_function_of_the_models_own():
    config, stock = config_of(2), tiny_model("llama").train()
    module, model = sys.modules[type(stock).__module__], hf.enable(copy.deepcopy(stock), config)
    with pytest.MonkeyPatch.context() as patch:
        overlaid = functools.partial(module.create_causal_mask, and_mask_function=first_keys_and_a_window)
        patch.setattr(module, "create_causal_mask", overlaid)
        for batch in (references.plain()[0], *ordinary_batches()[:2]):
            assert_as_stock(stock, model, batch)
        batch, alone = references.packed()
        assert_same(sharded_loss_and_gradient(model, batch, config), stock_loss_and_gradient(stock, alone))


def test_a_mask_function_that_is_no_interval(pair):
    pair.run(a_mask_function_of_the_models_own)
