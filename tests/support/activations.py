"""Every activation that has kernels, and its formula in NumPy."""

import jax
import numpy as np

from jax_ep import ClampedSwiGLU, Ungated, squared_relu

FUNCTIONS = {
    "silu": (jax.nn.silu, lambda x: x / (1 + np.exp(-x))),
    "gelu": (
        jax.nn.gelu,
        lambda x: x / 2 * (1 + np.tanh((2 / np.pi) ** 0.5 * (x + 0.044715 * x**3))),
    ),
    "relu": (jax.nn.relu, lambda x: np.where(x.real > 0, x, 0)),
    "squared_relu": (squared_relu, lambda x: np.where(x.real > 0, x**2, 0)),
}


def _gated(formula):
    return lambda gate, up: formula(gate) * up


def _clamped(limit, alpha, shift):
    def formula(gate, up):
        gate = np.where(gate.real > limit, limit, gate)
        up = np.where(abs(up.real) > limit, np.sign(up.real) * limit, up)
        return gate / (1 + np.exp(-alpha * gate)) * (up + shift)

    return ClampedSwiGLU(limit=limit, alpha=alpha, shift=shift), formula


# By name, what a user passes and a function of each half of the first product.
ACTIVATIONS = {
    **{name: (given, _gated(formula)) for name, (given, formula) in FUNCTIONS.items()},
    **{f"ungated {name}": (Ungated(f), formula) for name, (f, formula) in FUNCTIONS.items()},
    "GPT-OSS's clamp": _clamped(1, 2, 1),
    "DeepSeek-V4's clamp": _clamped(1.5, 1, 0),
}


def count_halves(name):
    return 1 if isinstance(ACTIVATIONS[name][0], Ungated) else 2


def value_and_slopes(name, inputs):
    """A small imaginary step gives each half's derivative, exact to the last bits."""
    formula, halves = ACTIVATIONS[name][1], np.split(inputs, count_halves(name), axis=-1)
    stepped = ([x + 1e-20j * (x is moved) for x in halves] for moved in halves)
    return formula(*halves), [1e20 * formula(*each).imag for each in stepped]
