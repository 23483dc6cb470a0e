"""Train a sequence-parallel model with accelerate: `torchrun --nproc-per-node 2 examples/accelerate_loop.py`."""

import torch
from accelerate import Accelerator
from accelerate.utils import send_to_device
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM, LlamaConfig

import ringattn_nn as ra
from ringattn_nn import hf

device = ra.init_distributed()
accelerator = Accelerator(cpu=device.type == "cpu", gradient_accumulation_steps=2)
config = ra.SPConfig.from_degrees(ring=2)

torch.manual_seed(0)
shape = LlamaConfig(vocab_size=64, hidden_size=32, intermediate_size=64, num_hidden_layers=1, num_attention_heads=2)
model = hf.enable(AutoModelForCausalLM.from_config(shape), config, chunked_loss=True)
samples = [{"input_ids": tokens, "labels": tokens} for tokens in torch.randint(64, (12, 48))]
loader = hf.data_loader(DataLoader(samples), config)

optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
model, optimizer = accelerator.prepare(model, optimizer)

for batch in loader:
    with accelerator.accumulate(model):
        share = model(**hf.shard_batch(send_to_device(batch, accelerator.device), config)).loss
        accelerator.backward(share * config.size)
        optimizer.step()
        optimizer.zero_grad()
        if accelerator.sync_gradients:
            scheduler.step()
