"""Backends that take FX graphs: eager PyTorch, and any `torch.compile` backend."""

import copy
import os
import re
import traceback
from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, ClassVar, Self

from bringup.backends.abilities import Assigns, WorkTaken
from bringup.backends.base import NOTHING_COMPILED, Backend, Explanation, Runner
from bringup.backends.sent_function import UNPICKLING, SentFunction, unpickle_function
from bringup.errors import BackendError
from bringup.text import source_of, suggest
from bringup.user_code import files_behind, find_function, import_file, is_python, with_own_modules

Compiled = Callable[..., Any]


def compile_by_name(module: Any, inputs: list[Any], name: Any, options: Any) -> Compiled:
    import torch

    torch.compiler.reset()  # Past a few graphs Dynamo stops compiling, and would seem to agree.
    torch._dynamo.config.suppress_errors = False  # So would a backend that raises, and is replaced by eager.
    return torch.compile(module, backend=name, options=options, dynamic=False)


def require_dynamo() -> None:
    """Raise if `torch.compile` would not call the backend that it is given, which would then seem right."""
    for name in ("TORCHDYNAMO_DISABLE", "TORCH_COMPILE_DISABLE", "TORCH_COMPILE_OVERRIDE_BACKENDS"):
        if os.environ.get(name, "0") not in ("", "0"):
            raise BackendError(f"{name} is set, so torch.compile would not use the backend. Unset it.")


def as_graph_module(module: Any) -> Any:
    """Trace a reproducer's class, and give its calls the names that they had in the model."""
    import operator

    import torch

    if isinstance(module, torch.fx.GraphModule):
        return module

    class Proxy(torch.fx.Proxy):  # FX's own cannot trace `x[i] = y`, and takes `x += y` for `x = x + y`.
        pass

    def traced(function: Any) -> Any:
        return lambda *args: args[0].tracer.create_proxy("call_function", function, args, {})

    for name in "setitem iadd isub imul itruediv ifloordiv imod ipow iand ior ixor".split():
        setattr(Proxy, f"__{name}__", traced(getattr(operator, name)))
    tracer: Any = torch.fx.Tracer()
    tracer.proxy = lambda node: Proxy(node, tracer)
    names = module.calls
    module = torch.fx.GraphModule(module, tracer.trace(module))
    calls = [node for node in module.graph.nodes if node.op.startswith("call")]
    for node, (name, scopes) in zip(calls, names, strict=False):
        node.name, node.meta["nn_module_stack"] = name, {scope: (scope, "") for scope in scopes}
    module.recompile()
    return module


def call_backend(module: Any, inputs: list[Any], backend: Any) -> Compiled:
    import contextlib

    import torch
    from torch.fx.passes.fake_tensor_prop import FakeTensorProp

    module = as_graph_module(module)
    with contextlib.suppress(Exception):  # Backends expect each node to know its shape.
        mode = torch._subclasses.FakeTensorMode(allow_non_fake_inputs=True)
        FakeTensorProp(module, mode).propagate(*inputs)
        for node in module.graph.nodes:
            node.meta["example_value"] = node.meta.get("val")
    return backend(module, [tensor.clone() for tensor in inputs])  # type: ignore[no-any-return]


def with_eager_calls(module: Any, inputs: list[Any], names: Any, compile_part: Any) -> Compiled:
    """Leave the calls of these names to eager PyTorch, and compile each stretch between them."""
    import operator

    import torch
    from torch.fx.passes.split_module import split_module

    module = as_graph_module(module)
    stretches = {}
    number = 0
    for node in (node for node in module.graph.nodes if node.op.startswith("call")):
        call = node.args[0] if node.target is operator.getitem else node
        number += (call.name in names) != number % 2  # The odd stretches are eager.
        stretches[node] = number
        for weight in (source for source in node.all_input_nodes if source.op == "get_attr"):
            stretches.setdefault(weight, number)
    parts = split_module(module, module, lambda node: stretches.get(node, 0), keep_original_order=True)

    class Compiling(torch.fx.Interpreter):
        def call_module(self, target: Any, args: Any, kwargs: Any) -> Any:
            part = self.fetch_attr(target)
            results = part(*args)
            if int(target.rpartition("_")[2]) % 2 == 0 and results is not None:
                is_single = not isinstance(results, tuple)
                output = part.graph.output_node()
                output.args = (output.args,) if is_single else output.args  # Backends expect a tuple.
                part.recompile()
                compiled = compile_part(part, list(args))
                delattr(parts, target)
                setattr(parts, target, (lambda *given: compiled(*given)[0]) if is_single else compiled)
            return results

    Compiling(parts).run(*(tensor.clone() for tensor in inputs))
    return parts


def call_backend_in_file(module: Any, inputs: list[Any], file: str, name: str) -> Compiled:
    return call_backend(module, inputs, getattr(import_file(file), name))


