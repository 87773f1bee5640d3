"""Checks of single options."""

import operator
from typing import Any

import numpy as np


def positive_int(name: str, value: Any) -> int:
    try:
        number = None if isinstance(value, bool) else operator.index(value)
    except TypeError:
        number = None
    if number is None:
        raise TypeError(
            f"`{name}` is {value!r}, but must be an integer that is known before tracing. "
            "Pass a Python int."
        )
    if number < 1:
        raise ValueError(f"`{name}` is {number}, but must be at least 1.")
    return number


def flag(name: str, value: Any) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise TypeError(f"`{name}` is {value!r}, but must be True or False.")
    return bool(value)


def one_of(name: str, value: Any, choices: tuple[str | None, ...]) -> Any:
    if not isinstance(value, str | None) or value not in choices:
        listed = ", ".join(map(repr, choices))
        raise ValueError(f"`{name}` is {value!r}, but must be one of {listed}.")
    return value


def round_up(value: Any, multiple: int) -> Any:
    return (value + multiple - 1) // multiple * multiple
