"""Tasks that the scheduler lays out itself, so that the client's message stays short."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from ctrlr.distributed.homes import Homes, Ref


class PinnedCall(NamedTuple):
    worker: str
    function: Callable[..., Any]
    given: Sequence[Any]


class TaskGraph(NamedTuple):
    """Collects calls. Each is pure, and an argument that is a `Ref` stands for that result."""

    name: str
    homes: Homes
    calls: dict[str, PinnedCall]

    def call(self, place: int, label: object, function: Callable[..., Any], *given: Any) -> Ref:
        """At the home of that number. With the function and that, `label` must be unique."""
        key = f"{function.__name__}-{self.name}-{place}-{label}"
        self.calls[key] = PinnedCall(self.homes.worker(place), function, given)
        return Ref(key)

    def reduce(self, function: Callable[[Any, Any], Any], refs: dict[int, Ref]) -> Ref:
        """Join neighbours in a tree that depends on their number alone, and so does rounding."""
        level = list(refs.items())
        while len(level) > 1:
            joined = [
                (place, self.call(place, len(level), function, left, right))
                for (place, left), (_, right) in zip(level[::2], level[1::2], strict=False)
            ]
            level = [*joined, *level[2 * len(joined) :]]
        return level[0][1]


# A function of a module, with its arguments bound. It returns the results that are wanted.
Plan = Callable[[TaskGraph], Sequence[Ref]]
