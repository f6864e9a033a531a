import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

import pytest
from huggingface_hub import constants

from ekiden.core.errors import EkidenError
from ekiden.models.source import fetch
from tests.support.checkpoints import write_checkpoint

COMMIT = "a" * 40
DESCRIPTION = {"config.json", "tokenizer.json", "chat_template.jinja"}
REPOSITORIES = {
    "org/model": DESCRIPTION | {"model.safetensors", "pytorch_model.bin", "original/model.safetensors"},
    "org/pickled": DESCRIPTION | {"pytorch_model.bin"},
}


class Hub(BaseHTTPRequestHandler):
    """As much of the Hugging Face hub as a download uses. Every file holds its own name."""

    def do_GET(self):
        self.server.requests.append(self.path)
        owner, name, *rest = urlsplit(self.path).path.removeprefix("/api/models").strip("/").split("/")
        files = REPOSITORIES.get(f"{owner}/{name}")
        if files is None:
            self.reply(401, "", {"X-Error-Code": "GatedRepo" if name == "gated" else "RepoNotFound"})
        elif rest[:1] == ["tree"]:
            tree = [{"type": "file", "path": file, "size": len(file), "oid": etag(file)} for file in files]
            self.reply(200, json.dumps(tree), {})
        elif rest[:1] == ["resolve"]:
            file = "/".join(rest[2:])
            self.reply(200, file, {"X-Repo-Commit": COMMIT, "ETag": etag(file)})
        else:
            self.reply(200, json.dumps({"id": f"{owner}/{name}", "sha": COMMIT}), {})

    do_HEAD = do_GET

    def reply(self, status, body, headers):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body.encode())


def etag(file):
    return hashlib.sha1(file.encode()).hexdigest()


@pytest.fixture(autouse=True)
def hub(tmp_path, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.requests = []
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        endpoint = f"http://127.0.0.1:{server.server_port}"
        file_url = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, endpoint)
        monkeypatch.setattr(constants, "ENDPOINT", endpoint)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", file_url)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        yield server
        server.shutdown()


def files_in(folder):
    return {str(path.relative_to(folder)) for path in folder.rglob("*")}


def test_weights_come_only_when_asked_and_only_once(hub):
    assert files_in(fetch("org/model", weights=False)) == DESCRIPTION
    folder = fetch("org/model", weights=True)
    assert files_in(folder) == DESCRIPTION | {"model.safetensors"}
    hub.requests.clear()
    assert fetch("org/model", weights=True) == fetch("org/model", weights=False) == folder
    assert hub.requests == []


def test_an_interrupted_download_is_finished():
    (fetch("org/model", weights=True) / "tokenizer.json").unlink()
    assert "tokenizer.json" in files_in(fetch("org/model", weights=True))


def test_a_folder_may_start_with_a_tilde(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    folder = write_checkpoint("llama", tmp_path / "llama")
    assert fetch("~/llama", weights=True) == folder


def test_a_missing_shard_is_named(tmp_path):
    (write_checkpoint("llama", tmp_path) / "model-00002-of-00002.safetensors").unlink()
    with pytest.raises(EkidenError, match="has no model-00002-of-00002"):
        fetch(str(tmp_path), weights=True)


@pytest.mark.parametrize(
    ("model", "cause"),
    [
        ("org/unknown", "neither a folder nor a Hugging Face model"),
        ("not a/valid/name", "neither a folder nor a Hugging Face model"),
        ("", "neither a folder nor a Hugging Face model"),
        ("org/gated", "gated.*HF_TOKEN"),
        ("org/pickled", "has no safetensors weights"),
        ("./no-such-folder", "no model folder"),
        (".", "has no config.json"),
    ],
)
def test_a_model_that_cannot_be_had_says_why_and_what_is_supported(model, cause):
    with pytest.raises(EkidenError, match=f"{cause}.*Llama, Qwen2, Qwen3 and Qwen3.5"):
        fetch(model, weights=True)


def test_an_unreachable_hub_says_so(hub):
    hub.shutdown()
    hub.server_close()
    with pytest.raises(EkidenError, match="could not be downloaded"):
        fetch("org/model", weights=False)
