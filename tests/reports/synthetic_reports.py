"""Families with untrained weights and known results, and their report data. Nothing here runs an episode."""

import functools
from dataclasses import replace

import numpy as np

from manyways.builders.run_spec import build_run_spec
from manyways.core.latents import Ball, Sphere
from manyways.evaluation.episode_data import EvaluationData, EvaluationEnvInfo
from manyways.evaluation.evaluator import Episodes
from manyways.evaluation.statistics import ReferenceReturns
from manyways.policy.family import Family, Member
from manyways.policy.feature_map import FeatureMap, LatentModel, compute_basis
from manyways.policy.network import NetworkSettings
from manyways.policy.policy import Policy, PolicySpec
from manyways.reports.report_data import ReportData
from manyways.reports.video import encode_mp4

MEMBER_NAMES = [
    "anchor",
    "</script><img src=x onerror=document.title='x'>",
    '<a href="x">y</a>%{x}',
    "seventeen-letters",
    "a_name_of_twenty_nine_letters",
    "m1",
]
FEATURE_NAMES = ["speed", "-it's $(x) <b>", "constant"]
MEMBER_LATENTS = np.array([[0, 0, 0], [1, 0, 0], [-1, 0, 0], [0, 1, 0], [0, -1, 0], [0.6, 0.8, 0]], np.float32)
DROPPED_LATENT = np.array([0, 0.6, 0.8], np.float32)
RANDOM_RETURN = 20.0
EPISODE_COUNT = 8
SAMPLED_COUNT = 16
METRICS_LOG = [{"steps": 1000 * step, "return": 20.0 * step} for step in range(1, 11)]
SPHERE = Sphere(3, 0.2)


@functools.cache
def build_cartpole_spec():
    return build_run_spec("cartpole", {})


@functools.cache
def encode_test_clip():
    return encode_mp4((np.full((32, 48, 3), 20 * frame, np.uint8) for frame in range(8)), fps=0.5, max_size=48)


def compute_features(latents):
    """The speed is 20 + 10 z0, the second feature is z1, and the third is 1."""
    return np.stack([20 + 10 * latents[..., 0], latents[..., 1], np.ones_like(latents[..., 2])], -1).astype(float)


def make_untrained_family(task, space=SPHERE, **summary):
    spec = PolicySpec(task.obs, task.actions, space, NetworkSettings(width=8))
    summary = {"steps": 10_000, "seconds": 5.0, "episode_length": 200.0} | summary
    return Family(Policy.initialize(spec, np.random.default_rng(0)), build_cartpole_spec().config.as_dict(), summary)


def make_family(space=SPHERE, feature_names=FEATURE_NAMES):
    """Member i has a return of 200 - i. Selection dropped one more candidate."""
    family = make_untrained_family(build_cartpole_spec().task, space)
    candidates = []
    for index, (name, latent) in enumerate(zip([*MEMBER_NAMES, None], [*MEMBER_LATENTS, DROPPED_LATENT], strict=True)):
        mean_return = 200.0 - index if name else 110.0
        features = dict(zip(feature_names, compute_features(latent).tolist(), strict=True))
        member = Member(latent, mean_return, 0.5, (mean_return - RANDOM_RETURN) / 180, 0.01, 400, features, "a trait")
        results = {key: value for key, value in member.as_json().items() if key not in ("kept", "measured_in")}
        status, reason = ("confirmed", "meets the floor") if name else ("below_floor", "below the floor")
        candidates.append(results | {"status": status, "reason": reason, "selected": bool(name)})
        if name:
            family.members[name] = member
    family.summary.update(learned=True, floor=0.9, asked=6, random_return=RANDOM_RETURN, mean_return=150.0)
    family.summary.update(candidates=candidates, selection_episodes=3000, identification_accuracy=0.97)
    if isinstance(space, Ball):
        family.config |= {"method": "preference", "features": feature_names}
        family.feature_map = make_feature_map(space, feature_names)
    return family


def make_feature_map(space, feature_names):
    latents = space.sample(512, np.random.default_rng(0))
    anchor_features = compute_features(space.anchor)
    coefficients = np.linalg.lstsq(compute_basis(latents), compute_features(latents) - anchor_features)[0]
    model = LatentModel(space, 0.9, anchor_features, coefficients, np.zeros(len(coefficients)))
    ranges = dict(zip(feature_names, [(10.0, 30.0), (-1.0, 1.0), (1.0, 1.0)], strict=True))
    return FeatureMap(model, ranges, (feature_names[2],), np.ones(3), np.ones(3), 2000)


def make_report_data(family, mean_return=150.0, return_std=5.0):
    """Every latent, members included, has a return of `mean_return`, which disagrees with the stored results."""
    rng = np.random.default_rng(0)
    samples = family.latents.sample(SAMPLED_COUNT, rng)
    samples[:3] = family.latents.project(MEMBER_LATENTS[1] + rng.normal(0, 0.01, (3, 3)))  # almost on a member
    latents = np.concatenate([samples, MEMBER_LATENTS])
    shape = (len(latents), EPISODE_COUNT)
    returns = np.broadcast_to(mean_return + return_std * np.resize([1.0, -1.0], EPISODE_COUNT), shape).copy()
    features = compute_features(latents)[:, None] + rng.normal(0, 0.05, (*shape, 3)) * [1, 1, 0]
    feature_names = list(family.members["anchor"].features)
    data = EvaluationData(
        env_info=EvaluationEnvInfo("cartpole", feature_names, {}, {"gravity": [*range(EPISODE_COUNT)]}, None),
        latents=latents,
        episodes=Episodes(returns, np.full(shape, 200.0), features, features**2 + 1),
        sampled_indices=np.arange(SAMPLED_COUNT),
        reference=ReferenceReturns(np.full(EPISODE_COUNT, RANDOM_RETURN), returns[SAMPLED_COUNT]),
    )
    return ReportData(family.compute_digest(), latents, data, dict.fromkeys(range(len(latents)), encode_test_clip()))


def add_adapted_member(family):
    member = replace(family.members["m1"], latent=-DROPPED_LATENT, mean_return=77.0, measured_in="cartpole/left")
    family.add("adapted", member)
