"""The dtypes of saved weights. Trained ones are fp32, and go back to the dtypes that they came in."""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Iterable
from pathlib import Path

import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

WEIGHTS, INDEX = "model.safetensors", "model.safetensors.index.json"
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
IN_HEADERS = {"F32": torch.float32, "BF16": torch.bfloat16, "F16": torch.float16}


def dtypes_in(files: Iterable[str]) -> dict[str, torch.dtype]:
    """By name, from the headers of safetensors files. Some models keep a few of their weights in fp32."""
    stored: dict[str, str] = {}
    for path in files:
        with safe_open(path, "pt") as file:
            stored |= {name: file.get_slice(name).get_dtype() for name in file.keys()}  # noqa: SIM118
    return {name: IN_HEADERS[dtype] for name, dtype in stored.items() if dtype in IN_HEADERS}


def convert(folder: Path, dtypes: dict[str, torch.dtype], otherwise: torch.dtype) -> None:
    """A file at a time. A weight that `dtypes` does not name gets their commonest, or else `otherwise`."""
    usual = next((dtype for dtype, _ in Counter(dtypes.values()).most_common(1)), otherwise)
    total = 0
    for path in list(folder.glob("*.safetensors")):
        before = load_file(path)
        after = {
            name: old.to(dtypes.get(name, usual)) if old.is_floating_point() else old for name, old in before.items()
        }
        total += sum(tensor.nbytes for tensor in after.values())
        if any(after[name] is not old for name, old in before.items()):
            save_file(after, partial := path.with_suffix(".partial"), {"format": "pt"})
            partial.replace(path)
        del before, after
    for name, key, value in (("config.json", "dtype", str(usual).removeprefix("torch.")), (INDEX, "total_size", total)):
        if (folder / name).exists():
            set_everywhere(folder / name, key, value)


def set_everywhere(path: Path, key: str, value: object) -> None:
    content = json.loads(path.read_bytes(), object_hook=lambda table: table | {key: value} if key in table else table)
    path.write_text(json.dumps(content, indent=2) + "\n")