def call_pickled_backend(module: Any, inputs: list[Any], **arguments: Any) -> Compiled:
    return call_backend(module, inputs, unpickle_function(**arguments))


def _watched(compiled: Compiled) -> Compiled:
    """Dynamo runs in eager mode what it cannot trace. If that is everything, the backend was not tried."""
    from torch._dynamo.utils import counters

    before = counters["stats"]["unique_graphs"]

    def call(*args: Any, **kwargs: Any) -> Any:
        results = compiled(*args, **kwargs)
        if counters["stats"]["unique_graphs"] == before:
            raise _NothingCompiledError
        return results

    return call


class _NothingCompiledError(Exception):
    pass


def runner_of(
    path: Path, compile_graph: Callable[[Any, list[Any]], Any], compile_program: Callable[[Any], Any]
) -> Runner:
    import onnx_ir as ir
    import torch

    from bringup.formats.pytorch import EFFECTS
    from bringup.formats.pytorch.decode import tensors_for, to_graph_module
    from bringup.formats.pytorch.effects import call_twice
    from bringup.formats.pytorch.tensors import to_numpy
    from bringup.formats.pytorch.untouched import is_untouched, run_untouched

    model = ir.load(path)
    if is_untouched(model):
        return torch.no_grad()(partial(run_untouched, model, compile_program))
    module = to_graph_module(model)
    compiled = list[Compiled]()
    shows_effects = any(node.op_type == EFFECTS for node in model.graph)

    def run(feeds: Mapping[str, Any]) -> list[Any]:
        inputs = tensors_for(model, feeds)
        with torch.no_grad():
            if not compiled:
                compiled.append(compile_graph(module, inputs))
            results = call_twice(compiled[0], inputs) if shows_effects else compiled[0](*inputs)
        results = results if isinstance(results, tuple | list) else [results]
        return [to_numpy(torch.as_tensor(result)) for result in results]

    return run


class TorchBackend(Backend):
    """It compiles when it first sees inputs, as PyTorch's compilers do."""

    takes = "fx"  # Its models hold pickles. Jobs give it only those that they made from the user's program.
    packages: ClassVar[tuple[str, ...]] = ("torch",)
    modules: ClassVar[tuple[str, ...]] = ("torch",)
    fallback: tuple[str, ...] = ()  # The calls that it must not take.

    @abstractmethod
    def recipe(self) -> tuple[list[Callable[..., Any]], dict[str, Any]]:
        """Return functions, of which the last compiles `(module, inputs)`, and its other arguments."""

    def preload(self) -> None:
        os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")  # Spinning threads would starve other workers.
        import bringup.formats.pytorch.decode
        import bringup.formats.pytorch.untouched  # noqa: F401

    def compile(self, path: Path) -> Runner:
        return runner_of(path, self._compile_graph, self._compile_program)

    def _compile_graph(self, module: Any, inputs: list[Any]) -> Any:
        functions, arguments = self.recipe()
        compile_part = partial(functions[-1], **arguments)
        if self._eager_calls:
            return with_eager_calls(module, inputs, self._eager_calls, compile_part)
        return compile_part(module, inputs)

    @property
    def _eager_calls(self) -> tuple[str, ...]:
        """A backend that has a host of its own to fall back on has none."""
        return self.fallback

    def falling_back(self, nodes: Sequence[str]) -> Backend:
        made = copy.copy(self)
        made.fallback = tuple(nodes)
        return made

    @property
    def falls_back_on(self) -> str:
        return "eager PyTorch" if self.fallback else super().falls_back_on

    def work_taken(self, path: Path, feeds: Mapping[str, Any]) -> WorkTaken:
        import onnx_ir as ir

        from bringup.backends.work_taken import work_assigned, work_in

        model = ir.load(path)
        given = work_in(model, (node for node in model.graph if node.name not in self._eager_calls))
        if not self.can(Assigns):
            return given
        taken = work_assigned(model, self.ability(Assigns).assign(path))
        return WorkTaken(given.nodes and taken.nodes, given.multiply_adds and taken.multiply_adds)

    def with_options(self, options: Mapping[str, str]) -> Self:
        made = super().with_options(options)
        made.fallback = self.fallback
        return made

    @property
    def identity(self) -> str:
        return f"{super().identity} {self.fallback}"

    def _compile_program(self, module: Any) -> Any:
        """Compile the user's own module, for a backend that `takes_programs`."""
        return _watched(self._compile_graph(module, []))

    def script(self) -> str:
        return self._script_of(*self.recipe())

    def _script_of(self, functions: list[Callable[..., Any]], arguments: dict[str, Any]) -> str:
        settings = "".join(f", {key}={value!r}" for key, value in arguments.items())
        call = f"{functions[-1].__name__}(module, inputs{settings})"
        if self._eager_calls:
            functions = list(dict.fromkeys([*functions, as_graph_module, with_eager_calls]))
            call = f"with_eager_calls(module, inputs, {self._eager_calls!r}, lambda module, inputs: {call})"
        return "\n\n\n".join(
            [*map(source_of, functions), f"def compile_model(module, inputs):\n    return {call}"]
        )

    def explain(self, error: BaseException) -> Explanation:
        if isinstance(error, _NothingCompiledError):
            return Explanation("torch.compile compiled nothing", "unsupported", NOTHING_COMPILED)
        frames = traceback.extract_tb(error.__traceback__)
        inner = getattr(error, "inner_exception", None)
        compiling = inner is not None or any(frame.name == self._compile_graph.__name__ for frame in frames)
        error = inner or error
        first = str(error).strip().split("\n\n")[0]
        found = re.search(r"\berror: (.*)", str(error))
        headline = f"{type(error).__name__}: {found[1] if found else first}"
        kind = super().explain(Exception(headline)).kind or ("compile-error" if compiling else None)
        operator = re.search(r"\baten\.\w+", headline)
        return Explanation(headline, kind, operator[0] if operator else "")


