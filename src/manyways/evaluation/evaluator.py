"""Runs evaluation episodes: a fixed number for each latent, from the same initial states for all latents."""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple, Self

import jax
import numpy as np
from jaxtyping import Float, Int

from manyways.core.errors import InputError
from manyways.core.task import Task
from manyways.core.transition import NumpyIndex, PolicyAssignment, Transition
from manyways.numerics.seeding import derive_seed
from manyways.numerics.stored_keys import stored_keys
from manyways.policy.multi_policy import RANDOM_POLICY_INDEX, MultiPolicy
from manyways.policy.policy import Policy
from manyways.rollout.collector import RolloutCollector, make_collector
from manyways.rollout.state import RolloutState

Seed = tuple[int, ...]

_JAX_STEP_BUDGET = 1_500_000
_HOST_STEP_BUDGET = 100_000
_MAX_HOST_ENVS = 32
_MAX_JAX_OBSERVATION_ENTRIES = 200_000  # in one step of the whole batch
_CONTEXT_STREAM = 1
_POPULATION_STREAM = 2


@stored_keys("returns", "lengths", "features", "squares", "successes")
class Episodes(NamedTuple):
    """Episode results. The leading axes are [rows, episodes], or [envs, agents] from `Evaluator.run_episodes`."""

    returns: Float[np.ndarray, "*episodes"]
    lengths: Float[np.ndarray, "*episodes"]
    features: Float[np.ndarray, "*episodes features"]  # means over the steps
    squares: Float[np.ndarray, "*episodes features"]  # means of the squared features
    successes: Float[np.ndarray, "*episodes"] | None = None  # 1 or 0; None if the environment reports no success

    def select(self, index: NumpyIndex) -> "Episodes":
        """Apply a NumPy index to the leading axes."""
        return jax.tree.map(lambda field: field[index], self)

    @staticmethod
    def concatenate(batches: Sequence["Episodes"], axis: int = 0) -> "Episodes":
        if any(batch.successes is not None for batch in batches):  # an environment may report only its successes
            batches = [
                batch._replace(successes=np.zeros_like(batch.returns)) if batch.successes is None else batch
                for batch in batches
            ]
        return jax.tree.map(lambda *fields: np.concatenate(fields, axis), *batches)

    @staticmethod
    def stack(rows: Sequence["Episodes"]) -> "Episodes":
        """Stack `rows` [episodes] to [rows, episodes], each truncated to the length of the shortest."""
        episode_count = min(len(row.returns) for row in rows)
        return Episodes.concatenate([row.select(np.s_[None, :episode_count]) for row in rows])


class BaselineComparison(NamedTuple):
    """Results of latents and of the random policy, from the same initial states."""

    latents: Episodes  # [latents, episodes]
    random: Episodes  # [episodes]


def get_step_budget(task: Task) -> int:
    """Return how many agent steps run in a few seconds."""
    return _JAX_STEP_BUDGET if task.env_factory.is_jittable else _HOST_STEP_BUDGET


def get_episode_budget(task: Task, episode_length: float) -> float:
    """Return how many episodes of `episode_length` steps run in a few seconds."""
    return get_step_budget(task) / (task.spec.agents * max(episode_length, 1))


def check_policy_compatibility(policy: Policy, task: Task) -> None:
    """Raise InputError if the observation or action layout of `task` differs from the one in training."""
    if difference := policy.spec.describe_incompatibility(task.obs, task.actions):
        raise InputError(f"The family does not fit {task.name}: {difference}.")


