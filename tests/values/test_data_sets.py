"""Data sets as inputs: folders, lists of raw files, safetensors and functions."""

import itertools
import json
import pickle
import struct

import ml_dtypes
import numpy as np
import onnx
import pytest
import safetensors.numpy

from bringup import InputError
from bringup.sweeping import plan
from bringup.sweeping.shipping import packed
from bringup.sweeping.task import Task, _unpacked
from bringup.values import function
from bringup.values.given import input_files, iter_inputs, open_inputs
from tests.values.test_inputs import Bomb, model_taking

ONE, TWO = model_taking("float[N,2] x"), model_taking("int64[1,2] ids, float[1,2] mask")


def write(root, files):
    """A number n stands for the tensor [[n, n]], which is int64 in a file for `ids`."""
    for name, content in files.items():
        path = root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if not isinstance(content, int):
            path.write_bytes(content.encode() if isinstance(content, str) else content)
            continue
        array = np.full((1, 2), content, np.int64 if "ids" in name.lower() else np.float32)
        with path.open("wb") as file:
            match path.suffix.lower():
                case ".npy":
                    np.save(file, array)
                case ".npz":
                    np.savez(file, x=array)
                case ".safetensors":
                    file.write(safetensors.numpy.save({"x": array}))
                case ".json":
                    file.write(json.dumps({"x": array.tolist()}).encode())
                case ".pb":
                    file.write(onnx.numpy_helper.from_array(array).SerializeToString())
                case _:
                    file.write(array.tobytes())
    return root


def read(inputs, model):
    samples = open_inputs(inputs, model)
    return [(sample.label, *(array.flat[-1] for array in sample.feeds.values())) for sample in samples]


@pytest.mark.parametrize("suffix", ["npz", "NPY", "safetensors", "json", "pb", "raw", "BIN"])
def test_a_file_for_each_sample_in_natural_order(suffix, tmp_path):
    clutter = dict.fromkeys([".DS_Store", f"._s 2.{suffix}", "README.md", "y.csv"], "?")
    clutter["results/report.json"] = '{"schema": 1}'
    write(tmp_path, {f"s 10.{suffix}": 10, f"s 2.{suffix}": 2} | clutter)
    assert read(tmp_path, ONE) == [(f"s 2.{suffix}", 2), (f"s 10.{suffix}", 10)]
    assert open_inputs(tmp_path, ONE)[0].notes[0] == "Skipped 'y.csv' in the folder of inputs."


@pytest.mark.parametrize(
    "files",
    [
        ["2/ids.npy", "2/mask.npy", "10/IDs.raw", "10/mask.npy"],
        ["2/input_0.pb", "2/input_1.pb", "10/input_0.pb", "10/input_1.pb", "10/output_0.pb"],
        ["ids/2.npy", "mask/2.raw", "ids/10.npy", "mask/10.raw", "labels/2.npy"],
    ],
)
def test_a_folder_for_each_sample_or_each_input(files, tmp_path):
    write(tmp_path, dict(zip(files, itertools.count(1))))
    assert read(tmp_path, TWO) == [("2", 1, 2), ("10", 3, 4)]


def test_files_named_after_the_inputs_are_one_sample(tmp_path):
    assert read(write(tmp_path / "a", {"mask.npy": 2, "ids.npy": 1, "labels.npy": 3}), TWO) == [("a", 1, 2)]


def test_labels_are_distinct(tmp_path):
    write(tmp_path, {"a/0.npz": 1, "b/0.npz": 2})
    assert read([tmp_path / "a", tmp_path / "b"], ONE) == [("0.npz", 1), ("0.npz #2", 2)]


@pytest.mark.parametrize(
    "files", [{"in/1.npy": 1, "in/2.npy": "?"}, {"in": '{"x": [[1, 1]]}\n{"x": ?}'}], ids=["folder", "lines"]
)
def test_samples_are_read_one_at_a_time(files, tmp_path):
    samples = iter_inputs(write(tmp_path, files) / "in", ONE)
    assert next(samples).feeds["x"].tolist() == [[1, 1]]
    with pytest.raises(InputError, match=r"2\.npy|line 2"):
        next(samples)


