"""GRPO and RLOO with vLLM, through TRL's own backend and client, against stock TRL on a process for each group."""

import pytest

from tests.hf.models import ONE_LAYER
from tests.hf.trainers.runs import FSDP, Run, assert_same, save_model
from tests.hf.trainers.vllm_stand_in import installed, serving

sweep = pytest.mark.sweep
VLLM = {"use_vllm": True, "max_steps": 2}


def with_stand_in(run, *args, **arguments):
    with installed():
        return run(*args, **arguments)


@pytest.mark.parametrize(
    ("kind", "lora", "wrapper"),
    [
        ("GRPO", {}, {}),
        pytest.param("RLOO", None, {}, marks=sweep),
        pytest.param("GRPO", None, FSDP, marks=sweep),
    ],
    ids=["GRPO-adapter", "RLOO-weights", "GRPO-fsdp2"],
)
def test_a_server_gets_what_stock_sends_it(ranks, pair, tmp_path, kind, lora, wrapper):
    run = Run(kind, VLLM | {"vllm_mode": "server"}, lora=lora, evaluates=bool(lora is None))
    where = save_model(tmp_path / "model", **ONE_LAYER), tmp_path / "out"
    with serving() as ours, serving() as stock:
        results = ranks.run(with_stand_in, run, *where, (2, 1), vllm_server_base_url=ours.url, **wrapper)
        expected = pair.run(with_stand_in, run, *where, vllm_server_base_url=stock.url)[0]
    assert_same(results, expected, 2, but=("total_flos",))
    assert ours.requests == stock.requests and len(stock.requests) >= 2
    assert ours.weights == pytest.approx(stock.weights, rel=1e-5) and len(set(stock.weights)) >= 2


@sweep
@pytest.mark.parametrize("kind", ["GRPO", "RLOO"])
def test_colocated_engines_match_stock(ranks, pair, tmp_path, kind):
    run = Run(kind, VLLM | {"vllm_mode": "colocate"}, evaluates=False)
    where = save_model(tmp_path / "model", **ONE_LAYER), tmp_path / "out"
    assert_same(ranks.run(with_stand_in, run, *where, (2, 1)), pair.run(with_stand_in, run, *where)[0], 2)


def completions_of_drawing_engines(source, folder, **arguments):
    with installed(draws=True):
        trainer = Run("GRPO", VLLM | {"vllm_mode": "colocate"}).trainer(source, folder, (2, 1), **arguments)
        seen, stock = [], trainer._compute_loss

        def watched(model, inputs):
            seen.extend(map(tuple, inputs["completion_ids"].tolist()))
            return stock(model, inputs)

        trainer._compute_loss = watched
        trainer.train()
    return seen, len(trainer.vllm_generation.llm.prompts)


@pytest.mark.parametrize("tensor_parallel", [1, pytest.param(2, marks=sweep), pytest.param(4, marks=sweep)])
def test_colocated_engines_share_the_work_and_draw_different_samples(ranks, tmp_path, tensor_parallel):
    where = save_model(tmp_path / "model", **ONE_LAYER), tmp_path / "out"
    arguments = {"num_generations": 4, "vllm_tensor_parallel_size": tensor_parallel}
    results = ranks.run(completions_of_drawing_engines, *where, **arguments)
    assert results[0] == results[1] and results[2] == results[3]
    assert len({*results[0][0], *results[2][0]}) == 16
    assert results[0][1] == 4 * tensor_parallel, "each of 16 completions is drawn by one engine"
