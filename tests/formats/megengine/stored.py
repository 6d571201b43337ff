"""The stored dumps. `scripts/test-megengine --store` writes them, by running this."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np

from bringup.formats.megengine import script
from bringup.formats.megengine.environment import VARIABLE
from bringup.user_code import find_python

DUMPS = Path(__file__).with_name("dumps")
CONVERTED = "arithmetic cnn-plain cnn-fused-z elementwise-as-traced shapes-plain layers-fused float16".split()
CONVERTED += ["powers"]
REFUSED = "refused-operators refused-nchw88 refused-int8".split()


def edited(name, target, edit):
    """Write a stored dump to `target`, after `edit` has changed its graph or its arrays."""
    arrays = dict(np.load(DUMPS / f"{name}.npz"))
    graph = json.loads(arrays["graph"].tobytes())
    edit(graph, arrays)
    np.savez(target, **arrays | {"graph": np.frombuffer(json.dumps(graph).encode(), "uint8")})
    return target


def store(networks):
    DUMPS.mkdir(exist_ok=True)
    for name in CONVERTED + REFUSED:
        target = DUMPS / f"{name}.npz"
        inner = ["inner"] if name == "arithmetic" else []
        command = [find_python(os.environ[VARIABLE]), script.__file__, networks / f"{name}.mge", target]
        subprocess.run([*command, *inner], check=True, capture_output=True)
        np.savez_compressed(target, **dict(np.load(target)))


if __name__ == "__main__":
    store(Path(sys.argv[1]))
