import pytest
from hypothesis import given
from hypothesis import strategies as st

from ctrlr import limits
from ctrlr.cli.main import load_command, run
from ctrlr.config.files import COMMANDS, format_config, packaged_configs, parse_config
from ctrlr.errors import UsageError


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("[train]\nepoch = 2\n", "Did you mean 'epochs'?"),
        ("[trian]\n", "Did you mean 'train'?"),
        ("lr = 2\n", "under a table"),
        ("[train]\nlr = 0,1\n", "line 2"),
        ("[train]\nlr = 'fast'\n", "c.toml: [train] lr: 'fast'"),
        ("[train]\nshuffle = true\nno-shuffle = true\n", "twice"),
        (b"[train]\n# caf\xe9\n", "line 2: not UTF-8"),
        ("#" * (limits.CONFIG_BYTES + 1), "at most"),
        ("[train]\nlr = " + "[" * 5000, "not valid TOML"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_mistakes_are_named(ctrlr, write, content, cause):
    config = write("c.toml", content)
    assert cause in ctrlr("train", "rows", "--config", config, "-o", "m", status=2).err


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_what_is_written_reads_back_however_it_is_saved(encoding):
    tables = {"encode": {"label": 'a "b" é', "drop": ["x", "y"]}, "train": {"lr": 1e-05}}
    text = format_config(tables).replace("\n", "\r\n")
    assert parse_config("c", text.encode(encoding)).tables == tables


def test_packaged_configs_have_only_known_keys():
    assert set(packaged_configs()) == {"avazu", "criteo", "demo", "ipinyou"}
    for name, path in packaged_configs().items():
        config = parse_config(name, path.read_bytes())
        assert config.values("encode", load_command("encode").config_keys())["label"]


@given(st.binary(max_size=60) | st.text("[]train.=\"'\n 1,{}", max_size=40).map(str.encode))
def test_any_bytes_give_a_config_or_a_usage_error(content):
    try:
        assert set(parse_config("c", content).tables) <= set(COMMANDS)
    except UsageError as error:
        assert str(error).startswith("c")


VALUES = ["0", "-1", "3", "1e400", "0.5", "nan", "true", "''", "'x'", "[]", "[1]", "[[1]]", "{}"]
VALUES += ["['a', 'b']", "2024-01-01", "9" * 30, "'\\u0000'"]


@pytest.mark.parametrize("name", ["train", "predict", "eval", "encode", "split", "tune"])
def test_any_value_of_any_key_is_taken_or_refused_without_a_traceback(write, capfd, name):
    for key in load_command(name).config_keys():
        for value in VALUES:
            config = write("c.toml", f"[{name}]\n{key} = {value}\n")
            output = () if name == "eval" or key == "output" else ("-o", "out")
            assert run([name, "absent", "absent", "--config", config, *output]) in (1, 2)
            assert "Error" in capfd.readouterr().err
