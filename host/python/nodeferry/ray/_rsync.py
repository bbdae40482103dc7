"""rsync's rules for paths and patterns, in terms of `cp` and `sync`."""

from __future__ import annotations

import os
import posixpath
import re
import subprocess
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import Any

from ..cluster import Cluster
from ..errors import NotFoundError, TransferError

# For each path that $1 names, and each filter file in it: a kind, a path and a text.
_SURVEY = r"""
source=$1; shift; IFS=
[ -e "$source" ] && set -f
for path in $source; do
  case $path in /*) ;; *) path=./$path ;; esac
  if [ -d "$path" ] && [ ! -L "$path" ]; then
    printf 'folder\0%s\0\0' "$path"
    for name; do
      (cd "$path" && find . -type f -name "$name" -exec sh -c \
        'for f; do printf "filter\0%s\0" "$f"; tr -d "\0" <"$f"; printf "\0"; done' sh {} +)
    done
  elif [ -e "$path" ] || [ -L "$path" ]; then
    printf 'file\0%s\0\0' "$path"
  fi
done
true
"""


@dataclass
class _Source:
    path: str
    is_folder: bool
    filters: list[tuple[str, str]] = field(default_factory=list)
    """The path of each filter file from this folder, and its text."""

    @property
    def name(self) -> str:
        """What it is called in the target. Nothing, if its contents go there."""
        name = posixpath.basename(self.path)
        return "" if name in (".", "..") else name


def up(cluster: Cluster, node: str, source: str, target: str, options: Mapping[str, Any]) -> None:
    source = os.path.expanduser(source)
    survey = subprocess.run(_survey(source, options), stdout=subprocess.PIPE, check=True).stdout
    for each, place, exclude in _plan(survey, source, target, options):
        if each.is_folder:
            cluster.sync_up(node, each.path, place, exclude=exclude, links="keep")
        else:
            cluster.copy_to(node, each.path, place, links="keep")


def down(cluster: Cluster, node: str, source: str, target: str, options: Mapping[str, Any]) -> None:
    from_home = f".{source[1:]}" if source == "~" or source.startswith("~/") else source
    command = ["sh", "-c", 'cd && exec "$@"', "sh", *_survey(from_home, options)]
    survey = cluster.exec(node, command, check=True).stdout
    for each, place, exclude in _plan(survey, f"{node}:{source}", target, options):
        # The name decides where the copy lands, and it is the node's word.
        if not _answers(posixpath.basename(each.path), posixpath.basename(from_home)):
            raise TransferError(f"{node} offered {each.path!r}, which {source} does not name")
        if each.is_folder:
            cluster.sync_down(node, each.path, place, exclude=exclude, links="keep")
        else:
            cluster.copy_from(node, each.path, place, links="keep")


def _answers(name: str, asked: str) -> bool:
    is_hidden = name[:1] in ("", ".") and not asked.startswith(".")
    return name == asked or (fnmatchcase(name, asked.replace("[^", "[!")) and not is_hidden)


def _survey(source: str, options: Mapping[str, Any]) -> list[str]:
    return ["sh", "-c", _SURVEY, "sh", source, *(options.get("rsync_filter") or [])]


def _plan(
    survey: bytes, asked: str, target: str, options: Mapping[str, Any]
) -> Iterator[tuple[_Source, str, list[str]]]:
    sources: list[_Source] = []
    fields = map(os.fsdecode, survey.split(b"\0"))
    for kind, path, text in zip(fields, fields, fields, strict=False):
        if kind != "filter":
            sources.append(_Source(path, kind == "folder"))
        elif sources:
            sources[-1].filters.append((path, text))
    if not sources:
        raise NotFoundError(f"there is no {asked}")
    for source in sources:
        if source.is_folder:
            exclude = list(_exclusions(source, options.get("rsync_exclude") or []))
            yield source, posixpath.join(target, source.name), exclude
        else:
            yield source, posixpath.join(target, "") if len(sources) > 1 else target, []


def _exclusions(source: _Source, patterns: Sequence[str]) -> Iterator[str]:
    """As .gitignore would have them. For rsync only a leading `/` anchors, and `!` is a letter."""
    top = f"{source.name}/" if source.name else ""
    for pattern in map(_escaped, patterns):
        # rsync matches the folder's own name too, if it copies that.
        if top and (inside := _after(pattern.removeprefix("/"), top)):
            yield f"/{inside}"
        if not (top and pattern.startswith("/")):
            yield _within("", pattern)
    for path, text in source.filters:
        folder = "".join(f"\\{c}" if c in "\\*?[]{}" else c for c in posixpath.dirname(path)[1:])
        lines = (line for line in text.splitlines() if line and line[0] not in "#;")
        yield from (_within(folder, _escaped(line)) for line in lines)


def _escaped(pattern: str) -> str:
    """Braces, a bracket that is never closed and a last backslash are letters to rsync."""
    return re.sub(r"(\\.|\[.+?\])|[{}[\\]", lambda found: found[1] or f"\\{found[0]}", pattern)


def _after(text: str, start: str) -> str:
    return text[len(start) :] if text.startswith(start) else ""


def _within(folder: str, pattern: str) -> str:
    return f"{folder}{pattern}" if pattern.startswith("/") else f"{folder}/**/{pattern}"
