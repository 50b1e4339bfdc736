"""Individual rules, on boards written as text.

Agents are numbered in row-major order. `^v<>` move, `x` attacks, `m` mines and `.` waits. Boards share their
settings and unit counts where possible, because each new configuration is compiled.
"""

import functools

import jax
import numpy as np
import pytest
from farmworld_helpers import FAST_COMPILE, get_coordinates, make_batched_step, make_preset

from manyways.envs.farmworld.state import State

ACTION_SYMBOLS = "^v<>mx."
SMALL_ENV = make_preset(
    "farmworld",
    rows=2,
    columns=5,
    niche=True,
    actions=["up", "down", "left", "right", "mine", "attack", "wait"],
    agents={"count": 3, "health": 20, "damage": 10, "food": 4},
    chickens={"count": 1, "cooldown": 2},
    towers={"count": 1, "cooldown": 9, "food": 5},
)
get_cached_step = functools.cache(functools.partial(make_batched_step, observe=False))


class Game:
    """A state parsed from a board, where an agent's symbol is its direction. Units not on the board never spawn."""

    def __init__(self, board, health=10, env=SMALL_ENV):
        self.env = env
        layout = env.layout
        cell = np.full(layout.num_units, np.argmax(layout.terrain == layout.ground_slot))
        facing = np.zeros(layout.num_units, int)
        healths = np.zeros(layout.num_units, int)
        cooldown = np.full(layout.num_units, 999)
        slots = {"C": layout.chicken_slots.start, "T": layout.chicken_slots.stop}
        agents = iter(range(layout.num_agents))
        for row, line in enumerate(board.split()):
            for column, symbol in enumerate(line):
                if symbol != ".":
                    slot = slots[symbol] if symbol in slots else next(agents)
                    cell[slot] = (row + layout.border) * layout.shape[1] + column + layout.border
                    facing[slot] = max(ACTION_SYMBOLS.find(symbol), 0)
                    healths[slot] = layout.max_health[slot] if symbol in slots else health
                    cooldown[slot] = layout.cooldown[slot]
        self.state = State(cell, facing, healths, cooldown, np.zeros(layout.num_agents, int))

    def run_steps(self, *steps, order="012"):
        """Apply one string of actions per step. Resources respawn on the last free cell."""
        agents = self.env.spec.agents
        noise = np.full(self.env.spec.noise, 0.999, np.float32)
        noise[[int(slot) for slot in order]] = np.arange(len(order)) / 10
        for keys in steps:
            actions = np.array([ACTION_SYMBOLS.index(key) for key in keys.ljust(agents, "^")])
            inputs = jax.tree.map(lambda array: array[None], (self.state, actions, noise))
            self.state, self.outcome, _ = jax.tree.map(lambda array: array[0], get_cached_step(self.env)(*inputs))
        return self

    @property
    def board(self):
        rows = [["."] * self.env.columns for _ in range(self.env.rows)]
        haystack = self.env.layout.compute_appearance(self.state.health)[0]
        for slot, (row, column) in enumerate(get_coordinates(self.env, self.state)):
            if self.state.health[slot]:
                symbols = ["", ACTION_SYMBOLS[self.state.facing[slot]], "C", "H" if haystack[slot] else "T"]
                rows[row][column] = symbols[self.env.layout.kind[slot]]
        return " ".join(map("".join, rows))

    @property
    def health(self):
        return self.state.health[:3].tolist()

    def get_events(self, slot):
        return {
            name for name, is_set in zip(self.env.spec.features, self.outcome.features[slot], strict=True) if is_set
        }


@pytest.mark.parametrize(
    ("before", "keys", "order", "after"),
    [
        ("^C... .....", ">", "012", ">C... ....."),  # a blocked move still turns
        ("^.... .....", "<", "012", "<.... ....."),
        ("^^^.. .....", ">>>", "210", ".>>>. ....."),  # a cell left earlier may be entered
        ("^^^.. .....", ">>>", "120", ">>.>. ....."),
        ("^^^.. .....", ">>>", "201", ">.>>. ....."),
        ("^^... .....", "><", "012", "><... ....."),  # no swaps
        ("^.^.. .....", "><", "012", ".><.. ....."),  # the earlier one takes a contested cell
        ("^.^.. .....", "><", "102", "><... ....."),
        ("^^^.. .....", ">v<", "012", "><... .v..."),  # agent 0 moves before the cell is vacated, agent 2 after
    ],
)
def test_moves_resolve_in_turn_order(before, keys, order, after):
    assert Game(before).run_steps(keys, order=order).board == after


