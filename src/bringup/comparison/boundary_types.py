"""Giving the inputs and outputs of a part the types and ranks that ONNX requires, and cannot always infer."""

import numpy as np
import onnx_ir as ir

from bringup.comparison.analysis import GraphAnalysis
from bringup.comparison.runner import open_reference
from bringup.comparison.samples import SampleSource
from bringup.errors import InputError, ModelError, UsageError
from bringup.graph.pieces import extract
from bringup.graph.protos import FOREIGN_TYPE
from bringup.graph.walk import name_of, real_inputs
from bringup.text import listing, quote, shorten
from bringup.values.arrays import Value, is_text


def state_boundary_types(whole: ir.Model, part: ir.Model) -> list[str]:
    """Complete the `part` in place, from a run of the `whole` on generated inputs. Return notes on that."""
    lacking = [value for value in (*real_inputs(part.graph), *part.graph.outputs) if _lacks_rank(value)]
    if not lacking:
        return []
    names = list(dict.fromkeys(map(name_of, lacking)))
    cause = f"ONNX requires the rank of each input and output, and cannot infer it for {_listed(names)}."
    try:
        seen = _values_in_run(whole, names)
    except (InputError, ModelError, UsageError) as error:
        return [
            f"{cause} No run could show it, so onnx.checker refuses the part. ({shorten(str(error), 300)})"
        ]
    for value in lacking:
        if isinstance(array := seen[name_of(value)], np.ndarray):
            dtype = ir.DataType.STRING if is_text(array.dtype) else ir.DataType.from_numpy(array.dtype)
            value.type = value.type or ir.TensorType(dtype)
            value.shape = ir.Shape([None] * array.ndim)
    return [
        f"{cause} The part has the rank of a run on generated inputs. If that depends on the sizes, as after "
        "a Squeeze with no axes, fix yours first with `bringup convert --dim`."
    ]


def _listed(names: list[str]) -> str:
    return listing(map(quote, names))


def _lacks_rank(value: ir.Value) -> bool:
    is_tensor = isinstance(value.type, ir.TensorType) or (
        value.type is None and FOREIGN_TYPE not in value.meta
    )
    return is_tensor and value.shape is None


def _values_in_run(model: ir.Model, names: list[str]) -> dict[str, Value]:
    with open_reference() as reference:
        source = SampleSource(GraphAnalysis(extract(model, (), names)), reference, {}, {})
        return source.generated(range(1))[0].case.expected
