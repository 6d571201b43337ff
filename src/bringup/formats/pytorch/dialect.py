"""The dialect of FX graphs."""

from collections.abc import Iterator, Mapping
from pathlib import Path

import onnx_ir as ir
import torch

from bringup.formats.dialect import Dialect, ScriptPlan
from bringup.formats.pytorch import IN_PLACE, LAYOUT, NOISE, RANDOM
from bringup.formats.pytorch.calls import FxCall, Slot, pack
from bringup.formats.pytorch.decode import to_graph_module
from bringup.formats.pytorch.encode import elementwise
from bringup.formats.pytorch.in_place import with_effects_seen
from bringup.formats.pytorch.script import forward_of, write_fx
from bringup.graph.copy import copy_model
from bringup.graph.origins import SCOPES
from bringup.values.arrays import Array, Feeds
from bringup.values.case import Case


class FxDialect(Dialect):
    kept_metadata = frozenset([IN_PLACE, LAYOUT, SCOPES])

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

    def control(self, operators: Mapping[str, str], feeds: Mapping[str, Array]) -> ir.Model:
        return elementwise(
            {name: op.lower().replace("identity", "clone") for name, op in operators.items()}, feeds
        )

    def has_effects(self, model: ir.Model) -> bool:
        return IN_PLACE in model.metadata_props

    def make_plain_reader(self, node: ir.Node, index: int) -> bool:
        target = torch.ops.aten.add.Tensor if "mul" in node.op_type else torch.ops.aten.mul.Tensor
        node.attributes["call"] = pack(FxCall("call_function", target, (Slot(index), 2), {}), None)
        return len(node.outputs) == 1

    def with_effects_seen(self, case: Case) -> Case:
        return with_effects_seen(case)

    def identity(self, value: ir.Value, output: ir.Value) -> ir.Node | None:
        return None

    def text(self, model: ir.Model) -> str:
        return forward_of(to_graph_module(model))

    def write_reproducer(self, folder: Path, case: Case, plan: ScriptPlan) -> None:
        write_fx(folder, case, plan)
