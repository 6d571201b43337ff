"""The dialect of every model but an FX graph."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import onnx_ir as ir

from bringup.formats.dialect import Dialect, ScriptPlan
from bringup.formats.onnx import noise
from bringup.formats.onnx.script import onnx_script
from bringup.graph import flow
from bringup.graph.save import MAX_INLINE_BYTES, save, to_text, weight_bytes
from bringup.output import write_text
from bringup.values.arrays import Array, Feeds
from bringup.values.case import Case

_PORTABLE = frozenset(
    ir.DataType[name]
    for name in "FLOAT DOUBLE FLOAT16 BOOL INT8 INT16 INT32 INT64 UINT8 UINT16 UINT32 UINT64".split()
)


class OnnxDialect(Dialect):
    def is_portable(self, dtype: ir.DataType | None) -> bool:
        return dtype in _PORTABLE

    def is_random(self, model: ir.Model, node: ir.Node) -> bool:
        return flow.is_random(model, node)

    def is_self_contained(self, model: ir.Model) -> bool:
        return True

    def noisy_variants(
        self, case: Case, rounding: float, runs: int
    ) -> Iterator[tuple[ir.Model, list[Feeds]]]:
        return noise.noisy_variants(case, rounding, runs)

    def control(self, operators: Sequence[str], feeds: Mapping[str, Array]) -> ir.Model:
        inputs = [
            ir.val(name, ir.DataType.from_numpy(array.dtype), ir.Shape(array.shape))
            for name, array in feeds.items()
        ]
        outputs = [ir.val(f"y{at}", inputs[0].dtype, inputs[0].shape) for at in range(len(operators))]
        pairs = zip(operators, outputs, strict=True)
        nodes = [ir.node(op, inputs, outputs=[value], name=f"control_{op}") for op, value in pairs]
        graph = ir.Graph(inputs, outputs, nodes=nodes, name="control", opset_imports={"": 17})
        return ir.Model(graph, ir_version=8)

    def identity(self, value: ir.Value, output: ir.Value) -> ir.Node | None:
        return ir.node("Identity", [value], outputs=[output])

    def text(self, model: ir.Model) -> str:
        return to_text(model)

    def write_reproducer(self, folder: Path, case: Case, plan: ScriptPlan) -> None:
        save(case.model, folder / "model.onnx", external_data=weight_bytes(case.model) > MAX_INLINE_BYTES)
        write_text(folder / "repro.py", onnx_script(case, plan))


ONNX = OnnxDialect()