class Evaluator:
    """Evaluates `policies`, which a `PolicyAssignment` refers to by index, and the random policy.

    Instances of a Python environment are opened when episodes first need them. Results do not depend on how many
    are open.

    Args:
        deterministic: take the mode of each action distribution.
        max_num_envs: the largest useful number of parallel environments.
        chunk_steps: the number of steps between checks for the end of all episodes.
    """

    def __init__(
        self, task: Task, *policies: Policy, deterministic: bool = False, max_num_envs: int = 512, chunk_steps: int = 20
    ) -> None:
        for policy in policies:
            check_policy_compatibility(policy, task)
        self.task = _add_observed_contexts(task, policies)
        is_same_context = all(policy.spec.context_names == self.task.visible for policy in policies)
        context_names = None if is_same_context else self.task.visible
        self.multi_policy = MultiPolicy(policies, np.bool_(deterministic), context_names=context_names)
        self.batch_size = _get_batch_size(task, max_num_envs)
        self.on_chunk: Callable[[Transition], object] | None = None  # it may raise to abandon the episodes
        self._chunk_steps = chunk_steps
        self._collector: RolloutCollector | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception_info: object) -> None:
        self.close()

    def close(self) -> None:
        if self._collector is not None:
            self._collector.close()
            self._collector = None

    @property
    def policies(self) -> tuple[Policy, ...]:
        return self.multi_policy.policies

    def set_policies(self, *policies: Policy) -> None:
        """Replace the policies. Policies of the same shapes need no recompilation."""
        self.multi_policy = replace(self.multi_policy, policies=policies)

    def assign_policy(self, policy_index: int, latents: Float[np.ndarray, "*slots latent"]) -> PolicyAssignment:
        return self.multi_policy.assign_policy(policy_index, latents)

    def assign_random_policy(self, shape: tuple[int, ...] = (1,)) -> PolicyAssignment:
        return self.assign_policy(RANDOM_POLICY_INDEX, np.zeros((*shape, 0)))

    def sample_contexts(self, episodes: int, seed: Seed) -> Float[np.ndarray, "episodes all_contexts"]:
        """Sample one context for each episode, as a Latin hypercube over the context ranges."""
        rng = np.random.default_rng([int(derive_seed(*seed)), _CONTEXT_STREAM])
        strata = rng.random((episodes, len(self.task.ranges))).argsort(0)
        uniform = (strata + rng.random(strata.shape)) / episodes
        return self.task.scale_uniform_to_contexts(uniform).astype(np.float32)

    def sample_population(self, num_envs: int, seed: Seed, policy_index: int = 0) -> PolicyAssignment:
        """Assign all [num_envs, agents] slots to one policy, each with an independent latent."""
        num_agents = self.task.spec.agents
        rng = np.random.default_rng([int(derive_seed(*seed)), _POPULATION_STREAM])
        latents = rng.permutation(self.policies[policy_index].spec.latents.sample(num_envs * num_agents, rng))
        return self.assign_policy(policy_index, latents.reshape(num_envs, num_agents, -1))

    def evaluate_latents(self, latents: Float[np.ndarray, "latents latent"], episodes: int, seed: Seed) -> Episodes:
        """Return results [latents, episodes] for the first policy."""
        return self.evaluate_assignments(self.assign_policy(0, latents), episodes, seed)

    def evaluate_random_policy(self, episodes: int, seed: Seed) -> Episodes:
        """Return results [episodes] for the random policy."""
        return self.evaluate_assignments(self.assign_random_policy(), episodes, seed).select(0)

    def evaluate_with_baseline(
        self, latents: Float[np.ndarray, "latents latent"], episodes: int, seed: Seed
    ) -> BaselineComparison:
        """Evaluate latents of the first policy, and the random policy, in one batch."""
        groups = {"latents": self.assign_policy(0, latents), "random": self.assign_random_policy()}
        results = self.evaluate_groups(groups, episodes, seed)
        return BaselineComparison(latents=results["latents"], random=results["random"].select(0))

    def evaluate_groups(
        self,
        groups: Mapping[str, PolicyAssignment],
        episodes: int,
        seed: Seed,
        opponents: PolicyAssignment | None = None,
    ) -> dict[str, Episodes]:
        """Run `evaluate_assignments` on all `groups` in one batch, and return the results of each by name."""
        assignments = PolicyAssignment.concatenate(list(groups.values()))
        results = self.evaluate_assignments(assignments, episodes, seed, opponents)
        offsets = itertools.accumulate((group.shape[0] for group in groups.values()), initial=0)
        row_ranges = itertools.pairwise(offsets)
        return {name: results.select(slice(*row_range)) for name, row_range in zip(groups, row_ranges, strict=True)}

    def evaluate_assignments(
        self, assignments: PolicyAssignment, episodes: int, seed: Seed, opponents: PolicyAssignment | None = None
    ) -> Episodes:
        """Return results [rows, episodes] for `assignments` of shape [rows] or [rows, episodes].

        With a shared reward, a row controls every agent. Otherwise it controls agent `episode % agents`, and
        `opponents` [episodes, agents] control the rest. They default to independent latents of the first policy.
        """
        row_count = assignments.shape[0]
        flat_assignments = assignments.reshape(row_count, -1).broadcast_to((row_count, episodes)).reshape(-1)
        start_indices = np.tile(np.arange(episodes), row_count)
        results = self.evaluate_from_starts(flat_assignments, start_indices, episodes, seed, opponents)
        return jax.tree.map(lambda field: field.reshape(row_count, episodes, *field.shape[1:]), results)

    def evaluate_from_starts(
        self,
        assignments: PolicyAssignment,
        start_indices: Int[np.ndarray, " episodes"],
        start_count: int,
        seed: Seed,
        opponents: PolicyAssignment | None = None,
        noise_seed: Seed | None = None,
    ) -> Episodes:
        """Run one episode for each of `assignments` [episodes], from the initial state that `start_indices` gives.

        `seed` and `start_count` determine the initial states, and `noise_seed` (default: `seed`) the action noise.
        """
        num_agents = self.task.spec.agents
        is_evaluated = np.arange(num_agents) == start_indices[:, None] % num_agents
        is_evaluated |= self.task.spec.latents_per_env == 1
        if opponents is None:
            opponents = self.sample_population(start_count, seed)
        opponents = opponents.broadcast_to((start_count, num_agents)).select(start_indices)
        slots = opponents.replace_where(is_evaluated, assignments.reshape(-1, 1))
        results = self.run_episodes(slots, start_count, seed, start_indices, noise_seed)
        agent_weights = is_evaluated / is_evaluated.sum(-1, keepdims=True)
        return jax.tree.map(lambda field: np.einsum("ea,ea...->e...", agent_weights, field), results)

    def run_episodes(
        self,
        assignments: PolicyAssignment,
        start_count: int,
        seed: Seed,
        start_indices: Int[np.ndarray, " envs"] | None = None,
        noise_seed: Seed | None = None,
    ) -> Episodes:
        """Run one episode for each row of `assignments` [envs, agents].

        Row i has the initial state `start_indices[i]`, by default i % `start_count`.
        """
        episode_count = assignments.shape[0]
        if start_indices is None:
            start_indices = np.arange(episode_count) % start_count
        env_seeds = np.random.default_rng(derive_seed(*seed)).integers(2**32, size=start_count, dtype=np.uint32)
        contexts = self.sample_contexts(start_count, seed)
        collector = self.get_collector(episode_count)
        batch_totals = []
        for first_row in range(0, episode_count, self.batch_size):
            rows = np.arange(first_row, first_row + collector.num_envs)
            batch_starts = start_indices[rows % episode_count]
            state = collector.start(
                self.multi_policy,
                env_seeds[batch_starts],
                contexts[batch_starts],
                assignments.select(rows % episode_count),
                rows < episode_count,
            )
            if not collector.has_live_agents(state):
                raise InputError(f"{self.task.name} starts its episodes with no living agent.")
            chunks = self.iterate_chunks(collector, state, (*(noise_seed or seed), first_row))
            batch_totals.append(sum(_sum_over_time(steps) for _, steps in chunks))
        totals = np.concatenate(batch_totals)
        totals = totals.reshape(-1, self.task.spec.agents, totals.shape[-1])[:episode_count]
        returns, lengths, successes, success_reports = np.moveaxis(totals[..., :4], -1, 0)
        sums, squared_sums, weights = np.split(totals[..., 4:], 3, -1)
        # A total is a mean times the length, and its square is scaled likewise to give a comparable feature scale.
        is_total = np.array([feature.aggregation == "total" for feature in self.task.features])
        squared_sums = np.where(is_total, squared_sums * lengths[..., None], squared_sums)
        return Episodes(
            returns=returns,
            lengths=lengths,
            features=_divide_sums(sums, weights),
            squares=_divide_sums(squared_sums, weights),
            successes=np.minimum(successes, 1) if success_reports.any() else None,
        )

    def get_collector(self, episode_count: int) -> RolloutCollector:
        """Return a collector with at least min(`episode_count`, `batch_size`) environments, opening it if needed."""
        if self._collector is None or self._collector.num_envs < min(episode_count, self.batch_size):
            self.close()
            self._collector = make_collector(
                self.task, self.batch_size, self._chunk_steps, None, max_instances=episode_count
            )
        return self._collector

    def iterate_chunks(
        self, collector: RolloutCollector, state: RolloutState, seed: Seed
    ) -> Iterator[tuple[RolloutState, Transition]]:
        """Yield the state and the transitions after every `chunk_steps` steps, until all episodes have ended."""
        for chunk_index in itertools.count():
            if not collector.has_live_agents(state):
                return
            state, steps = collector.collect(state, self.multi_policy, derive_seed(*seed, chunk_index))
            if self.on_chunk:
                self.on_chunk(steps)
            yield state, steps


