"""A W&B server on the loopback, with as much of its API as the real client needs for runs and artifacts.

It answers the client's queries as the client's source expects. It was never compared with W&B's own server.
"""

import gzip
import json
import re
import threading
from contextlib import contextmanager
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import quote, unquote

ENTITY = "acme"
KEY = "0" * 40
MANIFEST = "wandb_manifest.json"
DATE = "2026-01-01T00:00:00"


@dataclass
class Run:
    id: str
    project: str
    fields: dict = field(default_factory=dict)  # the latest value of each variable of `UpsertBucket`
    history: list = field(default_factory=list)
    used: list = field(default_factory=list)  # artifacts, as NAME:VERSION

    @property
    def config(self):
        return {key: entry["value"] for key, entry in json.loads(self.fields["config"]).items()}


@dataclass
class Artifact:
    id: str
    project: str
    collection: str
    version: int
    digest: str
    aliases: list
    metadata: dict
    logged_by: str
    files: dict = field(default_factory=dict)

    @property
    def name(self):
        return f"{self.collection}:v{self.version}"


class MockWandb(ThreadingHTTPServer):
    """The server's state, and a method for each GraphQL operation, by the operation's name."""

    daemon_threads = True

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.runs = {}
        self.artifacts = []
        self.received = []  # the body of every request
        self.is_read_only = False

    def artifact(self, name, project=None):
        """Return the latest artifact that goes by this NAME:ALIAS, or None."""
        collection, _, alias = name.partition(":")
        for artifact in reversed(self.artifacts):
            is_named = artifact.collection == collection and alias in (*artifact.aliases, f"v{artifact.version}")
            if is_named and project in (None, artifact.project):
                return artifact
        return None

    def UpsertBucket(self, **fields):
        name = fields["name"] or fields["id"]
        run = self.runs.setdefault(name, Run(name, fields["project"]))
        run.fields |= {key: value for key, value in fields.items() if value is not None}
        bucket = {"id": name, "name": name, "project": _project(run.project), "historyLineCount": len(run.history)}
        return {"upsertBucket": {"bucket": bucket | {"displayName": run.fields.get("displayName")}}}

    def RunResumeStatus(self, name, project, **_):
        bucket = None
        if run := self.runs.get(name):
            bucket = {
                **{"id": name, "name": name, "config": run.fields["config"], "wandbConfig": '{"t": 1}'},
                **{"historyLineCount": len(run.history), "logLineCount": 0, "eventsLineCount": 0},
                "historyTail": json.dumps([json.dumps(row) for row in run.history[-1:]]),
                **{"eventsTail": "[]", "summaryMetrics": "{}", "displayName": run.fields.get("displayName")},
            }
        return {"model": _project(project) | {"bucket": bucket}}

    def CreateRunFiles(self, files, **_):
        uploads = [{"name": name, "uploadUrl": f"{self.url}/run-files/{quote(name)}"} for name in files]
        return {"createRunFiles": {"runID": "run", "uploadHeaders": [], "files": uploads}}

    def CreateArtifact(self, input):
        collection = input["artifactCollectionName"]
        versions = [artifact for artifact in self.artifacts if artifact.collection == collection]
        for artifact in versions:
            if artifact.digest == input["digest"]:
                return {"createArtifact": {"artifact": {"id": artifact.id, "state": "COMMITTED"}}}
        artifact = Artifact(
            id=str(len(self.artifacts)),
            project=input["projectName"],
            collection=collection,
            version=len(versions),
            digest=input["digest"],
            aliases=[alias["alias"] for alias in input["aliases"]],
            metadata=json.loads(input["metadata"]),
            logged_by=input["runName"],
        )
        self.artifacts.append(artifact)
        return {"createArtifact": {"artifact": {"id": artifact.id, "state": "PENDING"}}}

    def CreateArtifactManifest(self, artifactID, **_):
        file = {"id": "file", "uploadUrl": self._file_url(artifactID, MANIFEST), "uploadHeaders": []}
        return {"createArtifactManifest": {"artifactManifest": {"id": artifactID, "file": file}}}

    def CreateArtifactFiles(self, input):
        nodes = [
            {"uploadUrl": self._file_url(file["artifactID"], file["name"]), "artifact": {"id": file["artifactID"]}}
            for file in input["artifactFiles"]
        ]
        return {"createArtifactFiles": {"files": {"edges": [{"node": node} for node in nodes]}}}

    def UseArtifact(self, **variables):
        variables = variables.get("input", variables)
        artifact = self.artifacts[int(variables["artifactID"])]
        self.runs[variables["runName"]].used.append(artifact.name)
        return {"useArtifact": {"artifact": {"id": artifact.id}}}

    def ArtifactByID(self, id, **_):
        return {"artifact": _artifact(self.artifacts[int(id)])}

    def ArtifactMembershipByName(self, project, name, **_):
        membership = None
        if artifact := self.artifact(name, project):
            membership = {
                **{"__typename": "ArtifactCollectionMembership", "id": artifact.id, "createdAt": DATE},
                **{"versionIndex": artifact.version, "aliases": [], "artifact": _artifact(artifact)},
                "artifactCollection": _collection(artifact),
            }
        return {"project": {"artifactCollectionMembership": membership}}

    def FetchArtifactManifest(self, id):
        return {"artifact": {"currentManifest": {"file": {"directUrl": self._file_url(id, MANIFEST)}}}}

    def GetArtifactMembershipFileUrls(self, project, collection, alias, **_):
        artifact = self.artifact(f"{collection}:{alias}", project)
        names = artifact.files.keys() - {MANIFEST}
        nodes = [{"__typename": "File", "name": name, "directUrl": self._file_url(artifact.id, name)} for name in names]
        page = {"__typename": "PageInfo", "endCursor": None, "hasNextPage": False}
        membership = {"files": {"pageInfo": page, "edges": [{"node": node} for node in nodes]}}
        return {"project": {"artifactCollection": {"__typename": "ArtifactSequence", "artifactMembership": membership}}}

    def other_operation(self, **_):
        """Answer what the client asks of the user and the server, and whatever it needs no answer to."""
        viewer = {"id": "user", "entity": ENTITY, "username": "user", "flags": "{}", "teams": {"edges": []}}
        return {"viewer": viewer, "serverInfo": {"features": []}, "project": None}

    def _file_url(self, artifact_id, name):
        return f"{self.url}/artifacts/{artifact_id}/{quote(name)}"


