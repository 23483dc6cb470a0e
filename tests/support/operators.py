"""The operators that a dispatch mode sees, which selective checkpointing needs to be the same in a recomputation."""

from collections import Counter

from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import SAC_IGNORED_OPS


class Operators(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator not in SAC_IGNORED_OPS:
            self.counts[str(operator)] += 1
        return operator(*args, **kwargs or {})


def assert_same_operators_again(run):
    with Operators() as first:
        run()
    with Operators() as second:
        run()
    assert_same_operators(first, second)


def assert_same_operators(first, second):
    assert first.counts and first.counts == second.counts, (first.counts - second.counts, second.counts - first.counts)