def _add_observed_contexts(task: Task, policies: Sequence[Policy]) -> Task:
    """Return `task` with every context visible that any of `policies` observes."""
    names = dict.fromkeys(name for policy in policies for name in policy.spec.context_names if name not in task.visible)
    if missing := [name for name in names if name not in task.ranges]:
        raise InputError(
            f"A family observes the context {missing[0]!r}, but the contexts of {task.name} are {list(task.ranges)}. "
            f"Set it with --context {missing[0]}=VALUE."
        )
    return replace(task, visible=(*task.visible, *names)) if names else task


def _get_batch_size(task: Task, max_num_envs: int) -> int:
    if task.fixed_num_envs:
        return task.fixed_num_envs
    if not task.env_factory.is_jittable:
        return min(max_num_envs, _MAX_HOST_ENVS)
    return max(1, min(max_num_envs, _MAX_JAX_OBSERVATION_ENTRIES // (task.spec.agents * task.obs.size)))


def _sum_over_time(steps: Transition) -> Float[np.ndarray, "slots 4+3*features"]:
    """Return each slot's sums of reward, steps, successes, success reports, features, their squares and weights."""
    alive = np.asarray(steps.alive)
    features = np.where(alive[..., None], steps.features, 0).astype(np.float64)
    is_final = alive & (np.asarray(steps.terminated) | np.asarray(steps.truncated))
    success = np.where(is_final, np.nan if steps.success is None else steps.success, np.nan)
    reward = np.asarray(steps.reward).sum(0, np.float64)
    scalars = np.stack([reward, alive.sum(0), np.nansum(success, 0), np.isfinite(success).sum(0)], -1)
    weights = np.broadcast_to(1.0 if steps.feature_weights is None else steps.feature_weights, features.shape)
    weight_sums = np.where(alive[..., None], weights, 0).sum(0, np.float64)
    return np.concatenate([scalars, features.sum(0), (features**2).sum(0), weight_sums], -1)


def _divide_sums(
    sums: Float[np.ndarray, "envs agents features"], weights: Float[np.ndarray, "envs agents features"]
) -> Float[np.ndarray, "envs agents features"]:
    """Return sums / weights. An episode with no weight, such as a share of nothing, gets the ratio of all episodes."""
    total_weights = weights.sum((0, 1))
    pooled = sums.sum((0, 1)) / np.where(total_weights > 0, total_weights, 1)
    return np.where(weights > 0, sums / np.where(weights > 0, weights, 1), pooled)
