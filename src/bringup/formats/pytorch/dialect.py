"""The dialect of FX graphs."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import onnx_ir as ir

from bringup.formats.dialect import Dialect, ScriptPlan
from bringup.formats.pytorch import LAYOUT, NOISE, RANDOM
from bringup.formats.pytorch.decode import to_graph_module
from bringup.formats.pytorch.encode import elementwise
from bringup.formats.pytorch.script import forward_of, write_fx
from bringup.graph.copy import copy_model
from bringup.graph.origins import SCOPES
from bringup.values.arrays import Array, Feeds
from bringup.values.case import Case


class FxDialect(Dialect):
    kept_metadata = frozenset([LAYOUT, SCOPES])

    def is_portable(self, dtype: ir.DataType | None) -> bool:
        return dtype is not None

    def is_random(self, model: ir.Model, node: ir.Node) -> bool:
        return RANDOM in node.metadata_props

    def is_self_contained(self, model: ir.Model) -> bool:
        return all(node.op_type.startswith("aten.") for node in model.graph)

    def noisy_variants(
        self, case: Case, rounding: float, runs: int
    ) -> Iterator[tuple[ir.Model, list[Feeds]]]:
        noisy = copy_model(case.model)
        noisy.metadata_props[NOISE] = repr(rounding)
        yield noisy, [case.feeds] * runs

    def control(self, operators: Sequence[str], feeds: Mapping[str, Array]) -> ir.Model:
        return elementwise([op.lower().replace("identity", "clone") for op in operators], feeds)

    def identity(self, value: ir.Value, output: ir.Value) -> ir.Node | None:
        return None

    def text(self, model: ir.Model) -> str:
        return forward_of(to_graph_module(model))

    def write_reproducer(self, folder: Path, case: Case, plan: ScriptPlan) -> None:
        write_fx(folder, case, plan)
