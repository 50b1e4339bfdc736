"""A trained family: one policy, its latent space and its named members."""

import copy
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self, cast

import jax
import numpy as np
from jaxtyping import Float
from numpy.typing import ArrayLike

from manyways.core.errors import InputError, make_unknown_name_error, wrap_file_errors
from manyways.core.latents import Ball, LatentSpace, validate_latent
from manyways.core.transition import BehaviorPolicy
from manyways.policy.batch_inference import compute_batch_actions, stack_latents
from manyways.policy.feature_map import FeatureMap
from manyways.policy.inference import Agent, CompiledActionFunction, describe_memory
from manyways.policy.policy import Policy, PolicySpec
from manyways.policy.skill import FULL_SKILL, SkillCalibration, SkillLimitedPolicy, find_handicap, validate_skill
from manyways.storage import format_1
from manyways.storage.family_file import check_unchanged, write_family_file
from manyways.storage.headers import FamilyHeader, StoredConfig, StoredMember, TrainingSummary
from manyways.storage.migrations import migrate_config
from manyways.storage.names import is_valid_member_name
from manyways.storage.run_directory import FAMILY_FILE_NAME
from manyways.storage.serialization import (
    compute_weights_digest,
    flatten_with_keys,
    load_arrays,
    read_checksum,
    restore_pytree,
    save_arrays,
)


@dataclass(frozen=True, eq=False)
class Member:
    """A named latent. Its results are None or empty until it has been evaluated."""

    latent: Float[np.ndarray, " latent"]
    mean_return: float | None = None
    margin: float | None = None  # half-width of the 95% confidence interval of `mean_return`
    quality: float | None = None
    quality_margin: float | None = None  # the same for `quality`
    episodes: int = 0
    features: Mapping[str, float] = field(default_factory=dict)
    traits: str = ""
    kept: bool = False  # pinned: the user named it, so member selection does not replace it
    success_rate: float | None = None  # if the environment reports success
    measured_in: str | None = None  # the environment of the results, if it is not the one of training

    def as_json(self) -> dict[str, Any]:
        return asdict(self) | {"latent": self.latent.tolist()}

    def to_stored(self) -> StoredMember:
        return StoredMember(
            latent=self.latent.tolist(),
            mean_return=self.mean_return,
            return_half_width=self.margin,
            quality=self.quality,
            quality_half_width=self.quality_margin,
            episode_count=self.episodes,
            features=dict(self.features),
            traits=self.traits,
            pinned=self.kept,
            success_rate=self.success_rate,
            measured_in=self.measured_in,
        )

    @classmethod
    def from_stored(cls, stored: StoredMember, space: LatentSpace) -> Self:
        return cls(
            latent=validate_latent(space, stored.latent),
            mean_return=stored.mean_return,
            margin=stored.return_half_width,
            quality=stored.quality,
            quality_margin=stored.quality_half_width,
            episodes=stored.episode_count,
            features=stored.features,
            traits=stored.traits,
            kept=stored.pinned,
            success_rate=stored.success_rate,
            measured_in=stored.measured_in,
        )


MemberLike = str | Member | ArrayLike  # a member's name, a member, or a latent


