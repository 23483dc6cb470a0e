"""Programs written against yunchang's and sp_aurora's calls, with only the import changed."""

import pytest
import torch
import torch.distributed as dist

from ringattn_nn import RankMismatchError, compat
from ringattn_nn.compat import EXTRACT_FUNC_DICT, AttnType, LongContextAttention, set_seq_parallel_pg
from ringattn_nn.reference import dense_attention, visible_pairs
from tests.comm.jobs import results_of, torchrun_variables

TOKENS = 16
SLOPES = torch.tensor([0.5, 0.25, 0.1, 0.05])
# Of 16 tokens, with 2 ring ranks of 2 Ulysses ranks. Read off yunchang 0.6.4's own helpers.
SHARD_ORDERS = {
    "basic": [[0, 1, 2, 3], [4, 5, 6, 7], [8, 9, 10, 11], [12, 13, 14, 15]],
    "zigzag": [[0, 1, 2, 3], [12, 13, 14, 15], [4, 5, 6, 7], [8, 9, 10, 11]],
    "strip": [[0, 2, 4, 6], [8, 10, 12, 14], [1, 3, 5, 7], [9, 11, 13, 15]],
}


def assert_exact(attend, shard, visible, **score_options):
    """`attend` takes `shard`s of q, k and v. Compares its output and gradients with the oracle's."""
    *whole, dout = torch.randn(4, 2, TOKENS, 4, 8, generator=torch.Generator().manual_seed(0))

    def with_gradients(function, prepare):
        inputs = [prepare(each).detach().requires_grad_() for each in whole]
        out = function(*inputs)
        return [out, *torch.autograd.grad((out * prepare(dout)).sum(), inputs)]

    truths = with_gradients(lambda *qkv: dense_attention(*qkv, visible, **score_options)[0], torch.Tensor.double)
    expected = [shard(truth.float()) for truth in truths]
    torch.testing.assert_close(with_gradients(attend, shard), expected, atol=1e-4, rtol=0)


def run_everywhere(size, *programs):
    assert results_of(torchrun_variables(size), run_programs, programs) == [("torchrun", size, "gloo")] * size


def run_programs(programs):
    job = compat.setup_mpi_distributed("gloo")
    for program in programs:
        program(job["rank"], job["world_size"])
    dist.barrier()
    return job["launcher"], job["world_size"], job["backend"]


def hybrid_modules(rank, world_size):
    for ulysses, ring in ((2, 2), (1, 4), (4, 1)):
        set_seq_parallel_pg(ulysses, ring, rank, world_size)
        assert dist.get_world_size(compat.PROCESS_GROUP.RING_PG) == ring
        for order in SHARD_ORDERS:
            hybrid_module(order, rank, world_size, ring, ulysses)


def hybrid_module(order, rank, world_size, ring, ulysses):
    def shard(whole):
        return EXTRACT_FUNC_DICT[order](whole, rank, world_size=world_size, rd=ring, ud=ulysses)

    if ring == ulysses:
        assert shard(torch.arange(TOKENS)[None]).tolist() == [SHARD_ORDERS[order][rank]]
    attention = LongContextAttention(ring_impl_type=order, attn_type=AttnType.FA, use_sync=True)
    options = {"dropout_p": 0.0, "causal": True, "window_size": (5, -1), "softcap": 2.0, "alibi_slopes": SLOPES}
    assert_exact(
        lambda *qkv: attention(*qkv, **options, deterministic=True, return_attn_probs=True),
        shard,
        visible_pairs(TOKENS, TOKENS, causal=True, window=(5, None)),
        softcap=2.0,
        alibi_slopes=SLOPES,
    )
    packed = compat.LongContextAttentionQKVPacked(ring_impl_type=order)
    assert_exact(lambda *qkv: packed(torch.stack(qkv, 2), 0.0, 0.5), shard, visible_pairs(TOKENS, TOKENS), scale=0.5)


