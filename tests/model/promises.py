"""What can be found broken."""

from dataclasses import dataclass
from enum import Enum


class Promise(Enum):
    HOME = "1. Exit 0 means home"
    KEPT = "2. Less never destroys more"
    DELETING = "3. Deleting waits"
    WHOLE = "4. Only what is whole counts"
    RECORDS = "5. A record vouches only for what is certain"
    STATUS = "6. Status never says ok for what it cannot see"
    BYTES = "A copy holds only bytes that its file had"
    PROGRESS = "With no fault outstanding, a command succeeds"
    ROUTE = "Large files take the shortest way that is open"


@dataclass
class Broken(Exception):
    promise: Promise
    detail: str

    def __str__(self) -> str:
        return f"{self.promise.value}: {self.detail}"
