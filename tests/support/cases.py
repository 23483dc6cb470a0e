"""One description of an attention problem, its inputs, and the comparison that every numerical test makes."""

from dataclasses import dataclass
from itertools import accumulate

import torch

import ringattn_nn as ra
from ringattn_nn.reference import dense_attention, visible_pairs
from tests.support.masks import MaskCase

FP32_TOLERANCE, FP64_TOLERANCE = 1e-4, 1e-10


@dataclass(frozen=True)
class Case:
    queries: int = 12
    keys: int | None = None  # None is self-attention
    batch: int = 1
    heads: int = 4
    key_heads: int = 4
    head_dim: int = 64
    value_dim: int | None = None
    dtype: torch.dtype = torch.float32
    causal: bool = True
    window: tuple | None = None
    padding: tuple | None = None  # (left, right) for each row of the queries
    key_padding: tuple | None = None  # likewise, when `keys` is set
    holes: tuple | None = None  # for each row, the (begin, end) of further padding, among the keys too
    documents: tuple | None = None  # the lengths in each row
    blocks: tuple | None = None  # for each row, the (begin, end) of tokens that see each other both ways
    mask: MaskCase | None = None
    top_k: int | None = None  # indices for each query
    as_cu_seqlens: bool = False
    scale: float | None = None
    softcap: float | None = None
    dropout: float = 0.0
    alibi: bool | str = False  # "per row" for slopes of [batch, heads]
    sinks: bool = False
    lse_gradient: bool = False
    strides: str = "dense"
    heads_first: bool = False
    seed: int = 0

    @property
    def key_count(self):
        return self.queries if self.keys is None else self.keys

    def options(self):
        return {name: getattr(self, name) for name in ("causal", "window", "scale", "softcap", "dropout")}

    def masks(self, device="cpu"):
        """The keywords that describe the queries' sequence."""
        masks = {"attention_mask": self.query_mask(device)}
        if self.mask:
            masks["mask"] = self.mask.argument(self.batch, self.queries, self.key_count, device)
        if self.blocks:
            masks["block_ids"] = self.block_ids().to(device)
        if self.documents and self.as_cu_seqlens:
            masks["cu_seqlens"] = torch.tensor([0, *accumulate(sum(self.documents, ()))], device=device)
        elif self.documents:
            masks["document_ids"] = self.document_ids().to(device)
        return masks

    def query_mask(self, device="cpu"):
        return padding_mask(self.padding, self.queries, device, self.holes)

    def key_mask(self, device="cpu"):
        return (
            self.query_mask(device)
            if self.keys is None
            else padding_mask(self.key_padding, self.keys, device, self.holes)
        )

    def block_ids(self):
        ids = torch.full((self.batch, self.queries), -1)
        for row, blocks in zip(ids, self.blocks, strict=True):
            for number, (begin, end) in enumerate(blocks):
                row[begin:end] = number % 2
        return ids

    def document_ids(self):
        """Ids come back within a row: only a change of id counts."""
        rows = [torch.tensor([length for length in row if length], dtype=torch.int64) for row in self.documents]
        return torch.stack([(torch.arange(len(lengths)) % 2).repeat_interleave(lengths) for lengths in rows])

    def indices(self, device="cpu"):
        """Some repeat, are -1, or lie past the keys."""
        if self.top_k is None:
            return None
        shape, generator = (self.batch, self.queries, self.top_k), torch.Generator().manual_seed(self.seed)
        dtype = (torch.int32, torch.int64)[self.seed % 2]
        return torch.randint(-1, self.key_count + 2, shape, generator=generator).to(device, dtype)

    def visible(self):
        general = self.mask.dense(self.batch, self.queries, self.key_count) if self.mask else True
        if self.top_k is not None:
            general = general & (self.indices()[..., None] == torch.arange(self.key_count)).any(2)
        return general & visible_pairs(
            self.queries,
            self.key_count,
            causal=self.causal,
            window=self.window,
            query_mask=self.query_mask(),
            key_mask=self.key_mask(),
            block_ids=self.block_ids() if self.blocks else None,
            document_ids=self.document_ids() if self.documents else None,
        )

    def inputs(self, device="cpu"):
        generator = torch.Generator().manual_seed(self.seed)

        def draw(*shape, dtype=self.dtype):
            return torch.randn(shape, generator=generator).to(device, dtype)

        def tokens(count, heads, dim=None):
            return restride(draw(self.batch, count, heads, dim or self.head_dim), self.strides)

        slopes = (self.batch, self.heads) if self.alibi == "per row" else (self.heads,)
        dlse = draw(self.batch, self.heads, self.queries, dtype=torch.float32)
        return {
            "q": tokens(self.queries, self.heads),
            "k": tokens(self.key_count, self.key_heads),
            "v": tokens(self.key_count, self.key_heads, self.value_dim),
            "sinks": draw(self.heads).to(torch.promote_types(self.dtype, torch.float32)) if self.sinks else None,
            "alibi_slopes": draw(*slopes, dtype=torch.float32).abs() / 16 if self.alibi else None,
            "dout": tokens(self.queries, self.heads, self.value_dim),
            "dlse": dlse if self.lse_gradient else None,
        }


