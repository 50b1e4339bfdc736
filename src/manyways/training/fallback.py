"""Replaces the final weights of a collapsed run with its best earlier ones.

Training returns only screen for a collapse: their maximum is biased upward, and they also decrease when the members
diversify or the environment gets harder. New episodes of both policies, from the same initial states, decide.
"""

import warnings

import jax
import numpy as np
from jaxtyping import Float

from manyways.core.formatting import format_number
from manyways.evaluation.statistics import compute_ci_half_width
from manyways.policy.family import Family
from manyways.policy.policy import Policy
from manyways.storage.headers import Fallback
from manyways.training.run_saver import RunSaver
from manyways.training.trainer import Trainer

# Fractions of the best weights' gain over the random policy.
_SCREENING_LOSS = 1 / 3
_COLLAPSE_LOSS = 1 / 2
_EVALUATION_SEED = 8  # a branch of the run's seed; see `training.trainer`

Returns = Float[np.ndarray, " episodes"]


def save_final_family(saver: RunSaver) -> Family:
    """Save and return the family that ends a run. After a collapse it has the best weights, and a warning says so."""
    family = saver.save()
    trainer = saver.trainer
    is_already_final = "learned" in family.summary or "fallback" in family.summary  # resumed with nothing to train
    if is_already_final or trainer.best_weights is None or not _has_training_return_dropped(trainer):
        return family
    window = trainer.best_weights.best
    best_policy = jax.device_get(window.policy)
    seed = (trainer.run_spec.config.seed, _EVALUATION_SEED)
    best_returns = _evaluate_policy(trainer, best_policy, seed)
    final_returns = _evaluate_policy(trainer, family.policy, seed)
    random_returns = trainer.evaluator.evaluate_random_policy(len(best_returns), seed).returns
    if not is_collapse(best_returns, final_returns, random_returns):
        return family

    fallback = Fallback(
        steps=int(window.start_steps), best_return=float(best_returns.mean()), final_return=float(final_returns.mean())
    )
    family = saver.snapshot_family()()
    family.policy = best_policy
    family.summary["fallback"] = fallback
    family.summary["mean_return"] = window.mean_return
    family.summary["episode_length"] = float(window.length_sum / window.episodes)
    saver.replace_family(family)
    warnings.warn(_describe_fallback(fallback, trainer), stacklevel=2)
    return family


def is_collapse(best_returns: Returns, final_returns: Returns, random_returns: Returns) -> bool:
    """Return whether gain > 0 and best - final > gain / 2 are both significant, where gain = best - random.

    The three arrays are paired by initial state.
    """
    gain = best_returns - random_returns
    excess_loss = best_returns - final_returns - _COLLAPSE_LOSS * gain
    return all(values.mean() > compute_ci_half_width(values) for values in (gain, excess_loss))


def _has_training_return_dropped(trainer: Trainer) -> bool:
    assert trainer.best_weights is not None
    if trainer.setup.latents.anchor is None:  # training has not measured the random policy
        baseline = float(trainer.best_weights.first_return)
    else:
        baseline = float(np.mean(np.asarray(trainer.learner_state.statistics.random_returns.means)))
    best_return = trainer.best_weights.best.mean_return
    gain = best_return - baseline
    return gain >= 0 and best_return - trainer.counters.episode_return > _SCREENING_LOSS * gain


def _evaluate_policy(trainer: Trainer, policy: Policy, seed: tuple[int, int]) -> Returns:
    """Return the anchor's returns or, without an anchor, those of one sampled latent for each episode."""
    space = trainer.setup.latents
    episode_count = trainer.get_baseline_episode_count()
    latents = space.sample(episode_count, np.random.default_rng(seed)) if space.anchor is None else space.anchor
    evaluator = trainer.evaluator
    evaluator.set_policies(policy)
    return evaluator.evaluate_assignments(evaluator.assign_policy(0, latents[None]), episode_count, seed).returns[0]


def _describe_fallback(fallback: Fallback, trainer: Trainer) -> str:
    return (
        f"Training with seed {trainer.run_spec.config.seed} collapsed: the final weights, at "
        f"{trainer.counters.steps:,} steps, have a mean return of {format_number(fallback['final_return'])}. The "
        f"family has the weights at {fallback['steps']:,} steps, with {format_number(fallback['best_return'])}. "
        "To train those further, use --from (start_from); --resume continues from the final weights. "
        f"A lower {trainer.learner.name}.learning_rate may prevent the collapse."
    )
