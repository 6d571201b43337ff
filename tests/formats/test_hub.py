"""Models from the Hub, served by a mock on this machine, and the links by which caches hold their data."""

import hashlib
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from huggingface_hub import constants

from bringup import ModelError, graph
from bringup.formats.hub import download
from tests.graph.common import weighty

COMMIT = "c" * 40
REFUSALS = {
    "gated": (403, "GatedRepo", "o/gated is gated. Accept its terms"),
    "absent": (404, "RepoNotFound", "no repository o/absent"),
    "old": (404, "RevisionNotFound", "no revision main"),
    "bare": (404, "EntryNotFound", "no file model.onnx at main"),
    "closed": (403, "", "the Hub refused model.onnx .*403"),
}


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """Serve one model with external data at any revision, and yield the paths that were asked for."""
    served, asked = weighty(tmp_path / "served")[0].parent, []

    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            asked.append(self.path)
            status, code, _ = REFUSALS.get(self.path.split("/")[2], (200, "", ""))
            file = served / self.path.rpartition("/")[2]
            data = file.read_bytes() if file.is_file() else b""
            self.send_response(status if data else 404)
            headers = {"X-Repo-Commit": COMMIT, "ETag": hashlib.sha256(data).hexdigest()}
            for key, value in (headers | {"Content-Length": len(data), "X-Error-Code": code}).items():
                self.send_header(key, str(value))
            self.end_headers()
            return data

        def do_GET(self):
            self.wfile.write(self.do_HEAD())

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        endpoint = f"http://127.0.0.1:{server.server_port}"
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, endpoint)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", endpoint)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        yield asked
        server.shutdown()


@pytest.mark.parametrize(
    ("written", "sent"),
    [
        ("", "main"),
        ("@v1", "v1"),
        ("@refs/pr/1", "refs%2Fpr%2F1"),
        ("@refs/convert/onnx", "refs%2Fconvert%2Fonnx"),
        ("@fix%2Fpool", "fix%2Fpool"),
    ],
)
def test_a_revision_is_quoted_once(hub, written, sent):
    graph.load(download(f"hf:o/m{written}/onnx/model.onnx"))
    assert f"/o/m/resolve/{sent}/onnx/model.onnx" in hub
    assert f"/o/m/resolve/{COMMIT}/onnx/weights.bin" in hub


@pytest.mark.parametrize("name", REFUSALS)
def test_each_refusal_has_its_own_message(hub, name):
    with pytest.raises(ModelError, match=REFUSALS[name][2]):
        download(f"hf:o/{name}/model.onnx")


def test_offline_is_told_from_a_refusal(hub, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(ModelError, match=r"not in the cache.*HF_HUB_OFFLINE"):
        download("hf:o/m/model.onnx")


@pytest.mark.parametrize("shared", [["model.onnx", "weights.bin"], ["model.onnx"], ["weights.bin"]])
def test_blobs_may_be_in_the_shared_store(hub, tmp_path, shared):
    from huggingface_hub.utils._shared_blobs import publish_blob_to_shared_store

    path = download("hf:o/m/model.onnx")
    for blob in [path.with_name(name).resolve() for name in shared]:
        assert publish_blob_to_shared_store(
            blob_path=str(blob),
            xet_hash=blob.name,
            cache_dir=tmp_path / "cache",
            expected_size=blob.stat().st_size,
        )
    graph.load(path)


def test_a_linked_model_owns_its_real_folder_and_no_other(tmp_path):
    real, _ = weighty(tmp_path / "store")
    (links := tmp_path / "links").mkdir()
    (links / "model.onnx").symlink_to(real)
    (data := links / "weights.bin").symlink_to(real.with_name("weights.bin"))
    graph.load(links / "model.onnx")
    data.unlink()
    data.symlink_to(weighty(tmp_path / "other")[0].with_name("weights.bin"))
    with pytest.raises(ModelError, match="outside the model's folder"):
        graph.load(links / "model.onnx")
    data.unlink()
    data.symlink_to(data.name)
    with pytest.raises(ModelError, match="is missing"):
        graph.load(links / "model.onnx")


def test_a_blob_that_links_out_of_the_cache_is_refused(hub, tmp_path):
    path = download("hf:o/m/model.onnx")
    (blob := path.with_name("weights.bin").resolve()).unlink()
    blob.symlink_to(tmp_path / "served/weights.bin")
    with pytest.raises(ModelError, match="outside the model's folder"):
        graph.load(path)
