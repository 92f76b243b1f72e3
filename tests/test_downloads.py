"""Pinned Hugging Face downloads, against a server on the loopback interface."""

import hashlib
import threading
import time
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from huggingface_hub import constants, hf_hub_download

from tfsgen import InputError
from tfsgen.utils.downloads import NetworkError, download_hub_file

PINNED_COMMIT, LATER_COMMIT = "a" * 40, "b" * 40
CONTENT = b"the pinned weights"


class HubHandler(BaseHTTPRequestHandler):
    """Serves /test/model/resolve/REVISION/weights. Each request needs a new connection."""

    def do_HEAD(self):
        revision = self.path.split("/")[-2]
        commit = self.server.main_commit if revision == "main" else revision
        content = self.server.contents.get(commit, b"")
        self.send_response(200 if content else 404)
        self.send_header("X-Repo-Commit", commit)
        self.send_header("ETag", hashlib.sha256(content).hexdigest())
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        return content

    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    server = HTTPServer(("127.0.0.1", 0), HubHandler)
    server.contents = {PINNED_COMMIT: CONTENT, LATER_COMMIT: b"edited upstream"}
    server.main_commit = LATER_COMMIT
    endpoint = f"http://127.0.0.1:{server.server_port}"
    settings = {
        "ENDPOINT": endpoint,
        "HUGGINGFACE_CO_URL_TEMPLATE": endpoint + "/{repo_id}/resolve/{revision}/{filename}",
        "HF_HUB_CACHE": str(tmp_path),
        "HF_HUB_OFFLINE": False,
        "HF_HUB_DISABLE_TELEMETRY": True,
        "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
        "HF_HUB_ETAG_TIMEOUT": 10,
        "HF_HUB_DOWNLOAD_TIMEOUT": 10,
    }
    for name, value in settings.items():
        monkeypatch.setattr(constants, name, value)
    monkeypatch.setattr(time, "sleep", lambda _: None)  # The client's delay between retries.
    threading.Thread(target=server.serve_forever, args=(0.01,)).start()
    yield server
    stop_server(server)


def stop_server(server):
    server.shutdown()
    server.server_close()


def download(revision=PINNED_COMMIT):
    sha256 = hashlib.sha256(CONTENT).hexdigest()
    return download_hub_file("test/model", revision, "weights", sha256, "Copy it by hand.")


def test_upstream_edit_does_not_change_the_download(hub):
    assert download().read_bytes() == CONTENT


@pytest.mark.parametrize("setting", ["HF_HUB_ETAG_TIMEOUT", "HF_HUB_DOWNLOAD_TIMEOUT"])
def test_timeout_above_32_bit_milliseconds_does_not_overflow(hub, monkeypatch, setting):
    monkeypatch.setattr(constants, setting, 1_500_000_000)
    assert download().read_bytes() == CONTENT


@pytest.mark.parametrize("main_commit", [PINNED_COMMIT, LATER_COMMIT])
def test_file_cached_from_main_is_used_offline(hub, main_commit):
    hub.main_commit, hub.contents[main_commit] = main_commit, CONTENT
    hf_hub_download("test/model", "weights")
    stop_server(hub)
    assert download().read_bytes() == CONTENT


@pytest.mark.parametrize("damaged_content", [b"", CONTENT[:5], CONTENT.upper()])
def test_damaged_file_is_downloaded_again(hub, damaged_content):
    download().write_bytes(damaged_content)
    assert download().read_bytes() == CONTENT


@pytest.mark.parametrize("has_damaged_file", [False, True])
@pytest.mark.parametrize("uses_offline_mode", [False, True])
def test_unreachable_server_raises_network_error(
    hub, monkeypatch, has_damaged_file, uses_offline_mode
):
    if has_damaged_file:
        download().write_bytes(b"")
    if uses_offline_mode:
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    else:
        stop_server(hub)
    with pytest.raises(NetworkError, match=r"weights of test/model.*unreachable.*Copy it by hand"):
        download()


@pytest.mark.parametrize(
    ("revision", "message"), [("c" * 40, "404"), (LATER_COMMIT, "expected SHA-256")]
)
def test_other_failures_are_not_network_errors(hub, revision, message):
    with pytest.raises(InputError, match=rf"(?s){message}.*Copy it by hand") as raised:
        download(revision)
    assert not isinstance(raised.value, NetworkError)
