"""Functions whose closed-over arrays are in the open, as `custom_vjp` needs them."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
from jax.extend.core import Jaxpr


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Closure:
    """A function that returns one array. Its leaves are the arrays that it closed over."""

    arrays: list[Any]
    jaxpr: Jaxpr = jax.tree.static()

    @classmethod
    def trace(cls, function: Callable[..., jax.Array], *examples: Any) -> "Closure":
        """The result takes only arguments of the examples' types."""
        traced = jax.make_jaxpr(function)(*examples)
        return cls(list(traced.consts), traced.jaxpr)

    def __call__(self, *arguments: Any) -> jax.Array:
        return jax.core.eval_jaxpr(self.jaxpr, self.arrays, *jax.tree.leaves(arguments))[0]
