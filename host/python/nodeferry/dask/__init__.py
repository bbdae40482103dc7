"""nodeferry for Dask: from a future to its node, and workers on any provider."""

from .cluster import NodeCluster
from .futures import describe, keep_history
from .tasks import Task, Tasks

__all__ = ["NodeCluster", "Task", "Tasks", "describe", "keep_history"]
