import io

import pytest

from bringup import UsageError, graph
from tests.graph.common import BRANCH, names

FLATTEN = """g (float[2,3] x) => (float[?] y, int64[2] s) {
  [shape] s = Shape(x)  [size] n = ReduceProd(s)
  [two] c = Constant<value_float = 2.0>()  [mul] m = Mul(x, c)
  [reshape] y = Reshape(m, n)
}"""


def test_traversal_sees_what_bodies_capture():
    model = graph.from_text(BRANCH)
    assert set(names(graph.producers(model, "if"))) == {"neg", "abs"}
    uses = [(use.node.name, use.index) for use in graph.consumers(model, "x")]
    assert uses == [("neg", 0), ("abs", 0), ("if", None)]
    assert names(graph.ancestors(model, "if")) == ["neg", "abs"]
    assert names(graph.descendants(model, "neg")) == ["if"]
    assert names(graph.descendants(model, graph.find_value(model, "x"))) == ["neg", "abs", "if"]
    assert names(graph.neighbourhood(model, "neg", 5)) == ["neg", "if"]


def test_finding_nodes():
    model = graph.from_text(BRANCH)
    assert names(graph.find_nodes(model, "[na]*")) == ["neg", "abs"]
    assert names(graph.find_nodes(model, op="Add")) == []
    assert names(graph.find_nodes(model, op="Add", nested=True)) == ["inner"]
    model.graph[0].name = "n[0]"
    assert names(graph.find_nodes(model, "n[0]")) == ["n[0]"]
    with pytest.raises(UsageError, match="inside a body of the node 'if'"):
        graph.find_node(model, "inner")


@pytest.mark.toolchain
@pytest.mark.parametrize("dynamo", [True, False])
@pytest.mark.filterwarnings("ignore")
def test_finding_nodes_by_source_module_in_real_exports(dynamo, tmp_path):
    torch = pytest.importorskip("torch")
    nn = torch.nn
    net = nn.Sequential()
    net.add_module("block", nn.Sequential(nn.Linear(2, 2), nn.Tanh()))
    net.add_module("block2", nn.Sigmoid())
    torch.onnx.export(net.eval(), (torch.ones(1, 2),), tmp_path / "m.onnx", dynamo=dynamo, verbose=False)
    model = graph.load(tmp_path / "m.onnx")
    assert [node.op_type for node in graph.find_nodes(model, module="block")] == ["Gemm", "Tanh"]
    assert [graph.source_module(node) for node in model.graph] == ["block.0", "block.1", "block2"]


def test_operator_sequence():
    model = graph.from_text(FLATTEN)
    assert graph.operator_sequence(model, "y") == ["Shape", "ReduceProd", "Constant", "Mul", "Reshape"]
    assert graph.operator_sequence(model, "y", constants=False, reshape_targets=False) == ["Mul", "Reshape"]
    assert graph.operator_sequence(model, reshape_targets=False) == ["Shape", "Constant", "Mul", "Reshape"]


def test_order_is_authored_then_by_priority_and_survives_saving():
    model = graph.from_text(FLATTEN)
    assert graph.topological_order(model) == list(model.graph)
    file = io.BytesIO()
    graph.save(graph.reorder(model, {"two": 1, "mul": 1, "reshape": 9}), file)
    assert names(graph.load(file.getvalue()).graph) == ["two", "mul", "shape", "size", "reshape"]
    late = graph.topological_order(graph.from_text(BRANCH), lambda node: -(node.op_type == "Neg"))
    assert names(late) == ["abs", "neg", "if"]