def padding_mask(padding, length, device="cpu", holes=None):
    """Holes come only with padding, which may be (0, 0)."""
    if padding is None:
        return None
    left, right = torch.tensor(padding, device=device).T[..., None]
    position = torch.arange(length, device=device)
    mask = (position >= left) & (position < length - right)
    for row, gaps in zip(mask, holes or (), strict=False):
        for begin, end in gaps:
            row[begin:end] = False
    return mask


STRIDES = ("dense", "heads first", "slice", "odd slice", "dim first")


def restride(tensor, kind):
    """The same values in another memory layout, with NaN in the gaps."""
    if kind == "heads first":
        return tensor.transpose(1, 2).contiguous().transpose(1, 2)
    if kind == "dim first":
        return tensor.mT.contiguous().mT
    if kind == "dense":
        return tensor
    margin = 8 if kind == "slice" else 1
    wider = torch.nn.functional.pad(tensor, (margin, 0, 0, 1, 1, 1), value=torch.nan)
    return wider[:, 1:-1, :-1, margin:]


def differentiate(attend, inputs):
    """Call `attend(q, k, v, alibi_slopes=, sinks=)`, which returns `(out, lse)`, and take all gradients."""
    leaves = {
        name: inputs[name].detach().requires_grad_() for name in ("q", "k", "v", "sinks") if inputs[name] is not None
    }
    out, lse = attend(*(leaves[name] for name in "qkv"), alibi_slopes=inputs["alibi_slopes"], sinks=leaves.get("sinks"))
    outputs = [(out, inputs["dout"])] + ([] if inputs["dlse"] is None else [(lse, inputs["dlse"].to(lse.dtype))])
    gradients = torch.autograd.grad([y for y, _ in outputs], list(leaves.values()), [dy for _, dy in outputs])
    return {"out": out.detach(), "lse": lse.detach()} | {
        f"d{name}": g for name, g in zip(leaves, gradients, strict=True)
    }


def in_order_of(case, attend):
    """`attend` with the tokens first, though it may take the heads first."""
    if not case.heads_first:
        return attend

    def transposed(*qkv, **per_head):
        out, lse = attend(*(each.transpose(1, 2) for each in qkv), **per_head)
        return out.transpose(1, 2), lse

    return transposed


def dropout_factors(case, device):
    """What dropout multiplies each weight by, read off the output of uniform attention over the identity."""
    if not case.dropout:
        return None
    count = case.key_count
    q = torch.zeros(case.batch, case.queries, case.heads, 1, device=device)
    v = torch.eye(count, device=device)[None, :, None].expand(case.batch, -1, 1, -1)
    torch.manual_seed(case.seed)
    kept = ra.attention(q, v[..., :1], v, dropout=case.dropout, backend="torch") > 0
    return kept.transpose(1, 2).double() / (1 - case.dropout)


def oracle(case, inputs, dtype=torch.float64, factors=None):
    def attend(q, k, v, **per_head):
        scores = {"scale": case.scale, "softcap": case.softcap, "weight_factors": factors}
        return dense_attention(q, k, v, case.visible(), **scores, **per_head)

    cast = {name: inputs[name].to(dtype) for name in ("q", "k", "v", "dout", "sinks") if inputs[name] is not None}
    return differentiate(attend, inputs | cast)


def largest_error(found, truth):
    """Infinities must be in the same places. NaN gives NaN, which passes no comparison."""
    difference = torch.where(found == truth, 0, found.double() - truth).abs()
    return float(difference.max()) if difference.numel() else 0.0


