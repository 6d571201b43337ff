"""OpenCV's DNN module."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from bringup.backends.base import Backend, Explanation, Runner
from bringup.backends.scripts import script_of


# Reproducers hold a copy of this function, so it follows the rule in scripts.py.
def compile_opencv(path: Path) -> Runner:
    import cv2
    import numpy as np
    import onnx

    outputs = list(onnx.load(path, load_external_data=False).graph.output)
    net = cv2.dnn.readNetFromONNX(str(path))

    def run(feeds: Mapping[str, Any]) -> list[Any]:
        for name, array in feeds.items():
            if not isinstance(array, np.ndarray) or array.dtype.kind not in "biuf":
                raise NotImplementedError("Only inputs of numpy's own numeric types are supported")
            # Unless it is told, it takes the last of three axes for the channels of an image.
            net.setInput(cv2.Mat(np.array(array, order="C"), wrap_channels=False), name)
        return [np.array(result) for result in net.forward([output.name for output in outputs])]

    return run


class OpenCv(Backend):
    name = "opencv"
    packages = modules = ("cv2",)
    is_stock = True

    def preload(self) -> None:
        import cv2  # noqa: F401
        import onnx  # noqa: F401

    def compile(self, path: Path) -> Runner:
        return compile_opencv(path)

    def script(self) -> str:
        return script_of(compile_opencv)

    def explain(self, error: BaseException) -> Explanation:
        # Each layer that the error passed through adds its version, file and line.
        places = list(re.finditer(r"OpenCV\(.*?\) \S*?(\w+\.[ch]pp):\d+: error: ", text := str(error)))
        if not places:
            return super().explain(error)
        headline = " ".join(text[places[-1].end() :].replace("\n>", " ").split())
        return Explanation(headline, super().explain(error).kind, places[-1][1])
