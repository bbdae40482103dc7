"""The command runner, on a local node."""

import hashlib
import json
import os
import shlex
import socket
import subprocess
import sys
import threading
import urllib.request
from contextlib import suppress
from pathlib import Path

import click
import pytest
from nodeferry import Completed
from nodeferry._binary import find_binary

from launcher import COMPONENTS, WORKER, open_provider
from pods import wait_for

pytestmark = pytest.mark.oldest

TREE = {
    "top/a.txt": "",
    "top/b c.txt": "",
    "top/x.log": "",
    "top/.ignore": "# a comment\n*.log\n*.{txt,md}\n[x\n",
    "top/sub/a.txt": "",
    "top/sub/y.log": "",
    "top/sub/.ignore": "/here\n",
    "top/sub/here": "",
    "top/sub/deep/here": "",
}


def runner_of(provider):
    """And the home of its node."""
    [node] = provider.create_node({}, WORKER, 1)
    runner = provider.get_command_runner("", node, {}, "test", subprocess, True)
    return runner, Path(runner.run("pwd", with_output=True).decode().strip())


@pytest.fixture(scope="module")
def node():
    with open_provider({"plugin": "local"}) as provider:
        yield runner_of(provider)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def files(folder):
    return {str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file()}


def test_commands_get_a_login_shell_and_json_variables_and_give_bytes(node, capfd):
    runner, home = node
    (home / ".bashrc").write_text("case $- in *i*) export FROM=bashrc ;; esac")
    variables = {"RESOURCES": {"CPU": 1, "it's": 2}}
    script = r'printf "\377%s %s" "$FROM" "$RESOURCES" # a comment'
    printed = runner.run(script, with_output=True, environment_variables=variables)
    assert printed == b"""\xffbashrc {"CPU":1,"it's":2}"""
    with pytest.raises(click.ClickException) as failure:
        runner.run("echo why >&2; exit 9")
    assert failure.value.exit_code == 9 and capfd.readouterr().err == "why\n"


# What `rsync -a` makes of each.
ALL = {name.removeprefix("top/") for name in TREE}
COPIES = [
    ("top/", "out", {}, {f"out/{name}" for name in ALL}),
    ("top", "out", {}, {f"out/top/{name}" for name in ALL}),
    ("top/a.txt", "out", {}, {"out"}),
    ("top/b c.txt", "out/", {}, {"out/b c.txt"}),
    ("top/*.txt", "out", {}, {"out/a.txt", "out/b c.txt"}),
    (
        "top/",
        "out",
        {"rsync_filter": [".ignore"], "rsync_exclude": [".ignore", "/a.txt", "!*"]},
        {"out/b c.txt", "out/sub/a.txt", "out/sub/deep/here"},
    ),
    (
        "top",
        "out",
        {"rsync_exclude": ["/top/a.txt", "/x.log", "deep/here", ".*", "top/sub/y.*"]},
        {f"out/top/{name}" for name in ("b c.txt", "x.log", "sub/a.txt", "sub/here")},
    ),
]


@pytest.mark.parametrize(("source", "target", "options", "expected"), COPIES)
def test_copies_follow_rsyncs_rules(node, tmp_path, source, target, options, expected):
    runner, home = node
    there = home / tmp_path.name
    for folder in (tmp_path, there):
        for name, text in TREE.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_text(text)
    runner.run_rsync_up(f"{tmp_path}/{source}", f"~/{there.name}/{target}", options)
    runner.run_rsync_down(f"~/{there.name}/{source}", f"{tmp_path}/{target}", options)
    assert files(there) - set(TREE) == files(tmp_path) - set(TREE) == expected


def test_a_missing_source_is_an_error(node, tmp_path):
    with pytest.raises(click.ClickException, match=r"there is no .*:~/absent"):
        node[0].run_rsync_down("~/absent", str(tmp_path))


