"""The one cost model of a processor: the kinds of work that templates count, and what a processor pays for each."""

import math
import operator
from dataclasses import dataclass, fields


@dataclass(slots=True, unsafe_hash=True)  # never changed, but a frozen one is slower to make
class Work:
    """Each in the cycles of one core that the target's facts suggest. A price is what one of them really takes."""

    multiply_adds: float = 0  # or the loads or the latency that bound them
    loads: float = 0  # of a product's operands, which cost a little even where they are not the bound
    register_tiles: float = 0  # starting them, and storing their sums
    forward: float = 0  # Winograd's transforms of an input
    inverse: float = 0  # and those of an output, or of its gradient
    copies: float = 0  # into slabs, and between layouts
    starts: float = 0  # of tasks and of rows
    past_l1: float = 0  # what overflows the first cache
    past_l2: float = 0
    streamed: float = 0  # what is prefetched during a product, so that only the longer of the two counts
    awaited: float = 0  # memory that nothing hides

    def __add__(self, other: "Work") -> "Work":
        return Work(*map(operator.add, amounts(self), amounts(other)))

    def __rmul__(self, times: float) -> "Work":
        return Work(*[times * amount for amount in amounts(self)])

    @property
    def product(self) -> float:
        return self.multiply_adds + self.loads + self.register_tiles

    def at(self, prices: "Work") -> float:
        """In cycles."""
        paid = Work(*map(operator.mul, amounts(self), amounts(prices)))
        others: float = sum(amounts(paid)) - paid.product - paid.streamed
        return math.hypot(paid.product, paid.streamed) + others


KINDS = tuple(kind.name for kind in fields(Work))
amounts = operator.attrgetter(*KINDS)
NOMINAL = Work(*[1.0] * len(KINDS))
LOWEST_PRICE, HIGHEST_PRICE = 0.01, 100
