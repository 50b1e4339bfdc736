"""Training several teams in one run. They take turns, each against the latest and past weights of the others."""

from collections.abc import Mapping
from contextlib import ExitStack

from manyways.builders.teams import TeamOpponents
from manyways.pipeline.recovery import save_runs_on_failure
from manyways.pipeline.run_setup import TrainingJob, open_training_run
from manyways.pipeline.training import Callback, Progress, add_progress_callbacks, finish_run
from manyways.policy.family import Family
from manyways.training.loop import TrainingRun, run_alternating_loop
from manyways.training.signals import interrupt_on_sigterm
from manyways.training.snapshot_pool import SnapshotPool


def run_team_jobs(
    jobs: Mapping[str, TrainingJob], opponents: TeamOpponents, progress: Progress, callback: Callback | None
) -> dict[str, Family]:
    """Run each team's job, and return the families by team name. `opponents` is the `others` of every job."""
    with interrupt_on_sigterm(), ExitStack() as stack:
        runs = {name: stack.enter_context(open_training_run(job)) for name, job in jobs.items()}
        status_callbacks = add_progress_callbacks(
            stack, {name: [run] for name, run in runs.items()}, progress, callback
        )
        with save_runs_on_failure(list(runs.values())):
            publisher = _WeightPublisher(opponents, runs)
            run_alternating_loop(list(runs.values()), publisher.publish_weights)
            opponents.snapshots = {}  # members are selected against the final families, as every later evaluation is
            return {name: finish_run(run, status_callbacks[name]) for name, run in runs.items()}


class _WeightPublisher:
    """Keeps the families and snapshots of `opponents` equal to the weights and pools of the teams' trainers."""

    def __init__(self, opponents: TeamOpponents, runs: Mapping[str, TrainingRun]) -> None:
        self._opponents = opponents
        self._published_pools: dict[str, SnapshotPool] = {}
        for team, run in runs.items():
            opponents.families[team] = run.saver.snapshot_family()()
            opponents.snapshot_fraction = run.trainer.run_spec.config.self_play.fraction
            self.publish_weights(run)

    def publish_weights(self, run: TrainingRun) -> None:
        team = run.team
        assert team is not None
        family = Family(run.trainer.policy, self._opponents.families[team].config)
        self._opponents.families[team] = family
        pool = run.trainer.pool
        if pool and pool is not self._published_pools.get(team):
            self._published_pools[team] = pool
            policies = (pool.get_policies(int(index)) for index in pool.used_indices)
            self._opponents.snapshots[team] = [Family(policy, family.config) for policy in policies]
