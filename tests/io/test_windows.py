import numpy as np
import pytest

from ctrlr.config.common import Resources
from ctrlr.data import windows as module
from ctrlr.data.block import Block, Targets
from ctrlr.data.feature_map import FIRST_FEATURE, UNSEEN, FeatureMap
from ctrlr.data.windows import Spool, windows


@pytest.mark.parametrize("bits", [10, 25, 30, 64])
def test_the_feature_map_equals_a_dict(bits):
    random = np.random.default_rng(bits)
    indices = random.integers(2**bits, size=90_000, dtype=np.uint64)[
        random.integers(90_000, size=300_000)
    ]
    features, slots, plain = FeatureMap(), np.empty(len(indices), np.uint32), {}
    features.add(indices, slots)
    assert slots.tolist() == [
        plain.setdefault(i, len(plain) + FIRST_FEATURE) for i in indices.tolist()
    ]
    others = random.integers(2**bits, size=1000, dtype=np.uint64)
    assert features.find(others).tolist() == [plain.get(i, UNSEEN) for i in others.tolist()]
    assert features.ids[features.slots_by_index(features.count)].tolist() == sorted(plain)


def blocks_of(size, count=500):
    random = np.random.default_rng(0)
    offsets = np.concatenate([[0], np.cumsum(random.integers(9, size=count))])
    indices = random.integers(1000, size=offsets[-1], dtype=np.uint64)
    values = np.where(random.random(offsets[-1]) < 0.02, 2, 1).astype(np.float32)
    labels = random.random(count)
    for first in range(0, count, size):
        part = offsets[first : first + size + 1]
        entries = slice(part[0], part[-1])
        own = values[entries] if (values[entries] != 1).any() else None
        yield Block(part - part[0], indices[entries], Targets(labels[first : first + size]), own)


def contents(stream):
    return [([array.tolist() for array in w.rows], w.slot_count, w.digest) for w in stream]


@pytest.fixture(autouse=True)
def _small_windows(monkeypatch):
    monkeypatch.setattr(module, "WINDOW_ROWS", 50)
    monkeypatch.setattr(module, "WINDOW_ENTRIES", 200)


def test_windows_do_not_depend_on_where_blocks_end():
    first, *others = (contents(windows(blocks_of(n), FeatureMap(), True)) for n in (1, 7, 50, 500))
    assert len(first) > 10 and all(other == first for other in others)


@pytest.mark.parametrize("memory", [0, 5000, 1 << 20])
def test_the_spool_gives_back_its_windows_and_leaves_no_file(memory, tmp_path):
    made = list(windows(blocks_of(64), FeatureMap()))
    with Spool(Resources(memory=memory, temp_dir=str(tmp_path))) as spool:
        for window in made:
            spool.append(window)
        assert contents(spool) == contents(spool) == contents(made)
    assert not list(tmp_path.iterdir())


def test_slots_do_not_depend_on_the_threads_that_look_them_up():
    rng = np.random.default_rng(0)
    pool = np.append(rng.integers(1, 1 << 20, 5000), rng.integers(1 << 30, 1 << 40, 5000))
    sizes = rng.integers(1, 3000, 60)
    blocks = [
        Block(np.arange(n + 1), rng.choice(pool, n).astype(np.uint64), Targets(np.zeros(n)))
        for n in sizes
    ]
    alone, shared = (
        np.concatenate([each.rows.slots for each in windows(blocks, FeatureMap(), threads=count)])
        for count in (1, 8)
    )
    assert np.array_equal(alone, shared)
