"""Writing a family file without losing the weights or members that it already holds."""

from pathlib import Path

from jaxtyping import PyTree

from manyways.core.errors import InputError
from manyways.storage.digests import compute_values_digest
from manyways.storage.guarded_write import FileType, guard_write
from manyways.storage.headers import FamilyHeader
from manyways.storage.run_directory import RunDirectory
from manyways.storage.serialization import compute_weights_digest, load_arrays, read_checksum, save_arrays

FAMILY_FILE = FileType("a family file", lambda path: read_checksum(path, "family") is not None)


def write_family_file(
    path: Path, policy: PyTree, header: FamilyHeader, known_checksum: str | None, overwrite: bool
) -> str:
    """Write a family to `path` under its lock, and return the file's checksum.

    Args:
        known_checksum: of the file, when the family last read or wrote `path`; None if it never did.
        overwrite: whether to replace any family, except that of a run directory.
    """
    with guard_write(path, FAMILY_FILE, "path"):
        run_directory = RunDirectory(path.parent)
        is_run_file = path == run_directory.family and run_directory.has_training_state
        if is_run_file or not overwrite:
            _check_nothing_is_lost(path, policy, header, known_checksum, is_run_file)
        return save_arrays(path, policy, header)


def check_unchanged(path: Path, known_checksum: str | None) -> None:
    """Raise InputError if another writer has changed the family file at `path` since it had `known_checksum`."""
    if read_checksum(path, "family") not in (None, known_checksum):
        raise InputError(
            f"{path} has changed since this family was loaded or saved. Load it again and repeat the edit, inside "
            "`manyways.edit_run` to exclude other writers, or save this family to another path."
        )


def _check_nothing_is_lost(
    path: Path, policy: PyTree, header: FamilyHeader, known_checksum: str | None, is_run_file: bool
) -> None:
    if known_checksum is not None:
        check_unchanged(path, known_checksum)
    elif is_run_file:
        raise InputError(f"This family was not loaded from the run in {path.parent}. Pass a different path.")
    elif path.exists() and (loss := _describe_loss(path, policy, header)):
        raise InputError(f"Writing would replace {path}, which has {loss}. Pass a different path, or overwrite=True.")


def _describe_loss(path: Path, policy: PyTree, header: FamilyHeader) -> str | None:
    """Return what the file at `path` has that the new family lacks, or None if it is an earlier copy of that family."""
    arrays, stored = load_arrays(path, FamilyHeader)
    if compute_values_digest(arrays.values()) != compute_weights_digest(policy):
        if stored.training_id is None or stored.training_id != header.training_id:
            return "the weights of another family"
        stored_steps = stored.summary.get("steps", 0)
        steps = header.summary.get("steps", 0)
        if stored_steps >= steps:
            return f"weights after {stored_steps:,} steps, where this family has {steps:,}"
    latents = {name: member.latent for name, member in header.members.items()}
    for name, member in stored.members.items():
        if member.pinned and latents.get(name) != member.latent:
            return f"a named member, {name!r}, that this family lacks"
    return None
