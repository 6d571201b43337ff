"""A changed model that does not run where its original does: finding the nodes that a tool broke."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass

import onnx_ir as ir

from bringup.comparison.analysis import GraphAnalysis
from bringup.comparison.recorded import RecordingError
from bringup.comparison.recording import record
from bringup.comparison.runner import BackendRunner
from bringup.graph.cut import first_nodes
from bringup.graph.opsets import inline_functions
from bringup.graph.validate import BROKEN
from bringup.graph.walk import name_of, reads, writes
from bringup.precision.mending import (
    cast_as_declared,
    misdeclared,
    undeclared,
    with_cast,
    with_original_nodes,
)
from bringup.precision.result import Cause
from bringup.search.minimise import shortest_prefix
from bringup.text import quote, shorten
from bringup.values.arrays import Feeds
from bringup.values.case import ArrayType
from bringup.workers.messages import RunFailure

_MOST_SEARCHES = 100  # Each costs a bisection of the model.


@dataclass(frozen=True)
class Break:
    node: str  # Its name in the changed model.
    op: str
    value: str
    depth: float  # From 0, the changed model's first node, to 1.
    cause: Cause
    sentence: str
    remedy: str


@dataclass(frozen=True)
class Breakage:
    breaks: tuple[Break, ...]
    mended: ir.Model | None  # It runs, but may still be far from the original. None if no mend was found.


def find_breakage(
    reference: BackendRunner, original: GraphAnalysis, changed: ir.Model, feeds: Feeds
) -> Breakage:
    """The models have the same inputs and outputs, and only the original runs on `feeds`."""
    return _Search(reference, original, feeds).run(inline_functions(changed))


class _Search:
    def __init__(self, reference: BackendRunner, original: GraphAnalysis, feeds: Feeds) -> None:
        self._reference = reference
        self._original = original
        self._feeds = feeds
        self._types = record(reference, original, feeds).types

    def run(self, model: ir.Model) -> Breakage:
        model, breaks = self._with_types_as_declared(model)
        for _ in range(_MOST_SEARCHES):
            if (failure := self._failure(model)) is None:
                return Breakage(tuple(breaks), model)
            if not len(model.graph):
                break
            found, mended = self._first_break(model, failure)
            breaks.append(found)
            if mended is None:
                break
            model = mended
        return Breakage(tuple(breaks), None)

    def _with_types_as_declared(self, model: ir.Model) -> tuple[ir.Model, list[Break]]:
        """A converter that leaves one Cast as it was leaves them all. These are found without a run."""
        if not (wrong := misdeclared(model)):
            return model, []
        is_stale = self._failure(plain := undeclared(model)) is None
        breaks = []
        for value, dtype in wrong.items():
            assert value.dtype is not None
            sentence = (
                f"it gives {dtype.numpy()}, but its output {quote(value.name)} is declared as "
                f"{value.dtype.numpy()}, so the model does not load"
            )
            remedy = "drop-stale-type" if is_stale else "cast-as-declared"
            breaks.append(_break(value.producer(), "does-not-run", sentence, remedy))
        return plain if is_stale else cast_as_declared(model, wrong), breaks

    def _first_break(self, model: ir.Model, failure: RunFailure) -> tuple[Break, ir.Model | None]:
        nodes = list(model.graph)
        failures = {len(nodes): failure}

        def fails(size: int) -> bool:
            if found := self._failure(first_nodes(model, size)):
                failures[size] = found
            return found is not None

        size = shortest_prefix(len(nodes), fails)
        node = nodes[size - 1]
        types: Mapping[str, ArrayType] = {}
        with suppress(RecordingError):
            before = GraphAnalysis(first_nodes(model, size - 1))
            types = record(self._reference, before, self._feeds).types if size > 1 else {}
        for found, mended in self._suspects(model, node, types, failures[size]):
            if mended is not None and self._runs_past(mended, nodes[size:]):
                return found, mended
        return _of_failure(node, failures[size]), None

    def _suspects(
        self, model: ir.Model, node: ir.Node, types: Mapping[str, ArrayType], failure: RunFailure
    ) -> Iterator[tuple[Break, ir.Model | None]]:
        """The node that stops may only be the first to mind what an earlier one did. Those come first."""
        original = self._original.model
        victim = f"{node.op_type} {quote(node.name)}"
        if (value := self._first_misshapen(node, types)) is not None:
            name = name_of(value)
            sentence = (
                f"it gives the shape {list(types[name].shape)} where the original has "
                f"{list(self._types[name].shape)}, on which {victim} stops"
            )
            found = _break(value.producer(), "does-not-run", sentence, "original-nodes")
            yield found, with_original_nodes(model, value.producer() or node, original, types, self._types)
        for value, dtype in self._left_behind(node, types):
            sentence = f"it still gives {types[name_of(value)].dtype}, where {victim} needs {dtype.numpy()}"
            found = _break(value.producer(), "does-not-run", sentence, "cast-as-needed")
            yield found, with_cast(model, node, value, dtype)
        yield _of_failure(node, failure), with_original_nodes(model, node, original, types, self._types)

    def _first_misshapen(self, node: ir.Node, types: Mapping[str, ArrayType]) -> ir.Value | None:
        """Follow values back for as long as their shapes are not those of their namesakes in the original."""
        found = None
        maker: ir.Node | None = node
        while maker is not None:
            known = (v for v in reads(maker) if v.producer() and v.name in types and v.name in self._types)
            wrong = [v for v in known if types[name_of(v)].shape != self._types[name_of(v)].shape]
            found = wrong[0] if wrong else found
            maker = wrong[0].producer() if wrong else None
        return found

    def _left_behind(
        self, node: ir.Node, types: Mapping[str, ArrayType]
    ) -> Iterator[tuple[ir.Value, ir.DataType]]:
        """Yield operands that have the original's type by their maker's own choice, with the others' type."""
        dtypes = {v: types[name_of(v)].dtype for v in reads(node) if v.name in types}
        floats = {
            value: ir.DataType.from_numpy(dtype) for value, dtype in dtypes.items() if dtype.kind == "f"
        }
        for value, dtype in floats.items():
            maker = value.producer()
            own = self._types.get(name_of(value))
            if maker is None or own is None or own.dtype != dtypes[value]:
                continue
            if not any(one.name in types and types[name_of(one)].dtype == own.dtype for one in reads(maker)):
                yield from ((value, other) for other in sorted(set(floats.values()) - {dtype}))

    def _runs_past(self, mended: ir.Model, later: Sequence[ir.Node]) -> bool:
        """Say whether the model now runs up to the first of the nodes that came after the break."""
        names = set(map(name_of, later))
        size = next((at for at, node in enumerate(mended.graph) if node.name in names), len(mended.graph))
        return not size or self._failure(first_nodes(mended, size)) is None

    def _failure(self, model: ir.Model) -> RunFailure | None:
        return self._reference.run(model, [self._feeds]).failure


def _of_failure(node: ir.Node, failure: RunFailure) -> Break:
    said = shorten(failure.message, 300).rstrip(".")
    if node.domain == BROKEN:
        return _break(node, "does-not-run", f"the model does not load: {node.doc_string}", "original-nodes")
    if failure.kind == "unsupported":
        return _break(node, "no-kernel", f"the reference has no kernel for it: {said}", "original-nodes")
    return _break(node, "does-not-run", f"the reference stops at it: {said}", "original-nodes")


def _break(node: ir.Node | None, cause: Cause, sentence: str, remedy: str) -> Break:
    assert node is not None and node.graph is not None
    depth = list(node.graph).index(node) / max(1, len(node.graph) - 1)
    value = next(map(name_of, writes(node)), "")
    return Break(name_of(node), node.op_type, value, depth, cause, sentence, remedy)
