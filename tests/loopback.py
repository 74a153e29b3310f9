"""A Hub on 127.0.0.1 that speaks enough of the protocol for the real client to push and download."""

import base64
import hashlib
import json
import re
import threading
from contextlib import contextmanager
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace
from urllib.parse import unquote, urlsplit

import pytest
from huggingface_hub import constants
from huggingface_hub.utils import _http
from transformers.utils.hub import hf_api

from hf_mixq.publish import hub as uploading

TOKEN = "hf_loopbackOnlyNotASecret"
DROP = "drop the connection"
LOSE = "do it, and drop the connection"
_COMMIT = "0" * 40
_REPO = r"(?P<name>[^/]+/[^/]+)"


@dataclass
class Repository:
    private: bool = False
    refs: dict = field(default_factory=lambda: {"main": {}})
    messages: list = field(default_factory=list)


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.repos, self.blobs, self.token = {}, {}, TOKEN
        self.faults = {}  # by part of a path: the statuses to answer with first

    def files(self, name, ref="main"):
        return self.repos[name].refs[ref]


class _Handler(BaseHTTPRequestHandler):
    is_lost = False

    def log_message(self, *arguments):
        pass

    def answer(self, body=b"", status=200, **headers):
        if self.is_lost:
            return
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for key, value in {"Content_Length": len(body), **headers}.items():
            self.send_header(key.replace("_", "-"), str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def serve(self):
        hub, path = self.server, urlsplit(self.path).path
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if faults := next((left for part, left in hub.faults.items() if part in path and left), None):
            fault = faults.pop(0)
            self.is_lost = fault in (DROP, LOSE)
            if fault != LOSE:
                return self.answer({"error": "Not now"}, fault)
        if self.command == "POST" and self.headers.get("Authorization") != f"Bearer {hub.token}":
            return self.answer({"error": "Invalid credentials"}, 401)
        for pattern, route in _ROUTES.items():
            if match := re.fullmatch(pattern, path):
                parts = {key: unquote(value) for key, value in match.groupdict().items()}
                if "name" in parts and parts["name"] not in hub.repos:
                    return self.answer({"error": "No repository"}, 404, X_Error_Code="RepoNotFound")
                if "ref" in parts and parts["ref"] not in hub.repos[parts["name"]].refs:
                    return self.answer({"error": "No revision"}, 404, X_Error_Code="RevisionNotFound")
                return route(self, hub, **parts)
        return self.answer({"error": "No route"}, 404)

    do_GET = do_HEAD = do_POST = do_PUT = serve

    def create(self, hub):
        asked = json.loads(self.body)
        name = f"{asked.get('organization') or 'me'}/{asked['name']}"
        status = 409 if name in hub.repos else 200
        hub.repos.setdefault(name, Repository(bool(asked.get("private") or asked.get("visibility") == "private")))
        self.answer({"url": f"{hub.url}/{name}"}, status)

    def branch(self, hub, name, branch):
        hub.repos[name].refs.setdefault(branch, dict(hub.files(name)))
        self.answer({})

    def preupload(self, hub, name, ref):
        paths = [file["path"] for file in json.loads(self.body)["files"]]
        modes = {path: "lfs" if path.endswith((".safetensors", ".gguf", ".png")) else "regular" for path in paths}
        self.answer({"files": [{"path": path, "uploadMode": modes[path], "shouldIgnore": False} for path in paths]})

    def batch(self, hub, name):
        objects = json.loads(self.body)["objects"]
        for blob in objects:
            if blob["oid"] not in hub.blobs:
                blob["actions"] = {"upload": {"href": f"{hub.url}/blobs/{blob['oid']}"}}
        self.answer({"transfer": "basic", "objects": objects})

    def blob(self, hub):
        hub.blobs[hashlib.sha256(self.body).hexdigest()] = self.body
        self.answer()

    def commit(self, hub, name, ref):
        repo, files, is_pull = hub.repos[name], dict(hub.files(name, ref)), "create_pr=1" in self.path
        for line in map(json.loads, self.body.splitlines()):
            kind, value = line["key"], line["value"]
            if kind == "header":
                repo.messages.append(value["summary"])
            elif kind == "deletedFile":
                del files[value["path"]]
            else:
                files[value["path"]] = base64.b64decode(value["content"]) if kind == "file" else hub.blobs[value["oid"]]
        number = 1 + sum(known.startswith("refs/pr/") for known in repo.refs)
        repo.refs[f"refs/pr/{number}" if is_pull else ref] = files
        pull = f"{hub.url}/{name}/discussions/{number}" if is_pull else None
        self.answer({"commitUrl": f"{hub.url}/{name}/commit/{_COMMIT}", "commitOid": _COMMIT, "pullRequestUrl": pull})

    def resolve(self, hub, name, ref, file):
        hub.repos[name].refs[_COMMIT] = hub.repos[name].refs[ref]
        if (data := hub.files(name, ref).get(file)) is None:
            return self.answer(b"", 404, X_Error_Code="EntryNotFound", X_Repo_Commit=_COMMIT)
        return self.answer(data, ETag=f'"{hashlib.sha1(data).hexdigest()}"', X_Repo_Commit=_COMMIT)

    def tree(self, hub, name, ref):
        files = hub.files(name, ref).items()
        self.answer([{"type": "file", "path": path, "size": len(data), "oid": _COMMIT} for path, data in files])

    def info(self, hub, name, ref="main"):
        repo = hub.repos[name]
        repo.refs[_COMMIT] = repo.refs[ref]  # a snapshot's files are then asked for by commit
        siblings = [{"rfilename": path} for path in repo.refs[ref]]
        self.answer({"id": name, "private": repo.private, "sha": _COMMIT, "siblings": siblings})


_ROUTES = {
    "/api/repos/create": _Handler.create,
    "/api/validate-yaml": lambda handler, hub: handler.answer({}),
    f"/api/models/{_REPO}": _Handler.info,
    f"/api/models/{_REPO}/revision/(?P<ref>.+)": _Handler.info,
    f"/api/models/{_REPO}/branch/(?P<branch>.+)": _Handler.branch,
    f"/api/models/{_REPO}/preupload/(?P<ref>.+)": _Handler.preupload,
    f"/api/models/{_REPO}/commit/(?P<ref>.+)": _Handler.commit,
    f"/api/models/{_REPO}/tree/(?P<ref>[^/]+)": _Handler.tree,
    rf"/{_REPO}\.git/info/lfs/objects/batch": _Handler.batch,
    r"/blobs/\w+": _Handler.blob,
    f"/{_REPO}/resolve/(?P<ref>[^/]+)/(?P<file>.+)": _Handler.resolve,
}


@contextmanager
def running(home):
    """The client reads its settings at import, so they are replaced where it keeps them."""
    with Hub() as hub, pytest.MonkeyPatch.context() as patch:
        settings = {
            "ENDPOINT": hub.url,
            "HUGGINGFACE_CO_URL_TEMPLATE": hub.url + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(home / "hub"),
            "HF_TOKEN_PATH": str(home / "token"),
            "HF_HUB_DISABLE_XET": True,
            "HF_HUB_OFFLINE": False,
        }
        for name, value in settings.items():
            patch.setattr(constants, name, value)
        patch.setattr(hf_api(), "endpoint", hub.url)  # Transformers keeps a client of its own
        patch.setenv("HF_TOKEN", TOKEN)
        patch.setattr(uploading, "PAUSES", (0, 0))
        patch.setattr(_http, "time", SimpleNamespace(**vars(_http.time) | {"sleep": lambda seconds: None}))
        threading.Thread(target=hub.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield hub
        finally:
            hub.shutdown()