@pytest.mark.parametrize(
    ("files", "model", "words"),
    [
        ({"in/1.npy": 1, "in/2/x.npy": 2}, ONE, "mixes files"),
        ({"in/1.npy": 1, "in/2.raw": 2}, ONE, "mixes raw files"),
        ({"in/x.npy": 1, "in/z.npy": 2}, ONE, "may be another sample"),
        ({"in/cat/1.npy": 1, "in/cat/2.npy": 2}, TWO, "1 unnamed array"),
        ({"in/cat.npy": 1, "in/target.npy": 2}, ONE, "'target.npy' is named like a label"),
        ({"in/cat/1.npy": 1, "in/target/1.npy": 2}, ONE, "'target' is named like a label"),
        ({"in/x/1.npy": 1, "in/z/1.npy": 2}, ONE, "'z' may hold more samples"),
        ({f"in/{n}/{side}.npy": 1 for n in (1, 2) for side in ("left", "right")}, ONE, "each folder holds"),
        ({"in/ids_1.npy": 1, "in/mask_1.npy": 1, "in/ids_2.npy": 1}, TWO, "no file to go with ids_2.npy"),
        ({"in/1.npy": 1, "in/2.json": '{"x": [[2'}, ONE, "not valid JSON"),
        ({"in/labels.npy": 1}, ONE, "only files such as 'labels.npy'"),
        ({"in.txt": "a.npy 1\nb.npy 2", "a.npy": 1}, ONE, "in.txt:2: there is no file 'b.npy'"),
        ({"in.csv": "b.npy,1\na.npy,2", "a.npy": 1}, ONE, "in.csv:1: there is no file 'b.npy'"),
        ({"in.txt": "a.npy b.npy", "a.npy": 1}, ONE, "there is no file 'b.npy'"),
        ({"in.txt": "0.txt", "0.txt": "1.0 2.0\n"}, ONE, "is text"),
        ({"in.raw": "1,2\r\n3,4".encode("utf-16")}, ONE, "is text"),
        ({"in.json": '{"x": {"data": [1, 2]}}'}, ONE, "'x' is a JSON object"),
        ({"in/0/0.npy": 1, "in/1/0.npy": 2}, model_taking('float[1,2] "0"'), "one sample or one input"),
        ({"in/ids/1.npy": 1, "in/mask/2.npy": 2}, TWO, "'ids' has no file to go with mask/2.npy"),
        ({"in/ids.npy": 1, "in/ids.raw": 2}, TWO, "the same tensor"),
        ({"in/cat/1.JPG": "?"}, ONE, "an image.*FILE.py:FUNCTION"),
        ({"in/.DS_Store": "?"}, ONE, "Give the folder that does"),
        ({"in.csv": "1,2"}, ONE, "a table.*numpy.savez"),
        ({"in.pt": pickle.dumps(Bomb())}, ONE, "never loaded"),
        ({"in.py": "x = 1"}, ONE, "in.py:FUNCTION"),
        ({"in.txt": "It's a sentence."}, ONE, "in.txt:1: .*sentences.*FILE.py:FUNCTION"),
        ({"in.txt": "a.raw\nb.raw", "a.raw": 1}, ONE, "in.txt:2: there is no file 'b.raw'"),
        ({"in.txt": "a.png", "a.png": 1}, ONE, "'a.png' is an image"),
        ({"in.txt": "x:=a.raw x:=a.raw", "a.raw": 1}, ONE, "'x' twice"),
        ({"in.txt": "# out"}, ONE, "lists no files"),
        ({"in.raw": b"12345"}, ONE, "has 5 bytes.*a multiple of 8"),
        ({"in.raw": 1}, model_taking("float[B,S] x"), "--dim"),
        ({"in.raw": 1}, model_taking("string[2] x"), "cannot hold"),
    ],
    ids=lambda item: item if isinstance(item, str) else "",
)
def test_what_is_mixed_ambiguous_or_no_tensor_is_refused(files, model, words, tmp_path):
    write(tmp_path, files)
    with pytest.raises(InputError, match=words):
        open_inputs(tmp_path / next(iter(files)).partition("/")[0], model)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    "line",
    [
        "mask:=my data/mask.raw ids:=ids.raw",
        'ids:="ids.raw"\t"mask:=my data\\mask.raw"  ',
        "ids.raw 'my data/mask.raw'",
    ],
)
def test_a_list_of_raw_files(line, encoding, tmp_path, monkeypatch):
    text = f"#layer\r\n%output\r\n{line}\r\n\r\n".encode(encoding)
    write(tmp_path, {"lists/in.TXT": text, "lists/ids.raw": 1, "ids.raw": 9, "my data/mask.raw": 2})
    monkeypatch.chdir(tmp_path)
    assert read("lists/in.TXT", TWO) == [("in.TXT:3", 1, 2)]


