"""Any form of PyTorch model, as one module with its example inputs; and exporting that."""

import inspect
import logging
import os
import re
import sys
import traceback
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from dataclasses import dataclass, replace
from io import StringIO
from pathlib import Path
from typing import Any

import torch
from torch.utils import _pytree as pytree

from bringup.errors import ModelError
from bringup.text import printable, shorten
from bringup.user_code import find_function, is_python

_FORM = "(module, example_inputs), with the inputs a tuple, a dict by keyword, or one tensor"
_CACHE = "This kind of cache cannot be exported. Pass use_cache=False, or set model.config.use_cache = False."


@dataclass(frozen=True)
class TorchProgram:
    module: torch.nn.Module
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    label: str
    file: Path | None = None
    exported: torch.export.ExportedProgram | None = None

    def parameter_names(self) -> list[str]:
        try:
            parameters = list(inspect.signature(self.module.forward).parameters.values())
        except ValueError:
            parameters = []
        return [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]

    def inputs(self) -> dict[str, Any]:
        """Return each leaf of the inputs, in the order that an export takes them, under a name."""
        names = self.parameter_names()
        names += [f"input_{index}" for index in range(len(names), len(self.args))]
        return named_leaves({**dict(zip(names, self.args, strict=False)), **self.kwargs}, "input")

    @property
    def python_file(self) -> str | None:
        """The file that the user named, if the model was given as FILE.py:FUNCTION."""
        return str(self.file) if self.file and is_python(self.file) else None

    @property
    def code_file(self) -> str | None:
        """The Python file that defines the model, and any custom operators that it calls."""
        return self.python_file or getattr(inspect.getmodule(type(self.module)), "__file__", None)

    def run(self) -> tuple[dict[str, torch.Tensor], list[str]]:
        """Run eagerly on copies. Return the outputs, and the names of the inputs and buffers that changed."""
        args, kwargs = pytree.tree_map_only(torch.Tensor, torch.clone, (self.args, self.kwargs))
        copied = replace(self, args=args, kwargs=kwargs)
        with explained(self.label, "fails in eager PyTorch on its example inputs"), undisturbed(self.module):
            before = {name: tensor.clone() for name, tensor in copied.tensors().items()}
            outputs = tensors_in(named_leaves(self.module(*args, **kwargs), "output"))
            after = copied.tensors()
            written = [name for name in before if name in after and not _same(before[name], after[name])]
            return {name: tensor.clone() for name, tensor in outputs.items()}, written

    def tensors(self) -> dict[str, torch.Tensor]:
        """Return what a call may write to: the inputs, and the module's state under `self.PATH`."""
        return tensors_in(self.inputs()) | {f"self.{path}": t for path, t in _state_of(self.module).items()}

    def export(self) -> torch.export.ExportedProgram:
        if self.exported is not None:
            return self.exported
        args, kwargs = pytree.tree_map_only(torch.Tensor, torch.clone, (self.args, self.kwargs))
        with explained(self.label, "cannot be exported"), undisturbed(self.module):
            return torch.export.export(self.module, args, kwargs)


class _Function(torch.nn.Module):
    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__()
        self.forward = function


def open_program(source: Any) -> TorchProgram:
    if not isinstance(source, str | os.PathLike):
        return _from_objects(source, "", None)
    label = os.fspath(source)
    if label.lower().endswith(".pt2"):
        if not os.path.isfile(label):
            raise ModelError(f"{label}: there is no such file. Check the path.")
        with explained(label, "is not a program that this version of torch can load; export it again"):
            return _from_objects(torch.export.load(label), label, Path(label))
    name, _, function = label.rpartition(":") if not is_python(label) else (label, "", "")
    if not os.path.isfile(name):
        raise ModelError(f"{name}: there is no such file. Check the path.")
    if not function:
        raise ModelError(f"Name the function that returns {_FORM}, as in {name}:build.")
    with redirect_stdout(sys.stderr):  # Standard output may be JSON.
        build = find_function(Path(name).absolute(), function, ModelError)
        with explained(label, "raised an error"):
            built = build()
    return _from_objects(built, label, Path(name).absolute())