def test_the_last_hit_on_a_chicken_gains_its_food():
    game = Game(">C<.. .....").run_steps("xx", order="102")
    assert game.health == [15, 9, 0]
    assert (game.get_events(0), game.get_events(1)) == ({"chicken_hits", "chickens_eaten"}, {"chicken_hits"})


def test_health_is_capped_before_hunger():
    assert Game(">C... .....", health=20).run_steps("x", "x").health[0] == 19


def test_a_tower_is_attacked_and_then_mined():
    game = Game(">T... .....")
    assert [game.run_steps(key).board[:2] for key in "mxxm"] == [">T", ">H", ">H", ">."]
    assert game.health[0] == 10 - 4 + 5


@pytest.mark.parametrize(("order", "after"), [("012", ">.<"), ("102", ">H<")])
def test_a_haystack_can_be_mined_in_the_step_that_makes_it(order, after):
    assert Game(">T<.. .....").run_steps("xm", order=order).board[:3] == after


def test_a_destroyed_unit_blocks_until_the_step_ends():
    assert Game(">C<.. .^...").run_steps("xx^").board == ">.<.. .^..."


def test_a_resource_respawns_after_its_cooldown():
    game = Game(">C<.. ....^").run_steps("xx.")
    assert [game.run_steps("...").board for _ in range(2)] == [">.<.. ....^", ">.<.. ...C^"]


def test_an_agent_killed_in_a_step_does_not_hit_but_gets_that_steps_reward():
    game = Game(">><.. .....").run_steps("xxx")
    assert game.health == [13, 0, 9]
    assert game.outcome.terminated.tolist() == [False, True, False]
    assert game.outcome.reward.tolist() == pytest.approx([0.1] * 3)
    assert game.run_steps("...").outcome.reward.tolist() == pytest.approx([0.1, 0, 0.1])


def test_an_agent_killed_in_a_step_does_not_move():
    assert Game(">^... .....").run_steps("xv").board == ">.... ....."


def test_an_agent_hits_if_its_attacker_is_killed_first():
    assert Game(">>>C. .....").run_steps("xxx").health == [13, 0, 9]
    assert Game(">>>C. .....").run_steps("xxx", order="102").health == [9, 3, 0]


def test_the_first_attack_fixes_the_niche():
    game = Game("C<T.. .....").run_steps("x", ">", "x")
    assert (game.board, game.get_events(0)) == ("C>T.. .....", {"tower_hits", "blunders"})


def test_any_niche_may_mine_a_haystack():
    assert "towers_eaten" in Game("C<T<. .....").run_steps("xx", ">.", "m.").get_events(0)


def test_cooperative_preset_gives_net_health_only_to_a_pair():
    env = make_preset("farmworld/cooperative")
    assert Game(">C", health=10, env=env).run_steps(*["x"] * 6).health[0] == 9
    assert Game(">C<", health=10, env=env).run_steps(*["xx"] * 3).health[:2] == [12, 12]


RGB_ENV = SMALL_ENV.parse(SMALL_ENV.model_dump() | {"observation": "rgb"})
observe_rgb = jax.jit(lambda state: RGB_ENV.view(state).obs[0], compiler_options=FAST_COMPILE)


@pytest.fixture
def state():
    return Game(">T... C....", health=20).state


def test_rgb_observation_distinguishes_kind_health_and_facing(state):
    images = [
        observe_rgb(Game(board, health).state)
        for board in (">T... C....", "^T... C....", "<T... C....", "vT... C....", ">C... T....")
        for health in (20, 19, 10, 1)
    ]
    images += [observe_rgb(state._replace(health=state.health - np.eye(5, dtype=int)[slot])) for slot in (3, 4)]
    assert len({np.asarray(image).tobytes() for image in images}) == len(images)
    assert RGB_ENV.spec.observation_space.contains(np.asarray(images[0]))


def test_niche_is_visible_in_the_frame_but_not_in_the_rgb_observation(state):
    with_niche = state._replace(niche=state.niche + 2)
    np.testing.assert_array_equal(observe_rgb(with_niche), observe_rgb(state))
    assert (RGB_ENV.draw(with_niche, {}) != RGB_ENV.draw(state, {})).any()


def test_rgb_observation_is_a_crop_of_the_frame(state):
    frame = RGB_ENV.draw(state, {})
    zoom = len(frame) // 32
    np.testing.assert_array_equal(frame[::zoom, ::zoom][:, :32], observe_rgb(state)[8:, 8:])
