"""Probes every pair of ranks, and finds the damaged and the slow.

A call ends when its slowest pair does, so only the pairs of one cell of the matrix send at a time.
In a large job a cell joins two blocks of ranks, and the steps grow only as the ranks do.
"""

import dataclasses
import itertools
import statistics
from collections.abc import Callable, Iterator

from jax_ep._job.rendezvous import Rendezvous
from jax_ep._tools.doctor.probe import Outcome, Pair

MOST_BLOCKS = 16
SLOW = 2  # Times the median of cells of the same kind.
_NAMED_PAIRS = 16  # By each process.
Step = tuple[int, int, int]  # The sending block, the receiving block, and a shift within that.


@dataclasses.dataclass(frozen=True)
class Grid:
    ranks: int
    ranks_per_node: int

    @property
    def block_size(self) -> int:
        """Blocks and nodes nest."""
        node = self.ranks_per_node if self.ranks_per_node < self.ranks else 1
        sizes = itertools.count(-(-self.ranks // MOST_BLOCKS))
        return next(size for size in sizes if node % size == 0 or size % node == 0)

    @property
    def blocks(self) -> list[range]:
        size = self.block_size
        return [range(first, min(first + size, self.ranks)) for first in range(0, self.ranks, size)]

    def steps(self) -> Iterator[Step]:
        blocks = range(len(self.blocks))
        return filter(self.pairs, itertools.product(blocks, blocks, range(self.block_size)))

    def pairs(self, step: Step) -> list[Pair]:
        (a, b, shift), size = step, self.block_size
        pairs = ((a * size + i, b * size + (i + shift) % size) for i in range(size))
        return [pair for pair in pairs if pair[0] != pair[1] and max(pair) < self.ranks]

    def crosses(self, step: Step) -> bool:
        return any(
            a // self.ranks_per_node != b // self.ranks_per_node for a, b in self.pairs(step)
        )


@dataclasses.dataclass(frozen=True)
class Slow:
    cells: list[Pair]
    pair: Pair | None  # The slowest of the slowest cell, unless none is slow by itself.
    ratio: float


@dataclasses.dataclass(frozen=True)
class Survey:
    grid: Grid
    seconds: dict[Pair, float]  # Each cell's slowest step.
    damaged: list[Pair]  # Some of them.
    num_damaged: int
    slow: Slow | None


class Surveyor:
    """Every process makes it, and calls `run`."""

    def __init__(
        self, probe: Callable[[list[Pair]], Outcome], grid: Grid, rendezvous: Rendezvous
    ) -> None:
        self._probe, self._grid, self._rendezvous = probe, grid, rendezvous
        self._damaged: set[Pair] = set()

    def run(self, *, find_slow: bool) -> Survey:
        self._send([(rank, rank) for rank in range(self._grid.ranks)])  # It also compiles.
        worst = self._time_cells()
        slow = self._find_slow(worst) if find_slow else None
        own = len(self._damaged), sorted(self._damaged)[:_NAMED_PAIRS]
        damage = self._rendezvous.gather("compare checksums", own).values()
        return Survey(
            self._grid,
            {cell: seconds for cell, (seconds, _) in worst.items()},
            sorted((a, b) for _, pairs in damage for a, b in pairs),
            sum(count for count, _ in damage),
            slow,
        )

    def _send(self, pairs: list[Pair]) -> float:
        """The seconds, or 0 if no rank of this process received."""
        outcome = self._probe(pairs)
        self._damaged.update(outcome.damaged)
        return outcome.seconds or 0

    def _time_cells(self) -> dict[Pair, tuple[float, Step]]:
        timed = sorted((self._send(self._grid.pairs(step)), step) for step in self._grid.steps())
        own = {step[:2]: (seconds, step) for seconds, step in timed if seconds}  # The last stays.
        shared = self._rendezvous.gather("share times", list(own.values())).values()
        return {
            (a, b): (seconds, (a, b, shift))
            for seconds, (a, b, shift) in sorted(itertools.chain(*shared))
        }

    def _find_slow(self, worst: dict[Pair, tuple[float, Step]]) -> Slow | None:
        kinds = {cell: self._grid.crosses(step) for cell, (_, step) in worst.items()}
        usual = {
            kind: statistics.median_low(worst[cell][0] for cell in worst if kinds[cell] == kind)
            for kind in set(kinds.values())
        }
        ratios = {cell: seconds / usual[kinds[cell]] for cell, (seconds, _) in worst.items()}
        # A host's hiccup does not come twice.
        suspects = sorted(cell for cell, ratio in ratios.items() if ratio > SLOW)
        again = self._time_each([self._grid.pairs(worst[cell][1]) for cell in suspects])
        for cell, seconds in zip(suspects, again, strict=True):
            worst[cell] = min(worst[cell], (seconds, worst[cell][1]))
            ratios[cell] = worst[cell][0] / usual[kinds[cell]]
        if not (cells := [cell for cell in suspects if ratios[cell] > SLOW]):
            return None

        slowest = max(cells, key=ratios.__getitem__)
        pairs = self._grid.pairs(worst[slowest][1])
        seconds, pair = max(zip(self._time_each([[each] for each in pairs]), pairs, strict=True))
        alone = seconds > SLOW * usual[kinds[slowest]]
        return Slow(cells, pair if alone else None, ratios[slowest])

    def _time_each(self, steps: list[list[Pair]]) -> list[float]:
        shared = self._rendezvous.gather("share times", list(map(self._send, steps)))
        return [max(each) for each in zip(*shared.values(), strict=True)]
