"""Ray's command runner, over whichever transport reaches the node."""

from __future__ import annotations

import json
import os
import shlex
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import click
from ray.autoscaler._private.command_runner import is_using_login_shells
from ray.autoscaler.command_runner import CommandRunnerInterface

from ..cluster import Cluster
from ..errors import Error
from . import _head, _rsync
from ._forward import forward
from ._settings import Settings

# Ray's commands count on the user's start-up files, and most of those end early unless the shell
# is interactive. bash's complaint that it has no terminal goes to /dev/null.
_LOGIN = """\
cd || exit
command -v bash >/dev/null || exec sh -c "$2"
exec bash --login -i -c "$1" bash "$2" "$PATH" 9>&2 2>/dev/null"""
# /etc/profile drops the folders that a container's image put on PATH.
_LOGGED_IN = """\
exec 2>&9 9>&-
[ ! -f ~/.bashrc ] || . ~/.bashrc
PATH=$(IFS=:; for f in $2; do [[ :$PATH: = *:"$f":* ]] || printf %s: "$f"; done)$PATH
eval "$1\""""


class CommandFailed(click.ClickException):
    """Ray prints these attributes, and exits with the code."""

    stderr = "see above"

    def __init__(self, node: str, cmd: str, code: int) -> None:
        super().__init__(f"this ended with exit code {code} on {node}: {cmd}")
        self.cmd = cmd
        self.returncode = self.exit_code = code  # type: ignore[misc]


@dataclass(frozen=True)
class Runner(CommandRunnerInterface):
    cluster: Cluster
    node: str
    settings: Settings
    attended: bool = False
    """Whether this process's input is a user's."""
    on_silence: Callable[[], object] | None = None
    """Called when the node does not answer Ray's probe."""

    def run(
        self,
        cmd: str | None = None,
        timeout: int = 120,
        exit_on_fail: bool = False,
        port_forward: Sequence[tuple[int, int]] | tuple[int, int] | None = None,
        with_output: bool = False,
        environment_variables: Mapping[str, object] | None = None,
        run_env: str = "auto",
        ssh_options_override_ssh_key: str = "",
        shutdown_after_run: bool = False,
    ) -> Any:
        """Returns bytes, as Ray's own runners do. `timeout` is for connecting, as it is there."""
        if cmd == "uptime" and run_env == "host" and not (exit_on_fail or with_output):
            return self._probe()
        with ExitStack() as stack:
            stack.enter_context(_as_message())
            for local, remote in _pairs(port_forward):
                stack.enter_context(forward(local, remote, partial(self._command, "-i")))
            if not cmd:
                return threading.Event().wait()
            script = f"{cmd}; sudo shutdown -h now" if shutdown_after_run else cmd
            terminal = is_using_login_shells() and os.isatty(0) and os.isatty(1) and not with_output
            flag = ("-it" if terminal else "-i") if self.attended else None
            command = self._command(flag, _shell(script, environment_variables or {}))
            sys.stdout.flush()
            ended = subprocess.run(command, stdout=subprocess.PIPE if with_output else None)
        if code := ended.returncode:
            raise CommandFailed(self.node, cmd, code if code > 0 else 128 - code)
        return ended.stdout or b""

    def run_rsync_up(
        self, source: str, target: str, options: Mapping[str, Any] | None = None
    ) -> None:
        with _as_message():
            _rsync.up(self.cluster, self.node, source, target, options or {})

    def run_rsync_down(
        self, source: str, target: str, options: Mapping[str, Any] | None = None
    ) -> None:
        with _as_message():
            _rsync.down(self.cluster, self.node, source, target, options or {})

    def remote_shell_command_str(self) -> str:
        return f"nodeferry exec {shlex.quote(self.node)} -it -- bash\n"

    def run_init(
        self, *, as_head: bool, file_mounts: Mapping[str, str], sync_run_yet: bool
    ) -> bool | None:
        """Ray calls this in every `ray up`, whatever its cache of the config holds."""
        if as_head and not self.settings.on_head:
            with _as_message():
                _head.equip(self.cluster, self.node, self.settings)
        return None

    def _probe(self) -> bytes:
        """Ray would wait a quarter of an hour for an image that lacks `uptime`."""
        try:
            return self.cluster.exec(self.node, ["true"], check=True).stdout
        except Error:
            if self.on_silence:
                self.on_silence()
            raise

    def _command(self, flag: str | None, argv: Sequence[str]) -> list[str]:
        """The program itself, which knows how to handle a terminal and signals."""
        nodeferry, _ = self.cluster._api.command(self.cluster.name)
        return [*nodeferry, "exec", *([flag] if flag else []), self.node, "--", *argv]


def _shell(cmd: str, variables: Mapping[str, object]) -> list[str]:
    encode = partial(json.dumps, separators=(",", ":"))
    lines = [f"export {name}={shlex.quote(encode(value))}" for name, value in variables.items()]
    lines += [_head.USE_PACKAGE, ': "${SHELL:=/bin/sh}"']
    if not is_using_login_shells():
        return ["sh", "-c", "\n".join(["cd || exit", *lines, cmd])]
    lines += ["export OMP_NUM_THREADS=1 PYTHONWARNINGS=ignore", f"({cmd}\n)"]
    return ["sh", "-c", _LOGIN, "sh", _LOGGED_IN, "\n".join(lines)]


def _pairs(ports: Any) -> list[tuple[int, int]]:
    return [ports] if ports and isinstance(ports[0], int) else list(ports or [])


@contextmanager
def _as_message() -> Iterator[None]:
    """Ray's commands show any other exception as a traceback."""
    try:
        yield
    except Error as error:
        raise click.ClickException(str(error)) from error
