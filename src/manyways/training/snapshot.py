"""A trainer's current policy as a `Family`."""

from collections.abc import Callable, Mapping
from dataclasses import replace

import jax

from manyways.builders.user_code import register_user_callables
from manyways.numerics.jax_config import describe_machine
from manyways.policy.family import Family, Member
from manyways.storage.headers import TrainingSummary
from manyways.training.trainer import Trainer


def snapshot_family(trainer: Trainer, members: Mapping[str, Member], training_id: str) -> Callable[[], Family]:
    """Return a function that builds the family as it is now. The weights are copied to the host only if it is called.

    It has the latents of `members` without their results, and no feature map: both describe older weights.
    """
    run_spec = trainer.run_spec
    counters = replace(trainer.counters)
    policy = trainer.learner_state.policy
    episode_length = trainer.estimate_episode_length()
    self_play_metrics = trainer.self_play.results.compute_metrics() if trainer.self_play else {}

    def build_family() -> Family:
        summary: TrainingSummary = {
            "steps": counters.steps,
            "seconds": counters.seconds,
            "machine": describe_machine(),
            "episode_length": episode_length,
            "mean_return": counters.episode_return if counters.episode_length else None,
        }
        if self_play_metrics:
            summary["win_rate"] = self_play_metrics["win_rate"]
            summary["rating"] = self_play_metrics["rating"]
        if run_spec.start_family is not None:
            summary["before"] = {
                name: {"mean_return": member.mean_return, "quality": member.quality, "traits": member.traits}
                for name, member in run_spec.start_family.members.items()
            }
        family = Family(jax.device_get(policy), run_spec.config.as_dict(), summary)
        family.members = {name: Member(member.latent, kept=member.kept) for name, member in members.items()}
        family.training_id = training_id
        register_user_callables(family, run_spec.user_code)
        return family

    return build_family