def test_the_shape_and_type_of_a_raw_file(tmp_path):
    np.arange(6, dtype=np.float32).tofile(path := tmp_path / "a.raw")
    dynamic = model_taking("float[B,S] x")
    assert open_inputs(path, dynamic, {"B": 2})[0].feeds["x"].tolist() == [[0, 1, 2], [3, 4, 5]]
    assert open_inputs(path, dynamic, shapes={"x": [6, 1]})[0].feeds["x"].shape == (6, 1)
    (sample,) = open_inputs(path, model_taking("int64[6] x"))
    np.testing.assert_array_equal(sample.feeds["x"], np.arange(6), strict=True)
    assert "read as float32" in sample.notes[0]
    assert open_inputs(path, model_taking("int32[6] x"))[0].feeds["x"].tolist() == [0, 1, 2, 3, 4, 5]
    np.arange(6, dtype=np.int32).tofile(path)
    assert "fits float32 too" in open_inputs(path, model_taking("int32[6] x"))[0].notes[0]
    path.write_bytes(b"\x80\x04PK")  # Elements that look like the mark of a pickle.
    assert open_inputs(path, model_taking("uint8[4] x"))[0].feeds["x"].tolist() == [128, 4, 80, 75]


def test_bfloat16_in_safetensors(tmp_path):
    # The header's length makes the file start as a pickle does.
    header = json.dumps({"x": {"dtype": "BF16", "shape": [2], "data_offsets": [0, 4]}}).encode().ljust(128)
    array = np.array([1.5, -3e38], ml_dtypes.bfloat16)
    write(tmp_path, {"in.safetensors": struct.pack("<Q", 128) + header + array.tobytes()})
    (sample,) = open_inputs(tmp_path / "in.safetensors", model_taking("bfloat16[2] x"))
    assert (sample.feeds["x"].tolist(), sample.notes) == (array.tolist(), ())


CODE = """import numpy as np
def samples():
    print("loading")
    buffer = np.zeros((1, 2), np.float32)
    for wrap in (lambda x: {"x": x}, lambda x: (x,), lambda x: [x], lambda x: x, lambda x: x.tolist()):
        buffer += 1
        yield wrap(buffer)
def broken():
    yield np.ones((1, 2))
    yield np.ones(2).reshape(3)
def empty(): return []
def nothing(): pass
def labelled(): yield np.ones((1, 2)), 7
def needy(path): yield
def endless():
    while True: yield np.ones((1, 2))
"""


def test_a_function_that_reuses_its_buffer(tmp_path, capsys):
    spec = f"{write(tmp_path, {'my data.py': CODE})}/my data.py:samples"
    assert read(spec, ONE) == read(spec, ONE) == [(f"samples[{n}]", n + 1) for n in range(5)]
    assert input_files(spec) == [tmp_path / "my data.py"]
    assert not capsys.readouterr().out


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("broken", r"data\.py:10: broken raised ValueError"),
        ("empty", "no samples"),
        ("nothing", "returned NoneType"),
        ("labelled", "2 values, and the model takes 'x'"),
        ("needy", "takes no arguments"),
        ("endless", "over 3 samples"),
        ("absent", "has no function 'absent'"),
    ],
)
def test_a_bad_function_is_explained(name, words, tmp_path, monkeypatch):
    monkeypatch.setattr(function, "MAX_SAMPLES", 3)
    with pytest.raises(InputError, match=words):
        open_inputs(f"{write(tmp_path, {'data.py': CODE})}/data.py:{name}", ONE)


def test_a_callable_is_taken_and_an_iterator_is_not():
    def pairs():
        yield [[1, 1]], [[2, 2]]

    assert read(pairs, TWO) == [("pairs[0]", 1, 2)]
    with pytest.raises(InputError, match="Pass the function"):
        open_inputs(pairs(), TWO)


def test_a_sweep_stamps_and_ships_every_form(tmp_path):
    files = {"set/1/x.npy": 1, "lists/in.txt": "#\nx:=../a b.raw", "a b.raw": 2, "data.py": CODE}
    here = write(tmp_path / "here", files)
    options = {"inputs": [here / "set", here / "lists/in.txt", f"{here}/data.py:samples", lambda: [[[3, 3]]]]}
    expected, task = read(options["inputs"], ONE), packed(Task("", "", "", "", "ort", options, print))
    stored = {"inputs": options["inputs"][:2]}  # What a function gives is never taken to be unchanged.
    contents = [plan._content_of(stored), plan._content_of(stored)]
    for name in files.keys() - {"data.py"}:
        (here / name).write_bytes((here / name).read_bytes() + b"\n")
        contents.append(plan._content_of(stored))
    assert len(set(map(repr, contents))) == len(contents) - 1
    here.rename(tmp_path / "gone")
    assert read(_unpacked(task, tmp_path / "there").options["inputs"], ONE) == expected
