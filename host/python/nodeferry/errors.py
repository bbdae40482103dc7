"""What nodeferry raises. Each message names the cause and the remedy."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .records import Completed


class Error(Exception):
    """Any failure of nodeferry."""

    code: str | None = None
    """Which error it is, such as `source-missing`. Go by this, and not by the message."""
    category: str | None = None
    """Why a provider could not launch a node, if it said."""
    retry_after: float | None = None
    """Seconds to wait before trying again, if that is known."""


class UsageError(Error):
    """The call or the config is wrong. Trying again cannot help."""


class NotFoundError(Error):
    """There is no such node, path, job or cluster."""


class DeniedError(Error):
    """A token, a grant or a permission is missing."""


class ConflictError(Error):
    """Something else is in the way."""


class QuotaError(Error):
    """The server refused to go over one of the tenant's quotas."""

    quota: str | None = None


class UnavailableError(Error):
    """Something could not be reached. Trying again may help."""


class HostError(UnavailableError):
    """The host or server did not start, or went away. A call under way may have taken effect."""


class TransferError(Error):
    """A copy or a flush did not bring everything across."""


class CommandError(Error):
    """A command that was run with `check=True` failed."""

    completed: Completed


_KINDS: dict[str, type[Error]] = {
    "usage": UsageError,
    "not-found": NotFoundError,
    "unauthorized": DeniedError,
    "denied": DeniedError,
    "conflict": ConflictError,
    "over-quota": QuotaError,
    "too-large": QuotaError,
    "unavailable": UnavailableError,
}


def _from_reply(problem: Mapping[str, Any]) -> Error:
    error = _KINDS.get(problem.get("kind", ""), Error)(problem.get("message", "no reason given"))
    error.code = problem.get("code")
    error.category = problem.get("category")
    error.retry_after = problem.get("retry_after")
    if isinstance(error, QuotaError):
        error.quota = problem.get("quota")
    return error
