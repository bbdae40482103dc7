#!/usr/bin/env python3
"""A small REST cloud, for the providers in ../cloud-rust and ../cloud-python.

Its servers are only records. Every request needs the bearer token in $CLOUD_TOKEN.

    GET    /v1/servers                     every project's servers
    GET    /v1/projects/P/servers?after=N  a page: {servers, next}
    POST   /v1/projects/P/servers          {size, count, labels, request_id}
    PATCH  /v1/projects/P/servers/ID       {labels}, which are added or replaced
    DELETE /v1/projects/P/servers/ID

A POST with a request_id that its project has seen returns the same servers.
"""

import argparse
import hmac
import json
import os
import threading
import time
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any
from urllib.parse import parse_qs, unquote, urlsplit

Json = dict[str, Any]

SIZES = ["small", "large"]
QUOTA = 50
# Small, so that a provider which ignores pages is soon found out.
PAGE = 3


@dataclass
class Server:
    number: int
    project: str
    request_id: str
    size: str
    labels: dict[str, str]
    created: float = field(default_factory=time.time)

    @property
    def id(self) -> str:
        return f"srv-{self.number}"


class Cloud:
    def __init__(self, boot_seconds: float) -> None:
        self.boot_seconds = boot_seconds
        self.servers: list[Server] = []
        self.issued = 0

    def answer(self, method: str, target: str, body: Json) -> tuple[int, Json]:
        url = urlsplit(target)
        match method, [unquote(part) for part in url.path.split("/")[1:]]:
            case "GET", ["v1", "servers"]:
                return 200, self.show(self.servers)
            case "GET", ["v1", "projects", project, "servers"]:
                after = int(parse_qs(url.query).get("after", ["0"])[0])
                rest = [s for s in self.of(project) if s.number > after]
                following = rest[PAGE - 1].number if len(rest) > PAGE else None
                return 200, self.show(rest[:PAGE]) | {"next": following}
            case "POST", ["v1", "projects", project, "servers"]:
                return self.create(project, body)
            case "PATCH" | "DELETE", ["v1", "projects", project, "servers", id]:
                server = next((s for s in self.of(project) if s.id == id), None)
                if server is None:
                    return 404, {"error": f"project {project} has no server {id}"}
                if method == "PATCH":
                    server.labels.update(body["labels"])
                else:
                    self.servers.remove(server)
                return 200, {}
        return 404, {"error": "no such path"}

    def create(self, project: str, body: Json) -> tuple[int, Json]:
        request, size = body["request_id"], body["size"]
        if size not in SIZES:
            return 400, {"error": f"the size must be one of {', '.join(SIZES)}"}
        made = [s for s in self.of(project) if s.request_id == request]
        if len(self.servers) + body["count"] - len(made) > QUOTA:
            return 402, {"error": f"the quota is {QUOTA} servers"}
        while len(made) < body["count"]:
            self.issued += 1
            made.append(Server(self.issued, project, request, size, {**body["labels"]}))
            self.servers.append(made[-1])
        return 201, self.show(made)

    def of(self, project: str) -> list[Server]:
        return [server for server in self.servers if server.project == project]

    def show(self, servers: list[Server]) -> Json:
        booted = time.time() - self.boot_seconds
        records = [
            {
                "id": server.id,
                "project": server.project,
                "size": server.size,
                "status": "active" if server.created <= booted else "booting",
                "created_ms": int(1000 * server.created),
                # A range that is reserved for examples, and leads nowhere.
                "address": f"192.0.2.{server.number % 254 + 1}",
                "labels": dict(server.labels),
            }
            for server in servers
        ]
        return {"servers": records}


def serve(cloud: Cloud, port: int, token: str) -> None:
    lock = threading.Lock()

    class Handler(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"
        disable_nagle_algorithm = True

        def respond(self) -> None:
            sent = self.rfile.read(int(self.headers.get("content-length", 0)))
            status, answer = self.decide(sent)
            body = json.dumps(answer).encode()
            self.send_response(status)
            self.send_header("content-type", "application/json")
            self.send_header("content-length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

        def decide(self, sent: bytes) -> tuple[int, Json]:
            offered = self.headers.get("authorization", "").encode()
            if not hmac.compare_digest(offered, f"Bearer {token}".encode()):
                return 401, {"error": "the token is missing or wrong"}
            try:
                with lock:
                    return cloud.answer(
                        self.command, self.path, json.loads(sent or "{}")
                    )
            except (KeyError, TypeError, ValueError) as error:
                return 400, {"error": f"malformed request: {error!r}"}

        do_GET = do_POST = do_PATCH = do_DELETE = respond

    class Listener(ThreadingHTTPServer):
        request_queue_size = 64

    with Listener(("127.0.0.1", port), Handler) as listener:
        print(f"listening on http://127.0.0.1:{listener.server_port}", flush=True)
        listener.serve_forever()


def main() -> None:
    parser = argparse.ArgumentParser(description="A small REST cloud.")
    parser.add_argument("--port", type=int, default=8642, help="0 picks a free one")
    parser.add_argument("--boot-seconds", type=float, default=1.0)
    options = parser.parse_args()
    if not os.environ.get("CLOUD_TOKEN"):
        parser.error("set CLOUD_TOKEN to the token that clients must send")
    serve(Cloud(options.boot_seconds), options.port, os.environ["CLOUD_TOKEN"])


if __name__ == "__main__":
    main()
