"""Untrained families, and sessions that run them without a server."""

import json
from contextlib import closing, contextmanager

import cursor_game
import jax
import numpy as np
from cursor_game import FEATURE_SCALE, OBSERVATION
from untrained_families import add_feature_map

from manyways import Ball, Family, Member
from manyways.builders.run_spec import build_run_spec
from manyways.policy.network import NetworkSettings
from manyways.policy.policy import Policy, PolicySpec
from manyways.viewer.commands import parse_message
from manyways.viewer.panel import SharedSettings
from manyways.viewer.session import Session

ENV = f"{cursor_game.__file__}:Cursor"
MARKUP_NAME = '<img src=x onerror="document.title=1">'


def make_family(env=ENV, *, seed=0, **overrides):
    """Return a family with random weights and two members. A Cursor family also has a feature map."""
    is_cursor = env == ENV
    if is_cursor:
        overrides = {"features": ["side", "lift"], "randomize": {"wind": (0.0, 2.0)}} | overrides
    run_spec = build_run_spec(env, overrides)
    task = run_spec.task
    network = NetworkSettings(kind="modulated", width=16, head_gain=1)
    rng = np.random.default_rng(seed)
    policy = Policy.initialize(PolicySpec(task.obs, task.actions, Ball(2), network, masked=task.spec.masked), rng)
    policy = jax.tree.map(lambda leaf: np.float32(leaf + rng.uniform(0, 0.2, leaf.shape)), policy)
    family = Family(policy, run_spec.config.as_dict())
    family.members = {"m1": Member(np.float32([0, 0])), MARKUP_NAME: Member(np.float32([0, 1]))}
    if is_cursor:
        add_feature_map(family, task.feature_names, is_named=True)
    return family, task


def compute_greedy_features(family, latent):
    return FEATURE_SCALE * family.act(OBSERVATION, latent, deterministic=True)


@contextmanager
def open_session(family, task):
    with closing(Session(SharedSettings(task, family, seed=0), (), {})) as session:
        session.open()
        yield session


def send_command(session, command_type, **fields):
    session.apply_command(parse_message(json.dumps({"type": command_type, **fields})))