def _project(name):
    return {"id": name, "internalId": name, "name": name, "entity": {"id": ENTITY, "name": ENTITY}}


def _collection(artifact):
    return {"__typename": "ArtifactSequence", "name": artifact.collection, "project": _project(artifact.project)}


def _artifact(artifact):
    return {
        **{"__typename": "Artifact", "id": artifact.id, "state": "COMMITTED", "digest": artifact.digest},
        **{"artifactSequence": _collection(artifact), "versionIndex": artifact.version, "tags": []},
        **{"artifactType": {"name": "model"}, "metadata": json.dumps(artifact.metadata), "createdAt": DATE},
        **{"size": sum(map(len, artifact.files.values())), "fileCount": len(artifact.files)},
        **{"ttlDurationSeconds": -2, "ttlIsInherited": False},
        **dict.fromkeys(["description", "historyStep", "commitHash", "updatedAt"]),
    }


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_GET(self):
        server = self.server
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if self.headers.get("Content-Encoding") == "gzip":
            body = gzip.decompress(body)
        server.received.append(body)
        _, route, *parts = unquote(self.path).split("/")
        if route == "graphql":
            return self.query(json.loads(body))
        if route == "artifacts":
            files = server.artifacts[int(parts[0])].files
            name = "/".join(parts[1:])
            if self.command == "GET":
                return self.answer(files[name])
            files[name] = body
        elif route == "files" and (lines := json.loads(body).get("files", {}).get("wandb-history.jsonl")):
            history = server.runs[parts[2]].history
            history[lines["offset"] : lines["offset"] + len(lines["content"])] = map(json.loads, lines["content"])
        return self.answer(b"{}")

    do_POST = do_PUT = do_GET

    def query(self, request):
        kind, name = re.search(r"(query|mutation) +(\w+)", request["query"]).groups()
        if kind == "mutation" and self.server.is_read_only:
            return self.answer(b'{"errors": [{"message": "permission denied"}]}', 403)
        operation = getattr(self.server, name, self.server.other_operation)
        return self.answer(json.dumps({"data": operation(**request.get("variables") or {})}).encode())

    def answer(self, body, status=200):
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)


@contextmanager
def mock_wandb(monkeypatch):
    """Serve a new mock, and log the client in to it."""
    with MockWandb() as server:
        threading.Thread(target=server.serve_forever, kwargs={"poll_interval": 0.01}, daemon=True).start()
        monkeypatch.setenv("WANDB_BASE_URL", server.url)
        monkeypatch.setenv("WANDB_API_KEY", KEY)
        try:
            yield server
        finally:
            server.shutdown()
