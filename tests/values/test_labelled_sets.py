"""Data sets as people keep them: stacked, by class, and with labels."""

import itertools
import json

import numpy as np
import pytest

import bringup
from bringup import InputError
from bringup.values import npz
from bringup.values.given import input_data, iter_inputs, open_inputs
from bringup.values.repeatable import RepeatableSamples
from tests.support.models import chain
from tests.values.test_data_sets import ONE, TWO, read, write
from tests.values.test_inputs import model_taking

SIDE = 99  # The value of whatever is no sample.


def values(inputs, model=ONE):
    return [sample[1] for sample in read(inputs, model)]


@pytest.mark.parametrize(
    ("samples", "side"),
    [
        ("license.npy notice.npy readme.npy", ""),
        ("input_0.pb 1.npz 2.npz", ""),
        ("input_0.npy input_1.npy", "output_0.npy output_1.npy"),
        ("input_0.pb input_1.pb", "output_0.pb output_1.pb"),
        ("0_image.raw 1_image.raw", "0_label.raw 1_label.raw"),
        ("cat_01.npy dog_01.npy", "cat_1_gt.npy dog_1_gt.npy"),
        ("x.npy", "y.npy"),
        ("X_test.npy", "y_test.npy"),
        ("0.npy 1.npy", "labels.npy"),
        ("class_0_1.npy class_1_1.npy", "valLabels.npy"),
        ("output_0.npy output_1.npy", ""),
        ("cat/0.npy cat/1.npy dog/0.npy license/0.npz", "labels.npy"),
        ("0/a_1.npy 0/a_2.npy 1/a_1.npy", ""),
        ("test/cat/0.npy train/cat/0.npy train/dog/0.npy train/dog/1.npy", ""),
        ("images/0.npy images/1.npy", "labels/0.npy labels/1.npy"),
        ("input/0.npy input/1.npy", "expected/0.npy expected/1.npy"),
        ("1/image.npy 2/image.npy", "1/label.npy 2/label.npy"),
        ("x/cat/0.npy x/dog/0.npy", "y/cat/0.npy y/dog/0.npy"),
    ],
)
def test_a_folder_gives_each_sample_and_nothing_else(tmp_path, samples, side):
    write(tmp_path, dict(zip(samples.split(), itertools.count())) | dict.fromkeys(side.split(), SIDE))
    assert values(tmp_path) == list(range(len(samples.split())))
    assert set(input_data(tmp_path)) >= {tmp_path / name for name in samples.split()}
    assert ("Skipped" in str(open_inputs(tmp_path, ONE)[0].notes)) == (".npy" in side or ".raw" in side)


@pytest.mark.parametrize("name", ["labels.json", "dataset.json", "id2label.json", "0.json", "meta.jsonl"])
@pytest.mark.parametrize("text", ['{"0.npy": 3, "1.npy": 5}', '["cat", "dog"]', '{"a": {"b": null}}', "{}"])
def test_json_that_describes_the_samples_is_none(tmp_path, name, text):
    assert values(write(tmp_path, {"0.npy": 0, "1.npy": 1, name: text})) == [0, 1]


def test_numbered_files_for_each_input_and_classes_of_such_samples(tmp_path):
    write(
        tmp_path / "a", {"ids_2.npy": 1, "mask_2.raw": 2, "ids_10.npy": 3, "mask_10.npy": 4, "y_2.npy": SIDE}
    )
    assert read(tmp_path / "a", TWO) == [("2", 1, 2), ("10", 3, 4)]
    write(tmp_path / "b", {"cat/1/ids.npy": 1, "cat/1/mask.npy": 2, "dog/1/ids.npy": 3, "dog/1/mask.npy": 4})
    assert read(tmp_path / "b", TWO) == [("cat/1", 1, 2), ("dog/1", 3, 4)]


