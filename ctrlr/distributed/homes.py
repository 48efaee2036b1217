"""Which worker holds what. The scheduler works this out too, so it must be brief to tell."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Ref:
    """The result of a task. It stays on its worker for as long as the client has the future."""

    key: str
    future: Any = field(default=None, compare=False)

    def __reduce__(self) -> tuple[Any, ...]:
        return Ref, (self.key,)


@dataclass(frozen=True)
class Homes:
    """Shards and ranges are dealt out by their numbers, and move only when their worker is lost."""

    name: str
    rosters: tuple[tuple[str, ...], ...]  # the workers at first, and then after each loss

    def worker(self, place: int) -> str:
        return self._settled(place)[0]

    def kept(self, function: Callable[..., Any], place: int) -> Ref:
        """The result of a call that is made once at each home of that number."""
        return Ref(f"{function.__name__}-{self.name}-{place}-{self._settled(place)[1]}")

    def _settled(self, place: int) -> tuple[str, int]:
        """The worker, and since which roster."""
        worker, since, turn = "", 0, place
        for number, roster in enumerate(self.rosters):
            if worker not in roster:
                worker, since = roster[(turn + number) % len(roster)], number
                turn //= len(roster)
        return worker, since
