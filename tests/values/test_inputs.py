import base64
import io
import json
import pickle
import random

import ml_dtypes
import numpy as np
import onnx
import pytest

from bringup import InputError, graph
from bringup.values.given import open_inputs
from bringup.values.npz import read_npz, write_npz
from tests.graph.test_files import mutate

IDS, MASK = np.array([[1, 2, 3]]), np.array([[1, 0.5, 0]], np.float32)


def model_taking(inputs):
    return graph.from_text(f"g ({inputs}) => (float y) {{ y = Constant<value_float = 1.0>() }}")


TEXT_MODEL = model_taking("int64[B,3] input_ids, float[B,3] attention_mask")


def assert_read(source, note=None):
    (sample,) = open_inputs(source, TEXT_MODEL)
    np.testing.assert_array_equal(sample.feeds["input_ids"], IDS, strict=True)
    np.testing.assert_array_equal(sample.feeds["attention_mask"], MASK, strict=True)
    assert note is None or note in " ".join(sample.notes)


@pytest.mark.parametrize(
    ("arrays", "note"),
    [
        ({"input_ids": IDS, "attention_mask": MASK.astype(float)}, "from float64 to float32"),
        ({"input_ids": IDS.astype(np.int32), "attention_mask": MASK}, "from int32 to int64"),
        ({"input_ids": IDS[0], "attention_mask": MASK}, "no batch axis"),
        ({"arr_0": IDS, "arr_1": MASK}, "Unnamed array 1"),
        ({"arr_0": IDS, "attention_mask": MASK}, "Unnamed array 0"),
        ({"Input IDs": IDS, "attention_mask:0": MASK}, "was taken as"),
        ({"input_ids": IDS, "atention_mask": MASK}, "was taken as the input 'attention_mask'"),
        ({"input_ids": IDS, "attention_mask": MASK, "labels": IDS}, "Ignored 'labels'"),
        ({"input_ids": IDS.astype(">i8"), "attention_mask": MASK}, None),
    ],
)
def test_what_has_one_reading_is_converted_with_a_note(arrays, note, tmp_path):
    np.savez_compressed(tmp_path / "in.npz", **arrays)
    assert_read(tmp_path / "in.npz", note)


@pytest.mark.parametrize(
    ("inputs", "arrays", "words"),
    [
        ("int64[1] x", {"x": [1.5]}, "holds 1.5"),
        ("int32[1] x", {"x": [2**40]}, "cannot hold"),
        ("uint8[1] x", {"x": [-1]}, "holds -1"),
        ("bool[1] x", {"x": [2]}, "holds 2"),
        ("float16[1] x", {"x": [1e9]}, "cannot hold"),
        ("float4e2m1[1] x", {"x": [100.0]}, "cannot hold"),
        ("float[1] x", {"x": ["1"]}, "is text"),
        ("float[1] x", {"x": [1j]}, "complex"),
        ("float[1] x", {"x": [None]}, "other than numbers"),
        ("string[1] x", {"x": [None]}, "other than strings"),
        ("seq(float) x", {"x": 1}, "list of arrays"),
        ("float[1,3,2,2] x", {"x": np.ones((1, 2, 2, 3))}, "transpose"),
        ("float[1,4] x", {"x": np.ones(5)}, r"takes \[1,4\]"),
        ("float a, float b", {"a": 1}, "no value for the input 'b'"),
        ("float a, float b", {"arr_0": 1}, "1 unnamed array"),
        ("float a, float b", {"arr_1": 1, "arr_01": 2}, "2 unnamed arrays"),
        ("float a, float hidden_1", {"a": 1, "hidden_2": 2}, "Did you mean 'hidden_1'"),
        ("float a, float x11", {"a": 1, "x1.1": 2}, "no input 'x1.1'"),
    ],
)
def test_the_rest_is_refused_with_the_cause(inputs, arrays, words):
    with pytest.raises(InputError, match=words):
        open_inputs(arrays, model_taking(inputs))


