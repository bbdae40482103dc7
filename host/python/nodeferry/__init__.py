"""Runs commands on, and moves files between, the nodes of a Ray or Dask cluster."""

from .cluster import Cluster
from .errors import (
    CommandError,
    ConflictError,
    DeniedError,
    Error,
    HostError,
    NotFoundError,
    QuotaError,
    TransferError,
    UnavailableError,
    UsageError,
)
from .records import Checkpoint, Completed, Copied, Flushed, Hop, Job, Node, Restored

__all__ = [
    "Checkpoint",
    "Cluster",
    "CommandError",
    "Completed",
    "ConflictError",
    "Copied",
    "DeniedError",
    "Error",
    "Flushed",
    "Hop",
    "HostError",
    "Job",
    "Node",
    "NotFoundError",
    "QuotaError",
    "Restored",
    "TransferError",
    "UnavailableError",
    "UsageError",
]
