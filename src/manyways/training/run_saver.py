"""What a training run has saved: its checkpoint, its family, and the earlier family that it replaces."""

import uuid
import warnings
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import cast

from manyways.builders.user_code import register_user_callables
from manyways.policy.family import Family, Member
from manyways.storage.headers import StoredConfig
from manyways.storage.run_directory import RunDirectory
from manyways.storage.serialization import compute_weights_digest
from manyways.training.checkpoint import save_checkpoint
from manyways.training.snapshot import snapshot_family
from manyways.training.trainer import Trainer


class RunSaver:
    """Keeps a run's files and its `family` in step with its trainer. The caller holds the directory's lock.

    Attributes:
        family: the family of the last save, or None before the first.
    """

    def __init__(self, trainer: Trainer, run_directory: RunDirectory | None, stored_family: Family | None) -> None:
        self.trainer = trainer
        self.run_directory = run_directory
        self.family: Family | None = None
        self._members = _get_retained_members(stored_family, trainer.run_spec.start_family)
        self._training_id = (stored_family and stored_family.training_id) or uuid.uuid4().hex
        self._checkpoint_iteration = trainer.counters.iteration
        self._family_iteration = trainer.counters.iteration
        self._family_to_archive = stored_family
        if stored_family is not None and _is_up_to_date(stored_family, trainer):
            # Until another iteration has run, the stored members and results still describe the weights.
            self.family = stored_family
            stored_family.config = cast(StoredConfig, trainer.run_spec.config.as_dict())
            register_user_callables(stored_family, trainer.run_spec.user_code)
            if not any(member.kept or member.episodes for member in stored_family.members.values()):
                self._family_to_archive = None

    def snapshot_family(self) -> Callable[[], Family]:
        return snapshot_family(self.trainer, self._members, self._training_id)

    def save(self) -> Family:
        """Save the checkpoint and the family if they are out of date, and return the family."""
        iteration = self.trainer.counters.iteration
        try:
            if self.run_directory and iteration != self._checkpoint_iteration:
                save_checkpoint(self.trainer, self.run_directory.checkpoint)
                self._checkpoint_iteration = iteration
        finally:  # the family is far smaller, so it may be saved where the checkpoint cannot
            if self.family is None or iteration != self._family_iteration:
                self.replace_family(self.snapshot_family()())
        assert self.family is not None
        return self.family

    def save_members(self) -> None:
        """Save `family` again, after its members have been selected."""
        if self.run_directory and self.family:
            self.family.save_unguarded(self.run_directory.family)

    def replace_family(self, family: Family) -> None:
        """Save `family` as the family of the current iteration."""
        if self.run_directory:
            self._archive_stored_family(self.run_directory)
            family.save_unguarded(self.run_directory.family)
        self.family = family
        self._family_iteration = self.trainer.counters.iteration

    def _archive_stored_family(self, run_directory: RunDirectory) -> None:
        if self._family_to_archive is None:
            return
        steps = self._family_to_archive.summary.get("steps", 0)
        names = ", ".join(self._family_to_archive.members)
        copy = run_directory.archive_file(run_directory.family, str(steps))
        self._family_to_archive = None
        message = f"Training has replaced the weights in {run_directory.path}. Those at {steps:,} steps are in {copy}."
        if names:
            message += f" There, {names} are unchanged; in the run, these names now refer to other policies, or none."
        warnings.warn(message, stacklevel=2)


def _is_up_to_date(stored_family: Family, trainer: Trainer) -> bool:
    """Return whether `stored_family` was saved at the trainer's iteration, with its weights or with the best ones."""
    if "fallback" in stored_family.summary:
        return stored_family.summary["steps"] == trainer.counters.steps
    return stored_family.compute_digest() == compute_weights_digest(trainer.policy)


def _get_retained_members(stored_family: Family | None, start_family: Family | None) -> Mapping[str, Member]:
    """Return the members that keep their names and latents: those that the user named, or all those of a warm start."""
    if stored_family is None:
        inherited = start_family.members if start_family else {}
        return {name: replace(member, kept=True) for name, member in inherited.items()}
    is_selected = "learned" in stored_family.summary
    return {name: member for name, member in stored_family.members.items() if member.kept or not is_selected}
