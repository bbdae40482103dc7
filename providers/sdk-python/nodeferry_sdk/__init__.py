"""Write node providers and sync policies for nodeferry.

Subclass `provider.NodeProvider` or `policy.SyncPolicy`. This is a thin layer over
`wit_world`, the bindings that componentize-py generates from wit/, which a plugin may
also use directly.

A plugin has no files at run time, so import every module at the top of one.
"""

from .description import Description, Json
from .errors import failure, invalid_config, no_capacity, not_found

__all__ = [
    "Description",
    "Json",
    "failure",
    "invalid_config",
    "no_capacity",
    "not_found",
]
