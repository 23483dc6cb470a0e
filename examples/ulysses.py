"""Ulysses attention with no plan. Run it with `torchrun --nproc-per-node 2` or `mpirun -n 2 python`."""

import torch
import torch.distributed as dist

import ringattn_nn as ra

device = ra.init_distributed()
config = ra.SPConfig.from_degrees(ulysses=dist.get_world_size())
attention = ra.UlyssesAttention(config, causal=True)

torch.manual_seed(0)  # every rank makes the same sequence
q = torch.randn(1, 256 * config.size, 9, 64, device=device)  # the ranks need not divide the heads
k, v = torch.randn(2, 1, 256 * config.size, 3, 64, device=device)

mine = slice(256 * config.rank, 256 * (config.rank + 1))  # without a plan, ranks hold equal consecutive pieces
out = attention(q[:, mine], k[:, mine], v[:, mine])

torch.testing.assert_close(out, ra.attention(q, k, v, causal=True)[:, mine], atol=1e-4, rtol=0)
if config.rank == 0:
    print(f"Ulysses on {config.size}, 9 query and 3 KV heads: the same result as on one device")
dist.destroy_process_group()
