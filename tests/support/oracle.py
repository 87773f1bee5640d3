"""What the API promises, in NumPy. It shares nothing with the library.

Arrays have a leading axis of ranks. Sums are taken in float64.
"""

import ml_dtypes
import numpy as np


def _padded(count, alignment):
    return -(-count // alignment) * alignment


class Routing:
    def __init__(self, expert_ids, num_experts, capacity, alignment=1, layout="ragged"):
        self.ids = np.asarray(expert_ids)
        num_ranks = len(self.ids)
        local = num_experts // num_ranks
        self.leading = (local, capacity) if layout == "batched" else (capacity,)

        # A queue holds an expert's assignments by source rank, then token, then position.
        queues = [[] for _ in range(num_experts)]
        invalid = [0] * num_ranks
        for assignment, expert in zip(
            np.ndindex(self.ids.shape), self.ids.ravel().tolist(), strict=True
        ):
            if 0 <= expert < num_experts:
                queues[expert].append(assignment)
            elif expert != -1:
                invalid[assignment[0]] += 1

        def space(sizes):
            total = max if layout == "batched" else sum
            return total(_padded(size, alignment) for size in sizes)

        self.fields = {"counts": [], "group_sizes": [], "rows_needed": [], "num_dropped": []}
        self.is_tail = np.ones((num_ranks, np.prod(self.leading)), bool)
        kept = []
        for rank in range(num_ranks):
            own = queues[rank * local : (rank + 1) * local]
            demand = [len(queue) for queue in own]
            limit = max(demand)
            while space([min(size, limit) for size in demand]) > capacity:
                limit -= 1
            counts = [min(size, limit) for size in demand]
            sizes = [_padded(count, alignment) for count in counts]
            for expert, queue in enumerate(own):
                first = expert * capacity if layout == "batched" else sum(sizes[:expert])
                kept += [(rank, first + i, *queue[i]) for i in range(counts[expert])]
                self.is_tail[rank, first : first + sizes[expert]] = False
            values = (counts, sizes, space(demand), sum(demand) - sum(counts))
            for field, value in zip(self.fields.values(), values, strict=True):
                field.append(value)

        self.fields["num_invalid"] = invalid
        self.fields = {name: np.array(value, np.int32) for name, value in self.fields.items()}
        self.is_tail = self.is_tail.reshape(num_ranks, *self.leading)
        self._rank, self._row, *self._assignment = np.array(kept, int).reshape(-1, 5).T
        self.is_kept = np.zeros(self.ids.shape, bool)
        self.is_kept[*self._assignment] = True
        self.is_row = self.dispatch_weights(self.is_kept)

    def dispatch(self, x):
        return self._place(x[*self._assignment[:2]])

    def dispatch_weights(self, weights):
        return self._place(weights[*self._assignment])

    def combine(self, rows, weights=None):
        columns = rows.shape[1 + len(self.leading) :]
        flat = rows.reshape(len(rows), np.prod(self.leading), *columns)
        terms = flat[self._rank, self._row].astype(np.float64)
        if weights is not None:
            terms *= weights[*self._assignment].astype(np.float64).reshape(-1, *[1] * len(columns))
        y = np.zeros((*self.ids.shape[:2], *columns))
        np.add.at(y, tuple(self._assignment[:2]), terms)
        return y.astype(rows.dtype)

    def _place(self, values):
        rows = np.zeros((len(self.ids), np.prod(self.leading), *values.shape[1:]), values.dtype)
        rows[self._rank, self._row] = values
        return rows.reshape(len(rows), *self.leading, *values.shape[1:])


def sum_in_order(x, weights, holders, node_size):
    """One rank's `combine` of rows that are its tokens, summed and rounded as promised.

    `holders` has each assignment's rank, or -1.
    """

    def add(terms):
        total = np.zeros(x.shape[1:], np.float32)
        for term in terms:
            total += term
        return total.astype(x.dtype)

    def of_token(row, weights, holders):
        nodes = {}  # A dictionary keeps the order of first mention.
        for weight, rank in zip(weights, holders, strict=True):
            if rank >= 0:
                nodes.setdefault(rank // node_size, {}).setdefault(rank, []).append(weight * row)
        return add(add(map(add, ranks.values())) for ranks in nodes.values())

    return np.stack(list(map(of_token, x.astype(np.float32), weights, holders)))


def quantize(x, power_of_two=False):
    """FP8 values, and a float32 scale for each 128 of them."""
    values, scales = [], []
    with np.errstate(invalid="ignore"):
        for start in range(0, x.shape[-1], 128):
            block = x[..., start : start + 128].astype(np.float32)
            amax = np.abs(block).max(-1, keepdims=True)
            scale = np.maximum(amax, np.float32(1e-4)) / np.float32(448)
            if power_of_two:
                scale = np.exp2(np.ceil(np.log2(scale.astype(np.float64)))).astype(np.float32)
            values.append((block / scale).astype(ml_dtypes.float8_e4m3fn))
            scales.append(scale)
    return np.concatenate(values, -1), np.concatenate(scales, -1)


def dequantize(values, scales, dtype):
    factors = scales.repeat(128, -1)[..., : values.shape[-1]]
    return (values.astype(np.float32) * factors).astype(dtype)


class DenseLayer:
    """A layer whose expert `e` multiplies by `scales[e]`. It moves no rows, and drops `~kept`."""

    def __init__(self, x, expert_ids, weights, scales, kept=None):
        self.kept = (expert_ids >= 0) & (expert_ids < scales.size) if kept is None else kept
        self.ids = np.where(self.kept, expert_ids, 0)
        self.x, self.scales = x.astype(np.float64), scales.astype(np.float64)
        self.weights = np.where(self.kept, weights.astype(np.float64), 0)
        self.chosen = np.where(self.kept, self.scales.ravel()[self.ids], 0)
        self.gain = (self.weights * self.chosen).sum(-1, keepdims=True)
        self.y = (self.x * self.gain).astype(x.dtype)
        self._dtypes = (x.dtype, weights.dtype, scales.dtype)

    def gradients(self, cotangent):
        """Of `sum(y * cotangent)`, in `x`, `weights` and `scales`."""
        cotangent = cotangent.astype(np.float64)
        dots = (self.x * cotangent).sum(-1, keepdims=True)
        scales = np.bincount(self.ids.ravel(), (self.weights * dots).ravel(), self.scales.size)
        gradients = (cotangent * self.gain, self.chosen * dots, scales.reshape(self.scales.shape))
        return tuple(g.astype(dtype) for g, dtype in zip(gradients, self._dtypes, strict=True))
