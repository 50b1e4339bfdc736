"""Past snapshots of a policy, spaced evenly over a run."""

from typing import NamedTuple, Self

import jax
import numpy as np
from jaxtyping import Int

from manyways.numerics.stored_keys import stored_keys
from manyways.policy.policy import Policy

SNAPSHOT_INTERVAL = 16  # iterations; a multiple of the fused executor's chunk


@stored_keys("policies", "iterations")
class SnapshotPool(NamedTuple):
    """Arrays of a fixed size on the host, so that a checkpoint has the same shapes throughout a run."""

    policies: Policy  # stacked; an unused entry holds the initial policy
    iterations: Int[np.ndarray, " entries"]  # at which each snapshot was taken; 0 for an unused entry

    @classmethod
    def initialize(cls, policy: Policy, size: int) -> Self:
        return cls(jax.tree.map(lambda leaf: np.stack([leaf] * size), policy), np.zeros(size, np.int32))

    @property
    def used_indices(self) -> Int[np.ndarray, " snapshots"]:
        """The entries that hold a snapshot, oldest first."""
        order = np.argsort(self.iterations)
        return order[self.iterations[order] > 0]

    def get_policies(self, indices: Int[np.ndarray, " selected"] | int) -> Policy:
        policies: Policy = jax.tree.map(lambda leaf: leaf[indices], self.policies)
        return policies

    def is_snapshot_due(self, iteration: int) -> bool:
        return iteration % SNAPSHOT_INTERVAL == 0 and iteration > self.iterations.max()

    def find_free_index(self, iteration: int) -> int:
        """Return an unused entry, or else the one whose removal leaves the smallest gap between its neighbors."""
        if not self.iterations.all():
            return int(self.iterations.argmin())
        order = self.used_indices
        timeline = np.array([0, *self.iterations[order], iteration])
        return int(order[(timeline[2:] - timeline[:-2]).argmin()])

    def replace_entry(self, index: int, policy: Policy, iteration: int) -> "SnapshotPool":
        def replace_row(stacked: np.ndarray, row: np.ndarray) -> np.ndarray:
            result = stacked.copy()  # families may refer to the old row
            result[index] = row
            return result

        pool: SnapshotPool = jax.tree.map(replace_row, self, SnapshotPool(policy, np.array(iteration)))
        return pool

    def sample_indices(self, count: int, rng: np.random.Generator) -> Int[np.ndarray, " count"]:
        """Sample one snapshot from each of `count` equal periods of the run, or the initial policy if there is none."""
        used_indices = self.used_indices
        if not len(used_indices):
            return np.zeros(count, int)
        quantiles = (np.arange(count) + rng.random(count)) / count
        return used_indices[(quantiles * len(used_indices)).astype(int)]
