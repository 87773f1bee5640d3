"""Rounds rows that stay on their rank, with the bits that `dispatch_fp8` would give them."""

import dataclasses
import functools

from jax import Array

from jax_ep._core import fp8
from jax_ep._core.formats import Format
from jax_ep._core.quantized import Matrix, Quantized, Rows, encode_rows, row_format
from jax_ep._experts.kernels import Launch
from jax_ep._experts.operation import Operation


def round_for(weights: Matrix, rows: Array) -> Rows:
    """The rows in the format that those weights multiply."""
    format = row_format(weights)
    return round_rows(rows, format) if format else rows


def _round_rows(launch: Launch, result: Quantized, rows: Array, format: Format) -> Quantized:
    launch = launch._replace(dtype=rows.dtype)
    return launch("round_rows", {"rounded": result}, rows=rows, format=format)[0]


@functools.partial(Operation, _round_rows)
def round_rows(rows: Array, format: Format) -> Quantized:
    rounded = encode_rows(rows, format)
    return dataclasses.replace(rounded, values=fp8.kept_narrow(rounded.values))
