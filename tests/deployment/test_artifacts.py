import json
import shutil
from dataclasses import replace

import numpy as np
import pytest

import bringup as library
from bringup.deployment.manifest import read_manifest, write_manifest
from tests.deployment.common import (
    BACKENDS,
    DYNAMIC,
    FIXED,
    affine_inputs,
    assert_affine,
    program,
    random,
    with_weights,
)
from tests.support.command import bringup
from tests.support.models import chain, saved

FEEDS = affine_inputs((3, 4), (4, 5), (1, 5))
NATIVE = {"ort": "model.onnx", "tvm": "model.so", "iree": "model.vmfb", "openvino": "model.blob"}


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    return library.compile(FIXED, "ort", tmp_path_factory.mktemp("built") / "artifact").path


@pytest.fixture
def artifact(built, tmp_path):
    return shutil.copytree(built, tmp_path / "artifact")


def edit_piece(folder, **changes):
    manifest = read_manifest(folder)
    write_manifest(folder, replace(manifest, pieces=[replace(manifest.pieces[0], **changes)]))


@pytest.mark.parametrize("backend", BACKENDS)
def test_an_artifact_runs_in_a_fresh_process_without_its_model(backend, tmp_path):
    made = library.compile(
        saved(DYNAMIC, tmp_path), backend, tmp_path / "a", shapes={k: v.shape for k, v in FEEDS.items()}
    )
    (tmp_path / "model.onnx").unlink()
    assert made.pieces[0].shapes == "declared" and f"piece-0/{NATIVE[backend]}" in made.pieces[0].files
    np.savez(tmp_path / "in.npz", **FEEDS)
    (tmp_path / "a").rename(tmp_path / "moved")
    done = bringup("run", "moved", "--inputs", "in.npz", "-o", "out.npz", cwd=tmp_path)
    assert done.status == 0, done.err
    assert_affine(np.load(tmp_path / "out.npz")["Y"], FEEDS)


@pytest.mark.parametrize("backend", ["ort", "tvm", "iree"])
def test_large_weights_lie_apart_from_the_code(backend, tmp_path):
    model = with_weights("g (float[1,512] x) => (float[1,256] y) { y = MatMul(x, w) }", w=random(512, 256))
    library.compile(model, backend, tmp_path / "a")
    sizes = {file.stem: file.stat().st_size for file in (tmp_path / "a" / "piece-0").iterdir()}
    assert sizes["model"] < 2**18 and sizes["weights"] >= 2**19
    assert library.check(model, artifact=tmp_path / "a").verdict == "pass"


