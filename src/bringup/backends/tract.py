"""tract, Sonos's inference engine for small devices."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from bringup.backends.base import Backend, Explanation, Runner
from bringup.backends.scripts import script_of


# Reproducers hold a copy of this function, so it follows the rule in scripts.py.
def compile_tract(path: Path) -> Runner:
    import numpy as np
    import tract

    model = tract.onnx().load(str(path))
    names = [model.input_name(index) for index in range(model.input_count())]
    runnable = model.into_model().into_runnable()

    def to_tract(array: Any) -> Any:
        # It would read any other type as one of these that has the same kind and size.
        if not isinstance(array, np.ndarray) or array.dtype.kind not in "biuf" or array.dtype.isbuiltin == 2:
            raise NotImplementedError("Only inputs of numpy's own numeric types are supported")
        return array

    def to_numpy(tensor: Any) -> Any:
        try:
            return np.array(tensor.to_numpy())
        except tract.TractError as error:
            # What may be a size, such as the result of Shape or of a Cast to int64, has a type of its own.
            # Only this error tells that type.
            if "TDim" not in str(error):
                raise
            return np.array(tensor.convert_to(tract.DatumType.I64).to_numpy())

    def run(feeds: Mapping[str, Any]) -> list[Any]:
        return [to_numpy(y) for y in runnable.run([to_tract(feeds[name]) for name in names])]

    return run


class Tract(Backend):
    name = "tract"
    packages = modules = ("tract",)
    is_stock = True

    def preload(self) -> None:
        import tract  # noqa: F401

    def compile(self, path: Path) -> Runner:
        return compile_tract(path)

    def script(self) -> str:
        return script_of(compile_tract)

    def explain(self, error: BaseException) -> Explanation:
        text = str(error).partition("Stack backtrace")[0]
        node = re.search(r'#\d+ "(.*?)"', text)
        headline = " ".join(re.sub(r"Caused by:|^\s*\d+: ", "", text, flags=re.M).split())
        return Explanation(headline, super().explain(error).kind, culprit=node[1] if node else "")
