"""A stand-in for the Hugging Face hub on the loopback interface, with the routes that an upload uses."""

import base64
import json
import re
import threading
from contextlib import contextmanager
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlparse

import httpx
import pytest
from huggingface_hub import constants

TOKEN, READ_TOKEN = "stand-in-write-token", "stand-in-read-token"


@dataclass
class Repository:
    private: bool
    branches: dict = field(default_factory=lambda: {"main": {}})  # Each maps paths to bytes.


@dataclass
class Hub:
    repositories: dict = field(default_factory=dict)
    large_files: dict = field(default_factory=dict)  # by digest
    refuses_commits: bool = False
    url: str = ""

    def answer(self, method, path, token, body):
        """Returns the status and the JSON of the response."""
        if path.startswith("/storage/"):
            self.large_files[path.removeprefix("/storage/")] = body
            return 200, {}
        if token not in (TOKEN, READ_TOKEN):
            return 401, {"error": "Invalid credentials"}
        if path == "/api/validate-yaml":
            return 200, {}
        if method != "GET" and token != TOKEN:
            return 403, {"error": "The token may only read"}
        if path == "/api/repos/create":
            request = json.loads(body)
            name = f"{request.get('organization') or 'owner'}/{request['name']}"
            status = 409 if name in self.repositories else 200
            is_private = request.get("private") or request.get("visibility") == "private"
            self.repositories.setdefault(name, Repository(is_private))
            return status, {"url": f"{self.url}/{name}"}
        if path.endswith(".git/info/lfs/objects/batch"):
            objects = json.loads(body)["objects"]
            return 200, {
                "objects": [
                    each | {"actions": {"upload": {"href": f"{self.url}/storage/{each['oid']}"}}}
                    for each in objects
                ]
            }
        name, route, branch = re.fullmatch(r"/api/models/([^/]+/[^/]+)/?([^/]*)/?(.*)", path).groups()
        if not (repository := self.repositories.get(name)):
            return 404, {"error": "No such repository"}
        return self._in_repository(name, repository, route, branch, body)

    def _in_repository(self, name, repository, route, branch, body):
        match route:
            case "" | "revision":
                return 200, {"id": name, "private": repository.private, "sha": "0" * 40}
            case "branch":
                repository.branches.setdefault(branch, dict(repository.branches["main"]))
                return 200, {}
            case "tree":
                files = repository.branches[branch].items()
                return 200, [{"type": "file", "path": p, "size": len(data), "oid": "0"} for p, data in files]
            case "preupload":
                paths = (each["path"] for each in json.loads(body)["files"])
                modes = {path: "lfs" if path.endswith(".safetensors") else "regular" for path in paths}
                return 200, {
                    "files": [{"path": p, "uploadMode": m, "shouldIgnore": False} for p, m in modes.items()]
                }
            case "commit" if not self.refuses_commits:
                self._commit(repository.branches[branch], map(json.loads, body.splitlines()))
                return 200, {"commitUrl": f"{self.url}/{name}/commit/{'0' * 40}", "commitOid": "0" * 40}
        return 403, {"error": "The storage quota is used up"}

    def _commit(self, files, operations):
        for operation in operations:
            value = operation["value"]
            match operation["key"]:
                case "file":
                    files[value["path"]] = base64.b64decode(value["content"])
                case "lfsFile":
                    files[value["path"]] = self.large_files[value["oid"]]
                case "deletedFile":
                    del files[value["path"]]


@contextmanager
def stand_in_hub():
    """Points the hub's client at a new stand-in. A request to any other address fails the test."""
    hub = Hub()

    class Handler(BaseHTTPRequestHandler):
        def respond(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            token = self.headers.get("Authorization", "").removeprefix("Bearer ")
            status, document = hub.answer(self.command, unquote(urlparse(self.path).path), token, body)
            self.send_response(status)
            self.send_header("Content-Type", "application/json")
            self.end_headers()
            self.wfile.write(json.dumps(document).encode())

        do_GET = do_POST = do_PUT = respond

        def log_message(self, *_):
            pass

    def send(_, request, **options):
        if not str(request.url).startswith(f"{hub.url}/"):
            pytest.fail(f"a request for {request.url}")
        return original(direct, request, **options)

    original = httpx.Client.send
    with (
        ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server,
        httpx.Client(trust_env=False) as direct,  # It uses no proxy.
        pytest.MonkeyPatch.context() as patch,
    ):
        hub.url = f"http://127.0.0.1:{server.server_port}"
        patch.setattr(httpx.Client, "send", send)
        patch.setattr(constants, "ENDPOINT", hub.url)
        patch.setattr(constants, "HF_HUB_OFFLINE", False)
        patch.setattr(constants, "HF_HUB_DISABLE_XET", True)  # Xet has an HTTP client of its own.
        patch.setenv("HF_TOKEN", TOKEN)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield hub
        finally:
            server.shutdown()