def test_a_link_in_a_circle_is_refused(tmp_path):
    write(tmp_path, {"a/0.npy": 1})
    (tmp_path / "b").mkdir()
    (tmp_path / "b/again").symlink_to(tmp_path / "b")
    with pytest.raises(InputError, match="in a circle"):
        open_inputs(tmp_path, ONE)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("val.txt", "a.npy 3\nmy cat/b.npy 5\n"),
        ("val.txt", "a.npy\tgolden retriever\nmy cat/b.npy\tcat, tabby\n"),
        ("val.txt", "3 a.npy\n5 'my cat/b.npy'\n"),
        ("val.txt", "a.npy labels/a.npy\n'my cat/b.npy' labels/a.npy\n"),
        ("val.csv", 'path,label\r\na.npy,3\r\n"my cat/b.npy",5\r\n,\r\n'),
        ("val.csv", "sep=;\nid;file;label\n0;a.npy;0,5\n1;my cat/b.npy;1,5\n"),
        ("val.csv", "label,file\nlabels/a.npy,a.npy\nlabels/a.npy,my cat/b.npy\n"),
        ("val.lst", "0\t3.0\ta.npy\n1\t5.0\tmy cat/b.npy\n"),
    ],
)
def test_a_list_of_paths_and_labels(tmp_path, name, text):
    write(tmp_path, {"a.npy": 1, "my cat/b.npy": 2, "labels/a.npy": SIDE, name: text})
    assert values(tmp_path / name) == [1, 2]


def test_a_tables_header_says_which_column_is_which_input(tmp_path):
    write(tmp_path, {"ids.npy": 1, "m.npy": 2, "val.csv": "mask,label,ids\nm.npy,7,ids.npy"})
    assert read(tmp_path / "val.csv", TWO) == [("val.csv:2", 1, 2)]


@pytest.mark.parametrize("key", ["x", "pixels"])
def test_what_lies_beside_the_input_need_not_be_a_tensor(tmp_path, key):
    extras = {"label": 3, "meta": {"array": "a"}, "boxes": [[1], [1, 2]], "text": "hi", "mood": None}
    lines = "\n".join(json.dumps({key: [[n, n]], **extras}) for n in (1, 2))
    assert values(write(tmp_path, {"in.jsonl": lines}) / "in.jsonl") == [1, 2]
    np.savez(tmp_path / "in.npz", **{key: [[1, 1], [2, 2]]}, labels=[7, 8], files=np.array([None], object))
    assert values(tmp_path / "in.npz", model_taking("float[1,2] x")) == [1, 2]


def test_json_lines_of_bare_lists(tmp_path):
    assert values(write(tmp_path, {"in.jsonl": "[1, 1]\n[2, 2]\n"}) / "in.jsonl") == [1, 2]


@pytest.mark.parametrize(
    ("declared", "shape", "each"),
    [
        ("[1,2]", (6, 2), (1, 2)),
        ("[1,2]", (6, 1, 2), (1, 2)),
        ("[2]", (6, 2), (2,)),
        ("[N,2]", (3, 2, 2), (2, 2)),
        ("[N,2]", (6, 2), (6, 2)),
        ("[3,S]", (6, 2), (3, 2)),
        ("", (12,), ()),
    ],
)
@pytest.mark.parametrize("mapped_bytes", [0, 1 << 20])
def test_samples_stacked_in_one_array(tmp_path, monkeypatch, declared, shape, each, mapped_bytes):
    monkeypatch.setattr(npz, "_MAPPED_BYTES", mapped_bytes)
    np.save(tmp_path / "all.npy", whole := np.arange(12, dtype="f").reshape(shape))
    samples = open_inputs(tmp_path / "all.npy", model_taking(f"float{declared} x"))
    np.save(tmp_path / "all.npy", -whole)
    np.testing.assert_array_equal([one.feeds["x"] for one in samples], whole.reshape(-1, *each), strict=True)
    assert len({sample.label for sample in samples}) == len(samples)


def test_several_inputs_are_split_together():
    stacks = {"ids": np.int64([[1, 1], [3, 3]]), "mask": np.float32([[2, 2], [4, 4]])}
    assert read(stacks, TWO) == [("sample 1[0]", 1, 2), ("sample 1[1]", 3, 4)]
    assert values({"x": [[1, 1], [2, 2]], "rate": 8}, model_taking("float[1,2] x, int64 rate")) == [1, 2]


