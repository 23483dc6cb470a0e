"""What oneCCL needs, whether it runs as "xccl", as "ccl" or under torchcomms."""

from __future__ import annotations

import os

BACKENDS = ("xccl", "ccl")
_ALGORITHM, _SAFE_ALGORITHM = "CCL_ALLTOALLV", "scatter"
WRONG_ALL_TO_ALL = (
    "oneCCL delivered wrong data in an all-to-all with empty pieces, as its default algorithm does between nodes, and "
    f'"naive" anywhere. Set {_ALGORITHM}={_SAFE_ALGORITHM} for the job, before oneCCL\'s first collective'
)


def choose_safe_all_to_all() -> None:
    """Unless the user chose. The default is wrong on counts of 0, and "naive" drops a message that goes one way."""
    os.environ.setdefault(_ALGORITHM, _SAFE_ALGORITHM)
