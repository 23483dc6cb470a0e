"""Reinforcement learning with a loss of your own: sample answers to a long prompt, and reinforce the better ones.

torchrun --nproc-per-node 2 examples/policy_gradient.py Qwen/Qwen3-0.6B runs/policy README.md CHANGELOG.md
"""

import argparse
from pathlib import Path

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from transformers import AutoModelForCausalLM, AutoTokenizer

import ringattn_nn as ra
from ringattn_nn import hf

parser = argparse.ArgumentParser()
parser.add_argument("model")
parser.add_argument("output")
parser.add_argument("prompts", type=Path, nargs="+", help="text files; each is the prompt of one step")
parser.add_argument("--answers", type=int, default=8)
parser.add_argument("--answer-tokens", type=int, default=64)
parser.add_argument("--learning-rate", type=float, default=1e-3)
args = parser.parse_args()

device = ra.init_distributed()
config = ra.SPConfig.from_degrees(ring=dist.get_world_size())
tokenizer = AutoTokenizer.from_pretrained(args.model)
model = hf.enable(AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32).to(device), config)
averaging = DistributedDataParallel(model)
optimizer = torch.optim.SGD(model.parameters(), lr=args.learning_rate)
torch.manual_seed(0)

for path in args.prompts:
    prompt = tokenizer(path.read_text(encoding="utf-8"), return_tensors="pt").to(device)
    length = prompt.input_ids.shape[1]
    with torch.autocast(device.type, torch.bfloat16, enabled=device.type != "cpu"):
        # The prompt is read once, and its keys are kept once.
        sampling = {"do_sample": True, "num_return_sequences": args.answers, "max_new_tokens": args.answer_tokens}
        rows = hf.generate(model, prompt.input_ids, attention_mask=prompt.attention_mask, **sampling)
        is_end = rows[:, length:] == tokenizer.eos_token_id
        labels = torch.full_like(rows, -100)
        labels[:, length:] = rows[:, length:].masked_fill(is_end.cumsum(1) > is_end, -100)
        # Here too the layers compute the prompt once, for all rows.
        logprobs = hf.token_logprobs(averaging, {"input_ids": rows, "labels": labels})

    varied_tokens = [len(set(answer) - {-100}) / args.answer_tokens for answer in labels[:, length:].tolist()]
    rewards = torch.tensor(varied_tokens, device=device)
    loss = -((rewards - rewards.mean()) * logprobs.sum(1)).mean()
    hf.backward(loss, averaged_over=dist.get_world_size())
    optimizer.step()
    optimizer.zero_grad()
    if config.rank == 0:
        print(f"{path}: {length} tokens, mean reward {rewards.mean():.3f}")

if config.rank == 0:
    hf.disable(model).save_pretrained(args.output)
