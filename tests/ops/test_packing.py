"""How rows are cut and packed to fit a slot."""

import pytest

from jax_ep._backends.packing import PackedRow, as_table, for_latency
from jax_ep._core.constants import MAX_FIELDS, MAX_SLOT_BYTES
from jax_ep._runtime.tuning import Buffers

every_slot = pytest.mark.parametrize("slot_bytes", [256, 1024, 14336, MAX_SLOT_BYTES])


def assert_covered_in_order(rows, widths):
    done = [0] * len(widths)
    for array, begin, size in (piece for row in rows for piece in row.pieces):
        assert begin == done[array]
        done[array] += size
    assert done == widths


@every_slot
def test_packed_rows_carry_every_byte_once(slot_bytes):
    widths = [7168, 224, 1, 3, 5, 9, 2, MAX_SLOT_BYTES, MAX_SLOT_BYTES + 1, 100_001]
    rows = PackedRow.of(widths).split(slot_bytes)
    assert_covered_in_order(rows, widths)
    for row in rows:
        assert row.bytes <= slot_bytes
        assert len({piece.array for piece in row.pieces}) == len(row.pieces) <= MAX_FIELDS
        assert row.split(slot_bytes) == [row]


@every_slot
@pytest.mark.parametrize("itemsize", [2, 4])
@pytest.mark.parametrize("count", [1, 128, 2880, 7168, 8193, 20_001])
def test_fp8_rows_hold_whole_blocks_with_their_scales(slot_bytes, itemsize, count):
    rows = PackedRow.of_fp8(count, itemsize).split(slot_bytes)
    assert_covered_in_order(rows, [count, 4 * -(-count // 128)])
    for row in rows:
        values, scales = row.pieces
        assert row.bytes <= slot_bytes
        assert values.bytes * itemsize <= MAX_SLOT_BYTES
        assert values.begin == scales.begin // 4 * 128


def test_narrow_arrays_share_a_launch_and_a_wide_one_is_cut_evenly():
    table = as_table(PackedRow.of([20_000, 100]).split(MAX_SLOT_BYTES))
    assert table.reshape(-1, 4).tolist() == [[0, 0, 0, 10112], [1, 0, 10112, 9888], [1, 1, 0, 100]]


def test_fewer_tokens_leave_room_for_wider_rows_in_latency_mode():
    buffers = Buffers(1024, 0, 0, 0, 1, 4, latency_tokens=8)
    for tokens, widths in [(8, [1024, 1024, 952]), (4, [1536, 1464]), (1, [3000])]:
        rows = for_latency(PackedRow.of([3000]), buffers, tokens)
        assert [row.pieces[0].bytes for row in rows] == widths
        assert_covered_in_order(rows, [3000])
