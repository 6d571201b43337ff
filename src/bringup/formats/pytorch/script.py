"""An FX reproducer: a PyTorch script with its tensors, which needs no bringup."""

import re
import textwrap
from pathlib import Path
from string import Template

import torch

from bringup.formats.dialect import ScriptPlan
from bringup.formats.pytorch import IN_PLACE
from bringup.formats.pytorch.decode import tensors_for, to_graph_module
from bringup.formats.pytorch.effects import call_twice, shared_memory
from bringup.output import atomic_write, write_text
from bringup.text import source_of
from bringup.values.case import Case

_SCRIPT = Template('''\
"""Runs Repro eagerly and on the backend. Exits with a non-zero status while the fault is there."""

import $modules
from math import inf, nan
from pathlib import Path

import torch
from torch import device

HERE = Path(__file__).absolute().parent
TOLERANCES = $tolerances  # Each output with its (rtol, atol), or None if it has no one right value.


class Repro(torch.nn.Module):
    calls = $calls  # The name and the modules that each had in the model.

    def __init__(self):
        super().__init__()
        for name, weight in torch.load(HERE / "tensors.pt")["weights"].items():
            setattr(self, name, torch.nn.Parameter(weight, requires_grad=False))
$submodules
$forward


$backend


$observe


@torch.no_grad()
def main():
    def inputs():
        return torch.load(HERE / "tensors.pt")["inputs"]

    expected = observe(Repro(), inputs())
    for _ in range($runs):
        actual = observe(compile_model(Repro(), inputs()), inputs())
        for got, want, (name, bounds) in zip(actual, expected, TOLERANCES, strict=True):
            try:
                if bounds:
                    torch.testing.assert_close(got, want, rtol=bounds[0], atol=bounds[1], equal_nan=True)
            except AssertionError as error:
                print(f"{name!r}: {error}")
                return 1
    print("The backend agrees with eager PyTorch.")
    return 0


${ready}if __name__ == "__main__":
$start
''')
_CALL_ONCE = """\
def observe(function, inputs):
    outputs = function(*inputs)
    return outputs if isinstance(outputs, (tuple, list)) else [outputs]"""
_READY = """\
def ready(backend):
    torch.set_grad_enabled(False)
    inputs = torch.load(HERE / "tensors.pt")["inputs"]
    run = backend["compile_model"](Repro(), inputs)
    return lambda: run(*inputs)


"""
_SUBMODULES = """\
        for name, module in torch.load(HERE / "modules.pt", weights_only=False).items():
            self.add_module(name, module)
"""


def forward_of(module: torch.fx.GraphModule) -> str:
    code = re.sub(r";  \w+( = \w+)* = None$", "", module.code.strip(), flags=re.M)
    # Weights read better where they are used.
    for name, path in re.findall(r"^    (\w+) = (self\.\w+)$", code, re.M):
        code = code.replace(f"    {name} = {path}\n", "")
        code = re.sub(rf"(?<![\w.'\"]){name}\b(?! = )", path, code)
    return code


def write_fx(folder: Path, case: Case, plan: ScriptPlan) -> None:
    module = to_graph_module(case.model)
    weights = {name: weight.detach() for name, weight in module.named_parameters(recurse=False)}
    with atomic_write(folder / "tensors.pt") as file:
        torch.save({"weights": weights, "inputs": tensors_for(case.model, case.feeds)}, file)
    if children := dict(module.named_children()):
        with atomic_write(folder / "modules.pt") as file:
            torch.save(children, file)
    bounds = [None if name in case.unchecked else plan.bounds(case.expected[name]) for name in case.outputs]
    observe = [_CALL_ONCE]
    if IN_PLACE in case.model.metadata_props:
        observe = [source_of(shared_memory), source_of(call_twice), "observe = call_twice"]
    calls = [node for node in module.graph.nodes if node.op.startswith("call")]
    forward = forward_of(module).replace("_operator.", "operator.")
    modules = [*(name for name in ("math", "operator") if f"{name}." in forward), "os", "sys"]
    script = _SCRIPT.substitute(
        modules="\nimport ".join(modules),
        tolerances=repr(list(zip(case.outputs, bounds, strict=True))),
        observe="\n\n\n".join(observe),
        calls=repr([(node.name, list(node.meta.get("nn_module_stack", ()))) for node in calls]),
        submodules=_SUBMODULES if children else "",
        forward=textwrap.indent(forward, "    "),
        backend=plan.backend,
        runs=plan.runs,
        ready=_READY if plan.speed_limit else "",
        start=plan.start,
    )
    write_text(folder / "repro.py", script)
