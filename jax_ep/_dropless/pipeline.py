"""The order in which a layer's parts travel and are multiplied.

XLA has one whole call under way at a time, and left to itself puts all independent work under the
last. So the work goes in steps, each with one transfer and its products, and barriers between them.
"""

from collections.abc import Generator, Iterator, Sequence
from typing import Any

from jax import lax

from jax_ep._experts.operation import yielding_sms

# A job yields its input, and then the result of each stage. It goes on with what it is sent back,
# which is the same value past any barrier. A part's stages are a dispatch, two products and a
# combine.
Job = Generator[Any, Any, Any]


def run_staggered(
    parts: Sequence[Job], shares: Sequence[int], *, longer_product: int, after: Sequence[Job] = ()
) -> list[Any]:
    """Returns what the jobs return.

    Args:
        parts: A job for each part.
        shares: Their relative sizes.
        longer_product: Which of a part's products takes longer, 0 or 1.
        after: Jobs of one stage that need all parts' products. Each hides one of the last combines.
    """
    jobs = [*parts, *after]
    values = [next(job) for job in jobs]
    is_split = len(parts) > 1
    with yielding_sms(is_split):
        for number, step in enumerate(steps(shares, longer_product, len(after))):
            if number and is_split:
                values = lax.optimization_barrier(values)
            for job in step:
                values[job] = jobs[job].send(values[job])
    return list(map(_finish, jobs, values))


def steps(shares: Sequence[int], longer_product: int, after: int) -> Iterator[list[int]]:
    """For each step, the jobs that advance by a stage. Those `after` follow the parts."""
    count, lag = len(shares), max(after, 1)
    yield [0]
    for part in range(count):
        travelling = [other for other in (part + 1, part - lag) if 0 <= other < count]
        if len(travelling) < 2:
            yield [*travelling, part, part]
            continue
        travelling.sort(key=shares.__getitem__)
        for other in travelling if longer_product else reversed(travelling):
            yield [other, part]
    for i in range(lag):
        yield [job for job in (count - lag + i, count + i) if 0 <= job < count + after]


def _finish(job: Job, value: Any) -> Any:
    try:
        job.send(value)
    except StopIteration as end:
        return end.value
    raise AssertionError("A job has more stages than the pipeline.")
