"""A real MinIO, which pods can reach."""

import os
import socket
import subprocess
from contextlib import contextmanager
from pathlib import Path

from pyarrow.fs import FileSelector, S3FileSystem

from pods import NODE_ADDRESS, wait_for

KEY, SECRET = "tests", "not-a-secret"


class Bucket:
    def __init__(self, name, port):
        self.name, endpoint = name, f"http://{NODE_ADDRESS}:{port}"
        self.variables = {
            "AWS_ENDPOINT_URL": endpoint,
            "AWS_REGION": "us-east-1",
            "AWS_ACCESS_KEY_ID": KEY,
            "AWS_SECRET_ACCESS_KEY": SECRET,
        }
        self._files = S3FileSystem(
            access_key=KEY,
            secret_key=SECRET,
            region="us-east-1",
            endpoint_override=endpoint,
            allow_bucket_creation=True,
        )
        wait_for(self._create)

    def _create(self):
        try:
            self._files.create_dir(self.name)
        except OSError:
            return False
        return True

    def objects(self, prefix):
        """Without what nodeferry keeps for itself."""
        top = f"{self.name}/{prefix}/"
        listed = self._files.get_file_info(FileSelector(top, allow_not_found=True, recursive=True))
        return {
            info.path.removeprefix(top): self._files.open_input_file(info.path).read()
            for info in listed
            if info.is_file and "/.nodeferry/" not in info.path
        }


@contextmanager
def bucket(name, folder):
    with socket.create_server((NODE_ADDRESS, 0)) as probe:
        port = probe.getsockname()[1]
    minio = Path(os.environ["NODEFERRY_BUCKET_TOOLS"], "minio")
    variables = {"MINIO_ROOT_USER": KEY, "MINIO_ROOT_PASSWORD": SECRET, "HOME": str(folder)}
    variables |= {"MINIO_UPDATE": "off", "MINIO_BROWSER": "off"}
    command = [minio, "server", "--quiet", f"--address={NODE_ADDRESS}:{port}", folder / "objects"]
    with subprocess.Popen(command, env=variables, stdout=subprocess.DEVNULL) as server:
        try:
            yield Bucket(name, port)
        finally:
            server.kill()
