"""HTTP requests, as far as a provider's `http` grant allows."""

import json
import urllib.parse
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from wit_world.imports import http, types

from .errors import failure

_KINDS: list[tuple[set[int], types.ErrorKind]] = [
    ({400, 422}, types.ErrorKind_InvalidConfig()),
    ({401, 403}, types.ErrorKind_Denied()),
    ({404, 410}, types.ErrorKind_NotFound()),
    ({409, 412}, types.ErrorKind_Conflict()),
    ({429}, types.ErrorKind_Throttled()),
    ({408, 500, 502, 503, 504}, types.ErrorKind_Unavailable()),
]


@dataclass(frozen=True)
class Response:
    status: int
    headers: dict[str, str]
    """By their names in lower case."""
    body: bytes

    def json(self) -> Any:
        return json.loads(self.body)

    def success(self) -> "Response":
        """Turns a status other than 2xx into the error that it usually means."""
        if 200 <= self.status < 300:
            return self
        kind = next((kind for known, kind in _KINDS if self.status in known), None)
        excerpt = self.body.decode(errors="replace").strip()[:300]
        wait = self.headers.get("retry-after", "")
        wait_ms = min(1000 * int(wait), 2**63) if wait.isdecimal() else None
        raise failure(f"the server answered {self.status}: {excerpt}", kind, wait_ms)


def escape(text: str) -> str:
    """Makes text safe as one segment of a path, or as a name or value in a query."""
    return urllib.parse.quote(text, safe="")


def send(
    method: str,
    url: str,
    *,
    body: object = None,
    headers: Mapping[str, str] | None = None,
    credential: str | None = None,
    timeout_ms: int | None = None,
) -> Response:
    """Any status is a response. A `body` other than bytes is sent as JSON.

    The host adds, or signs with, the config's credential of the name `credential`.
    """
    sent = {name.lower(): value for name, value in (headers or {}).items()}
    if body is None or isinstance(body, bytes):
        data = body or b""
    else:
        data = json.dumps(body).encode()
        sent.setdefault("content-type", "application/json")
    pairs = list(sent.items())
    reply = http.send(
        http.Request(method, url, pairs, data, credential, timeout_ms, [])
    )
    return Response(reply.status, dict(reply.headers), reply.body)
