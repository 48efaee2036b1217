"""Blocks as LibSVM or libffm text, in the plain form that every peer reads."""

import numpy as np

from ctrlr.data.block import Block
from ctrlr.io.formatting import NUMBER_BYTES, put_float32, put_integer, put_number
from ctrlr.runtime.arrays import Array
from ctrlr.runtime.intrinsics import store_u64
from ctrlr.runtime.jit import i64, kernel, u64

_SPACE, _COLON, _NEWLINE = b" :\n"
_UNIT_VALUE = u64(int.from_bytes(b":1", "little"))
_LONGEST_FLOAT32 = len("-1234567800000000")
_NO_FLOATS, _NO_FIELDS = np.empty(0, np.float32), np.empty(0, np.uint16)


def format_block(block: Block, with_fields: bool = False) -> memoryview:
    """A line for each row: `label index:value …`, or `label field:index:value …`.

    Entries are written in the order they come, and peers want their indices to ascend. A block
    with weights gets `label:weight`. Values read back as the same float32.
    """
    fields = block.fields if with_fields else _NO_FIELDS
    if fields is None:
        raise ValueError("libffm text needs a block with fields")
    values = _NO_FLOATS if block.values is None else block.values
    weights = _NO_FLOATS if block.weights is None else block.weights
    entry_bytes = len(f" {block.indices.max(initial=0)}:1")
    entry_bytes += len("65535:") * with_fields + _LONGEST_FLOAT32 * (len(values) > 0)
    text = np.empty(
        len(block.indices) * entry_bytes + (block.rows + 1) * 2 * NUMBER_BYTES, np.uint8
    )
    end = _put_rows(block.offsets, block.labels, weights, fields, block.indices, values, text)
    return text.data[:end]


@kernel
def _put_rows(
    offsets: Array,
    labels: Array,
    weights: Array,
    fields: Array,
    indices: Array,
    values: Array,
    text: Array,
) -> int:
    position = i64(0)
    for row in range(len(labels)):
        position = put_number(text, position, labels[row], i64(15))
        if len(weights):
            text[position] = _COLON
            position = put_float32(text, position + 1, weights[row])
        for entry in range(offsets[row], offsets[row + 1]):
            text[u64(position)] = _SPACE
            if len(fields):
                position = put_integer(text, position + 1, u64(fields[u64(entry)]))
                text[u64(position)] = _COLON
            position = put_integer(text, position + 1, indices[u64(entry)])
            store_u64(text, position, _UNIT_VALUE)
            if len(values) and values[u64(entry)] != 1:
                position = put_float32(text, position + 1, values[u64(entry)])
            else:
                position += 2
        text[position] = _NEWLINE
        position += 1
    return position
