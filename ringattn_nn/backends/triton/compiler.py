"""Compiles the kernels of a variant, and launches them.

Triton's own launcher looks at every argument of every call, and compiles anew when a length becomes 1 or a multiple of
16. Here the types are declared in arguments.py, so a launch only passes values on.
"""

from __future__ import annotations

import inspect
import threading
from functools import cache
from typing import Any, NamedTuple, get_type_hints

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, CompiledKernel
from triton.runtime import driver

from ringattn_nn.backends.triton import backward, forward, gather, indices, messages
from ringattn_nn.backends.triton.arguments import INPUT_POINTER
from ringattn_nn.backends.triton.tiles import GATHER_TILES, Family, Tile, Variant, family_of

MOST_SPLITS, MERGE_WIDTH = 64, 64
STATISTICS_ROWS, STATISTICS_WIDTH = 32, 64
MESSAGE_HEADS, MESSAGE_WIDTH = 8, 128
LIST_WIDTH = 512
_POINTERS = {torch.bfloat16: "*bf16", torch.float16: "*fp16", torch.float32: "*fp32"}
_OPTIONS = {"enable_fp_fusion": True, "sanitize_overflow": False}
_COMPILING = threading.Lock()


class Chip(NamedTuple):
    target: GPUTarget | None  # None in the interpreter
    family: Family
    multiprocessors: int
    has_tf32: bool


@cache
def chip_of(device: torch.device) -> Chip:
    if device.type == "cpu":  # the interpreter gets Ampere's tiles, which use every form of the kernels
        return Chip(None, family_of("cuda", 80), 8, False)
    module = torch.get_device_module(device)
    with module.device(device):
        target = driver.active.get_current_target()
    properties, architecture = module.get_device_properties(device), target.arch
    if target.backend == "cuda" and (override := triton.knobs.runtime.override_arch):
        architecture = int(override.removeprefix("sm"))
    count = properties.gpu_subslice_count if device.type == "xpu" else properties.multi_processor_count
    has_tf32 = target.backend == "cuda" or architecture == "gfx942"
    return Chip(target, family_of(target.backend, architecture), count, has_tf32)


class Source(NamedTuple):
    """A kernel with all that is fixed when it compiles."""

    function: triton.JITFunction
    dtype: torch.dtype
    constants: dict[str, object]  # its last parameters, in their order
    tile: Tile

    def compile(self, target: GPUTarget) -> CompiledKernel:
        signature: dict[str, object] = {}
        divisors: dict[tuple[int, int], object] = {}
        for index, (name, record) in enumerate(inspect.get_annotations(self.function.fn, eval_str=True).items()):
            if name in self.constants:
                signature[name] = "constexpr"
            elif name != "return":
                fields = [hint.__metadata__ for hint in get_type_hints(record, include_extras=True).values()]
                signature[name] = record(*(kind.replace(INPUT_POINTER, _POINTERS[self.dtype]) for kind, _ in fields))
                divisors |= {(index, at): [["tt.divisibility", by]] for at, (_, by) in enumerate(fields) if by > 1}
        options = {"num_warps": self.tile.warps, "num_stages": self.tile.stages, **_OPTIONS}
        return triton.compile(ASTSource(self.function, signature, self.constants, divisors), target, options)


def sweep_source(function: triton.JITFunction, variant: Variant, tile: Tile, with_dq: bool = False) -> Source:
    constants: dict[str, object] = {
        "ROWS": tile.rows,
        "COLUMNS": tile.columns,
        "QK_WIDTH": tile.slice or variant.qk_width,
        "V_WIDTH": tile.slice or variant.v_width,
        "CHUNK": tile.chunk,
        "GENERAL": variant.general,
        "TILED": variant.tiled,
        "PRECISION": "tf32" if variant.tf32 else "ieee",
    }
    if function is backward.key_gradients:
        constants |= {"TWO_LOOPS": tile.two_loops, "WITH_DQ": with_dq}
    return Source(function, variant.dtype, constants, tile)


def forward_sources(family: Family, variant: Variant) -> list[Source]:
    row, constants = variant.row(family), {"SPLITS": MOST_SPLITS, "WIDTH": MERGE_WIDTH}
    merge = Source(forward.merge_splits, variant.dtype, {**constants}, Tile(1, MOST_SPLITS, 4, 1))
    return [*(sweep_source(forward.attend, variant, tile) for tile in (row.forward, row.few_queries)), merge]