def assert_exact(case, results, inputs=None):
    """fp32 within 1e-4. Half precision: at most twice the error of plain PyTorch in that dtype, plus one rounding."""
    device = results["out"].device
    inputs = inputs or case.inputs(device)
    factors = dropout_factors(case, device)
    truth = oracle(case, inputs, factors=factors)
    plain = oracle(case, inputs, case.dtype, factors) if case.dtype.itemsize == 2 else None
    assert results.keys() == truth.keys()
    for name, found in results.items():
        assert found.shape == truth[name].shape, f"{name} has shape {found.shape}"
        assert name in ("lse", "dsinks") or found.dtype == case.dtype, f"{name} has dtype {found.dtype}"
        # Inputs are of size 1, and a sink's gradient is made of products out.dout, which are larger.
        unit = (case.value_dim or case.head_dim) ** 0.5 if name == "dsinks" else 1.0
        size = max(unit, largest_error(truth[name].nan_to_num(neginf=0), torch.zeros((), device=device)))
        if plain:
            allowed = 2 * largest_error(plain[name], truth[name]) + torch.finfo(case.dtype).eps * size
        else:
            allowed = (FP64_TOLERANCE if case.dtype == torch.float64 and name != "lse" else FP32_TOLERANCE) * size
        error = largest_error(found, truth[name])
        assert error <= allowed, f"{name} is off by {error:.3g}, and {allowed:.3g} is allowed, in {case}"


def on_one_device(case, backend="auto", device="cpu", inputs=None, **options):
    masks = case.masks(device) | {"attention_mask": case.key_mask(device)}
    options |= {"heads_first": case.heads_first, "indices": case.indices(device)}

    def attend(q, k, v, **per_head):
        torch.manual_seed(case.seed)
        return ra.attention(q, k, v, **case.options(), **masks, **per_head, **options, backend=backend, return_lse=True)

    return differentiate(in_order_of(case, attend), inputs or case.inputs(device))


def across_ranks(
    case, config, layout, device="cpu", inputs=None, kv_layout=None, wrap=lambda module: module, earlier_layers=0
):
    """Shard the case, attend, and gather the whole results on every rank. Earlier layers have other values."""
    kind = ra.RingAttention if config.ulysses_size == 1 else ra.UlyssesAttention if config.ring_size == 1 else None
    module = wrap((kind or ra.HybridSPAttention)(config, **case.options(), heads_first=case.heads_first))
    plan = config.plan(case.queries, layout=layout, causal=case.causal, window=case.window, **case.masks(device))
    kv_plan = None
    if case.keys is not None:
        kv_plan = config.plan(case.keys, layout=kv_layout or layout, attention_mask=case.key_mask(device))
    if config.size > 1 and case.queries > 1:
        assert (plan.indices >= 0).sum() < case.queries, "the tokens must lie on more than one rank"
    inputs = inputs or case.inputs(device)
    plans = {
        name: kv_plan if kv_plan and name in ("k", "v", "dk", "dv") else plan
        for name in (*inputs, "out", "dq", "dk", "dv")
    }
    shards = {name: restride(plans[name].shard(inputs[name]), case.strides) for name in ("q", "k", "v", "dout")}
    shards["dlse"] = None if inputs["dlse"] is None else plan.shard(inputs["dlse"], 2)
    indices = None if case.top_k is None else plan.shard(case.indices(device))

    def attend(q, k, v, **per_head):
        torch.manual_seed(case.seed + config.rank)  # rank 0 decides
        return module(q, k, v, plan, kv_plan=kv_plan, indices=indices, **per_head, return_lse=True)

    for _ in range(earlier_layers):
        others = {name: restride(-shards[name].contiguous(), case.strides) for name in ("q", "v", "dout")}
        differentiate(in_order_of(case, attend), inputs | shards | others)
    local = differentiate(in_order_of(case, attend), inputs | shards)
    whole = {"lse": plan.gather(local["lse"], 2)}
    for name in ("out", "dq", "dk", "dv"):
        assert not local[name][:, plans[name].indices < 0].any(), f"{name} is not 0 at filler"
        whole[name] = plans[name].gather(local[name])
    return whole | ({"dsinks": config.all_reduce(local["dsinks"])} if case.sinks else {})
