import pytest
from hypothesis import given
from hypothesis import strategies as st

from manyways import InputError
from manyways.cli.parsing import parse_assignments, parse_context_grid, parse_context_ranges, parse_features

FINITE_FLOATS = st.floats(allow_nan=False, allow_infinity=False)


def test_assignment_values_are_toml_or_strings():
    texts = ["a=1e-3", "b=True", "c=sac", "d=[1, 2]", "e=.5", "f=x=y"]
    assert parse_assignments(texts) == {"a": 0.001, "b": True, "c": "sac", "d": [1, 2], "e": 0.5, "f": "x=y"}


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("FALSE", False),
        ("None", None),
        ("(0.7,2.0)", (0.7, 2.0)),
        ('{"a": [null, true]}', {"a": [None, True]}),
        ("[.7,-inf]", [0.7, float("-inf")]),
        ("5.", 5.0),
        ("none", "none"),
        ("1,2", "1,2"),
        ("[print(1)]", "[print(1)]"),
    ],
)
def test_assignment_value_may_be_a_python_or_json_literal(text, expected):
    assert repr(parse_assignments([f"key={text}"])["key"]) == repr(expected)


@given(st.booleans() | st.integers(-(2**63), 2**63 - 1) | FINITE_FLOATS)
def test_assignment_round_trips_python_scalars(value):
    parsed = parse_assignments([f"key={value}"])["key"]
    assert (parsed, type(parsed)) == (value, type(value))


def test_features_expand_index_ranges():
    assert parse_features(["0, 2-4", "x_velocity"]) == [0, 2, 3, 4, "x_velocity"]


def test_context_grid_is_a_cartesian_product():
    assert parse_context_grid(["g=-1:2,3", "h=4"]) == [{"g": (-1, 2), "h": (4, 4)}, {"g": (3, 3), "h": (4, 4)}]


@given(FINITE_FLOATS, FINITE_FLOATS)
def test_context_range_round_trips_with_a_setter(low, high):
    assert parse_context_ranges([f"g={low}:{high}@robot.py:set_g"]) == {"g": (low, high, "robot.py:set_g")}


@pytest.mark.parametrize(
    ("parse", "text", "message"),
    [
        (parse_assignments, "=1", "Expected KEY=VALUE"),
        (parse_features, "4-2", "LOW-HIGH; got '4-2'"),
        (parse_context_grid, "g=low", "number or LOW:HIGH; got 'low'"),
        (parse_context_ranges, "g=1,2", "Only `eval --context`"),
    ],
)
def test_malformed_option_raises(parse, text, message):
    with pytest.raises(InputError, match=message):
        parse([text])
