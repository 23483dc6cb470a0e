"""Make `swift sft` sequence-parallel: `RING=2 swift sft --external_plugins examples/swift_plugin.py ...`.

RING and ULYSSES give the degrees, and batch sizes are per group. The training logs have no `token_acc`, which would
need all logits on every rank.
"""

import os

import torch.distributed as dist
from swift.dataloader import BatchSamplerShard
from swift.trainers import TrainerFactory

from ringattn_nn import SPConfig, hf

RING, ULYSSES = (int(os.environ.get(name, 1)) for name in ("RING", "ULYSSES"))
stock_trainer_class = TrainerFactory.get_trainer_cls


def trainer_class(args):
    if args.sequence_parallel_size > 1 or args.streaming:
        raise ValueError("ringattn_nn's plug-in takes neither --sequence_parallel_size nor --streaming")

    class Trainer(hf.sequence_parallel(stock_trainer_class(args))):
        def __init__(self, *args, **kwargs):
            super().__init__(*args, sp_config=SPConfig.from_degrees(RING, ULYSSES), **kwargs)

        def get_use_logits_to_keep(self, *args):
            return False

        def compute_loss(self, model, inputs, return_outputs=False, **kwargs):
            if "labels" in inputs and not return_outputs:
                inputs = {**inputs, "chunked_loss": True}
            return super().compute_loss(model, inputs, return_outputs=return_outputs, **kwargs)

    return Trainer


TrainerFactory.get_trainer_cls = trainer_class
BatchSamplerShard.rank = property(lambda _: dist.get_rank() // (RING * ULYSSES))
BatchSamplerShard.world_size = property(lambda _: dist.get_world_size() // (RING * ULYSSES))