def statistics_source(dtype: torch.dtype) -> Source:
    constants = {"ROWS": STATISTICS_ROWS, "WIDTH": STATISTICS_WIDTH}
    return Source(backward.row_statistics, dtype, {**constants}, Tile(STATISTICS_ROWS, 1, 4, 1))


def sums_dq_atomically(family: Family, variant: Variant, deterministic: bool) -> bool:
    return not deterministic and variant.row(family).all_gradients is not None


def backward_sources(family: Family, variant: Variant, deterministic: bool) -> list[Source]:
    """dq if it has a kernel of its own, and dk and dv."""
    row = variant.row(family)
    if row.all_gradients and sums_dq_atomically(family, variant, deterministic):
        return [sweep_source(backward.key_gradients, variant, row.all_gradients, with_dq=True)]
    return [
        sweep_source(backward.query_gradient, variant, row.query_gradient),
        sweep_source(backward.key_gradients, variant, row.key_gradients),
    ]


def message_sources(dtype: torch.dtype) -> list[Source]:
    constants, tile = {"HEADS": MESSAGE_HEADS, "WIDTH": MESSAGE_WIDTH}, Tile(MESSAGE_HEADS, 1, 4, 1)
    return [Source(function, dtype, {**constants}, tile) for function in (messages.gather_rows, messages.add_rows)]


def index_sources() -> list[Source]:
    tile = Tile(1, LIST_WIDTH, 4, 1)
    return [
        Source(function, torch.float32, {"WIDTH": LIST_WIDTH}, tile)
        for function in (indices.find_slots, indices.set_bits)
    ]


def gather_source(variant: Variant, backward: bool) -> Source:
    tile = GATHER_TILES[variant.qk_width][backward]
    widths = {"QK_WIDTH": variant.qk_width, "V_WIDTH": variant.v_width}
    constants = {"ROWS": tile.rows, "COLUMNS": tile.columns, **widths, "GENERAL": variant.general}
    return Source(gather.gradients if backward else gather.attend, variant.dtype, {**constants}, tile)


class Kernel:
    """A source, ready to run on one device."""

    def __init__(self, source: Source, device: torch.device) -> None:
        self.tile, self._constants, self._index = source.tile, tuple(source.constants.values()), device.index
        self._module, self._launcher = torch.get_device_module(device), source.function
        if target := chip_of(device).target:
            with _COMPILING, self._module.device(device):
                self._launcher = source.compile(target)
                self._launcher[1, 1, 1]  # loads it, or raises if it does not fit

    def __call__(self, grid: tuple[int, int, int], *arguments: Any) -> None:
        if self._index is None or self._index == self._module.current_device():
            self._launcher[grid](*arguments, *self._constants)
        else:
            with self._module.device(self._index):
                self._launcher[grid](*arguments, *self._constants)


@cache
def message_kernels(device: torch.device, dtype: torch.dtype) -> tuple[Kernel, ...]:
    return tuple(Kernel(source, device) for source in message_sources(dtype))


@cache
def index_kernels(device: torch.device) -> tuple[Kernel, ...]:
    return tuple(Kernel(source, device) for source in index_sources())


@cache
def gather_kernel(device: torch.device, variant: Variant, backward: bool) -> Kernel:
    return Kernel(gather_source(variant, backward), device)


@cache
def statistics_kernel(device: torch.device, dtype: torch.dtype) -> Kernel:
    return Kernel(statistics_source(dtype), device)


# A pass gets all its kernels at once, so that no later length or mask of that kind has to wait for one.
@cache
def forward_kernels(device: torch.device, variant: Variant) -> tuple[Kernel, ...]:
    message_kernels(device, variant.dtype)
    return tuple(Kernel(source, device) for source in forward_sources(chip_of(device).family, variant))


@cache
def backward_kernels(device: torch.device, variant: Variant, deterministic: bool) -> tuple[Kernel, ...]:
    message_kernels(device, torch.float32)
    return tuple(Kernel(source, device) for source in backward_sources(chip_of(device).family, variant, deterministic))