@pytest.mark.parametrize(
    ("declared", "shapes", "words"),
    [
        ("float[4,2] x", {"x": (10, 2)}, "2 rows would be left over"),
        ("float[4] x", {"x": (8,)}, "has the shape"),
        ("float[1,S] x", {"x": (8, 1)}, "has the shape"),
        ("float[1,2] x, float[1,2] z", {"x": (3, 2), "z": (2, 2)}, "'x' holds 3 samples, and 'z' 2"),
        ("float[1,2] x, float[N,2] z", {"x": (3, 2), "z": (3, 2)}, "'x' holds 3 samples, and 'z' 1"),
    ],
)
def test_what_is_no_whole_stack_is_refused(declared, shapes, words):
    with pytest.raises(InputError, match=words):
        open_inputs({name: np.ones(shape) for name, shape in shapes.items()}, model_taking(declared))


def kinds_of_data(dtype):
    rng = np.random.default_rng(0)
    whole = [np.arange(1, 65), rng.integers(0, 100, 512)]
    real = [rng.normal(size=512), rng.random(512).astype("f"), 300 * rng.random(512)]
    return [array.astype(dtype) for array in (whole + real if np.dtype(dtype).kind == "f" else whole)]


TYPES = {"f2": "float16", "f4": "float", "f8": "double", "i4": "int32", "i8": "int64", "u1": "uint8"}


@pytest.mark.parametrize(
    ("saved", "wanted"), [("f8", "f4"), ("f4", "f2"), ("i8", "i4"), ("i4", "i8"), ("i8", "f4"), ("i4", "f4")]
)
def test_a_raw_file_of_another_type_is_never_misread(tmp_path, saved, wanted):
    for array in kinds_of_data(saved):
        array.tofile(tmp_path / "a.raw")
        try:
            (sample,) = open_inputs(tmp_path / "a.raw", model_taking(f"{TYPES[wanted]}[N] x"))
        except InputError as error:
            assert f"seems to hold {np.dtype(saved)}" in str(error)
        else:
            np.testing.assert_array_equal(sample.feeds["x"], array.astype(wanted))


@pytest.mark.parametrize("dtype", TYPES)
def test_a_raw_file_of_the_right_type_is_never_doubted(tmp_path, dtype):
    regular = [np.zeros(64), np.ones(64), np.eye(8), np.arange(64) % 2, np.full(64, 50), np.arange(64) < 9]
    extreme = [np.triu(np.full((8, 8), np.finfo(dtype).min))] if dtype[0] == "f" else []
    for array in [*kinds_of_data(dtype), *(one.astype(dtype).ravel() for one in regular + extreme)]:
        array.tofile(tmp_path / "a.raw")
        (sample,) = open_inputs(tmp_path / "a.raw", model_taking(f"{TYPES[dtype]}[N] x"))
        np.testing.assert_array_equal(sample.feeds["x"], array, strict=True)


@pytest.mark.parametrize("second", [[2, 1, 3], [1, 2], [1, 2, 3, 4]])
def test_a_function_that_does_not_start_again_is_refused(second):
    calls = iter([[1, 2, 3], [1, 2, 3], second])
    samples = RepeatableSamples(lambda: iter_inputs(lambda: ([[n, n]] for n in next(calls)), ONE))
    assert len(list(samples)) == len(list(samples)) == 3
    with pytest.raises(InputError, match="must start again"):
        list(samples)


def test_a_job_sees_that_a_reader_is_spent_and_reports_the_notes_of_late_samples():
    model = chain("Neg", shape=(2,))
    samples = [{"v0": np.full(2, number, np.float32)} for number in range(20)]
    reader = iter(samples)
    with pytest.raises(InputError, match="must start again"):
        bringup.check(model, inputs=lambda: (sample for sample in reader))
    assert "'other' was taken" in str(bringup.check(model, inputs=[*samples, {"other": np.ones(2)}]).notes)
