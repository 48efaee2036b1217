import json
import os
import stat
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from safetensors.numpy import load_file

from ctrlr.errors import CtrlrError, ModelError
from ctrlr.persistence.container import read_container, write_container
from ctrlr.persistence.model_file import load_model, save_model
from ctrlr.persistence.schema import FORMAT
from tests.rows import click_rows, fit, margins, write_rows


@pytest.fixture
def saved():
    save_model(fit(write_rows("rows", *click_rows(50), with_fields=True)), "m")
    return Path("m").read_bytes()


@pytest.mark.parametrize("model", ["linear", "fm", "ffm", "dnn", "deepfm", "dcn"])
def test_a_model_scores_alike_and_saves_alike_after_loading(model):
    path = write_rows("rows", *click_rows(200, real=True), with_fields=True)
    trained = fit(path, model=model)
    save_model(trained, "first")
    loaded = load_model("first")
    assert np.array_equal(margins(loaded, path), margins(trained, path))
    save_model(loaded, "second")
    assert Path("first").read_bytes() == Path("second").read_bytes()


def test_it_is_plain_safetensors_with_the_usual_permissions(saved):
    arrays = load_file("m")
    assert sorted(arrays["ids"]) == list(range(1, 25)) and arrays["table"].shape == (24, 4)
    assert stat.S_IMODE(os.stat("m").st_mode) == stat.S_IMODE(os.stat("rows").st_mode)


def test_every_changed_byte_is_noticed(saved, write):
    for place in range(len(saved)):
        changed = saved[:place] + bytes([saved[place] ^ 1]) + saved[place + 1 :]
        with pytest.raises(ModelError, match=r"damaged|cut short"):
            load_model(write("changed", changed))


def test_every_cut_is_called_a_cut(saved, write):
    for length in range(0, len(saved), 7):
        with pytest.raises(ModelError, match="cut short"):
            load_model(write("cut", saved[:length]))


def test_a_newer_format_and_other_files_are_named(saved, ctrlr, write):
    newer = write("newer", saved.replace(b'format\\":%d' % FORMAT, b'format\\":9'))
    assert "Upgrade ctrlr" in ctrlr("predict", newer, "rows", status=1).err
    assert "not a ctrlr model" in ctrlr("predict", "rows", "rows", status=1).err
    assert "No such file" in ctrlr("predict", "missing", "rows", status=1).err


@pytest.mark.parametrize(("key", "value"), [("momentum", 0.9), ("model", "transformer")])
def test_an_option_or_a_model_from_a_newer_version_asks_for_an_upgrade(saved, ctrlr, key, value):
    document, arrays = read_container("m")
    document["options"][key] = value
    write_container("newer", document, arrays)
    assert "upgrade ctrlr" in ctrlr("predict", "newer", "rows", status=1).err


def places_in(value, path=()):
    yield path
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield from places_in(value[key], (*path, key))


@pytest.fixture(scope="module")
def network_parts(tmp_path_factory):
    folder = tmp_path_factory.mktemp("network")
    rows = write_rows(folder / "rows", *click_rows(50), with_fields=True)
    save_model(fit(rows, model="deepfm", hidden=(4,)), folder / "m")
    return rows, *read_container(str(folder / "m"))


@given(data=st.data())
def test_a_well_sealed_file_of_nonsense_scores_or_is_refused(network_parts, data):
    rows, document, arrays = network_parts
    document, arrays = json.loads(json.dumps(document)), dict(arrays)
    nonsense = st.sampled_from([None, -1, 0, 3, 10**30, 1e300, 0.5, "fm", "", [], [1], {}, True])
    for _ in range(data.draw(st.integers(1, 2))):
        *path, key = data.draw(st.sampled_from(list(places_in(document))[1:]))
        holder = document
        for step in path:
            holder = holder[step]
        holder[key] = data.draw(nonsense)
    if data.draw(st.integers(0, 3)) == 0:
        name = data.draw(st.sampled_from(sorted(arrays)))
        changes = [lambda a: a[:-1], lambda a: a * 0, lambda a: a.astype(np.float64)]
        arrays[name] = data.draw(st.sampled_from(changes))(arrays[name])
    write_container("m", document, arrays)
    try:
        scores = margins(load_model("m"), rows)
    except CtrlrError as error:
        assert str(error).startswith(("m: ", rows))
    else:
        assert np.isfinite(scores).all()
