"""Small families with random weights, which together cover every network kind and space."""

from typing import NamedTuple

import jax
import numpy as np
from gymnasium import spaces

from manyways import Family, Finite, Range, Sphere
from manyways.core.action_layout import ActionLayout
from manyways.core.latents import Ball
from manyways.core.observation_layout import ObsLayout
from manyways.policy.feature_map import KNOTS, FeatureMap, LatentModel, compute_basis
from manyways.policy.network import NetworkSettings
from manyways.policy.policy import Policy, PolicySpec
from manyways.policy.skill import SKILL_LEVELS, SkillCalibration

BOX = spaces.Box(np.float32([0, -2, 1]), np.float32([5, 2, 1]))
UNIT_BOX = spaces.Box(-1, 1, (2,))
IMAGE_DICT = spaces.Dict([("z", spaces.Discrete(3)), ("eye", spaces.Box(0, 255, (26, 30, 3), np.uint8))])
MIXED = spaces.Dict([("move", BOX), ("fire", spaces.MultiDiscrete([2, 4])), ("door", spaces.Discrete(3, start=-1))])
TUPLE_OBS = spaces.Tuple([spaces.MultiDiscrete([2, 3]), spaces.Box(0, 255, (1, 5, 6), np.uint8), BOX])
TUPLE_ACTION = spaces.Tuple(
    [spaces.MultiBinary(2), spaces.Box(-3, 4, (2,), np.int32), spaces.Box(-np.inf, np.inf, (1, 2)), spaces.Discrete(3)]
)
CONTEXTS = (("g", Range(7, 13)),)
MODULATED = {"kind": "modulated", "width": 16}
SAC_NETWORK = {"kind": "concatenation", "actor_activation": "relu", "member_heads": True}
CASES = {
    "masked": (BOX, spaces.Discrete(5, start=-2), Sphere(), {}, {"masked": True}),
    "narrow": (BOX, BOX, Sphere(), {"width": 8}, {"contexts": CONTEXTS}),
    "sac": (BOX, BOX, Finite(4), SAC_NETWORK, {"squash": True}),
    "nested": (IMAGE_DICT, MIXED, Sphere(), {}, {"masked": True}),
    "modulated": (BOX, UNIT_BOX, Ball(2), MODULATED, {}),
    "history": (TUPLE_OBS, TUPLE_ACTION, Ball(3), MODULATED, {"history": 3, "masked": True, "contexts": CONTEXTS}),
    "recurrent": (BOX, MIXED, Ball(2), MODULATED | {"recurrent": True, "depth": 3}, {"history": 2, "masked": True}),
}


class Step(NamedTuple):
    obs: object
    latent: np.ndarray
    context: dict
    mask: np.ndarray | None


def make_family(case):
    obs, action, latents, network, spec_arguments = CASES[case]
    layouts = ObsLayout.from_space(obs, "observation"), ActionLayout.from_space(action, "action")
    policy_spec = PolicySpec(*layouts, latents, NetworkSettings(head_gain=1, **network), **spec_arguments)
    rng = np.random.default_rng(0)
    policy = Policy.initialize(policy_spec, rng)
    return Family(jax.tree.map(lambda leaf: np.float32(leaf + rng.uniform(0, 0.05, leaf.shape)), policy), {})


def add_feature_map(family, names, *, is_named):
    """Feature i is 10 + 5 z[i % size], and every latent meets the floor."""
    size = family.latents.size
    term_count = compute_basis(np.zeros((1, size))).shape[1]
    coefficients = np.zeros((term_count, len(names)))
    for index in range(len(names)):
        coefficients[index % size * len(KNOTS), index] = 5
        coefficients[(index % size + size) * len(KNOTS), index] = -5
    model = LatentModel(family.latents, 0.9, np.full(len(names), 10.0), coefficients, np.zeros(term_count))
    ones = np.ones(len(names))
    family.feature_map = FeatureMap(model, dict.fromkeys(names, (5.0, 15.0)), (), ones, ones, 100)
    family.config["features"] = names if is_named else []
    return family


def add_skill_calibration(family):
    """The handicap is 1 - skill at the first axis's positive end, and half of that at its negative end."""
    axis = np.eye(family.latents.size, dtype=np.float32)[0]
    handicaps = np.float32([1 - SKILL_LEVELS, (1 - SKILL_LEVELS) / 2])
    qualities = np.ones(2), np.zeros(2)
    family.skill_calibration = SkillCalibration(np.stack([axis, -axis]), handicaps, *qualities, np.full(2, 0.03), 100)
    return family


def sample_steps(family, count):
    """Sample the arguments of `act`. A family with a memory has one latent throughout."""
    spec = family.policy.spec
    spec.obs.space.seed(0)
    rng = np.random.default_rng(0)
    latents = family.sample(count, 0)
    steps = []
    for index in range(count):
        mask = None
        if spec.masked:
            blocks = [rng.permutation(size) <= rng.integers(size) for size in spec.actions.choices]
            mask = np.concatenate(blocks)
        context = {name: rng.uniform(5, 15) for name in spec.context_names}
        steps.append(Step(spec.obs.space.sample(), latents[0 if spec.memory_size else index], context, mask))
    return steps


def flatten_action(action):
    if isinstance(action, dict | tuple):
        return np.concatenate(
            [flatten_action(part) for part in (action.values() if isinstance(action, dict) else action)]
        )
    return np.ravel(action)


def compute_flat_actions(family, steps, *, deterministic, rng=None, skill=1):
    """Return the action of `act` at each step. The steps are one episode, and the noise is that of seed 1."""
    rng = rng or np.random.default_rng(1)
    agent = family.agent(steps[0].latent, rng)
    actions = []
    for step, step_skill in zip(steps, np.broadcast_to(skill, len(steps)), strict=True):
        agent.latent = step.latent
        agent.skill = step_skill
        actions.append(agent.act(step.obs, context=step.context, mask=step.mask, deterministic=deterministic))
    return np.array([flatten_action(action) for action in actions])
