"""The keys of format 1 that format 2 renamed."""

from collections.abc import Set
from typing import NamedTuple


class ClassRenames(NamedTuple):
    """A class of format 1, identified by its fields."""

    renames: dict[str, str]
    unchanged: tuple[str, ...] = ()
    optional: tuple[str, ...] = ()  # the fields that may have no arrays

    def matches(self, fields: Set[str]) -> bool:
        all_fields = {*self.renames, *self.unchanged}
        return all_fields.difference(self.optional) <= fields <= all_fields


POLICY = ClassRenames({"normaliser": "normalizer"}, ("actor",))
NETWORK = ClassRenames(
    {"first": "input_layer", "readings": "gated_layers", "second": "hidden_layer"},
    unchanged=("encoders", "head"),
    optional=("encoders", "readings"),
)

_LEARNER_STATE = {"actor_moments": "actor_optimizer_state", "standing": "statistics", "method": "method_state"}
_OPTIMIZER_STATE = {"moments": "optimizer_state"}
_TRANSITION_FIELDS = (
    *("obs", "mask", "latent", "context", "action", "log_prob", "reward", "features", "next_obs"),
    *("terminated", "truncated", "valid", "final_return"),
)

_CLASSES = (
    POLICY,
    NETWORK,
    # Checkpoints and learners
    ClassRenames({"worlds": "rollout"}, ("learner",)),
    ClassRenames(_LEARNER_STATE, ("policy", "critic", "returns", "advantages"), optional=("method",)),
    ClassRenames(
        _LEARNER_STATE | {"replay": "replay_buffer"},
        unchanged=("policy", "log_temperature", "critics", "rewards", "advantages"),
        optional=("method",),
    ),
    ClassRenames(_OPTIMIZER_STATE, ("network",)),
    ClassRenames(_OPTIMIZER_STATE | {"twins": "networks", "targets": "target_networks"}),
    ClassRenames({"steps": "transitions", "written": "num_rows_written"}),
    ClassRenames({"age": "episode_step", "earned": "episode_return"}, _TRANSITION_FIELDS, optional=("mask",)),
    # Methods
    ClassRenames({"lead": "anchor_lag", "trend": "regression"}, ("alpha",), optional=("trend",)),
    ClassRenames(_OPTIMIZER_STATE, ("network", "score")),
    ClassRenames(_OPTIMIZER_STATE, ("running", "multipliers")),
    # Rollouts
    ClassRenames({"seats": "slots", "state": "env_state"}, ("context",), optional=("state",)),
    ClassRenames(
        {"earned": "episode_return", "age": "episode_step", "clock": "env_step"}, ("view", "latent", "context")
    ),
)

ENV_IMPORT_PATHS = {"manyways.experiments.knob:Scaled": "manyways.experiments.quality_threshold:ScaledRewardEnv"}
MEMBER = {
    "margin": "return_half_width",
    "quality_margin": "quality_half_width",
    "episodes": "episode_count",
    "kept": "pinned",
}
RECORD_HEADER = {"weights": "policy_digest", "venue": "env_info", "pictured": "overlay_indices"}
RECORD_ROOTS = {"played": "episodes", "sampled": "sampled_indices", "scale": "reference_returns", "files": "clips"}
ENV_INFO = {
    "features": "feature_names",
    "held": "fixed_context",
    "varied": "episode_contexts",
    "cap": "default_time_limit",
}
SEARCH = {"generator": "rng_state", "asked": "asked_latents", "state": "strategy_state"}
SEARCH_STRATEGY = {
    "pending": "pending_indices",
    "told": "evaluated_indices",
    "ranked": "population",
    "failed": "failed_latents",
}


def find_renames(fields: Set[str]) -> dict[str, str]:
    """The renames of the class that has exactly these fields, or none for any other node."""
    return next((candidate.renames for candidate in _CLASSES if candidate.matches(fields)), {})
