"""Functions whose closed-over arrays are in the open, as gradient rules need them."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
from jax.extend.core import Jaxpr

from jax_ep._core.jax_compat import open_jaxpr


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Closure:
    """A function that returns one array. Its leaves are the arrays that it closed over."""

    arrays: list[Any]
    jaxpr: Jaxpr = jax.tree.static()
    is_typed: bool = jax.tree.static(default=True)  # Whether it tracks the mesh axes that vary.

    @classmethod
    def trace(cls, function: Callable[..., jax.Array], *examples: Any) -> "Closure":
        """The result takes only arguments of the examples' types."""
        traced = jax.make_jaxpr(functools.partial(function))(*examples)  # JAX has not cached this.
        return cls(list(traced.consts), open_jaxpr(traced))

    def __call__(self, *arguments: Any) -> jax.Array:
        return jax.core.eval_jaxpr(self.jaxpr, (), *self.arrays, *jax.tree.leaves(arguments))[0]


def closures_in(tree: Any) -> list[Closure]:
    leaves = jax.tree.leaves(tree, lambda x: isinstance(x, Closure))
    return [leaf for leaf in leaves if isinstance(leaf, Closure)]
