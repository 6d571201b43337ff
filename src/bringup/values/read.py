"""Reading input samples from the files that people have: .npz, .npy, ONNX test data and JSON."""

import base64
import io
import json
import re
import zipfile
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from bringup.errors import InputError
from bringup.graph.load import decode
from bringup.graph.sniff import impostor
from bringup.text import printable, quote, shorten
from bringup.values.arrays import Array, Value
from bringup.values.npz import read_npy, read_npz

_FORMS = "Give an .npz or .npy file, an ONNX test-data folder, or Polygraphy's input JSON."


@dataclass(frozen=True)
class RawInputs:
    """Values as a file holds them: under names, or under their position where they have none."""

    label: str
    values: Mapping[Any, Value]


def read_samples(path: Path) -> list[RawInputs]:
    try:
        samples = _read_folder(path) if path.is_dir() else _read_file(path)
    except InputError as error:
        raise InputError(f"{path}: {error}") from error
    except OSError as error:
        raise InputError(f"{path}: cannot be read: {error.strerror or error}. Check the path.") from error
    except Exception as error:  # A damaged file can break zip, numpy and protobuf in any way.
        raise InputError(
            f"{path}: cannot be read ({shorten(printable(str(error)), 160)}). {_FORMS}"
        ) from error
    if not samples:
        raise InputError(f"{path}: it holds no samples. {_FORMS}")
    return samples


def _read_file(path: Path) -> list[RawInputs]:
    with path.open("rb") as file:
        head = file.read(64)
        file.seek(0)
        if head.startswith(b"\x93NUMPY"):
            return [RawInputs(path.name, {0: read_npy(file, path.stat().st_size, path.name)})]
    if head.startswith(b"PK"):
        return [RawInputs(path.name, read_npz(path))]
    if path.suffix == ".pb":
        return [RawInputs(path.name, _read_protos([path]))]
    if head.startswith(b"\x80"):
        raise InputError(f"this is a Python pickle, which is never loaded. {_FORMS}")
    if cause := impostor(head):
        raise InputError(cause)
    if path.suffix.lower() == ".json" or decode(head).lstrip().startswith(("{", "[")):
        return _read_json(path)
    raise InputError(f"this is not a file of tensors. {_FORMS}")


def _numbered(paths: Iterable[Path]) -> list[Path]:
    return sorted(paths, key=lambda path: [int(number) for number in re.findall(r"\d+", path.name)])


def _read_folder(path: Path) -> list[RawInputs]:
    if tensors := _numbered(path.glob("input_*.pb")):
        return [RawInputs(path.name, _read_protos(tensors))]
    if folders := _numbered(path.glob("test_data_set_*")):
        return [sample for folder in folders for sample in _read_folder(folder)]
    raise InputError(f"this folder holds no input_N.pb files and no test_data_set_N folders. {_FORMS}")


def _read_protos(paths: list[Path]) -> dict[str | int, Value]:
    tensors = [onnx.TensorProto.FromString(path.read_bytes()) for path in paths]
    if any(tensor.data_location == onnx.TensorProto.EXTERNAL for tensor in tensors):
        raise InputError("a tensor points to external data, which is not read for inputs. Save it as .npz.")
    named = len({tensor.name for tensor in tensors} - {""}) == len(tensors)
    # A file's number is its input's place, even where an earlier file is missing.
    numbers = [re.fullmatch(r"input_(\d+)", path.stem) for path in paths]
    places = [int(number[1]) if number else index for index, number in enumerate(numbers)]
    return {
        tensor.name if named else place: onnx.numpy_helper.to_array(tensor)
        for place, tensor in zip(places, tensors, strict=True)
    }


def _read_json(path: Path) -> list[RawInputs]:
    text = decode(path.read_bytes())
    try:
        content = json.loads(text, object_pairs_hook=_without_repeats)
    except json.JSONDecodeError as error:
        if error.msg != "Extra data":
            raise InputError(f"it is not valid JSON: {error}. Correct it there.") from error
        lines = filter(str.strip, text.split("\n"))  # JSON Lines: a sample on each.
        content = [json.loads(line, object_pairs_hook=_without_repeats) for line in lines]
        if not all(isinstance(entry, dict) for entry in content):
            raise InputError("each line must map input names to tensors.") from error
    if isinstance(content, list) and content and not any(isinstance(entry, dict) for entry in content):
        return [RawInputs(path.name, {0: _json_tensor(path.name, content)})]
    entries = content if isinstance(content, list) else [content]
    if not all(isinstance(entry, dict) for entry in entries):
        raise InputError("the JSON must map input names to tensors, or be a list of such maps.")
    return [
        RawInputs(
            path.name if len(entries) == 1 else f"{path.name}[{index}]",
            {name: _json_tensor(name, value) for name, value in entry.items()},
        )
        for index, entry in enumerate(entries)
    ]


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if repeated := [key for key, times in Counter(key for key, _ in pairs).items() if times > 1]:
        raise InputError(f"it gives {quote(repeated[0])} twice. Remove one.")
    return dict(pairs)


def _json_tensor(name: str, value: Any) -> Array:
    if not isinstance(value, dict):
        try:
            array = np.array(value)
        except ValueError:
            raise InputError(f"the rows of {quote(name)} differ in length. Pad them to one length.") from None
        # numpy would turn the numbers among strings into strings.
        return np.array(value, object) if array.dtype.kind == "U" else array
    if not isinstance(value.get("array"), str):
        raise InputError(f"{quote(name)} is not a numpy array as Polygraphy saves one. Save numpy arrays.")
    # Polygraphy stores an .npy file in base64; its older releases an .npz, or Latin-1.
    text = value["array"]
    data = text.encode("latin-1") if text.startswith(("\x93NUMPY", "PK\x03")) else base64.b64decode(text)
    if data.startswith(b"PK"):
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            member = archive.infolist()[0]
            return read_npy(archive.open(member), member.file_size, name)
    return read_npy(io.BytesIO(data), len(data), name)
