"""The public interface as data. To pin a release, run this file in its checkout and keep the output beside it."""

import argparse
import enum
import importlib
import inspect
import json

# With no `__all__`, the names that a custom backend or a user's test needs.
MODULES = {
    "ringattn_nn": None,
    "ringattn_nn.hf": None,
    "ringattn_nn.compat": None,
    "ringattn_nn.comm": None,
    "ringattn_nn.backends": None,
    "ringattn_nn.comm.transport": ["Done", "Pending", "Transport"],
    "ringattn_nn.backends.contract": [
        *("Backend", "BackwardPass", "Block", "Intervals", "Scores", "Softmax"),
        *("accumulator_dtype", "nothing_seen"),
    ],
    "ringattn_nn.backends.tiled": ["TorchBackend"],
    "ringattn_nn.reference": ["dense_attention", "visible_pairs"],
}
# Inner steps, which the manual never named.
INTERNAL = {
    "SequencePlan": {"__init__", "schedule", "description"},
    "SPTrainer": {"loss_share", "enable_model", "with_length"},
}


def parameters(function):
    """`name`, `name=default`, `*` before those that only a keyword reaches, `*name` and `**name`."""
    listed = []
    for each in inspect.signature(function).parameters.values():
        if each.kind == each.KEYWORD_ONLY and not any(word.startswith("*") for word in listed):
            listed.append("*")
        stars = {each.VAR_POSITIONAL: "*", each.VAR_KEYWORD: "**"}.get(each.kind, "")
        listed.append(stars + each.name + ("" if each.default is each.empty else f"={each.default!r}"))
    return listed


def members(kind):
    if issubclass(kind, enum.Enum):
        yield from ((name, None) for name in kind.__members__)
        return
    for name in dir(kind):
        definer = next((each for each in kind.__mro__ if name in vars(each)), object)
        public = not name.startswith("_") or name in ("__init__", "__new__")
        if (
            public
            and definer.__module__.startswith(("ringattn_nn", "namedtuple"))
            and name not in INTERNAL.get(kind.__name__, ())
        ):
            value = getattr(kind, name)
            yield name, parameters(value) if inspect.isfunction(value) or inspect.ismethod(value) else None


def names():
    found = {}
    for module_name, chosen in MODULES.items():
        module = importlib.import_module(module_name)
        for name in chosen or module.__all__:
            value, path = getattr(module, name), f"{module_name}.{name}"
            found[path] = parameters(value) if inspect.isfunction(value) else None
            if inspect.isclass(value):
                found |= {f"{path}.{member}": listed for member, listed in members(value)}
    return found


def flags(command):
    """Each with the choices that it takes."""
    parser = argparse.ArgumentParser()
    importlib.import_module(f"ringattn_nn.cli.{command}").add_arguments(parser)
    return {
        flag: action.choices and sorted(action.choices)
        for action in parser._actions
        for flag in action.option_strings or [action.dest]
    }


if __name__ == "__main__":
    from ringattn_nn.bench.cases import suites
    from ringattn_nn.cli import COMMANDS

    tables = {
        "names": names(),
        "flags": {each: flags(each) for each in COMMANDS},
        "suites": dict.fromkeys(suites("cpu")),
    }
    rows = (
        f' "{title}": {{\n' + ",\n".join(f"  {json.dumps(k)}: {json.dumps(v)}" for k, v in table.items()) + "\n }"
        for title, table in tables.items()
    )
    print("{\n" + ",\n".join(rows) + "\n}")
