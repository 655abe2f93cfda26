"""A hub on loopback that gives the documented replies: repository info, trees in pages, files."""

import contextlib
import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit

from huggingface_hub import constants

PAGE_SIZE = 2
_API = re.compile(r"/api/(?:model|dataset)s/([^/]+/[^/]+)(?:/(tree|revision)/([^/]+))?")
_FILE = re.compile(r"(?:/datasets)?/([^/]+/[^/]+)/(resolve)/([^/]+)/(.+)")


def _sha(content):
    return hashlib.sha1(content).hexdigest()


class StandInHub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.repositories = {}
        self.gated = set()
        self.requests = []

    def add(self, name, files, branch="main"):
        """Returns the commit. Earlier ones stay when their branch moves."""
        commit = _sha(repr((name, branch, files)).encode())
        self.repositories.setdefault(name, {}).update(
            {branch: (commit, files), commit: (commit, files)}
        )
        return commit

    def stop(self):
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests.append(self.path)
        url = urlsplit(self.path)
        match = _API.fullmatch(url.path) or _FILE.fullmatch(url.path)
        if not match or match[1] not in self.server.repositories:
            return self.refuse(401, "RepoNotFound")
        name, action, revision = match[1], match[2], unquote(match[3] or "main")
        if revision not in self.server.repositories[name]:
            return self.refuse(404, "RevisionNotFound")
        commit, files = self.server.repositories[name][revision]
        if action == "tree":
            return self.send_page(url, files)
        if action == "resolve" and name in self.server.gated:
            return self.refuse(401, "GatedRepo")
        if action == "resolve":
            content = files[unquote(match[4])]
            return self.reply(200, content, {"X-Repo-Commit": commit, "ETag": f'"{_sha(content)}"'})
        info = {"id": name, "sha": commit, "siblings": [{"rfilename": path} for path in files]}
        return self.reply(200, json.dumps(info).encode(), {})

    def do_HEAD(self):
        self.do_GET()

    def send_page(self, url, files):
        start = int(parse_qs(url.query).get("cursor", [0])[0])
        end = start + PAGE_SIZE
        page = [
            {"type": "file", "path": path, "size": len(content), "oid": _sha(content)}
            for path, content in list(files.items())[start:end]
        ]
        link = f'<{self.server.url}{url.path}?recursive=true&cursor={end}>; rel="next"'
        self.reply(200, json.dumps(page).encode(), {"Link": link} if end < len(files) else {})

    def refuse(self, status, code):
        self.reply(status, json.dumps({"error": code}).encode(), {"X-Error-Code": code})

    def reply(self, status, body, headers):
        self.send_response(status)
        for key, value in {**headers, "Content-Length": str(len(body))}.items():
            self.send_header(key, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *arguments):
        pass


@contextlib.contextmanager
def stand_in_hub(monkeypatch, folder):
    """Points the hub's client at a new stand-in, with empty caches under `folder`."""
    hub = StandInHub()
    threading.Thread(target=hub.serve_forever, args=(0.01,), daemon=True).start()
    template = hub.url + "/{repo_id}/resolve/{revision}/{filename}"
    monkeypatch.setattr(constants, "ENDPOINT", hub.url)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(folder / "hub"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    monkeypatch.setenv("SPECFORMER_CACHE", str(folder / "cache"))
    try:
        yield hub
    finally:
        hub.stop()
