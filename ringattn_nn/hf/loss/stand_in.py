"""The `loss_function` that a model has while its cross entropy is taken elsewhere."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from ringattn_nn.exactness import replaced
from ringattn_nn.upstream import version_of


class LossStandIn:
    """Gives 0, so that the model returns only what it adds, and remembers its last call."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.zero: Tensor | None = None
        self.logits: Any = None
        self.labels: Any = None
        self.options: dict[str, Any] = {}

    def __call__(
        self, logits: Any = None, labels: Any = None, vocab_size: Any = None, *more: Any, **options: Any
    ) -> Any:
        with torch.inference_mode(False):  # an inference tensor would not count the changes to it
            self.zero = torch.zeros((), device=self.device)
        self.logits, self.labels = logits, labels
        self.options = dict(zip(("num_items_in_batch", "ignore_index", "shift_labels"), more, strict=False)) | options
        return self.zero

    @contextmanager
    def in_place(self, model: nn.Module) -> Iterator[None]:
        with ExitStack() as stack:
            for module in (model, *model.children()):
                if isinstance(module, PreTrainedModel):
                    stack.enter_context(replaced(module, loss_function=self))
            yield

    @torch.compiler.disable
    def is_all_of(self, output: Any, given: Mapping[str, Any], labels: Tensor) -> bool:
        """Whether the output's loss is its untouched result, for the output's logits and the arguments `given`.

        Those have a copy of `labels`, which the model must not have changed either.
        """
        if not isinstance(output, Mapping) or self.zero is None or output.get("loss") is not self.zero:
            return False
        options = ((name, self.options.get(name)) for name in ("num_items_in_batch", "shift_labels", "ignore_index"))
        return (
            version_of(self.zero) == 0
            and self.logits is output.get("logits")
            and self.labels is given["labels"]
            and torch.equal(self.labels, labels)
            and all(value is None or value is given.get(name) for name, value in options)
        )
