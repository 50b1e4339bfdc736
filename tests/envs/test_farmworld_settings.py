import re
import tomllib
from pathlib import Path

import pytest
from farmworld_helpers import make_preset

from manyways.core.errors import InputError
from manyways.envs.farmworld import PRESETS, Farmworld


@pytest.mark.parametrize(
    "text", ["A.#\r\n.CT\r\n", "A.#  \n.CT\t", "\n\n    A.#\n    .CT\n  \n", "\tA.#\r.CT", "A.#\u00a0\n.CT"]
)
def test_white_space_does_not_change_a_map(text):
    assert Farmworld.parse({"map": text}) == Farmworld.parse({"map": "A.#\n.CT"})


def test_a_map_sets_the_size_and_the_counts():
    env = Farmworld.parse({"map": "A.#A\n..C.", "chickens": {"food": 1}})
    assert (env.rows, env.columns, env.spec.agents, env.chickens.count, env.towers.count) == (2, 4, 2, 1, 0)


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ({"map": "A..\n..\n..."}, "Line 2 of the map has 2 cells, but line 1 has 3"),
        ({"map": "A...\n...\n..."}, "Line 1 of the map has 4 cells, but line 2 has 3"),
        ({"map": "A..\n\n..."}, "Line 2 of the map has 0 cells"),
        ({"map": "A..\n..x"}, "Line 2 of the map has the unknown symbol 'x' in column 3"),
        ({"map": "A ."}, "unknown symbol ' ' in column 2"),
        ({"map": " \n"}, "The map is blank"),
        ({"map": ".C."}, "The map has no agent"),
        ({"map": "A" * 513}, "1 x 513, and the limit is 512 x 512"),
        ({"map": "AA.", "agents": {"count": 3}}, "disagrees with agents.count = 3. Set agents.count = 2"),
        ({"map": "AA.", "rows": 4}, "disagrees with rows = 4. Set rows = 1"),
        (
            {"map": "A#.", "towers": {"count": 2}},
            "3 units (1 agents, 0 chickens, 2 towers) do not fit on the 2",
        ),
        ({"map": ["A."]}, "map"),
        ({"rows": 5, "columns": 5}, "30 units (10 agents, 10 chickens, 10 towers) do not fit on the 25"),
        ({"rows": 10**9}, "less than or equal to 512"),
        ({"agents": {"count": 10**6}}, "less than or equal to 4096"),
        ({"chickens": {"helth": 3}}, "Did you mean 'chickens.health'?"),
        ({"chickens": {"move_probability": 2}}, "chickens.move_probability"),
        ({"towers": {"health": 0}}, "towers.health"),
        ({"actions": ["up", "up"]}, "each only once"),
        ({"actions": []}, "at least one action"),
        ({"actions": ["jump"]}, "'attack' or 'wait'"),
    ],
)
def test_invalid_arguments_raise_a_specific_error(args, message):
    with pytest.raises(InputError, match=re.escape(message)):
        Farmworld.parse(args)


@pytest.mark.parametrize(("mode", "shape"), [("square", (150,)), ("diamond", (39,)), ("rgb", (40, 40, 3))])
def test_all_presets_have_equal_spaces(mode, shape):
    first, *others = (make_preset(name, observation=mode).spec for name in PRESETS)
    assert first.observation_space.shape == shape
    for spec in others:
        assert (spec.observation_space, spec.action_space) == (first.observation_space, first.action_space)


@pytest.mark.parametrize("name", PRESETS)
def test_settings_round_trip_through_json(name):
    assert Farmworld.parse(make_preset(name).model_dump(mode="json")) == make_preset(name)


@pytest.fixture
def manual():
    return (Path(__file__).parents[2] / "docs" / "farmworld.md").read_text(encoding="utf-8")


def test_the_documented_example_is_valid(manual):
    config = tomllib.loads(re.search(r"```toml\n(.*?)```", manual, re.DOTALL)[1])
    assert make_preset(config["env"], **config["env_args"]).spec.agents == 3


def test_every_setting_and_preset_is_documented(manual):
    keys = set(Farmworld.list_dotted_keys()) - {"agents", "chickens", "towers"}
    assert not {key for key in keys | set(PRESETS) if f"`{key}`" not in manual}