@pytest.mark.parametrize(("asked", "offered"), [("logs", "other"), ("logs", "logs/"), ("*", ".rc")])
def test_a_node_cannot_choose_where_its_files_land(node, tmp_path, monkeypatch, asked, offered):
    runner, _ = node
    answer = Completed(0, f"folder\0./{offered}\0\0".encode(), b"")
    monkeypatch.setattr(runner.cluster, "exec", lambda *_, **__: answer)
    with pytest.raises(click.ClickException, match="does not name"):
        runner.run_rsync_down(asked, str(tmp_path))


def test_a_port_is_forwarded_while_the_command_runs(node):
    runner, _ = node
    blob = os.urandom(1_000_000)
    with socket.create_server(("127.0.0.1", 0)) as server:
        ports = free_port(), server.getsockname()[1]
        client = (
            f"import socket, sys; s = socket.create_connection(('127.0.0.1', {ports[0]})); "
            "s.sendall(b'ask'); s.shutdown(1); sys.stdout.buffer.write(s.makefile('rb').read())"
        )

        def answer():
            with server.accept()[0] as connection, connection.makefile("rb") as asked:
                connection.sendall(asked.read() + blob)

        threading.Thread(target=answer, daemon=True).start()
        command = shlex.join([sys.executable, "-c", client])
        assert runner.run(command, port_forward=ports, with_output=True) == b"ask" + blob
        socket.create_server(("127.0.0.1", ports[0])).close()
        with pytest.raises(click.ClickException, match="cannot forward port"):
            runner.run("true", port_forward=[ports[::-1]])


@pytest.fixture
def registry(tmp_path):
    address = f"127.0.0.1:{free_port()}"
    storage = {"filesystem": {"rootdirectory": str(tmp_path / "registry")}}
    config = tmp_path / "registry.yaml"
    config.write_text(json.dumps({"version": "0.1", "storage": storage, "http": {"addr": address}}))
    program = Path(os.environ["NODEFERRY_REGISTRY_TOOLS"], "debian/usr/bin/docker-registry")

    def answers():
        with suppress(OSError), urllib.request.urlopen(f"http://{address}/v2/"):
            return True

    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with subprocess.Popen([program, "serve", config], **quiet) as server:
        try:
            wait_for(answers)
            yield address
        finally:
            server.kill()


def test_a_head_gets_plugins_by_digest_and_keeps_only_the_credentials_named(registry, tmp_path):
    name = f"oci://{registry}/team/local:1"
    subprocess.run([find_binary(), "plugin", "push", "local", name], check=True)
    (tmp_path / "token").write_text("not-a-secret")
    plugin = {"plugin": name, "grants": {"connect": {"local": True}}}
    job = {"from": "*:out", "to": "./out", "policy": {"plugin": str(COMPONENTS / "live.wasm")}}
    rest = {
        "sync": {"out": job},
        "credentials": {"token": {"file": str(tmp_path / "token"), "hosts": ["a.test"]}},
    }
    with open_provider(plugin, {"head_credentials": ["token"]}, **rest) as provider:
        runner, home = runner_of(provider)
        runner.run_init(as_head=False, file_mounts={}, sync_run_yet=True)
        assert not list(home.glob("*nodeferry-ray*"))
        runner.run_init(as_head=True, file_mounts={}, sync_run_yet=True)

        def on_head(path):
            return (home / path.removeprefix("~/")).read_bytes()

        config = json.loads(on_head("nodeferry-ray.yaml"))
        for use, source in [
            (config["provider"], "local"),
            (config["sync"]["out"]["policy"], "live"),
        ]:
            component = (COMPONENTS / f"{source}.wasm").read_bytes()
            assert on_head(use["plugin"]) == component
            assert hashlib.sha256(component).hexdigest() in use["plugin"]
        assert on_head(config["credentials"]["token"]["file"]) == b"not-a-secret"

        with open_provider(plugin, {"send_package": False}, provider.cluster_name, **rest) as later:
            again = later.get_command_runner("", runner.node, {}, "test", subprocess, True)
            again.run_init(as_head=True, file_mounts={}, sync_run_yet=False)
            left = {name.split("/")[0] for name in files(home / ".nodeferry-ray")}
            assert left == {"check", "plugins"}
