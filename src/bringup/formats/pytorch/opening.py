"""Opening a PyTorch model, as FX calls or as ONNX."""

import re
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import onnx_ir as ir

from bringup.formats.onnx.dialect import ONNX
from bringup.formats.opened import Opened, Original
from bringup.formats.pytorch import RESULTS
from bringup.formats.pytorch.decoders import with_plain_cache
from bringup.formats.pytorch.dialect import FxDialect
from bringup.formats.pytorch.encode import to_model
from bringup.formats.pytorch.in_place import traced_runs
from bringup.formats.pytorch.program import TorchProgram, open_program, tensors_in
from bringup.formats.pytorch.shipping import save_program
from bringup.formats.pytorch.tensors import to_numpy
from bringup.formats.pytorch.to_onnx import OnnxExport
from bringup.formats.pytorch.untouched import to_untouched
from bringup.graph.load import revalidate
from bringup.graph.walk import constant_of, is_constant_node, name_of, nested_nodes, real_inputs
from bringup.rules.driver import apply_rules
from bringup.rules.library import find_rules
from bringup.user_code import own_modules, with_own_modules
from bringup.values.arrays import Value

_TRAINING = "The module is in training mode; call .eval() if that is not meant."


def open_pytorch(source: Any, *, as_fx: bool, steps: int = 1) -> Opened:
    program = open_program(source)
    with own_modules(program.python_file):
        return _opened(program, as_fx, steps)


def _opened(program: TorchProgram, as_fx: bool, steps: int) -> Opened:
    program, first_step = with_plain_cache(program, steps)
    later = partial(with_own_modules, program.python_file)
    results, written = program.run()
    outputs = {name: to_numpy(tensor) for name, tensor in results.items()}
    if as_fx:
        model = to_model(program, list(outputs))
        original = Original("torch.export", "", _example(program, model), outputs, writes=tuple(written))
        save = partial(save_program, program, model.metadata_props[RESULTS])
        original = replace(original, traced_runs=later(partial(traced_runs, program)), save=later(save))
        with suppress(Exception):  # What cannot be pickled cannot go to a worker. The result will say so.
            original = replace(original, untouched=to_untouched(program, model, list(outputs), written))
    else:
        export = OnnxExport(program, list(outputs))
        model = _folded(revalidate(export.model))
        advice = "To test a compiler without it, use -b inductor or torch-mlir."
        original = Original(
            "torch.onnx.export",
            advice,
            _example(program, model),
            outputs,
            later(export.inner_values),
            tuple(written),
        )
    has_modes = re.compile("Dropout|BatchNorm").search
    is_training = any(
        inner.training and has_modes(type(inner).__name__) for inner in program.module.modules()
    )
    return Opened(
        model,
        program.label,
        files=(program.file,) if program.file else (),
        notes=(_TRAINING,) if is_training else (),
        dialect=FxDialect() if as_fx else ONNX,
        original=original,
        first_step=first_step,
    )


def _example(program: TorchProgram, model: ir.Model) -> dict[str, Value]:
    given = tensors_in(program.inputs())
    names = list(map(name_of, real_inputs(model.graph)))
    if not given.keys() >= set(names):
        given = dict(zip(names, given.values(), strict=True))
    return {name: to_numpy(given[name]) for name in names}


def _folded(model: ir.Model) -> ir.Model:
    """Fold constants, as the exporter's optimiser would: compilers choke on much that no user gives them."""
    model = apply_rules(model, find_rules(["fold-constants", "fold-shapes"])).model
    for node in filter(is_constant_node, nested_nodes(model.graph)):
        if "value" not in node.attributes and (tensor := constant_of(node.outputs[0])) is not None:
            node.attributes.clear()
            node.attributes["value"] = ir.AttrTensor("value", tensor)
    return model
