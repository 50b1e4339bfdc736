"""Saving and restoring everything that a trainer needs to continue."""

from dataclasses import asdict
from pathlib import Path

import jax
from jaxtyping import PyTree

from manyways.storage.headers import CheckpointHeader
from manyways.storage.serialization import flatten_with_keys, load_arrays, restore_pytree, save_arrays
from manyways.training.trainer import Counters, Trainer

_OPTIONAL_FIELDS = ("rollout", "best_weights")


def save_checkpoint(trainer: Trainer, path: Path) -> None:
    tree = jax.tree.map(_unwrap_prng_key, _get_checkpoint_tree(trainer))
    save_arrays(path, tree, CheckpointHeader(**asdict(trainer.counters)))


def restore_checkpoint(trainer: Trainer, path: Path) -> None:
    """Restore `trainer` in place. Episodes restart if the checkpoint has no rollout state, as on a Python env."""
    template = jax.tree.map(_get_template_leaf, _get_checkpoint_tree(trainer))
    # Free the empty replay buffer before the stored one is loaded.
    trainer.learner_state = trainer.learner.attach_replay(trainer.learner_state, None)
    split_stacked = trainer.learner_state.policy.spec.frame_stack.split_stacked
    arrays, header = load_arrays(path, CheckpointHeader, split_stacked, flatten_with_keys(template))
    for name in _OPTIONAL_FIELDS:
        if not any(key.startswith(f"{name}.") for key in arrays):
            template[name] = None
    stored_tree = restore_pytree(jax.tree.map(_unwrap_prng_key, template), arrays, path)
    restored = jax.device_put(jax.tree.map(_wrap_prng_key, template, stored_tree))
    trainer.learner_state = restored["learner"]
    trainer.counters = Counters(**header.model_dump())
    trainer.best_weights = stored_tree["best_weights"] or trainer.best_weights
    if trainer.pool:
        trainer.set_pool(stored_tree["pool"])
    if trainer.self_play:
        trainer.self_play.results = stored_tree["self_play"]
    trainer.rollout_state = trainer.start_episodes() if restored["rollout"] is None else restored["rollout"]


def _get_checkpoint_tree(trainer: Trainer) -> PyTree:
    return {
        "learner": trainer.learner_state,
        "rollout": trainer.rollout_state if trainer.collector.resumable else None,
        "best_weights": trainer.best_weights,
        "pool": trainer.pool,
        "self_play": trainer.self_play.results if trainer.self_play else None,
    }


def _is_prng_key(leaf: PyTree) -> bool:
    """Return whether `leaf` is a typed PRNG key, which a user's state may hold and which has no NumPy dtype."""
    return isinstance(leaf, jax.Array) and jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def _get_template_leaf(leaf: PyTree) -> PyTree:
    return leaf if _is_prng_key(leaf) else jax.ShapeDtypeStruct(leaf.shape, leaf.dtype)


def _unwrap_prng_key(leaf: PyTree) -> PyTree:
    return jax.random.key_data(leaf) if _is_prng_key(leaf) else leaf


def _wrap_prng_key(template_leaf: PyTree, leaf: PyTree) -> PyTree:
    if not _is_prng_key(template_leaf):
        return leaf
    return jax.random.wrap_key_data(leaf, impl=jax.random.key_impl(template_leaf))
