"""What `overlap_report` returns."""

import collections
import dataclasses
import itertools
import re

_PLUMBING = re.compile(
    r"(jvp\()*(jit\(.*)?\)*|shard_map|closed_call|checkpoint|body|jax_ep_\w+|ffi_call"
)
_BACKWARD = re.compile(r"transpose\((jvp\()+(jit\(.*)?\)+")
_PLAIN_WORDS = {"rematted_computation": "remat", "while": "loop"}


@dataclasses.dataclass(frozen=True)
class Transfer:
    """One call of the kernels. Work is named by JAX's name stack, as in a profiler's trace.

    Attributes:
        operation: Such as "plan", "dispatch" or "combine".
        mode: "throughput" or "latency".
        scope: The name stack of the call.
        gemms: The matrix multiplications that run while it travels.
        other_work: The other kernels that do.
        note: Why nothing can run meanwhile, if the schedule's order is not the cause.
    """

    operation: str
    mode: str
    scope: str
    gemms: tuple[str, ...] = ()
    other_work: tuple[str, ...] = ()
    note: str = ""

    @property
    def exposed(self) -> bool:
        """Whether nothing at all runs while it travels."""
        return not (self.gemms or self.other_work)


@dataclasses.dataclass(frozen=True)
class OverlapReport:
    """The transfers in the order in which they start. Those of a loop stand once."""

    transfers: tuple[Transfer, ...]

    def __str__(self) -> str:
        if not self.transfers:
            return "The program calls none of jax_ep's kernels. The xla back end has none."
        rows = [("transfer", "mode", "in", "under it")]
        rows += [(t.operation, t.mode, _short(t.scope), _work(t)) for t in self.transfers]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def _short(scope: str) -> str:
    names = (name for name in scope.split("/") if not _PLUMBING.fullmatch(name))
    words = ("backward" if _BACKWARD.fullmatch(n) else _PLAIN_WORDS.get(n, n) for n in names)
    return "/".join(word for word, _ in itertools.groupby(words)) or "-"


def _work(transfer: Transfer) -> str:
    if transfer.exposed:
        return f"exposed: {transfer.note}" if transfer.note else "exposed"
    # A GEMM's scope ends with its primitive, so the name before that says more.
    names = collections.Counter(_short(s.rpartition("/")[0]).split("/")[-1] for s in transfer.gemms)
    gemms = [_count(n, "GEMM") + ("" if at == "-" else f" of {at}") for at, n in names.items()]
    others = [_count(len(transfer.other_work), "other kernel")] if transfer.other_work else []
    return ", ".join(gemms + others)


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * (number != 1)}"
