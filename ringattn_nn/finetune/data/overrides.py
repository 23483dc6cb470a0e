"""What a message says of its own place in the loss: a flag on it or on a part of it, or ranges of its characters."""

from __future__ import annotations

from itertools import accumulate, pairwise
from typing import Any, NamedTuple

from ringattn_nn.finetune.data.lines import DataError, clean, plain_line_ends, shown

FLAGS = ("train", "training", "loss", "weight", "loss_scale")  # axolotl's, ms-swift's and OpenAI's
WEIGHTS = ("weight", "loss_scale")  # 1 is their default, and does not ask for a prompt to be trained on
RANGES = ("train_detail", "training_detail")
TRUTHS = {"true": True, "1": True, "1.0": True, "false": False, "0": False, "0.0": False}


class Override(NamedTuple):
    is_trained: bool
    characters: tuple[int, int] | None = None  # of the cleaned content; None stands for the whole message


def overrides_of(fields: dict[str, Any], texts: list[str]) -> list[Override]:
    """The whole message's first, then those of ranges. `texts` are the parts of its content, as they were given."""
    text, whole = "".join(texts), flag_of(fields)
    parts = fields["content"] if isinstance(fields.get("content"), list) else [{}] * len(texts)
    flags = [flag_of(part) if isinstance(part, dict) else None for part in parts]
    ranges = list(zip(flags, pairwise([0, *accumulate(map(len, texts))]), strict=True))
    if details := next((fields[name] for name in RANGES if fields.get(name)), None):
        ranges = [range_of(detail, len(text)) for detail in (details if isinstance(details, list) else [details])]
        ranges[:0] = [(False, (0, len(text)))] * any(flag for flag, _ in ranges)  # what none names, as in axolotl
    elif flags and set(flags) == {False} and "tool_calls" not in fields:
        whole = False
    cleaned = clean(text)
    skipped = len(plain_line_ends(text).rstrip()) - len(cleaned)

    def moved(offset: int) -> int:
        return min(max(0, len(plain_line_ends(text[:offset])) - skipped), len(cleaned))

    in_part = [Override(flag, (moved(start), moved(end))) for flag, (start, end) in ranges if flag is not None]
    return in_part if whole is None else [Override(whole), *in_part]


def flag_of(fields: dict[str, Any]) -> bool | None:
    flags = set()
    for name in (name for name in FLAGS if fields.get(name) is not None):
        if (flag := TRUTHS.get(str(fields[name]).lower())) is None:
            raise DataError(f"{name!r} must be true or false, 1 or 0, as tokens weigh alike; got {shown(fields[name])}")
        flags |= set() if flag and name in WEIGHTS else {flag}
    return min(flags, default=None)


def range_of(detail: Any, length: int) -> tuple[bool | None, tuple[int, int]]:
    """axolotl's `end_offset` is the last character of the range."""
    fields = detail if isinstance(detail, dict) else {}
    start, last, flag = fields.get("begin_offset"), fields.get("end_offset"), flag_of(fields)
    if not (isinstance(start, int) and isinstance(last, int) and 0 <= start <= min(last, length) and flag is not None):
        raise DataError(
            'a range must look like {"begin_offset": 0, "end_offset": 9, "train": false}, and start within the '
            f"message; got {shown(detail)}"
        )
    return flag, (start, last + 1)
