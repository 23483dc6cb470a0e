"""Transports and launchers: the only code that talks to other ranks."""

from ringattn_nn.comm.errors import CommunicationError, LaunchError
from ringattn_nn.comm.groups import RING_EXCHANGES, make_groups, transport_for
from ringattn_nn.comm.startup import init_distributed
from ringattn_nn.comm.transport import Pending, Transport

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
