"""Train a sequence-parallel model with Lightning: `torchrun --nproc-per-node 2 examples/lightning_loop.py`."""

import lightning
import torch
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM, LlamaConfig

import ringattn_nn as ra
from ringattn_nn import hf

device = ra.init_distributed()
config = ra.SPConfig.from_degrees(ring=2)

torch.manual_seed(0)
shape = LlamaConfig(vocab_size=64, hidden_size=32, intermediate_size=64, num_hidden_layers=1, num_attention_heads=2)
model = hf.enable(AutoModelForCausalLM.from_config(shape), config, chunked_loss=True)
samples = [{"input_ids": tokens, "labels": tokens} for tokens in torch.randint(64, (12, 48))]


class Task(lightning.LightningModule):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def training_step(self, batch):
        loss = self.model(**hf.shard_batch(batch, config)).loss * config.size
        self.log("loss", loss, sync_dist=True)
        return loss

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), lr=0.1)
        return [optimizer], [{"scheduler": torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5), "interval": "step"}]


ranks = {"accelerator": device.type, "devices": torch.distributed.get_world_size(), "strategy": "ddp"}
trainer = lightning.Trainer(**ranks, max_epochs=1, accumulate_grad_batches=2, logger=False, enable_checkpointing=False)
trainer.fit(Task(model), hf.data_loader(DataLoader(samples), config))
