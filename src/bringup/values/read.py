"""Reading samples from one file: .npz, .npy, safetensors, an ONNX tensor, JSON or raw elements."""

import base64
import io
import itertools
import json
import re
import zipfile
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
import onnx

from bringup.errors import InputError
from bringup.graph.load import decode
from bringup.graph.sniff import impostor
from bringup.text import printable, quote, shorten
from bringup.values.arrays import Array, Value
from bringup.values.npz import Unreadable, npz_entries, read_npy, readable
from bringup.values.raw import RAW_SUFFIXES, RawFile

JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
SAMPLE_SUFFIXES = (".npz", ".npy", ".safetensors", *JSON_SUFFIXES, ".pb")
CONVERT = (
    "write a function that preprocesses the data and yields a dict of arrays for each sample, and give it "
    "as FILE.py:FUNCTION; or save each sample with numpy.savez."
)
_FORMS = (
    "Give an .npz, .npy, .safetensors, JSON or .raw file, a folder or a list of them, or FILE.py:FUNCTION."
)
# What these become depends on the model's own preprocessing, which its file does not record.
_FOREIGN = {
    "an image": ".jpg .jpeg .png .bmp .gif .webp .tif .tiff .ppm .pgm .heic",
    "audio": ".wav .mp3 .flac .ogg .m4a .opus",
    "a video": ".mp4 .avi .mov .mkv .webm",
    "a table": ".csv .tsv .xlsx .parquet .arrow .feather",
    "an HDF5 or MATLAB file": ".h5 .hdf5 .mat",
    "a TFRecord file": ".tfrecord .tfrecords",
    "a pickle, which is never loaded": ".pt .pth .ckpt .pkl .pickle",
}
# Any short mark could as well be the first elements of a raw file.
_NOT_RAW = (b"\x93NUMPY", b"version https://git-lfs", b"<!DOCTYPE html", b"\x80\x02\x8a\nl\xfc")
# The library's own numpy loader lacks the types that come from ml_dtypes.
_SAFETENSORS_TYPES: dict[str, Any] = {
    "BOOL": np.bool_,
    "BF16": ml_dtypes.bfloat16,
    "F8_E4M3": ml_dtypes.float8_e4m3fn,
    "F8_E5M2": ml_dtypes.float8_e5m2,
    "C64": np.complex64,
    **{f"F{8 * size}": f"<f{size}" for size in (2, 4, 8)},
    **{f"{kind.upper()}{8 * size}": f"<{kind}{size}" for kind in "iu" for size in (1, 2, 4, 8)},
}


@dataclass(frozen=True)
class RawInputs:
    """Values as a file holds them: under names, or under their position where they have none."""

    label: str
    values: Mapping[Any, Value]
    notes: tuple[str, ...] = ()


@contextmanager
def explained(place: Path | str) -> Iterator[None]:
    """Turn whatever goes wrong in reading into an InputError that names the place."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{place}: {error}") from error
    except OSError as error:
        raise InputError(f"{place}: cannot be read: {error.strerror or error}. Check the path.") from error
    except Exception as error:  # A damaged file can break zip, numpy and protobuf in any way.
        raise InputError(
            f"{place}: cannot be read ({shorten(printable(str(error)), 160)}). {_FORMS}"
        ) from error


def read_samples(path: Path) -> list[RawInputs]:
    """Read a file for which there is no model yet, such as one of weights."""
    samples = list(read_file(path))
    if any(isinstance(value, RawFile) for value in samples[0].values.values()):
        raise InputError(f"{path}: a raw file has no names or shapes. Save the arrays with numpy.savez.")
    with explained(path):
        for value in samples[0].values.values():
            readable(value)
    return samples


def read_file(path: Path) -> Iterator[RawInputs]:
    """Yield a file's samples, of which there is at least one."""
    with explained(path):
        yield from _read_file(path, path.suffix.lower() in RAW_SUFFIXES)


def read_tensor(path: Path) -> Value:
    """Read a file that is known to hold one input, and so is raw unless it says otherwise."""
    with explained(path):
        first, *more = itertools.islice(_read_file(path, path.suffix.lower() not in SAMPLE_SUFFIXES), 2)
        if more or len(first.values) != 1:
            raise InputError("it stands for one input, so it must hold one array. Save it with numpy.save.")
        return next(iter(first.values.values()))


def foreign_kind(path: Path) -> str | None:
    """Say what a file is, if its name shows data that is not yet a tensor."""
    return next((kind for kind, names in _FOREIGN.items() if path.suffix.lower() in names.split()), None)


def _read_file(path: Path, may_be_raw: bool) -> Iterator[RawInputs]:
    with path.open("rb") as file:
        head = file.read(64)
    suffix = path.suffix.lower()
    is_zip = head.startswith(b"PK")
    if may_be_raw and head and not head.startswith(_NOT_RAW) and not (is_zip and zipfile.is_zipfile(path)):
        yield RawInputs(path.name, {0: RawFile(path)})
    elif head.startswith(b"\x93NUMPY"):
        with path.open("rb") as file:
            array = read_npy(file, path.stat().st_size, path.name, path)
        yield RawInputs(path.name, {0: array})
    elif kind := foreign_kind(path):
        raise InputError(f"this is {kind}, and not a file of tensors. To use it, {CONVERT}")
    elif head[5:9] == b"\0\0\0{":  # The length of its header comes first, and can look like any other mark.
        yield RawInputs(path.name, _read_safetensors(path))
    elif is_zip:
        yield RawInputs(path.name, npz_entries(path))
    elif suffix == ".pb":
        yield RawInputs(path.name, _read_proto(path))
    elif head.startswith(b"\x80"):
        raise InputError(f"this is a Python pickle, which is never loaded. To use it, {CONVERT}")
    elif cause := impostor(head):
        raise InputError(cause)
    elif suffix in JSON_SUFFIXES or decode(head).lstrip().startswith(("{", "[")):
        yield from _read_json(path, json.detect_encoding(head))
    elif suffix == ".py":
        raise InputError(f"name the function that yields the samples: {path.name}:FUNCTION.")
    else:
        raise InputError(f"this is not a file of tensors. {_FORMS} For other data, {CONVERT}")


