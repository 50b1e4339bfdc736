import tomllib

import pytest
from hypothesis import given
from hypothesis import strategies as st

from manyways.config.code_references import is_code_reference
from manyways.config.files import read_toml
from manyways.config.overrides import apply_overrides
from manyways.config.schema import Config
from manyways.core.errors import InputError


@pytest.mark.parametrize("notation", [2e6, 2_000_000, "2M", "2m", "2000k", "2e6", "2_000_000", "0.002B"])
def test_count_notations_parse_to_the_same_integer(notation):
    assert Config.parse({"env": "x", "steps": notation}).steps == 2_000_000


@given(st.text(max_size=20), st.integers(0, 2**40), st.floats(0, 1))
def test_config_round_trips_through_toml(text, seed, quality):
    values = {"env": text, "seed": seed, "quality": quality, "env_args": {text: text}, "features": [1, text]}
    config = Config.parse(values)
    assert Config.parse(tomllib.loads(config.as_toml())) == config


@pytest.mark.parametrize(
    ("key", "unset"), [("steps", 0), ("quality", 0), ("members", 0), ("max_steps", 0), ("workers", 0), ("others", "")]
)
def test_unset_value_is_none_in_code_and_unchanged_in_files(key, unset):
    config = Config.parse({"env": "x", "minutes": 1, key: unset})
    assert getattr(config, key) is None
    assert config.as_dict()[key] == unset


def test_file_may_have_a_byte_order_mark_and_crlf(tmp_path):
    (tmp_path / "a.toml").write_bytes(b'\xef\xbb\xbfenv = "cartpole"  \r\n[ppo]\r\nepochs = 3\r\n')
    assert read_toml(tmp_path / "a.toml") == {"env": "cartpole", "ppo": {"epochs": 3}}


@pytest.mark.parametrize(
    ("line", "expected"),
    [("seed =\N{NO-BREAK SPACE}1", r"The line is 'seed =\\xa01'"), (r'others = "C:\Users\bot"', "in single quotes")],
)
def test_toml_error_quotes_the_invalid_line(line, expected, tmp_path):
    (tmp_path / "a.toml").write_text(f'env = "cartpole"\n{line}\n', encoding="utf-8")
    with pytest.raises(InputError, match=expected):
        read_toml(tmp_path / "a.toml")


def test_overriding_minutes_clears_steps():
    assert apply_overrides({"steps": 5, "seed": 1}, {"minutes": 2}) == {"steps": None, "minutes": 2, "seed": 1}


def test_overriding_a_context_removes_it_from_randomize():
    values = apply_overrides({"randomize": {"mass": [1, 2], "wind": [0, 1]}}, {"context": {"mass": 3}})
    assert values == {"randomize": {"wind": [0, 1]}, "context": {"mass": 3}}


@pytest.mark.parametrize(
    "text",
    ["a.b:make", "envs/a.py:Env", r"C:\envs\a.py:make", "a:group/Name-v0", "a:2048-v0", "__main__:f.<locals>.<lambda>"],
)
def test_code_reference_is_recognized(text):
    assert is_code_reference(text)


@pytest.mark.parametrize("text", [r"C:\runs\x", "C:/runs/x", "runs/12:30", "point/routes", "CartPole-v1", "", 3])
def test_path_or_name_is_not_a_code_reference(text):
    assert not is_code_reference(text)
