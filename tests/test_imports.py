"""Imports point down, with no cycle, not even under TYPE_CHECKING or inside a function."""

import ast
from graphlib import TopologicalSorter
from pathlib import Path

from ringattn_nn.backends import abi
from ringattn_nn.plan import limits

ROOT = Path(__file__).parents[1]
# From the top. Names on one line may not import each other.
LAYERS = [
    "__main__",
    "cli",
    "bench",
    "finetune",
    "hf diffusion compat",
    "multihead",
    "sdpa probing",
    "modules functional noise exactness trial_runs",
    "config",
    "sequence_plan",
    "attention",
    "exchange",
    "plan comm backends reference",
    "modes",
    "upstream",
]
DEPTH = {name: depth for depth, line in enumerate(LAYERS) for name in line.split()}
FILES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for path in (ROOT / "ringattn_nn").rglob("*.py")
}


def imports_of(module):
    for node in ast.walk(ast.parse(FILES[module].read_text())):
        if isinstance(node, ast.Import):
            yield from (each.name for each in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (name if (name := f"{node.module}.{each.name}") in FILES else node.module for each in node.names)


GRAPH = {module: {each for each in imports_of(module) if each in FILES} for module in FILES}


def test_there_is_no_cycle():
    assert len(list(TopologicalSorter(GRAPH).static_order())) == len(FILES)


def test_imports_point_down():
    def layer(module):
        return module.split(".")[1]

    pairs = [(module, each) for module in FILES for each in GRAPH[module] if "." in module and "." in each]
    assert [
        pair for pair in pairs if layer(pair[0]) != layer(pair[1]) and DEPTH[layer(pair[0])] >= DEPTH[layer(pair[1])]
    ] == []


def test_planning_is_pure():
    used = {each for module in FILES if module.startswith("ringattn_nn.plan") for each in imports_of(module)}
    assert not {each for each in used if each.startswith(("ctypes", "torch.distributed", "threading", "os"))}


def test_the_planners_limits_are_the_kernels():
    assert all(getattr(limits, name) == getattr(abi, name) for name in ("MAX_TOKENS", "MAX_BATCH", "MAX_HEADS"))