def ring_ranks_as_neighbours(rank, world_size):
    set_seq_parallel_pg(2, 2, rank, world_size, use_ulysses_low=False)
    assert dist.get_process_group_ranks(compat.PROCESS_GROUP.RING_PG) == [rank // 2 * 2, rank // 2 * 2 + 1]
    for order in SHARD_ORDERS:
        hybrid_module(order, [0, 2, 1, 3][rank], world_size, 2, 2)
    x = compat.basic_extract_local(torch.zeros(1, TOKENS, 2, 8), rank, world_size)
    compat.LongContextAttention()(x, x, x)  # with no mask, the order does not matter
    with pytest.raises(RankMismatchError, match="use_ulysses_low=False this rank has the wrong shard"):
        compat.LongContextAttention()(x, x, x, causal=True)


def test_yunchangs_modules_and_shard_orders():
    run_everywhere(4, hybrid_modules, ring_ranks_as_neighbours)


def functions(rank, world_size):
    set_seq_parallel_pg(1, world_size, rank, world_size)
    for prefix, order in (("ring", "basic"), ("ulysses", "basic"), ("zigzag_ring", "zigzag"), ("stripe", "strip")):
        function_forms(f"{prefix}_flash_attn", lambda x, o=order: EXTRACT_FUNC_DICT[o](x, rank, world_size, 2, 1))
    causal = visible_pairs(TOKENS, TOKENS, causal=True)
    ulysses = compat.UlyssesAttention()
    assert_exact(lambda *qkv: ulysses(*qkv, causal=True), lambda x: x.chunk(2, 1)[rank], causal)


def function_forms(name, shard):
    plain, kvpacked, qkvpacked = (getattr(compat, f"{name}{form}_func") for form in ("", "_kvpacked", "_qkvpacked"))
    leading = (0.0, None, True, (-1, -1))
    for attend in (
        lambda q, k, v: plain(q, k, v, *leading, 0.0, SLOPES, False, True, dist.group.WORLD, AttnType.FA3)[0],
        lambda q, k, v: plain(q, k, v, *leading, SLOPES, False, True, dist.group.WORLD)[0],  # sp_aurora's order
        lambda q, k, v: kvpacked(q, torch.stack([k, v], 2), causal=True, alibi_slopes=SLOPES),
        lambda q, k, v: qkvpacked(torch.stack([q, k, v], 2), causal=True, alibi_slopes=SLOPES),
    ):
        assert_exact(attend, shard, visible_pairs(TOKENS, TOKENS, causal=True), alibi_slopes=SLOPES)


def documents(rank, world_size):
    visible = visible_pairs(TOKENS, TOKENS, causal=True, document_ids=torch.tensor([[0] * 4 + [1] * 12]))
    cu_seqlens = torch.tensor([0, 2, 2, 8, 10, 16])  # of the two rows' shards; one document is empty
    for prefix, order in (("ring", "basic"), ("zigzag_ring", "zigzag")):

        def shard(whole, order=order):
            return torch.cat([EXTRACT_FUNC_DICT[order](x, rank, world_size, 2, 1) for x in whole.split([4, 12], 1)], 1)

        def attend(*qkv, name=f"{prefix}_flash_attn_varlen_qkvpacked_func"):
            packed = torch.stack(qkv, 2).flatten(0, 1)
            out, lse, _ = getattr(compat, name)(packed, cu_seqlens, 6, causal=True, return_attn_probs=True)
            assert lse.shape == (4, 16)
            return out.unflatten(0, (2, -1))

        assert_exact(attend, shard, visible)


def contiguous_chunks_of_documents(rank, world_size):
    def results(attend, *qkv):
        leaves = [each.clone().requires_grad_() for each in qkv]
        out = attend(*leaves)
        return [out, *torch.autograd.grad(out.square().sum(), leaves)]

    whole = torch.randn(3, 32, 4, 8, generator=torch.Generator().manual_seed(0))
    for cu_seqlens, causal in (([0, 4, 16, 20, 32], True), ([0, 3, 21, 32], True), ([0, 3, 21, 32], False)):
        *offsets, keys = compat.llama3_flash_attn_prepare_cu_seqlens(torch.tensor(cu_seqlens), causal, rank, world_size)
        found = results(
            lambda *qkv, offsets=offsets, keys=keys, causal=causal: compat.llama3_flash_attn_varlen_qkvpacked_func(
                torch.stack(qkv, 1), *offsets, heads_k_stride=1, local_k_slice=keys, causal=causal
            ),
            *whole.chunk(world_size, 1)[rank],
        )
        ids = torch.bucketize(torch.arange(32), torch.tensor(cu_seqlens), right=True)[None]
        visible = visible_pairs(32, 32, causal=causal, document_ids=ids)
        truth = results(lambda *qkv, visible=visible: dense_attention(*(x[None] for x in qkv), visible)[0][0], *whole)
        torch.testing.assert_close(found, [each.chunk(world_size)[rank] for each in truth], atol=1e-4, rtol=0)


def test_llama3s_offsets_and_a_padded_lse():
    of_queries, of_keys, *rest = compat.llama3_flash_attn_prepare_cu_seqlens(torch.tensor([0, 7, 14, 16]), False, 1, 4)
    assert (of_queries.tolist(), of_keys.tolist(), rest) == ([0, 3, 4], [0, 7, 14], [3, 7, slice(0, 14)])
    assert compat.flatten_varlen_lse(torch.arange(6).view(2, 1, 3), torch.tensor([0, 1, 4])).tolist() == [[0, 3, 4, 5]]


def longer_keys_and_lse(rank, world_size):
    torch.manual_seed(0)
    q, k, v = torch.randn(1, 6, 4, 8), torch.randn(1, 10, 2, 8), torch.randn(1, 10, 2, 8)
    shards = (each.chunk(2, 1)[rank] for each in (q, k, v))
    result = compat.ring_flash_attn_func(*shards, causal=True, return_attn_probs=True)
    out, lse = dense_attention(q, k, v, visible_pairs(6, 10, causal=True))
    torch.testing.assert_close(result[:2], (out.chunk(2, 1)[rank], lse.chunk(2, 2)[rank]))
    assert result[2] is None


def refusals(rank, world_size):
    q = torch.zeros(1, 3, 4, 8)
    for call, message in (
        (lambda: LongContextAttention(attn_type=AttnType.from_string("sage_fp8")), "attn_type"),
        (lambda: LongContextAttention(attn_processor=torch.nn.Identity()), "attn_processor"),
        (lambda: LongContextAttention(scatter_idx=1, gather_idx=2), "scatter_idx=2"),
        (lambda: LongContextAttention(ring_impl_type="basic_npu"), "ring_impl_type"),
        (lambda: compat.zigzag_ring_flash_attn_func(q, q, q), "two equal chunks"),
        (lambda: compat.ring_flash_attn_qkvpacked_func(q[None, :, :2]), "qkv must be"),
        (lambda: compat.ring_flash_attn_varlen_func(q[0], q[0], q[0], torch.tensor([0, 6]), 6), "this rank's 3"),
        (lambda: compat.basic_extract_local(q, rank, world_size), "3 tokens do not make 2"),
        (lambda: compat.zigzag_extract_local(q, rank, world_size, rd=1, ud=2), "groups are 2 x 1"),
        (lambda: set_seq_parallel_pg(1, 2, rank, 8), "world_size=8"),
    ):
        with pytest.raises(ValueError, match=message):
            call()
    with pytest.raises(TypeError, match="group"):
        LongContextAttention()(q, q, q, group=dist.group.WORLD)


def test_the_functions_of_both_libraries():
    run_everywhere(2, functions, documents, contiguous_chunks_of_documents, longer_keys_and_lse, refusals)


def test_a_module_before_the_groups_says_what_to_call():
    with pytest.raises(RuntimeError, match="set_seq_parallel_pg"):
        LongContextAttention()


def test_update_out_and_lse_merges_blocks_that_some_queries_do_not_see():
    torch.manual_seed(0)
    q, k, v = torch.randn(3, 2, 9, 4, 8)
    visible = visible_pairs(9, 9, causal=True)

    def block(rows, keys):
        return dense_attention(q[:, rows], k[:, keys], v[:, keys], visible[:, rows, keys])

    out, lse = compat.update_out_and_lse(None, None, *block(slice(None), slice(6, 9)))
    out, lse = compat.update_out_and_lse(out, lse, *block(slice(None), slice(3, 6)))
    for rows in (slice(0, 4), slice(4, 9)):
        out, lse = compat.update_out_and_lse(out, lse, *block(rows, slice(0, 3)), slice_=(slice(None), rows))
    torch.testing.assert_close((out, lse[..., 0].mT), dense_attention(q, k, v, visible))
