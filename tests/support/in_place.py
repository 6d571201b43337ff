"""Programs that write to their inputs, views and buffers, and `torch.compile` backends that get that wrong.

Each backend knows its victim by the operator's bare name, so it has the same fault on Dynamo's graph and on
an exported one.
"""

import torch


def name_of(node):
    return str(getattr(node.target, "__name__", node.target)).partition(".")[0]


def replacing(victim, replacement):
    """Return a backend that runs `replacement(call, *arguments)` in place of each call of that name."""

    def backend(module, inputs):
        class Faulty(torch.fx.Interpreter):
            def run_node(self, node):
                if not node.op.startswith("call") or name_of(node) != victim:
                    return super().run_node(node)
                args, kwargs = self.fetch_args_kwargs_from_env(node)
                return replacement(lambda *given: getattr(self, node.op)(node.target, given, kwargs), *args)

        return lambda *given: Faulty(module).run(*given)

    return backend


def hoists_writes(module, inputs):
    """It moves a `mul_` ahead of a `sin` that reads the same tensor."""
    for write in [node for node in module.graph.nodes if name_of(node) == "mul_"]:
        for reader in [node for node in write.args[0].users if name_of(node) == "sin"]:
            reader.prepend(write)
    module.recompile()
    return module


def remembers_sums(module, inputs):
    """It takes a `sum` for a constant, so only a second call is wrong."""
    first = []
    return replacing(
        "sum", lambda call, *args: first[0] if first else (first.append(call(*args)) or first[0])
    )(module, inputs)


def on_a_copy(call, x, *rest):
    return call(x.clone(), *rest)


class Counter(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = torch.nn.Linear(4, 4)
        self.register_buffer("total", torch.ones(4))

    def forward(self, x):
        y = (self.linear(x) + self.total.sum()).sigmoid()
        self.total.add_(x.mean(0))
        return y


def updates_input(x):
    return x.add_(x.cos()).tanh()


def writes_through_view(x):
    y = x.exp()
    y.view(-1).clamp_(max=1.0)
    return y.log()


def keeps_a_copy(x):
    old = x.clone()
    x.neg_()
    return (x - old).sigmoid()


def returns_a_view(x):
    return x.cos(), x.t()


def reads_then_writes(x):
    y = x.sin()
    x.mul_(3)
    return (y + 1).relu()


def scales_a_list(x, w):
    torch._foreach_mul_([x, w], 0.5)
    return (x @ w.t()).tanh()


def leaves_its_input(x):
    return x.tanh().square() + 1


def adds_at_rows(x):
    y = x.cos()
    y[1:].index_add_(0, torch.tensor([0, 0]), x[:2].abs())
    return y * 2


def stores_a_row(x):
    y = x.exp()
    y[0] = x[1]
    return y.sin()


def _x():
    return torch.randn(3, 4, generator=torch.Generator().manual_seed(0))


# By name: the program, its backend, and the operators at fault.
CASES = {
    "input not updated": ((updates_input, _x()), replacing("add_", on_a_copy), {"add_"}),
    "buffer not updated": ((Counter(), _x()), replacing("add_", on_a_copy), {"add_"}),
    "view is a copy": ((writes_through_view, _x()), replacing("view", on_a_copy), {"view"}),
    "copy is a view": ((keeps_a_copy, _x()), replacing("clone", lambda call, x: x), {"clone"}),
    "output shares no memory": ((returns_a_view, _x()), replacing("t", on_a_copy), {"t"}),
    "write before its reader": ((reads_then_writes, _x()), hoists_writes, {"sin", "mul_"}),
    "list half done": (
        (scales_a_list, (_x(), _x() + 1)),
        replacing("_foreach_mul_", lambda call, tensors, by: call(tensors[:1], by)),
        {"_foreach_mul_"},
    ),
    "input overwritten": ((leaves_its_input, _x()), replacing("tanh", lambda call, x: x.tanh_()), {"tanh"}),
    "stale second call": ((Counter(), _x()), remembers_sums, {"sum", "add_"}),
    "write to a slice lost": ((adds_at_rows, _x()), replacing("index_add_", on_a_copy), {"index_add_"}),
    "only in Dynamo's graph": ((stores_a_row, _x()), replacing("setitem", on_a_copy), {"setitem"}),
}
