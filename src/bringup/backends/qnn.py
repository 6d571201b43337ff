"""Qualcomm's HTP compiler, through ONNX Runtime's plug-in provider. With no NPU, the host emulates one."""

import json
import re
import tempfile
from pathlib import Path
from typing import Any

from bringup.backends.abilities import Assignment
from bringup.backends.ort import OnnxRuntime
from bringup.backends.ort_providers import assignment_of
from bringup.errors import BackendError

# The Snapdragon 8 Gen 3. With no SoC, or one too old for float16, the emulator computes in float32.
_RECENT_SOC = "57"
_SOCS = {"sm8550": "43", "sm8650": "57", "sm8750": "69", "sm8850": "87", "none": ""}


class Qnn(OnnxRuntime):
    name = "qnn"
    packages = ("onnxruntime-qnn", "onnxruntime")
    modules = ("onnxruntime_qnn", "onnxruntime")
    known_options = ("soc", "fallback", "level", "disable", "threads")

    @property
    def _all_options(self) -> dict[str, str]:
        options = {"provider": "qnn", "backend_type": "htp", **self.options}
        # By default it leaves the quantisers at a model's ends on the CPU, which would count as a fallback.
        options.setdefault("offload_graph_io_quantization", "0")
        if "backend_path" in options:  # The provider refuses the two together.
            del options["backend_type"]
        soc = options.pop("soc", _RECENT_SOC).lower()
        if soc not in _SOCS and not soc.isdecimal():
            raise BackendError(f"qnn: soc must be Qualcomm's number for one, or one of {', '.join(_SOCS)}.")
        return ({"soc_model": number} if (number := _SOCS.get(soc, soc)) else {}) | options

    def assign(self, path: Path) -> Assignment:
        with tempfile.TemporaryDirectory() as folder:
            traced = self.with_options({"enable_framework_op_trace": "1", "framework_op_trace_dir": folder})
            partitions = traced._partitions(path)
            traces: list[Any] = [json.loads(file.read_bytes()) for file in Path(folder).glob("*.json")]
        declined = (node for trace in traces for node in trace.get("unsupported_nodes", ()))
        # Each reason ends by naming its node, which would make it differ from every other.
        reasons = {
            one["node_name"]: re.sub(r"\w+ node `.*", "", one["reason"], flags=re.S) for one in declined
        }
        return assignment_of(partitions, path, reasons)

    @property
    def is_stock(self) -> bool:
        return self.options.keys() <= set(self.known_options)
