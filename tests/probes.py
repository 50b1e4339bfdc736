"""Probe environments with known values and optimal actions, and helpers that tests share."""

import copy
from functools import cached_property

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import spaces

from manyways import Env, Outcome, Range, Spec, Sphere, View
from manyways.builders.run_spec import build_run_spec
from manyways.core.config_base import Settings, unflatten_keys
from manyways.core.transition import PolicyAssignment
from manyways.policy.network import NetworkSettings
from manyways.policy.policy import Policy, PolicySpec
from manyways.rollout.collector import make_collector
from manyways.training.threaded_executor import ThreadedExecutor
from manyways.training.trainer import Trainer

SMALL_PPO = {
    "network.width": 16,
    "network.kind": "concatenation",
    "ppo.envs": 16,
    "ppo.rollout": 20,
    "ppo.minibatches": 2,
    "ppo.learning_rate": 0.01,
    "offer": 0,
    "report": False,
}
SMALL_SAC = {
    "learner": "sac",
    "network.width": 32,
    "sac": {
        "envs": 16,
        "updates": 16,
        "batch": 64,
        "warmup": 256,
        "replay": 4096,
        "learning_rate": 0.003,
        "tau": 0.05,
        "anneal": False,
    },
    "offer": 0,
    "report": False,
}


def train_iterations(env, iterations, settings):
    """Return a trainer after `iterations` iterations, for tests that inspect the learner's state."""
    trainer = Trainer(build_run_spec(env, unflatten_keys(settings)))
    with ThreadedExecutor(trainer) as executor:
        for iteration in range(iterations):
            executor.run_iteration(iteration / iterations)
    return trainer


LATENTS = Sphere(3, 0.2)


def collect_rollouts(task, collector=None, num_rollouts=1, history=1):
    """Return the concatenated transitions of an untrained policy in three env instances."""
    num_envs = 3
    collector = collector or make_collector(task, num_envs, 8, LATENTS)
    visible_ranges = tuple((name, task.ranges[name]) for name in task.visible)
    policy_spec = PolicySpec(
        task.obs, task.actions, LATENTS, NetworkSettings(width=8), visible_ranges, task.spec.masked, history=history
    )
    rng = np.random.default_rng(0)
    policy = Policy.initialize(policy_spec, rng)
    latents = LATENTS.sample(num_envs * task.spec.agents, rng).reshape(num_envs, -1, LATENTS.size)
    contexts = task.scale_uniform_to_contexts(rng.random((num_envs, len(task.ranges)), np.float32))
    seeds = np.arange(num_envs, dtype=np.uint32)
    state = collector.start(policy, seeds, contexts, PolicyAssignment.from_latents(latents), np.ones(num_envs, bool))
    rollouts = []
    for seed in range(num_rollouts):
        state, steps = collector.collect(state, policy, np.uint32(seed))
        rollouts.append(steps)
    collector.close()
    return jax.tree.map(lambda *parts: np.concatenate(parts), *rollouts)


class ConstantRewardEnv(Settings, Env):
    """Reward 1 for five steps. The step count is observed only if the fifth step terminates the episode."""

    terminates: bool = False

    @cached_property
    def spec(self):
        return Spec(spaces.Box(0, 1, (5,)), spaces.Box(-1, 1, (1,)), max_steps=5, features=("first",))

    def reset(self, key, context):
        return jnp.int32(0)

    def view(self, step_count):
        return View(jax.nn.one_hot(step_count * self.terminates, 5)[None], jnp.ones(1, bool))

    def step(self, step_count, action, noise, context):
        terminated = jnp.array([self.terminates]) & (step_count == 4)
        return step_count + 1, Outcome(jnp.ones(1), terminated, jnp.float32(step_count == 0).reshape(1, 1))


class TwoOptimaBandit(Settings, Env):
    """A three-armed bandit: arms 0 and 2 have equal reward, and arm 1 has none."""

    reward_scale: float = 1.0

    @cached_property
    def spec(self):
        return Spec(spaces.Box(0, 1, (1,)), spaces.Discrete(3), max_steps=1, features=("side",))

    def reset(self, key, context):
        return jnp.zeros(1)

    def view(self, state):
        return View(state[None], jnp.ones(1, bool))

    def step(self, state, action, noise, context):
        side = action.astype(jnp.float32) - 1
        return state, Outcome(self.reward_scale * jnp.abs(side), jnp.ones(1, bool), side[None])


