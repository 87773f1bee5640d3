"""`balance.move` in NumPy, on arrays [ranks, slots, ...]."""

import numpy as np


def sources(old, new):
    """The slot that each of `new` copies, with -1 for an empty one and -2 for an unknown expert."""

    def source(rank, slot):
        holders = np.argwhere(old == new[rank, slot]).tolist()
        if new[rank, slot] < 0 or not holders:
            return -1 if new[rank, slot] < 0 else -2
        near = [[rank, slot]] * ([rank, slot] in holders) + [h for h in holders if h[0] == rank]
        return np.ravel_multi_index(near[0] if near else holders[rank % len(holders)], old.shape)

    return np.reshape([source(*each) for each in np.ndindex(new.shape)], new.shape)


def moved(x, old, new, unknown=0):
    slots = x.reshape(old.size, *x.shape[2:])
    blanks = [np.full_like(slots[:1], unknown), np.zeros_like(slots[:1])]
    return np.concatenate([slots, *blanks])[sources(old, new)]


def moved_back(y, old, new):
    sums = np.zeros((old.size + 2, *y.shape[2:]), y.dtype)
    np.add.at(sums, sources(old, new), y)
    return sums[:-2].reshape(*old.shape, *y.shape[2:])


def on_every_rank(ranks, *arrays):
    return [np.stack([x] * ranks.size) for x in arrays]
