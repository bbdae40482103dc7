"""A real MinIO, and an S3 client that shares nothing with nodeferry's."""

import hashlib
import hmac
import http.client
import os
import socket
import subprocess
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import quote, urlencode
from xml.etree import ElementTree

from waiting import wait_for

KEY = "model"
SECRET = "not-a-secret"
REGION = "us-east-1"


@contextmanager
def minio(folder: Path) -> Iterator[int]:
    """Runs a server, and yields its port on the loopback address."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    tools = os.environ.get("NODEFERRY_BUCKET_TOOLS", "~/.cache/nodeferry-dev/buckets/bin")
    program = Path(tools).expanduser() / "minio"
    command = [str(program), "server", "--quiet", f"--address=127.0.0.1:{port}", f"{folder}/data"]
    variables = {
        "HOME": str(folder),
        "MINIO_ROOT_USER": KEY,
        "MINIO_ROOT_PASSWORD": SECRET,
        "MINIO_UPDATE": "off",
        "MINIO_BROWSER": "off",
    }
    with subprocess.Popen(command, env=variables, stdout=subprocess.DEVNULL) as server:
        try:
            yield port
        finally:
            server.kill()


def signed_headers(method: str, host: str, path: str, query: str) -> dict[str, str]:
    """Signs a request with AWS's Signature Version 4."""
    now = time.strftime("%Y%m%dT%H%M%SZ", time.gmtime())
    payload = "UNSIGNED-PAYLOAD"
    headers = {"host": host, "x-amz-content-sha256": payload, "x-amz-date": now}
    names = ";".join(headers)
    lines = [f"{name}:{value}" for name, value in headers.items()]
    request = "\n".join([method, path, query, *lines, "", names, payload])
    scope = f"{now[:8]}/{REGION}/s3/aws4_request"
    text = "\n".join(["AWS4-HMAC-SHA256", now, scope, hashlib.sha256(request.encode()).hexdigest()])
    digest = f"AWS4{SECRET}".encode()
    for part in [*scope.split("/"), text]:
        digest = hmac.digest(digest, part.encode(), "sha256")
    fields = f"Credential={KEY}/{scope}, SignedHeaders={names}, Signature={digest.hex()}"
    return {**headers, "authorization": f"AWS4-HMAC-SHA256 {fields}"}


class Bucket:
    """A new bucket, of which only the keys below `prefix` are used."""

    def __init__(self, port: int, name: str, prefix: str) -> None:
        self.port = port
        self.name = name
        self.prefix = f"{prefix}/"
        self.uri = f"s3://{name}/{prefix}"
        self._by_etag: dict[str, bytes] = {}
        wait_for("MinIO to make a bucket", self._create, pause=0.2)

    def put(self, path: str, data: bytes) -> None:
        self._request("PUT", self.prefix + path, body=data)

    def objects(self) -> dict[str, bytes]:
        """Every object, by its path below the prefix."""
        while True:
            try:
                return {key.removeprefix(self.prefix): self._get(key, e) for key, e in self._list()}
            except FileNotFoundError:
                continue  # An object was removed after it was listed.

    def _create(self) -> bool:
        try:
            self._request("PUT", "")
        except OSError:
            return False
        return True

    def _list(self) -> Iterator[tuple[str, str]]:
        query = {"list-type": "2", "prefix": self.prefix}
        while True:
            page = ElementTree.fromstring(self._request("GET", "", query))
            for item in page.iterfind("{*}Contents"):
                yield item.findtext("{*}Key", ""), item.findtext("{*}ETag", "").strip('"')
            token = page.findtext("{*}NextContinuationToken")
            if not token:
                return
            query["continuation-token"] = token

    def _get(self, key: str, etag: str) -> bytes:
        if etag in self._by_etag:
            return self._by_etag[etag]
        data = self._request("GET", key)
        self._by_etag[hashlib.md5(data).hexdigest()] = data
        return data

    def _request(
        self, method: str, key: str, query: dict[str, str] | None = None, body: bytes = b""
    ) -> bytes:
        host = f"127.0.0.1:{self.port}"
        path = quote(f"/{self.name}/{key}")
        encoded = urlencode(sorted((query or {}).items()), quote_via=quote)
        headers = signed_headers(method, host, path, encoded)
        connection = http.client.HTTPConnection(host, timeout=60)
        try:
            connection.request(method, f"{path}?{encoded}", body, headers)
            response = connection.getresponse()
            answer = response.read()
        finally:
            connection.close()
        if b"<Code>NoSuchKey</Code>" in answer:
            raise FileNotFoundError(path)
        if response.status != 200:
            raise OSError(f"{method} {path}: {response.status} {answer!r}")
        return answer