class TargetEnv(Settings, Env):
    """One step. The optimal action[0] is obs[0] - `offset` + context; action[1] barely affects the reward."""

    offset: float = 0.0
    reward_scale: float = 1.0

    @cached_property
    def spec(self):
        actions = spaces.Box(np.float32([0, -2]), np.float32([5, 2]))
        contexts = {"shift": Range(0, 0)}
        return Spec(spaces.Box(-np.inf, np.inf, (2,)), actions, max_steps=1, features=("free",), contexts=contexts)

    def reset(self, key, context):
        return jax.random.uniform(key, minval=1.5, maxval=3.5)

    def view(self, target):
        return View(jnp.stack([target + self.offset, jnp.float32(7)])[None], jnp.ones(1, bool))

    def step(self, target, action, noise, context):
        error = action[:, 0] - target - context["shift"]
        return target, Outcome(
            -self.reward_scale * (error**2 + 0.03 * action[:, 1] ** 2), jnp.ones(1, bool), action[:, 1:]
        )


class CounterEnv(gymnasium.Env):
    """Counts its steps in a reused observation buffer. `failure` selects an error to inject at step 2."""

    def __init__(self, length=3, failure="", observation_space=None, action_space=None):
        # Observations are sampled from the space, so instances must not share its generator.
        self.observation_space = copy.deepcopy(observation_space) or spaces.Box(-np.inf, np.inf, (2,))
        self.action_space = action_space or spaces.Discrete(2)
        self.uses_default_space = observation_space is None
        self.length = length
        self.failure = failure
        self.slope = 1.0
        self.buffer = np.zeros(2, np.float32)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.observation_space.seed(seed)
        self.buffer[:] = 0, self.slope
        return self._get_obs(), {}

    def step(self, action):
        assert self.action_space.contains(action), action
        self.buffer[0] += 1
        step_count = int(self.buffer[0])
        is_failure_step = step_count == 2
        if is_failure_step and self.failure == "raises":
            raise RuntimeError("simulated step failure")
        if is_failure_step and self.failure == "obs":
            self.buffer[1] = np.nan
        reward = np.inf if is_failure_step and self.failure == "reward" else 1.0
        # An int first and a float later, as real environments do.
        info = {
            "depth": 0 if step_count == 1 else 0.7,
            "pair": np.ones(3 if is_failure_step and self.failure == "size" else 2),
        }
        if is_failure_step and self.failure == "feature":
            info["depth"] = np.nan
        if is_failure_step and self.failure == "missing":
            del info["depth"]
        return self._get_obs(), reward, step_count == self.length, False, info

    def _get_obs(self):
        return self.buffer if self.uses_default_space else self.observation_space.sample()


class DelayedCueEnv(Settings, Env):
    """The first observation is -1 or 1, and later ones are 0. The reward is that cue times the third action."""

    @cached_property
    def spec(self):
        return Spec(spaces.Box(-1, 1, (1,)), spaces.Box(-1, 1, (1,)), max_steps=3)

    def reset(self, key, context):
        return jax.random.rademacher(key, (1,), jnp.float32), jnp.int32(0)

    def view(self, state):
        cue, step_count = state
        return View((cue * (step_count == 0))[None], jnp.ones(1, bool))

    def step(self, state, action, noise, context):
        cue, step_count = state
        is_last_step = (step_count == 2)[None]
        return (cue, step_count + 1), Outcome(is_last_step * cue * action[0], is_last_step, jnp.zeros((1, 0)))


def corrupt_random_entry(document, rng):
    """Return a copy of nested dicts and lists in which one entry, at any depth, is replaced or deleted."""
    document = parent = copy.deepcopy(document)
    while True:
        key = rng.choice(list(parent) if isinstance(parent, dict) else range(len(parent)))
        if not (isinstance(parent[key], dict | list) and parent[key] and rng.random() < 0.85):
            break
        parent = parent[key]
    parent[key] = rng.choice([-1, 0, 10**12, 1e300, "x", [], {}, [[1]], True])
    if rng.random() < 0.2:
        del parent[key]
    return document
