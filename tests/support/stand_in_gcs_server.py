"""Cloud Storage's JSON API on loopback, over a folder of buckets: enough for gcsfs and Orbax."""

import contextlib
import json
import os
import threading
import time
import uuid
from datetime import UTC, datetime
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qsl, quote, unquote, urlsplit

_MARKER = ".folder-marker"  # Stands for an object whose name ends in a slash.


@contextlib.contextmanager
def serve_gcs(folder):
    """Yields the environment that points every client here, and keeps it from looking further."""
    server = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
    server.folder, server.uploads, server.lock = Path(folder), {}, threading.Lock()
    threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
    address = f"127.0.0.1:{server.server_port}"
    try:
        yield {
            "STORAGE_EMULATOR_HOST": f"http://{address}",
            "TENSORSTORE_GCS_HTTP_URL": f"http://{address}",
            "TENSORSTORE_GCS_BACKEND": "gcs",
            "FSSPEC_GCS_TOKEN": "anon",
            "GOOGLE_AUTH_TOKEN_FOR_TESTING": "none",
            "GOOGLE_APPLICATION_CREDENTIALS": str(server.folder / "no-credentials.json"),
            **dict.fromkeys(["GCE_METADATA_HOST", "GCE_METADATA_IP", "GCE_METADATA_ROOT"], address),
        }
    finally:
        server.shutdown()
        server.server_close()


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *arguments):
        pass

    def handle(self):
        with contextlib.suppress(ConnectionError):  # Clients drop downloads they no longer want.
            super().handle()

    def respond(self):
        url = urlsplit(self.path)
        self.query = dict(parse_qsl(url.query))
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        parts = [unquote(part) for part in url.path.partition("/b/")[2].rstrip("/").split("/")]
        with self.server.lock:
            status, content, headers = self.route(parts)
        if status >= 400:
            content = {"error": {"code": status, "message": content}}
        data = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_response(status)
        for key, value in {**headers, "Content-Length": len(data)}.items():
            self.send_header(key, str(value))
        self.end_headers()
        self.wfile.write(data)

    do_GET = do_POST = do_PUT = do_DELETE = respond  # noqa: N815

    def route(self, parts):
        self.bucket = self.server.folder / parts[0]
        if not parts[0] or not self.bucket.is_dir():
            return 404, "No such bucket", {}
        match self.command, parts[1:]:
            case "GET", []:
                return 200, {"kind": "storage#bucket", "name": parts[0]}, {}
            case "GET", ["o"]:
                return 200, self.list_objects(), {}
            case "POST" | "PUT", ["o"]:
                return self.upload()
            case _, ["o", name, *_] if not self.file(name).is_file():
                return 404, "No such object", {}
            case "GET", ["o", name]:
                return self.unmet_condition(name) or self.download(name)
            case "DELETE", ["o", name]:
                return self.unmet_condition(name) or self.delete(name)
            case "POST", ["o", name, "rewriteTo" | "moveTo" as verb, *_, target]:
                _, record, _ = self.store(target, self.file(name).read_bytes())
                if verb == "moveTo":
                    self.delete(name)
                return 200, {**record, "done": True, "resource": record}, {}
        return 400, f"The stand-in does not know {self.command} {self.path}", {}

    def file(self, name):
        return self.bucket / (name + _MARKER if name.endswith("/") else name)

    def record(self, name):
        stat = self.file(name).stat()
        moment = f"{datetime.fromtimestamp(stat.st_mtime, UTC):%Y-%m-%dT%H:%M:%S.%fZ}"
        return {
            "kind": "storage#object",
            "bucket": self.bucket.name,
            "name": name,
            "size": str(stat.st_size),
            "generation": str(stat.st_mtime_ns // 1000),
            "metageneration": "1",
            "timeCreated": moment,
            "updated": moment,
        }

    def unmet_condition(self, name):
        generation = self.record(name)["generation"] if self.file(name).is_file() else "0"
        if self.query.get("ifGenerationMatch", generation) != generation:
            return 412, "Precondition Failed", {}
        if self.query.get("ifGenerationNotMatch") == generation:
            return 304, b"", {}
        return None

    def list_objects(self):
        prefix, items, prefixes = self.query.get("prefix", ""), [], set()
        paths = [path for path in self.bucket.rglob("*") if path.is_file()]
        for name in sorted(str(p.relative_to(self.bucket)).removesuffix(_MARKER) for p in paths):
            if name.startswith(prefix) and name >= self.query.get("startOffset", ""):
                if name >= self.query.get("endOffset", "\U0010ffff"):
                    break
                first, slash, _ = name[len(prefix) :].partition("/")
                if slash and self.query.get("delimiter"):
                    prefixes.add(f"{prefix}{first}/")
                else:
                    items.append(self.record(name))
        return {"kind": "storage#objects", "items": items, "prefixes": sorted(prefixes)}

    def download(self, name):
        if self.query.get("alt") != "media":
            return 200, self.record(name), {}
        data = self.file(name).read_bytes()
        headers = {"x-goog-generation": self.record(name)["generation"]}
        if "Range" not in self.headers:
            return 200, data, headers
        first, _, last = self.headers["Range"].removeprefix("bytes=").partition("-")
        start = int(first) if first else max(len(data) - int(last), 0)
        end = min(int(last) + 1, len(data)) if first and last else len(data)
        if start >= len(data):
            return 416, "Request range not satisfiable", {}
        headers["Content-Range"] = f"bytes {start}-{end - 1}/{len(data)}"
        return 206, data[start:end], headers

    def upload(self):
        if session := self.query.get("upload_id"):
            self.query, data = self.server.uploads[session]
            data += self.body
            if self.headers.get("Content-Range", "").endswith("/*"):
                return 308, b"", {"Range": f"bytes=0-{len(data) - 1}"}
            return self.store(self.query["name"], data)
        if self.query["uploadType"] == "resumable":
            session = uuid.uuid4().hex
            self.server.uploads[session] = (json.loads(self.body) | self.query, bytearray())
            path = f"/upload/storage/v1/b/{quote(self.bucket.name)}/o?upload_id={session}"
            return 200, {}, {"Location": f"http://{self.headers['Host']}{path}"}
        if self.query["uploadType"] == "multipart":
            parts = self.body.split(b"--" + self.headers.get_boundary().encode())
            metadata, data = (part.partition(b"\n\n")[2][:-1] for part in parts[1:3])
            return self.store(json.loads(metadata)["name"], data)
        return self.store(self.query["name"], self.body)

    def store(self, name, data):
        if refusal := self.unmet_condition(name):
            return refusal
        file = self.file(name)
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(data)
        os.utime(file, ns=(time.time_ns(), time.time_ns()))  # The kernel's own stamp is coarse.
        return 200, self.record(name), {}

    def delete(self, name):
        self.file(name).unlink()
        return 204, b"", {}
