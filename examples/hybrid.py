"""Packed documents under Ulysses pairs in a ring. Run it with `torchrun --nproc-per-node 4` or `mpirun -n 4 python`."""

import torch
import torch.distributed as dist

import ringattn_nn as ra

device = ra.init_distributed()
ulysses = 2 if dist.get_world_size() % 2 == 0 else 1  # on a cluster: the ranks of one node
config = ra.SPConfig.from_degrees(ring=dist.get_world_size() // ulysses, ulysses=ulysses)
attention = ra.HybridSPAttention(config, causal=True)

torch.manual_seed(0)  # every rank makes the same sequence
q, k, v = torch.randn(3, 1, 1000, 4, 64, device=device)
ids = torch.repeat_interleave(torch.tensor([300, 45, 655], device=device))[None]  # three documents

plan = config.plan(seq_len=1000, document_ids=ids)  # once per batch, shared by all layers
out = attention(plan.shard(q), plan.shard(k), plan.shard(v), plan)

torch.testing.assert_close(plan.gather(out), ra.attention(q, k, v, causal=True, document_ids=ids), atol=1e-4, rtol=0)
if config.rank == 0:
    print(f"hybrid on {config.size}, {plan.layout} layout: the same result as on one device")
dist.destroy_process_group()