def _read_safetensors(path: Path) -> dict[str, Array]:
    import safetensors

    arrays = {}
    for name, tensor in sorted(safetensors.deserialize(path.read_bytes())):  # type: ignore[no-untyped-call]
        if (dtype := _SAFETENSORS_TYPES.get(tensor["dtype"])) is None:
            raise InputError(f"{quote(name)} is {tensor['dtype']}, which is not read. Save it as float32.")
        arrays[name] = np.frombuffer(tensor["data"], dtype).reshape(tensor["shape"])
    return arrays


def _read_proto(path: Path) -> dict[str | int, Value]:
    """Alone, a file's number is that of its sample, not of an input."""
    return {key if isinstance(key, str) else 0: value for key, value in read_protos([path]).items()}


def read_protos(paths: list[Path]) -> dict[str | int, Value]:
    tensors = [onnx.TensorProto.FromString(path.read_bytes()) for path in paths]
    if any(tensor.data_location == onnx.TensorProto.EXTERNAL for tensor in tensors):
        raise InputError("a tensor points to external data, which is not read for inputs. Save it as .npz.")
    named = len({tensor.name for tensor in tensors} - {""}) == len(tensors)
    # A file's number is its input's place, even where an earlier file is missing.
    numbers = [re.fullmatch(r"input_(\d+)", path.stem.lower()) for path in paths]
    places = [int(number[1]) if number else index for index, number in enumerate(numbers)]
    return {
        tensor.name if named else place: onnx.numpy_helper.to_array(tensor)
        for place, tensor in zip(places, tensors, strict=True)
    }


def _read_json(path: Path, encoding: str) -> Iterator[RawInputs]:
    with path.open(encoding=encoding, errors="replace") as file:
        lines = ((number, line) for number, line in enumerate(file, 1) if line.strip())
        start = list(itertools.islice(lines, 2))
        # In one JSON value, a closing bracket is never followed by an opening one.
        if len(start) == 2 and start[0][1].rstrip()[-1] + start[1][1].lstrip()[0] in ("}{", "]["):
            kind = dict if start[0][1].rstrip()[-1] == "}" else list
            for index, (number, line) in enumerate(itertools.chain(start, lines)):
                if not isinstance(entry := _parse_json(line.rstrip(), number), kind):
                    form = "map input names to tensors" if kind is dict else "be a list"
                    raise InputError(f"line {number} must {form}, as each line must.")
                yield _json_sample(f"{path.name}[{index}]", entry)
            return
        file.seek(0)
        content = _parse_json(file.read(), 1)
    if isinstance(content, list) and content and not any(isinstance(entry, dict) for entry in content):
        yield _json_sample(path.name, content)
        return
    if not (entries := content if isinstance(content, list) else [content]):
        raise InputError(f"it holds no samples. {_FORMS}")
    if not all(isinstance(entry, dict) for entry in entries):
        raise InputError("the JSON must map input names to tensors, or be a list of such maps.")
    for index, entry in enumerate(entries):
        yield _json_sample(path.name if len(entries) == 1 else f"{path.name}[{index}]", entry)


def _parse_json(text: str, first_line: int) -> Any:
    try:
        return json.loads(text, object_pairs_hook=_without_repeats)
    except json.JSONDecodeError as error:
        place = f"line {first_line + error.lineno - 1} column {error.colno}"
        raise InputError(f"it is not valid JSON: {error.msg}: {place}. Correct it there.") from error


def _json_sample(label: str, entry: Any) -> RawInputs:
    if isinstance(entry, list):
        return RawInputs(label, {0: _json_tensor(label, entry)})
    return RawInputs(label, {name: _json_tensor(name, value) for name, value in entry.items()})


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if repeated := [key for key, times in Counter(key for key, _ in pairs).items() if times > 1]:
        raise InputError(f"it gives {quote(repeated[0])} twice. Remove one.")
    return dict(pairs)


def _json_tensor(name: str, value: Any) -> Array | Unreadable:
    if not isinstance(value, dict):
        try:
            array = np.array(value)
        except ValueError:
            return Unreadable(f"the rows of {quote(name)} differ in length. Pad them to one length.")
        # numpy would turn the numbers among strings into strings.
        return np.array(value, object) if array.dtype.kind == "U" else array
    # Polygraphy stores an .npy file in base64; its older releases an .npz, or Latin-1.
    text = value.get("array")
    if not isinstance(text, str) or not text.startswith(("k05VTVBZ", "UEsD", "\x93NUMPY", "PK\x03")):
        return Unreadable(
            f"{quote(name)} is a JSON object, and not a numpy array as Polygraphy saves one. "
            "Give each input as nested lists, under its name at the top of the sample."
        )
    data = text.encode("latin-1") if text.startswith(("\x93NUMPY", "PK\x03")) else base64.b64decode(text)
    if data.startswith(b"PK"):
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            member = archive.infolist()[0]
            return read_npy(archive.open(member), member.file_size, name)
    return read_npy(io.BytesIO(data), len(data), name)