class Family:
    """A latent-conditioned policy with its named members, its training config and its training summary."""

    def __init__(self, policy: Policy, config: Mapping[str, Any], summary: TrainingSummary | None = None) -> None:
        self._policy = policy
        self.config = cast(StoredConfig, dict(config))  # validated by FamilyHeader on save and on load
        self.summary: TrainingSummary = summary.copy() if summary else {}
        self.members: dict[str, Member] = {}
        self.feature_map: FeatureMap | None = None  # measured by member selection, for a ball of latents
        self.skill_calibration: SkillCalibration | None = None  # measured by `manyways.calibrate_skill`
        self.training_id: str | None = None  # equal in all the families that one training run produces
        self.path: Path | None = None  # absolute: the file that the family was loaded from, or first saved to
        self._given_path: Path | None = None  # `path` as the caller wrote it
        self._known_checksums: Mapping[Path, str] = {}  # of each file, when this object last read or wrote it
        self.html_renderer: Callable[[Family], str] | None = None  # for notebooks; the public API sets it
        self._rng = np.random.default_rng()
        self._default_skill = FULL_SKILL

    def __repr__(self) -> str:
        return f"Family({self.config.get('method')} on {self.config.get('env')}, members={list(self.members)})"

    def _repr_html_(self) -> str | None:
        return self.html_renderer(self) if self.html_renderer else None

    @property
    def policy(self) -> Policy:
        return self._policy

    @policy.setter
    def policy(self, policy: Policy) -> None:
        """Replace the weights, and discard what was measured or compiled from the earlier ones."""
        self._policy = policy
        self.feature_map = None
        self.skill_calibration = None
        vars(self).pop("_action_function", None)

    @property
    def behavior_policy(self) -> BehaviorPolicy:
        """The policy at the default skill, for a compiled rollout."""
        if self.skill_calibration is None or self._default_skill == FULL_SKILL:
            return self.policy
        return SkillLimitedPolicy(self.policy, self.skill_calibration, self._default_skill)

    def copy_with_default_skill(self, skill: float) -> Self:
        """Return a shallow copy, to serve as opponents, whose agents and `behavior_policy` play at `skill`."""
        validate_skill(self.skill_calibration, skill)
        opponents = copy.copy(self)
        opponents._default_skill = float(skill)
        return opponents

    def compute_handicap(
        self, latents: Float[np.ndarray, "*batch latent"], skill: ArrayLike
    ) -> Float[np.ndarray, "*batch"]:
        """Return the argument of `Distribution.with_handicap` at which each latent has the quality `skill`."""
        handicaps = find_handicap(self.skill_calibration, latents, skill)
        return np.zeros(latents.shape[:-1], np.float32) if handicaps is None else handicaps

    @property
    def source_path(self) -> str | None:
        """The shortest path that `load` accepts for this family: its directory, or else its file."""
        if self.path is None:
            return None
        # A relative path means another file once the working directory has changed.
        path = self._given_path if self._given_path and self._given_path.resolve() == self.path else self.path
        return str(path.parent if path.name == FAMILY_FILE_NAME else path)

    @property
    def latents(self) -> LatentSpace:
        return self.policy.spec.latents

    @property
    def anchor(self) -> Float[np.ndarray, " latent"] | None:
        return self.latents.anchor

    def sample(self, count: int, seed: int | None = None) -> Float[np.ndarray, "count latent"]:
        """Sample `count` latents. A ball is trained past the floor, so only the part that meets it is sampled."""
        rng = np.random.default_rng(seed)
        if self.feature_map is None:
            return self.latents.sample(count, rng)
        return self.feature_map.model.sample_feasible(count, rng)

    @property
    def feature_ranges(self) -> dict[str, tuple[float, float]]:
        """The lowest and highest mean of each feature that a latent reaches at the floor, in the feature's units."""
        return dict(self.get_feature_map().ranges)

    def find_latent(self, targets: Mapping[str, float]) -> Float[np.ndarray, " latent"]:
        """Return the latent that meets the floor and has the mean features `targets`. Other features are free.

        Raises:
            InputError: if a target is outside `feature_ranges`.
        """
        return self.get_feature_map().find_latent(targets)

    def get_feature_map(self) -> FeatureMap:
        if self.feature_map is not None:
            return self.feature_map
        if not isinstance(self.latents, Ball):
            raise InputError(
                f"This family (method={self.config.get('method')}) has no feature axes. Train one with named features "
                "and method=preference."
            )
        if self.summary.get("learned", True):
            raise InputError("The feature ranges of this family have not been measured. Select members to do so.")
        raise InputError("This family has no feature ranges, because it is no better than a random policy.")

    def latent(self, member: MemberLike) -> Float[np.ndarray, " latent"]:
        """Return the validated latent for a member's name, a member, or a latent."""
        if isinstance(member, str):
            member = self._get_member(member)
        return validate_latent(self.latents, member)

    def add(self, name: str, latent: MemberLike) -> Member:
        """Add `latent` as a pinned member. Call `save` to store it."""
        self.check_new_name(name)
        valid_latent = self.latent(latent).copy()
        member = latent if isinstance(latent, Member) else Member(valid_latent)
        self.members[name] = replace(member, latent=valid_latent, kept=True)
        return self.members[name]

    def rename(self, name: str, new_name: str) -> None:
        """Rename and pin a member, keeping the order of the members."""
        member = self._get_member(name)
        self.check_new_name(new_name)
        self.members[name] = replace(member, kept=True)
        self.members = {new_name if key == name else key: value for key, value in self.members.items()}

    def remove(self, name: str) -> Member:
        """Remove a member and return it. Call `save` to store the change."""
        self._get_member(name)
        return self.members.pop(name)

    def check_new_name(self, name: str) -> None:
        if not is_valid_member_name(name):
            raise InputError(f"A member's name must be non-empty printable text; got {name!r}.")
        if name in self.members:
            raise InputError(f"The family already has a member named {name!r}. Choose another name.")

    def act(
        self,
        obs: Any,
        latent: MemberLike,
        *,
        context: Mapping[str, float] | None = None,
        mask: ArrayLike | None = None,
        skill: float | None = None,
        deterministic: bool = False,
        rng: np.random.Generator | None = None,
    ) -> Any:
        """Return an action that `env.step` accepts, for one raw observation and a latent or a member's name.

        Actions are sampled, as in training and evaluation. Pass `rng` to make them reproducible. `skill`, from 0 to
        1, is the quality to play at; the default is the member's own. It requires `manyways.calibrate_skill`.
        """
        if self.policy.spec.memory_size:
            raise InputError(
                f"This family was trained with {describe_memory(self.policy.spec)}, so its policy has per-episode "
                "state. Use agent = family.agent(member), then agent.act(obs)."
            )
        return self.agent(latent, rng, skill=skill).act(obs, context=context, mask=mask, deterministic=deterministic)

    def act_batch(
        self,
        observations: Any,
        latents: MemberLike | Sequence[MemberLike],
        *,
        context: Mapping[str, ArrayLike] | None = None,
        mask: Any = None,
        memory: Float[np.ndarray, "batch memory"] | None = None,
        skill: ArrayLike | None = None,
        deterministic: bool = False,
        rng: np.random.Generator | None = None,
    ) -> Any:
        """Return the actions for a list of observations, or for observations whose arrays have a leading batch axis.

        `latents`, each value of `context`, `mask` and `skill` are given once for all observations, or once for each.
        A family with a memory requires `memory` from `init_memory`, which each call updates in place.
        """
        return compute_batch_actions(
            self._action_function,
            observations,
            stack_latents(latents, self.latent),
            context,
            mask,
            memory,
            self.skill_calibration,
            self._default_skill if skill is None else skill,
            deterministic,
            rng or self._rng,
        )

    def init_memory(self, agent_count: int) -> Float[np.ndarray, "agents memory"]:
        """Return the `memory` of `act_batch`. Zero an agent's row at the start of each of its episodes."""
        return np.zeros((agent_count, self.policy.spec.memory_size), np.float32)

    def agent(self, latent: MemberLike, rng: np.random.Generator | None = None, *, skill: float | None = None) -> Agent:
        """Return an agent that holds the policy state of one episode. Call its `reset` when the next one starts."""
        skill = self._default_skill if skill is None else skill
        return Agent(self._action_function, self.latent(latent), rng or self._rng, self.skill_calibration, skill)

    def compute_digest(self) -> str:
        """A digest of the policy's weights, by which stored report data identifies its policy."""
        return compute_weights_digest(self.policy)

    def matches_digest(self, digest: str) -> bool:
        """Whether `digest`, of any format, identifies this policy's weights."""
        if digest == self.compute_digest():
            return True
        arrays = {key: np.asarray(leaf) for key, leaf in flatten_with_keys(self.policy).items()}
        return digest == format_1.compute_policy_digest(arrays)

    def save(self, path: str | os.PathLike[str] | None = None, *, overwrite: bool = False) -> Path:
        """Write the family file to `path`, which defaults to the file that it was loaded from or first saved to.

        Args:
            overwrite: Replace any family at `path`, except that of a run directory.

        Raises:
            InputError: if `path` is locked, or has changed since this family read it, or holds anything but an
                earlier copy of this family.
        """
        target = path or self.path
        if target is None:
            raise InputError("This family has no file yet, so `path` is required: family.save('family.safetensors').")
        file = _resolve_file(Path(target))
        known_checksum = self._known_checksums.get(file.resolve())
        checksum = write_family_file(file.resolve(), self.policy, self._build_header(), known_checksum, overwrite)
        self._record_file(file, checksum)
        return file

    def save_unguarded(self, file: Path) -> None:
        """Replace `file`. Only for training, which holds the run's lock and has archived what `file` held."""
        self._record_file(file, save_arrays(file, self.policy, self._build_header()))

    def check_file_is_unchanged(self) -> None:
        """Raise InputError if another writer has changed the file at `path` since this family read or wrote it."""
        if self.path is not None:
            check_unchanged(self.path, self._known_checksums.get(self.path))

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        """Read a family file, or the one in a run directory."""
        file = _resolve_file(Path(path))
        if not file.is_file():
            raise InputError(f"There is no family at {path}. Expected a run directory or a {FAMILY_FILE_NAME} file.")
        # Read first, so that a write between the two reads makes `save` fail instead of going unnoticed.
        checksum = read_checksum(file, "family") or ""
        arrays, header = load_arrays(file, FamilyHeader)
        with wrap_file_errors(file, "a family file"):
            policy = _restore_policy(PolicySpec.from_json(header.policy), arrays, file)
            family = cls(policy, migrate_config(dict(header.config), file), header.summary)
            for name, stored in header.members.items():
                family.members[name] = Member.from_stored(stored, family.latents)
            if header.feature_map:
                family.feature_map = FeatureMap.from_stored(header.feature_map, Ball(family.latents.size))
            if header.skill_calibration:
                family.skill_calibration = SkillCalibration.from_stored(header.skill_calibration, family.latents.size)
        family.training_id = header.training_id
        family._record_file(file, checksum)
        return family

    @cached_property
    def _action_function(self) -> CompiledActionFunction:
        return CompiledActionFunction(self.policy)

    def _build_header(self) -> FamilyHeader:
        for member in self.members.values():
            self.latent(member)  # `members` is public, and an invalid latent would make the file unreadable
        return FamilyHeader(
            policy=self.policy.spec.as_json(),
            members={name: member.to_stored() for name, member in self.members.items()},
            config=self.config,
            summary=self.summary,
            feature_map=self.feature_map.to_stored() if self.feature_map else None,
            skill_calibration=self.skill_calibration.to_stored() if self.skill_calibration else None,
            training_id=self.training_id,
        )

    def _record_file(self, file: Path, checksum: str) -> None:
        self._known_checksums = {**self._known_checksums, file.resolve(): checksum}
        if self.path is None:
            self.path = file.resolve()
            self._given_path = file

    def _get_member(self, name: str) -> Member:
        if name not in self.members:
            raise make_unknown_name_error("member", name, self.members)
        return self.members[name]


def _resolve_file(path: Path) -> Path:
    return path / FAMILY_FILE_NAME if path.is_dir() else path


def _restore_policy(spec: PolicySpec, arrays: Mapping[str, np.ndarray], file: Path) -> Policy:
    template = Policy.initialize(spec, None)
    expected_count = sum(leaf.size for leaf in jax.tree.leaves(template))
    actual_count = sum(array.size for array in arrays.values())
    if actual_count != expected_count:
        raise InputError(f"{file} does not match its settings: expected {expected_count} weights, got {actual_count}.")
    return restore_pytree(template, arrays, file)
