"""hf:// addresses, through the hub's own client and a mock hub on loopback."""

import hashlib
import json
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from support.server import environment

FILES = {
    "/owner/repo/resolve/main/onnx/m.onnx": "main",
    "/owner/repo/resolve/refs%2Fpr%2F1/onnx/m.onnx": "pull request",
    "/owner/repo/resolve/team%2Ftrial/m.onnx": "branch",
}
FOUND = {
    "hf://owner/repo/onnx/m.onnx": "main",
    "hf://models/owner/repo/onnx/m.onnx": "main",
    "hf://owner/repo@refs%2Fpr%2F1/onnx/m.onnx": "pull request",
    "hf://models/owner/repo@refs/pr/1/onnx/m.onnx": "pull request",
    "hf://owner/repo@team%2Ftrial/m.onnx": "branch",
}
REFUSED = {
    "hf://owner/gated/m.onnx": ("owner/gated is gated", "ask for access", "hf auth login", "HF_TOKEN"),
    "hf://owner/absent/m.onnx": ("no repository owner/absent", "private", "HF_TOKEN"),
    "hf://owner/repo//m.onnx": ("hf://OWNER/REPO/PATH.onnx",),
}
# In a process of its own, since the client reads its address and its cache folder on import.
FETCH = """
import json, sys
from lowbit.compiler.frontend.hub import download
from lowbit.errors import ModelError

def fetch(address):
    try:
        return download(address).read_text()
    except ModelError as error:
        return str(error)

print(json.dumps({address: fetch(address) for address in sys.argv[1:]}))
"""


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        body = FILES.get(self.path, "").encode()
        self.send_response(200 if body else 401)
        if body:
            self.send_header("X-Repo-Commit", hashlib.sha1(self.path.encode()).hexdigest())
            self.send_header("ETag", f'"{hashlib.sha1(body).hexdigest()}"')
        else:
            self.send_header("X-Error-Code", "GatedRepo" if "/gated/" in self.path else "RepoNotFound")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    do_HEAD = do_GET


@pytest.fixture(scope="module")
def fetched(tmp_path_factory):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as hub:
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        variables = {name: value for name, value in environment().items() if not name.startswith("HF_")} | {
            "HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}",
            "HF_HOME": str(tmp_path_factory.mktemp("hub")),
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "no_proxy": "127.0.0.1",
        }
        try:
            command = [sys.executable, "-c", FETCH, *FOUND, *REFUSED]
            return json.loads(subprocess.check_output(command, env=variables, timeout=120))
        finally:
            hub.shutdown()


@pytest.mark.parametrize("address", FOUND)
def test_an_address_gives_its_revision_of_the_file(fetched, address):
    assert fetched[address] == FOUND[address]


@pytest.mark.parametrize("address", REFUSED)
def test_a_refusal_says_what_to_do(fetched, address):
    assert [phrase for phrase in REFUSED[address] if phrase not in fetched[address]] == [], fetched[address]
