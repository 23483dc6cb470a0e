"""Transports and launchers: the only code that talks to other ranks."""

from .errors import CommunicationError, LaunchError
from .groups import RING_EXCHANGES, make_groups, transport_for
from .startup import init_distributed
from .transport import Pending, Transport

__all__ = [
    "RING_EXCHANGES",
    "CommunicationError",
    "LaunchError",
    "Pending",
    "Transport",
    "init_distributed",
    "make_groups",
    "transport_for",
]