def _from_objects(source: Any, label: str, file: Path | None) -> TorchProgram:
    model, *given = source if isinstance(source, tuple | list) and source else (source,)
    exported = model if isinstance(model, torch.export.ExportedProgram) else None
    label = label or getattr(model, "__name__", type(model).__name__)
    if exported is not None:
        model = exported.module()
        given = given or list(exported.example_inputs or ())
    if not callable(model) or not 1 <= len(given) <= 2:
        raise ModelError(f"{label}: a PyTorch model needs its example inputs. Give {_FORM}.")
    if len(given) == 1 and _is_args_and_kwargs(given[0]):
        given = list(given[0])
    args, kwargs = (given[0], given[1]) if len(given) == 2 else (given[0], {})
    if isinstance(args, Mapping) and not kwargs:
        args, kwargs = (), args
    if not isinstance(kwargs, Mapping):
        raise ModelError(f"{label}: the inputs must be one item. Give {_FORM}.")
    inner: Any = getattr(model, "_orig_mod", model)  # The module inside what torch.compile returned.
    module = inner if isinstance(inner, torch.nn.Module) else _Function(inner)
    positional = tuple(args) if isinstance(args, tuple | list) else (args,)
    program = TorchProgram(module, positional, dict(kwargs), label, file, exported)
    tensors = [*module.parameters(), *module.buffers(), *program.inputs().values()]
    if any(isinstance(tensor, torch.Tensor) and tensor.device.type != "cpu" for tensor in tensors):
        raise ModelError(f"{label}: the model and its inputs must be on the CPU. Move them with .cpu().")
    return program


def _is_args_and_kwargs(item: Any) -> bool:
    pair = isinstance(item, tuple) and len(item) == 2
    return pair and isinstance(item[0], tuple) and isinstance(item[1], dict)


def named_leaves(tree: Any, stem: str) -> dict[str, Any]:
    """Name each leaf by its keys and places: `logits`, `hidden_1`, `output_0`."""
    found: dict[str, Any] = {}
    for path, leaf in pytree.tree_flatten_with_path(tree)[0]:
        steps = [
            str(getattr(step, "key", getattr(step, "name", getattr(step, "idx", step)))) for step in path
        ]
        name = "_".join(steps if steps and not steps[0].isdecimal() else [stem, *steps])
        while name in found:
            name += "_"
        found[name] = leaf
    return found


def tensors_in(leaves: Mapping[str, Any]) -> dict[str, torch.Tensor]:
    return {name: leaf for name, leaf in leaves.items() if isinstance(leaf, torch.Tensor)}


def _state_of(module: torch.nn.Module) -> dict[str, torch.Tensor]:
    """Return the buffers, and the tensors that are plain attributes, as caches often are."""
    return {
        f"{path}.{name}".lstrip("."): tensor
        for path, inner in module.named_modules()
        for name, tensor in tensors_in({**inner._buffers, **vars(inner)}).items()
    }


def _same(a: torch.Tensor, b: torch.Tensor) -> bool:
    return a.shape == b.shape and bool(((a == b) | ((a != a) & (b != b))).all())


@contextmanager
def undisturbed(module: torch.nn.Module) -> Iterator[None]:
    """Run without gradients, and then put back the module's state and the random state."""
    saved = [(tensor, tensor.detach().clone()) for tensor in _state_of(module).values()]
    places = [
        (place, tensors_in(place)) for inner in module.modules() for place in (inner._buffers, vars(inner))
    ]
    try:
        with torch.no_grad(), torch.random.fork_rng(devices=[]):
            yield
    finally:
        for place, tensors in places:
            place.update(tensors)
        for tensor, before in saved:
            if not _same(tensor, before):
                tensor.detach().copy_(before)


@contextmanager
def explained(label: str, what: str) -> Iterator[None]:
    """Turn torch's pages of errors and logs into its reason and the user's line."""
    level = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with (
            warnings.catch_warnings(action="ignore"),
            redirect_stdout(StringIO()),
            redirect_stderr(StringIO()),
        ):
            yield
    except ModelError:
        raise
    except (Exception, SystemExit) as error:
        raise ModelError(f"{label} {what}: {_reason(error)}") from error
    finally:
        logging.disable(level)


def _reason(error: BaseException) -> str:
    while error.__cause__:
        error = error.__cause__
    text = str(error).strip()
    lines = [
        f"{type(error).__name__}: {shorten(printable(' '.join(text.split(chr(10) * 2)[0].split())), 300)}"
    ]
    ours = tuple(f"{Path(package).parent}{os.sep}" for package in (torch.__file__, Path(__file__).parents[1]))
    frames = [
        frame
        for frame in traceback.extract_tb(error.__traceback__)
        if not frame.filename.startswith((*ours, "<", os.path.dirname(os.__file__) + "/contextlib"))
    ]
    if frames:
        lines.append(f"  at {frames[-1].filename}:{frames[-1].lineno}: {shorten(frames[-1].line or '', 120)}")
    if re.search(r"\wCache\b|past_key_values", text):
        lines.append(_CACHE)
    elif re.search("data-dependent|data dependent", text, re.I):
        lines.append("Control flow that depends on a tensor's values needs torch.cond or torch.where.")
    return "\n".join(lines)
