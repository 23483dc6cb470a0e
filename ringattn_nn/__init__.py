"""Exact attention over one long sequence that many devices share."""

from ringattn_nn.attention.merging import merge
from ringattn_nn.comm import CommunicationError, init_distributed
from ringattn_nn.comm.agreement import RankMismatchError
from ringattn_nn.config import SPConfig
from ringattn_nn.functional import attention
from ringattn_nn.modules import HybridSPAttention, RingAttention, UlyssesAttention
from ringattn_nn.multihead import MultiheadAttention
from ringattn_nn.plan.key_ranges import KeyRanges
from ringattn_nn.sdpa import scaled_dot_product_attention
from ringattn_nn.sequence_plan import SequencePlan

__version__ = "0.1.0"
__all__ = [
    "CommunicationError",
    "HybridSPAttention",
    "KeyRanges",
    "MultiheadAttention",
    "RankMismatchError",
    "RingAttention",
    "SPConfig",
    "SequencePlan",
    "UlyssesAttention",
    "attention",
    "init_distributed",
    "merge",
    "scaled_dot_product_attention",
]
