"""Models whose norms, RoPE and scans are kernels from the Hub, as `from_pretrained` makes them on a GPU."""

import contextlib
import copy
from pathlib import Path
from unittest import mock

import pytest
import torch
from transformers.models.hunyuan_v1_dense import modeling_hunyuan_v1_dense
from transformers.utils import is_kernels_available

import ringattn_nn as ra
from ringattn_nn import hf
from ringattn_nn.hf.generation import graphs
from tests.hf import references
from tests.hf.models import assert_same
from tests.hf.test_prefixes import ROWS, batch_of, distinct_prefixes, our_result, stock_result, tree_sizes
from tests.hf.tiny import tiny_model
from tests.support.ranks import config_of

kernels = pytest.importorskip("kernels", minversion="0.19")
pytestmark = pytest.mark.skipif(not is_kernels_available(), reason="this transformers wants another version of kernels")
LAYERS = {"RMSNorm": "RMSNorm", "rotary_pos_emb": "Rotary", "chunk_gated_delta_rule": "DeltaRule"}
FOLDER = Path(__file__).with_name("hub_kernel")


@contextlib.contextmanager
def with_kernels(stock, config, **options):
    mapping = {name: {"cpu": kernels.LocalLayerRepository(FOLDER, layer_name=layer)} for name, layer in LAYERS.items()}
    with kernels.use_kernel_mapping(mapping), mock.patch.dict("os.environ", USE_HUB_KERNELS="YES"):
        model = copy.deepcopy(stock)
        model.set_use_kernels(True)
        yield hf.enable(model, config, **options)


def shares_prefixes():
    stock, config, batch = tiny_model("llama").train(), config_of(2), batch_of(ROWS, "left")
    with with_kernels(stock, config) as model, tree_sizes() as sizes:
        for training in (True, False):
            assert_same(our_result(model.train(training), batch, config), stock_result(stock, batch), 2e-5)
            assert "forward" in vars(model.model.norm)
    assert sizes == [distinct_prefixes(ROWS)] * 2


def test_they_are_not_the_users_code_so_prefixes_are_shared(pair):
    pair.run(shares_prefixes)


def test_they_do_not_rule_out_a_graph(monkeypatch):
    monkeypatch.setattr(graphs, "has_graphs", lambda device: True)
    with with_kernels(tiny_model("llama").eval(), config := ra.SPConfig()) as model:
        assert graphs.why_no_graph(model, config) is None


def assert_shares_exactly(model, stock):
    batch = batch_of(ROWS, "left")
    with tree_sizes() as sizes:
        assert_same(our_result(model, batch, ra.SPConfig(), share_prefixes=True), stock_result(stock, batch), 5e-5)
    assert sizes


def test_a_kernel_does_not_hide_a_scale_after_the_rotation():
    stock = tiny_model("hunyuan_v1_dense").eval()
    with with_kernels(stock, ra.SPConfig()) as model:
        assert_shares_exactly(model, stock)


@pytest.mark.parametrize("how", ["Triton", "an extension"])
def test_nor_does_a_rotation_that_is_patched_in_as_ligers_is(monkeypatch, how):
    layers = kernels.get_local_kernel(FOLDER).layers
    monkeypatch.setattr(modeling_hunyuan_v1_dense, "apply_rotary_pos_emb", layers.rotate)
    if how == "an extension":
        monkeypatch.setattr(layers, "launch", lambda *tensors: torch._C.DisableTorchFunction())
    stock = tiny_model("hunyuan_v1_dense").eval()
    assert_shares_exactly(references.enabled_copy(stock, ra.SPConfig()), stock)


def scans_in_slices():
    stock, config, (batch, calls) = tiny_model("qwen3_5_text").train(), config_of(2), references.plain()
    with with_kernels(stock, config, mlp_slice=5) as model:
        found = references.sharded_loss_and_gradient(model, batch, config)
    assert_same(found, references.stock_loss_and_gradient(stock, calls), 5e-5)


def test_slices_of_a_scan_are_computed_again_by_the_same_kernel(pair):
    pair.run(scans_in_slices)