def test_strings_and_sequences():
    model = model_taking("string[1] s, seq(float[?]) q")
    (sample,) = open_inputs({"s": np.array(["é".encode()]), "q[0]": [1], "q[1]": [2, 3]}, model)
    assert sample.feeds["s"].tolist() == ["é"]
    assert [item.tolist() for item in sample.feeds["q"]] == [[1], [2, 3]]


def npy(array):
    file = io.BytesIO()
    np.save(file, array)
    return file.getvalue()


def test_every_form_of_file(tmp_path):
    arrays = {"input_ids": IDS, "attention_mask": MASK}
    folder = tmp_path / "zoo" / "test_data_set_0"
    folder.mkdir(parents=True)
    for index, (name, array) in enumerate(arrays.items()):
        np.save(tmp_path / name, array)
        onnx.save_tensor(onnx.numpy_helper.from_array(array), folder / f"input_{index}.pb")
    (tmp_path / "plain.json").write_text(json.dumps({k: v.tolist() for k, v in arrays.items()}), "utf-16")
    encoded = {name: {"array": base64.b64encode(npy(array)).decode()} for name, array in arrays.items()}
    (tmp_path / "polygraphy.json").write_text(json.dumps([encoded]))
    assert_read([tmp_path / "attention_mask.npy", tmp_path / "input_ids.npy"])
    for source in (folder, folder.parent, tmp_path / "plain.json", tmp_path / "polygraphy.json"):
        assert_read(source)


@pytest.mark.parametrize(("text", "samples"), [("[1, 2]", 1), ('{"x": [1, 2]}\n{"x": [1, 2]}\n', 2)])
def test_bare_json_and_json_lines(text, samples, tmp_path):
    (tmp_path / "in.json").write_text(text)
    read = open_inputs(tmp_path / "in.json", model_taking("float[2] x"))
    assert [sample.feeds["x"].tolist() for sample in read] == [[1, 2]] * samples


class Bomb:
    def __reduce__(self):
        return pytest.fail, ("A file was unpickled",)


@pytest.mark.parametrize(
    ("data", "words"),
    [
        (pickle.dumps(Bomb()), "pickle"),
        (npy(np.array([Bomb()])), "pickled"),
        (npy(np.ones(1000))[:200], "cut short"),
        (b"", "empty"),
        (b'{"x": [1], "x": [2]}', "'x' twice"),
        (b'{"x": [[1], [2, 3]]}', "differ in length"),
        (b'{"x": [1,]}', "line 1"),
        (b"[" * 100_000, "cannot be read"),
    ],
    ids=lambda item: item if isinstance(item, str) else "",
)
def test_bad_files_are_named_and_nothing_is_unpickled(data, words, tmp_path):
    (tmp_path / "sample").write_bytes(data)
    with pytest.raises(InputError, match=f"sample: .*{words}"):
        open_inputs(tmp_path / "sample", model_taking("float[1] x"))


def test_outputs_keep_odd_names_and_narrow_types(tmp_path):
    narrow = np.array([1.5, -2], ml_dtypes.bfloat16)
    write_npz(tmp_path / "out.npz", {"file": IDS, "/层.0/a b": MASK, "x": narrow})
    assert list(read_npz(tmp_path / "out.npz")) == ["file", "/层.0/a b", "x"]
    (sample,) = open_inputs(tmp_path / "out.npz", model_taking("bfloat16[2] x"))
    assert sample.feeds["x"].tolist() == [1.5, -2]


@pytest.mark.filterwarnings("ignore")
def test_mutated_files_raise_only_our_errors(tmp_path):
    path, model, chance = tmp_path / "in.npz", model_taking("float[1,3] x"), random.Random(0)
    np.savez(path, x=MASK)
    for seed in (path.read_bytes(), npy(MASK), b'{"x": [[1.5, 2, 3e4]]}'):
        refused = 0
        for _ in range(400):
            path.write_bytes(mutate(seed, chance))
            try:
                assert open_inputs(path, model)[0].feeds["x"].shape == (1, 3)
            except InputError:
                refused += 1
        assert 0 < refused < 400
