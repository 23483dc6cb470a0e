"""Exact attention over one long sequence that many devices share."""

from .agreement import RankMismatchError
from .comm import CommunicationError, init_distributed
from .config import SPConfig
from .functional import attention
from .modules import HybridSPAttention, RingAttention, UlyssesAttention
from .plan.sequence import SequencePlan

__version__ = "0.1.0"
__all__ = [
    "CommunicationError",
    "HybridSPAttention",
    "RankMismatchError",
    "RingAttention",
    "SPConfig",
    "SequencePlan",
    "UlyssesAttention",
    "attention",
    "init_distributed",
]
