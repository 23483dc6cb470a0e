"""A group that belongs to another process."""

from __future__ import annotations

from typing import Any, NoReturn

from ringattn_nn.comm.transport import Transport


class RemoteTransport(Transport):
    """What is left of a group when a plan is unpickled where its config is not: the rank and the size."""

    def __init__(self, rank: int, size: int) -> None:
        self.rank, self.size = rank, size

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise RuntimeError(
            "this plan was unpickled in a process that does not hold its config. It can shard, and go to a module; "
            "to gather, set plan.config to this process's config"
        )

    shift = all_to_all = all_gather = all_reduce = all_gather_bytes = _refuse