@pytest.mark.parametrize("backend", ["tvm", "iree"])
def test_an_open_artifact_compiles_only_shapes_that_it_lacks_and_only_once(backend, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    assert library.compile(DYNAMIC, backend, tmp_path / "a").pieces[0].shapes == "many"
    with library.Session(tmp_path / "a") as session:
        for shapes in (((3, 4), (4, 5), (3, 5)), ((1, 7), (7, 2), (1, 2))):
            assert_affine(session.run(feeds := affine_inputs(*shapes))["Y"], feeds)
        assert not (tmp_path / "cache/bringup/shapes").exists()
        assert_affine(session.run(FEEDS)["Y"], FEEDS)
        with pytest.raises(library.RunError, match="does not work at the shapes"):
            session.run(affine_inputs((3, 4), (4, 5), (2, 5)))
    (kept,) = (tmp_path / "cache").rglob(NATIVE[backend])
    stamp = kept.stat().st_mtime_ns
    assert_affine(library.run(tmp_path / "a", inputs=FEEDS).outputs["Y"], FEEDS)
    assert kept.stat().st_mtime_ns == stamp


def test_check_tells_a_wrong_artifact_from_another_models(artifact, tmp_path):
    wrong = type(FIXED).FromString(FIXED.SerializeToString())
    wrong.graph.node[1].op_type = "Sub"
    assert bringup("check", saved(wrong, tmp_path), "--artifact", artifact).status == 1
    with pytest.raises(library.BackendError, match="is not this model's"):
        library.check(chain("Relu"), artifact=artifact)
    with pytest.raises(library.BackendError, match=r"takes 'X' as float32\[3,4\]"):
        library.check(DYNAMIC, artifact=artifact)


def test_an_artifact_of_a_random_model_is_undecided(tmp_path):
    model = saved(chain("RandomNormalLike", "Relu"), tmp_path)
    library.compile(model, "ort", tmp_path / "artifact")
    result = bringup("check", model, "--artifact", tmp_path / "artifact")
    assert result.status == 3 and "runs only whole" in result.err


def flip(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


def edit_json(folder, **changes):
    (folder / "manifest.json").write_text(
        json.dumps(json.loads((folder / "manifest.json").read_text()) | changes)
    )


def retarget(folder, **changes):
    edit_piece(folder, target=replace(read_manifest(folder).pieces[0].target, **changes))


DAMAGE = {
    "does not match its checksum": lambda a: flip(a / "piece-0/model.onnx"),
    "is missing": lambda a: (a / "piece-0/model.onnx").unlink(),
    "has no manifest.json": lambda a: (a / "manifest.json").unlink(),
    "manifest.json is damaged": lambda a: (a / "manifest.json").write_text("[1"),
    "its checksum does not match": lambda a: edit_json(a, outputs=[]),
    "version '2' of the artifact format": lambda a: edit_json(a, version=2),
    "outside the folder": lambda a: edit_piece(a, source="../model.onnx"),
    "compiled with onnxruntime 1.2.0": lambda a: edit_piece(a, versions={"onnxruntime": "1.2.0"}),
    "built for riscv64 linux": lambda a: retarget(a, architecture="riscv64"),
    "which that one lacks": lambda a: retarget(a, features=("avx2", "sve")),
    "laid out for a CPU without": lambda a: retarget(a, features=()),
}


@pytest.mark.parametrize("cause", DAMAGE)
def test_a_bad_artifact_is_refused_before_any_worker_starts(cause, artifact, monkeypatch):
    DAMAGE[cause](artifact)
    monkeypatch.setattr("bringup.workers.posix.start_server", lambda *_: pytest.fail("A worker started"))
    with pytest.raises(library.BackendError, match=cause):
        library.run(artifact, inputs=FEEDS)


def test_only_an_artifact_is_replaced(artifact, tmp_path):
    library.compile(chain("Relu"), "ort", artifact)
    assert list(library.run(artifact).outputs) == ["v1"]
    with pytest.raises(library.UsageError, match="overwrite the input"):
        library.run(artifact, output=artifact / "manifest.json")
    with pytest.raises(library.UsageError, match="compiled already"):
        library.run(artifact, "tvm")
    (artifact / "notes.txt").write_text("mine")
    with pytest.raises(library.UsageError, match="would be lost"):
        library.compile(FIXED, "ort", artifact)
    with pytest.raises(library.BackendError, match="no compiled form"):
        library.compile(FIXED, lambda path, feeds: [], tmp_path / "other")


def test_a_failed_compile_leaves_nothing(tmp_path):
    (tmp_path / "out").mkdir()
    done = bringup("compile", saved(chain("Det", shape=(2, 3)), tmp_path), "-o", tmp_path / "out/a", "--json")
    assert done.status == 1 and done.json["kind"] and not list((tmp_path / "out").iterdir())


@pytest.mark.toolchain
def test_android_needs_an_ndk_and_finds_one(tmp_path, monkeypatch, qemu):
    for name in ("TVM_NDK_CC", "ANDROID_NDK_HOME", "ANDROID_NDK_ROOT", "ANDROID_NDK"):
        monkeypatch.delenv(name, raising=False)
    with pytest.raises(library.BackendError, match="needs the Android NDK"):
        library.compile(FIXED, "tvm:triple=aarch64-linux-android", tmp_path / "a")
    # The cross compiler stands in for the NDK's clang, which shows only that it is found and called.
    clang = tmp_path / "ndk/toolchains/llvm/prebuilt/linux-x86_64/bin/aarch64-linux-android24-clang"
    program(clang, f'touch {tmp_path}/called; exec aarch64-linux-gnu-gcc "$@"')
    monkeypatch.setenv("ANDROID_NDK_HOME", str(tmp_path / "ndk"))
    for backend in ("tvm", "iree"):
        made = library.compile(FIXED, f"{backend}:triple=aarch64-linux-android", tmp_path / backend)
        assert made.pieces[0].target == "aarch64 android"
        with pytest.raises(library.BackendError, match="built for aarch64 android"):
            library.run(made.path, device=qemu)
    assert (tmp_path / "called").exists()
