"""Synthetic impressions as hashed rows, or as the text of a raw log."""

import numpy as np

from ctrlr.data.block import Block
from ctrlr.features.sorting_network import TILE, sort_tile, sorting_network
from ctrlr.io.formatting import ASCII_ZEROS, NUMBER_BYTES, eight_digits, put_integer
from ctrlr.runtime.arrays import Array
from ctrlr.runtime.intrinsics import store_u64
from ctrlr.runtime.jit import i64, inline, kernel, u32, u64
from ctrlr.runtime.randomness import random_bits
from ctrlr.workflows.synth.truth import (
    FIELD_COUNT,
    FIELDS,
    INTEGER_FIELDS,
    Impressions,
    magnitude,
    mix,
)

CSV_HEADER = ",".join(["click", "timestamp", *FIELDS]).encode() + b"\n"

_START = np.datetime64("2025-01-06", "D")
_DATE_BYTES = len("2025-01-06")
_DAY = 24 * 3600
_FIELD_MASK = 63
_NEWLINE, _ZERO, _T, _Z = b"\n0TZ"
_COLONS = u64(int.from_bytes(b"\0\0:\0\0:\0\0", "little"))


def hashed_block(impressions: Impressions, hash_bits: int) -> Block:
    """A feature for each field, with ascending indices from 1 to 2^bits − 1."""
    rows = len(impressions.clicks)
    indices, fields = (
        np.empty(rows * FIELD_COUNT, np.uint64),
        np.empty(rows * FIELD_COUNT, np.uint16),
    )
    scratch = np.zeros((2, FIELD_COUNT * TILE), np.uint32)
    slots = (1 << hash_bits) - FIELD_COUNT
    _hash_rows(impressions.values, slots, sorting_network(FIELD_COUNT), scratch, indices, fields)
    offsets = np.arange(rows + 1, dtype=np.int64) * FIELD_COUNT
    return Block(offsets, indices, impressions.clicks.astype(np.float64), fields=fields)


@kernel
def _hash_rows(
    values: Array, slots: int, network: Array, scratch: Array, indices: Array, fields: Array
) -> None:
    """Sorts a tile of rows at once, with a row in each vector lane and so without a branch."""
    hashes, keys = scratch[0], scratch[1]
    for first in range(0, values.shape[1], TILE):
        rows = min(TILE, values.shape[1] - first)
        for field in range(FIELD_COUNT):
            salt = u32(random_bits(i64(0), field))
            for row in range(rows):
                value = values[field, u64(first + row)]
                bucket = magnitude(value, i64(2)) if field < INTEGER_FIELDS else value
                hashes[u64(field * TILE + row)] = mix(bucket, salt)
            for row in range(rows):
                at = u64(field * TILE + row)
                keys[at] = hashes[at] & ~_FIELD_MASK | field
        sort_tile(keys, network)
        for row in range(rows):
            index = u64(0)
            for place in range(FIELD_COUNT):
                owner = u64(keys[u64(place * TILE + row)] & _FIELD_MASK)
                slot = u64(hashes[owner * u64(TILE) + u64(row)]) * u64(slots) >> u64(32)
                index = max(slot, index) + u64(1)  # a collision takes the next index
                entry = u64((first + row) * FIELD_COUNT + place)
                indices[entry], fields[entry] = index, owner


def log_text(impressions: Impressions, delimiter: str, stamped: bool) -> memoryview:
    """Rows of label, time stamp if asked for, counts, and categories as 8 hexadecimal digits."""
    first, values, _, clicks = impressions
    # Traffic grows, so that a small log spans days and a huge one no more than years.
    seconds = (3600 * np.sqrt(first + np.arange(len(clicks)))).astype(np.int64)
    days = np.arange(seconds[0] // _DAY, seconds[-1] // _DAY + 1)
    dates = (_START + days).astype(f"S{_DATE_BYTES}").view(np.uint8)
    seconds -= days[0] * _DAY
    text = np.empty(len(clicks) * (FIELD_COUNT * 9 + NUMBER_BYTES), np.uint8)
    end = _put_log(clicks, seconds if stamped else seconds[:0], dates, values, ord(delimiter), text)
    return text.data[:end]


@kernel
def _put_log(
    clicks: Array, seconds: Array, dates: Array, values: Array, delimiter: int, text: Array
) -> int:
    position = i64(0)
    for row in range(len(clicks)):
        text[position] = _ZERO + clicks[row]
        position += 1
        if len(seconds):
            text[position] = delimiter
            position = _put_time(text, position + 1, seconds[row], dates)
        for field in range(FIELD_COUNT):
            value = u64(values[field, row])
            text[u64(position)] = delimiter
            position += 1
            if field < INTEGER_FIELDS:
                end = put_integer(text, position, max(value, u64(1)) - u64(1))
            else:
                store_u64(text, position, _hexadecimal(random_bits(field, value)))
                end = position + 8
            position = end if value else position
        text[position] = _NEWLINE
        position += 1
    return position


@inline
def _hexadecimal(bits: int) -> int:
    """Eight hexadecimal digits, one from the low half of each byte."""
    digits = bits & u64(0x0F0F0F0F0F0F0F0F)
    letters = (digits + u64(0x0606060606060606)) >> u64(4) & u64(0x0101010101010101)
    return digits + ASCII_ZEROS + letters * u64(39)


@inline
def _put_time(text: Array, position: int, seconds: int, dates: Array) -> int:
    day, time = divmod(seconds, _DAY)
    for place in range(_DATE_BYTES):
        text[position + place] = dates[day * _DATE_BYTES + place]
    position += _DATE_BYTES
    spaced = time // 3600 * 1_000_000 + time // 60 % 60 * 1000 + time % 60  # HH0MM0SS
    text[position], text[position + 9] = _T, _Z
    store_u64(text, position + 1, eight_digits(u64(spaced)) | ASCII_ZEROS | _COLONS)
    return position + 10
