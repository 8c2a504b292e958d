"""Keeps a sample of enough tokens from a stream of any length."""

import heapq
from dataclasses import dataclass, field

from quantd._errors import InvalidArgumentError
from quantd._model.data.tokens import Encoded
from quantd._model.forward import tokens_in

# The least is the first to be dropped. It has the negated turn of a window among its text's, and
# the record's draw. So a text gives a second window only once every other record has given one.
Rank = tuple[int, float]


@dataclass(order=True)
class Drawn:
    rank: Rank
    # Its record's place in the set, and its own in the record.
    place: tuple[int, int]
    # For messages.
    where: str = field(compare=False)
    encoded: Encoded = field(compare=False)

    @property
    def tokens(self) -> int:
        return tokens_in(self.encoded.inputs)


class Reservoir:
    def __init__(self, count: int) -> None:
        self._count, self._tokens = count, 0
        self._heap: list[Drawn] = []
        # Whether it has all that the stream had.
        self.is_all = True

    def wants(self, rank: Rank) -> bool:
        wanted = self._tokens < self._count or rank > self._heap[0].rank
        self.is_all &= wanted
        return wanted

    def add(self, drawn: Drawn) -> None:
        heapq.heappush(self._heap, drawn)
        self._tokens += drawn.tokens
        self.is_all &= self._tokens <= self._count
        while self._tokens - self._heap[0].tokens >= self._count:
            self._tokens -= heapq.heappop(self._heap).tokens

    def finish(self) -> list[Drawn]:
        """In the set's order. The one that passes the count is cut, or if it cannot be, dropped."""
        kept = list(self._heap)
        if (excess := self._tokens - self._count) > 0:
            last = kept[0]
            if last.encoded.shorten(last.tokens - excess):
                if len(kept) == 1:
                    last.encoded.losses.append(f"all but its first {self._count} tokens")
            elif len(kept) > 1:
                del kept[0]
            else:
                raise InvalidArgumentError(
                    f"{last.where} has {last.tokens} tokens, and cannot be cut; raise --tokens"
                )
        return sorted(kept, key=lambda one: one.place)
