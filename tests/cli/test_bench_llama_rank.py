from unittest import mock

import pytest
import torch

from ringattn_nn.bench import llama_rank
from ringattn_nn.bench.link import Link
from ringattn_nn.bench.llama_steps import make_model
from ringattn_nn.bench.replay import one_rank_of
from ringattn_nn.config import SPConfig

CPU = torch.device("cpu")


def test_a_step_on_a_new_batch_makes_one_plan_and_a_step_on_a_used_one_none():
    hf = pytest.importorskip("ringattn_nn.hf", exc_type=ImportError)
    (shape, setting), config = llama_rank.MODELS["toy"], one_rank_of(8, 1, Link(50e9, CPU))
    model = make_model(shape, setting, 128, CPU, torch.float32)
    hf.enable(model, config, chunked_loss=True)
    batches, plans = [llama_rank.packed_batch(128, shape["vocab_size"], seed) for seed in range(2)], {}

    def count_plans(runs, *_):
        for name, run in runs.items():
            run()
            with mock.patch.object(SPConfig, "plan", autospec=True, side_effect=SPConfig.plan) as plan:
                run()
            plans[name] = plan.call_count
        return dict.fromkeys(runs, 1.0)

    with mock.patch.object(llama_rank.meters, "alternate", count_plans):
        assert llama_rank.seconds_per_step(model, config, batches) == {"new": 0.5, "used": 0.5}
    assert plans == {"new": 2, "used": 0}
