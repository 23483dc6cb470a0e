"""sentence-transformers' trainer on groups, against itself without them. Run by `make frameworks`."""

import pytest
import torch

from ringattn_nn import hf
from tests.hf.models import relative_error
from tests.hf.trainers.runs import make_rows, save_model, weights_of
from tests.support.ranks import config_of

pytestmark = pytest.mark.sweep
library = pytest.importorskip("sentence_transformers")


def train(source, folder, degrees):
    """In-batch negatives are those of one process, or of one group."""
    from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss

    model, tokens = library.SentenceTransformer(source, device="cpu"), []
    quiet = {"disable_tqdm": True, "report_to": "none", "save_strategy": "no", "use_cpu": True}
    args = library.SentenceTransformerTrainingArguments(
        str(folder), per_device_train_batch_size=4, max_steps=3, logging_steps=1, dataloader_drop_last=True, **quiet
    )
    options = {"train_dataset": make_rows("DPO", 24), "loss": MultipleNegativesRankingLoss(model)}
    options["optimizer_cls_and_kwargs"] = torch.optim.SGD, {"lr": 0.05}
    if degrees:
        trainer_class = hf.sequence_parallel(library.SentenceTransformerTrainer)
        trainer = trainer_class(model, args, **options, sp_config=config_of(*degrees))
    else:
        trainer = library.SentenceTransformerTrainer(model, args, **options)
    start = weights_of(model)
    layer = next(module for module in model.modules() if type(module).__name__.endswith("DecoderLayer"))
    layer.register_forward_pre_hook(lambda _, args: tokens.append(args[0].shape[:2].numel()))
    trainer.train()
    return [entry["loss"] for entry in trainer.state.log_history[:3]], weights_of(model) - start, tokens[-1]


@pytest.mark.parametrize("groups", [1, 2])
def test_groups_of_two_match_as_many_stock_processes(pair, ranks, tmp_path, groups):
    where = save_model(tmp_path / "model"), tmp_path / "out"
    expected = [train(*where, None)] if groups == 1 else pair.run(train, *where, None)
    for rank, found in enumerate((pair if groups == 1 else ranks).run(train, *where, (2, 1))):
        losses, update, tokens = expected[rank // 2]
        assert found[0] == pytest.approx(losses, rel=1e-4)
        assert relative_error(found[1], update) < 1e-4 and found[2] <= 0.55 * tokens