def keep_eager(module: Any, inputs: list[Any]) -> Any:
    return module


class Eager(TorchBackend):
    name = "eager"
    takes_programs = draws_anew = is_stock = True

    def recipe(self) -> tuple[list[Callable[..., Any]], dict[str, Any]]:
        return [keep_eager], {}

    def compile(self, path: Path) -> Runner:
        import onnx_ir as ir

        from bringup.formats.pytorch import NOISE
        from bringup.formats.pytorch.eager import EagerMode

        noise = ir.load(path).metadata_props.get(NOISE)
        mode = EagerMode(None if noise is None else float(noise))

        def compile_model(module: Any) -> Compiled:
            def call(*args: Any, **kwargs: Any) -> Any:
                with mode:
                    return module(*args, **kwargs)

            return call

        return runner_of(path, lambda module, _: compile_model(module), compile_model)


class Fx(TorchBackend):
    """Any `torch.compile` backend: a registered name, `FILE.py:FUNCTION`, or a function."""

    takes_programs = True

    def __init__(self, spec: str | Callable[..., Any]) -> None:
        self._file = self._sent = None
        if callable(spec):
            self._name = str(getattr(spec, "__name__", "function"))
            self._sent = SentFunction(spec, self._name)
        else:
            file, _, self._name = spec.rpartition(":")
            if not self._name or is_python(self._name) or (file and not Path(file).is_file()):
                raise BackendError("Write it as fx:NAME, or as fx:FILE.py:FUNCTION with a file that exists.")
            self._file = Path(file).absolute() if file else None
        self.name = f"fx:{self._file.name}:{self._name}" if self._file else f"fx:{self._name}"
        super().__init__()

    def preload(self) -> None:
        super().preload()
        import torch._dynamo
        import torch.fx.passes.fake_tensor_prop  # noqa: F401

    def prepare(self) -> None:
        import torch

        require_dynamo()
        if self._file or self._sent:
            self.function()
        elif self._name not in (known := torch.compiler.list_backends(exclude_tags=())):
            raise BackendError(f"torch.compile has no backend {self._name!r}.{suggest(self._name, known)}")

    def recipe(self) -> tuple[list[Callable[..., Any]], dict[str, Any]]:
        if self._file or self._sent:
            return [call_backend], {"backend": self.function()}
        return [compile_by_name], {"name": self._name, "options": None}

    def script(self) -> str:
        calling: list[Callable[..., Any]] = [as_graph_module, call_backend]
        if self._sent:
            return self._script_of([*UNPICKLING, *calling, call_pickled_backend], self._sent.arguments)
        if self._file:
            arguments = {"file": str(self._file), "name": self._name}
            return self._script_of([import_file, *calling, call_backend_in_file], arguments)
        return super().script()

    def compile(self, path: Path) -> Runner:
        return with_own_modules(self._file, super().compile(path))

    def sources(self) -> list[Path]:
        own = self._sent.sources() if self._sent else files_behind(self._file) if self._file else []
        return [*super().sources(), *own]

    @property
    def identity(self) -> str:
        digest = self._sent.digest if self._sent else ""
        return f"fx:{self._file or ''}:{self._name} {digest} {self.fallback}"

    def function(self) -> Any:
        """Return the backend as `torch.compile` would call it."""
        import torch

        if self._sent:
            return self._sent.load()
        return (
            find_function(self._file, self._name) if self._file else torch._dynamo.lookup_backend(self._name)
        )

    def _compile_program(self, module: Any) -> Any:
        return _watched(compile_by_name(module, [], self.function(), None))
