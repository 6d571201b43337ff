"""The structure of a `.tflite` file: its operators and shapes, without weights. It serves only `offload`."""

import struct
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir

from bringup.errors import ModelError

DOMAIN = "tflite"


@dataclass(frozen=True)
class TfliteOp:
    op: str
    name: str  # As the model of `structure_of` calls it.
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]


class TfliteGraph:
    """The main subgraph of a file."""

    def __init__(self, data: bytes) -> None:
        from ai_edge_litert import schema_py_generated as schema

        model = schema.ModelT.InitFromPackedBuf(data, 0)
        kinds = {code: name for name, code in vars(schema.BuiltinOperator).items() if name.isupper()}
        self._types = {code: name for name, code in vars(schema.TensorType).items() if name.isupper()}
        self._graph = graph = model.subgraphs[0]
        self.names: list[str] = [(tensor.name or b"").decode(errors="replace") for tensor in graph.tensors]
        self.outputs = _indices(graph.outputs)
        self.ops = []
        for index, operator in enumerate(graph.operators or ()):
            code = model.operatorCodes[operator.opcodeIndex]
            builtin = kinds.get(max(code.builtinCode, code.deprecatedBuiltinCode), "UNKNOWN")
            op = code.customCode.decode(errors="replace") if code.customCode else builtin
            self.ops.append(
                TfliteOp(op, f"{op}_{index}", _indices(operator.inputs), _indices(operator.outputs))
            )

    def structure(self) -> ir.Model:
        values = [self._value(index, tensor) for index, tensor in enumerate(self._graph.tensors)]
        inputs = _indices(self._graph.inputs)
        nodes = [
            ir.Node(
                DOMAIN,
                op.op,
                [values[i] for i in op.inputs],
                outputs=[values[i] for i in op.outputs],
                name=op.name,
            )
            for op in self.ops
        ]
        weights = [v for at, v in enumerate(values) if v.producer() is None and v.uses() and at not in inputs]
        for value in weights:
            assert value.dtype is not None and value.shape is not None
            value.const_value = ir.Tensor(
                np.broadcast_to(np.zeros((), value.dtype.numpy()), value.shape.numpy())
            )
        graph = ir.Graph(
            [values[i] for i in inputs],
            [values[i] for i in dict.fromkeys(self.outputs)],
            nodes=nodes,
            initializers=weights,
            opset_imports={"": 21, DOMAIN: 1},
        )
        return ir.Model(graph, ir_version=10)

    def behind(self, outputs: Iterable[int], inputs: Collection[int]) -> set[TfliteOp]:
        """Return the operators of a partition, which a toolchain describes only by its boundary."""
        makers = {tensor: op for op in self.ops for tensor in op.outputs if tensor not in inputs}
        found = set()
        pending = list(outputs)
        while pending:
            if (op := makers.get(pending.pop())) and op not in found:
                found.add(op)
                pending += op.inputs
        return found

    def _value(self, index: int, tensor: Any) -> ir.Value:
        name = self._types.get(tensor.type, "").replace("FLOAT32", "FLOAT").replace("FLOAT64", "DOUBLE")
        dtype = ir.DataType.__members__.get(name, ir.DataType.UINT8)
        return ir.Value(
            name=f"tensor_{index}", type=ir.TensorType(dtype), shape=ir.Shape(_indices(tensor.shape))
        )


def structure_of(path: Path) -> ir.Model:
    try:
        data = path.read_bytes()
        if data[4:8] != b"TFL3":
            raise ValueError("it does not begin as one")
        return TfliteGraph(data).structure()
    except OSError as error:
        raise ModelError(f"Cannot read {path}: {error.strerror}. Check the path.") from error
    except (ValueError, IndexError, TypeError, struct.error) as error:
        raise ModelError(
            f"{path} is not a whole TensorFlow Lite model ({error}). Export it again."
        ) from error


def _indices(numbers: Any) -> tuple[int, ...]:
    """An optional input that is left out is -1."""
    return () if numbers is None else tuple(int(number) for number in numbers if number >= 0)
