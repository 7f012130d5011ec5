"""A fake Hub server on loopback: the part of the HTTP API that the real clients use."""

import base64
import hashlib
import json
import re
import threading
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit

TOKEN = "hf_loopback_only"
LFS_THRESHOLD_BYTES = 50_000
REPOSITORY_ROUTE = re.compile(
    r"(?:/api)?(?:/(?P<type>model|dataset|space)s)?/(?P<id>[^/]+/[^/]+?)(?:\.git)?(?:/(?P<action>\w+)/?(?P<rest>.*))?"
)


def compute_digest(content):
    return hashlib.sha1(content).hexdigest()


@dataclass
class Repository:
    private: bool
    files: dict = field(default_factory=dict)
    secrets: dict = field(default_factory=dict)
    sdk: str | None = None
    hardware: str | None = None

    @property
    def sha(self):
        return compute_digest(repr([(path, compute_digest(content)) for path, content in self.files.items()]).encode())

    def describe_file(self, path):
        return {"type": "file", "path": path, "size": len(self.files[path]), "oid": compute_digest(self.files[path])}


class FakeHub(ThreadingHTTPServer):
    """`repositories` maps (type, id) to a Repository. `error_status`, if set, is the response to `create_repo`."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), RequestHandler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.reset()
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def reset(self):
        self.repositories, self.lfs_objects, self.error_status = {}, {}, None


def is_private(settings):
    return bool(settings.get("private") or settings.get("visibility") == "private")


class RequestHandler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def send_body(self, body=None, status=200, **headers):
        content = body if isinstance(body, bytes) else json.dumps({} if body is None else body).encode()
        self.send_response(status)
        for name, value in {"Content_Length": len(content), **headers}.items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(content)

    def route_request(self):
        hub, url = self.server, urlsplit(self.path)
        path, body = unquote(url.path), self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if path == "/api/repos/create":
            return self.send_body(status=hub.error_status) if hub.error_status else self.create_repository(body)
        if path in ("/api/validate-yaml", "/api/whoami-v2"):
            return self.send_body({"name": "me"})
        if path.startswith("/lfs/"):
            hub.lfs_objects[path.removeprefix("/lfs/")] = body
            return self.send_body()
        match = REPOSITORY_ROUTE.fullmatch(path)
        repository = match and hub.repositories.get((match["type"] or "model", match["id"]))
        if not repository or (repository.private and self.headers.get("Authorization") != f"Bearer {TOKEN}"):
            return self.send_body(status=404, X_Error_Code="RepoNotFound")
        if match["action"] in (None, "revision"):
            siblings = [{"rfilename": file_path} for file_path in repository.files]
            fields = {"sha": repository.sha, "private": repository.private, "sdk": repository.sdk}
            return self.send_body({"id": match["id"], "siblings": siblings, **fields})
        path_in_repository = (match["rest"] or "").partition("/")[2]
        return getattr(self, f"handle_{match['action']}")(repository, path_in_repository, body, parse_qs(url.query))

    do_GET = do_HEAD = do_POST = do_PUT = route_request

    def create_repository(self, body):
        settings = json.loads(body)
        repo_type, repo_id = settings.get("type") or "model", f"{settings['organization']}/{settings['name']}"
        status = 409 if (repo_type, repo_id) in self.server.repositories else 200
        repository = Repository(is_private(settings), sdk=settings.get("sdk"), hardware=settings.get("hardware"))
        self.server.repositories.setdefault((repo_type, repo_id), repository)
        prefix = "" if repo_type == "model" else f"{repo_type}s/"
        self.send_body({"url": f"{self.server.url}/{prefix}{repo_id}"}, status)

    def handle_settings(self, repository, path, body, query):
        repository.private = is_private(json.loads(body))
        self.send_body()

    def handle_runtime(self, repository, path, body, query):
        self.send_body({"stage": "SLEEPING", "hardware": {"current": None, "requested": repository.hardware}})

    def handle_hardware(self, repository, path, body, query):
        repository.hardware = json.loads(body)["flavor"]
        self.handle_runtime(repository, path, body, query)

    def handle_secrets(self, repository, path, body, query):
        self.send_body({key: {"key": key} for key in repository.secrets})

    def handle_preupload(self, repository, path, body, query):
        files = [
            {
                "path": file["path"],
                "uploadMode": "lfs" if file["size"] > LFS_THRESHOLD_BYTES else "regular",
                "shouldIgnore": False,
            }
            for file in json.loads(body)["files"]
        ]
        self.send_body({"files": files})

    def handle_info(self, repository, path, body, query):  # the Git LFS batch API
        objects = [
            lfs_object | {"actions": {"upload": {"href": f"{self.server.url}/lfs/{lfs_object['oid']}"}}}
            for lfs_object in json.loads(body)["objects"]
        ]
        self.send_body({"objects": objects})

    def handle_commit(self, repository, path, body, query):
        for operation in map(json.loads, body.splitlines()):
            value = operation["value"]
            match operation["key"]:
                case "deletedFile":
                    del repository.files[value["path"]]
                case "lfsFile":
                    repository.files[value["path"]] = self.server.lfs_objects[value["oid"]]
                case "file":
                    repository.files[value["path"]] = base64.b64decode(value["content"])
        self.send_body({"commitOid": repository.sha, "commitUrl": f"{self.server.url}/me/repo/commit/{repository.sha}"})

    def handle_tree(self, repository, directory, body, query):
        directories = {path.rpartition("/")[0] for path in repository.files} - {""}
        entries = [{"type": "directory", "path": path, "oid": "0" * 40} for path in directories]
        entries += map(repository.describe_file, repository.files)
        recursive = query.get("recursive", [""])[0].lower() == "true"
        parents = [(entry, entry["path"].rpartition("/")[0]) for entry in entries]
        self.send_body(
            [entry for entry, parent in parents if parent == directory or (recursive and parent.startswith(directory))]
        )

    def handle_paths(self, repository, path, body, query):  # paths-info
        requested_paths = parse_qs(body.decode())["paths"]
        self.send_body([repository.describe_file(path) for path in requested_paths if path in repository.files])

    def handle_resolve(self, repository, path, body, query):
        if path not in repository.files:
            return self.send_body(status=404, X_Error_Code="EntryNotFound", X_Repo_Commit=repository.sha)
        content = repository.files[path]
        headers = {"ETag": f'"{compute_digest(content)}"', "X_Repo_Commit": repository.sha}
        if byte_range := re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", "")):
            return self.send_body(content[int(byte_range[1]) : int(byte_range[2] or len(content)) + 1], 206, **headers)
        self.send_body(content, **headers)
