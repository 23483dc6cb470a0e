"""Causal attention on a ring of all ranks. Run it with `torchrun --nproc-per-node 2` or `mpirun -n 2 python`."""

import torch
import torch.distributed as dist

import ringattn_nn as ra

device = ra.init_distributed()
config = ra.SPConfig.from_degrees(ring=dist.get_world_size())
attention = ra.RingAttention(config, causal=True)

torch.manual_seed(0)  # every rank makes the same sequence
q, k, v = torch.randn(3, 1, 1000, 4, 64, device=device)  # [batch, tokens, heads, head_dim]

plan = config.plan(seq_len=1000)  # partitions the tokens so that the ranks have equal work
local_q = plan.shard(q).requires_grad_()
out = attention(local_q, plan.shard(k), plan.shard(v), plan)
out.sum().backward()

torch.testing.assert_close(plan.gather(out), ra.attention(q, k, v, causal=True), atol=1e-4, rtol=0)
if config.rank == 0:
    print(f"ring of {config.size}, {plan.local_len} tokens each: the same result as on one device")
dist.destroy_process_group()
