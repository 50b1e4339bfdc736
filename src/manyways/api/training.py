"""Training a run, resuming one, and training a sweep."""

import warnings
from collections.abc import Callable, Mapping
from pathlib import Path

from manyways.api.env_overrides import ContextRanges, EnvSource, FeatureSource, OpponentSource, collect_overrides
from manyways.api.loading import FamilySource, PathLike, enable_notebook_display
from manyways.api.process_settings import use_process_settings
from manyways.api.reporting import report
from manyways.builders.run_spec import build_run_spec, load_run_spec
from manyways.core.errors import InputError
from manyways.core.method import Method
from manyways.pipeline.run_setup import check_can_resume
from manyways.pipeline.training import Callback, Progress, TrainingJob, run_training_jobs
from manyways.policy.family import Family
from manyways.storage.run_directory import RunDirectory
from manyways.sweeps.executor import SweepExecutor
from manyways.sweeps.grid import SweepGroup, run_sweep
from manyways.sweeps.ray_env_workers import use_ray_env_workers

MethodSource = str | Method | type[Method]
RunDirectoryFactory = Callable[[str, str], RunDirectory]  # of the resolved config's `env` and `method`


@use_process_settings()
def train(
    env: EnvSource,
    *,
    method: MethodSource | None = None,
    steps: int | float | str | None = None,
    minutes: float | None = None,
    seed: int | None = None,
    out: PathLike | RunDirectoryFactory | None = None,
    quality: float | None = None,
    env_args: Mapping[str, object] | None = None,
    features: FeatureSource | None = None,
    context: ContextRanges | None = None,
    randomize: ContextRanges | None = None,
    agents: str | None = None,
    others: OpponentSource | None = None,
    others_skill: float | None = None,
    history: int | None = None,
    start_from: FamilySource | None = None,
    teacher: PathLike | Callable[..., object] | None = None,
    settings: Mapping[str, object] | None = None,
    progress: Progress = True,
    callback: Callback | None = None,
    ray: str | None = None,
) -> Family:
    """Train a family, select its members and write its report.

    Arguments that are not listed below set the config key of the same name.

    Args:
        env: A built-in, a recipe, a Gymnasium id, a TOML config, "file.py:name", or a function that returns a new
            environment.
        out: The run directory. Without it, a call that succeeds writes nothing.
        start_from: A family to warm-start from, with its settings and members.
        teacher: A policy to imitate first: a function of one observation, "file.py:name", or a .npz file of
            demonstrations.
        settings: Any config keys, in dotted form, such as {"ppo.epochs": 4}.
        progress: Whether to show progress on stderr, or a function that receives each row of metrics instead.
        callback: Receives a `TrainingUpdate` for each row of metrics. Its `stop` method ends training early.
        ray: The address of a Ray cluster on which the environment's `workers` run. It is not stored with the run.

    An exception that ends the call, KeyboardInterrupt included, has the weights trained so far as its `family`.
    They are also saved: in `out`, or else in a temporary directory that the message names.
    """
    overrides = collect_overrides(
        settings,
        method=method,
        steps=steps,
        minutes=minutes,
        seed=seed,
        quality=quality,
        env_args=env_args,
        features=features,
        context=context,
        randomize=randomize,
        agents=agents,
        others=others,
        others_skill=others_skill,
        history=history,
        start_from=start_from,
        teacher=teacher,
    )
    run_spec = build_run_spec(env, overrides)
    if out is None:
        directory = None
    elif callable(out):
        directory = out(run_spec.config.env, run_spec.config.method)
    else:
        directory = RunDirectory(Path(out))
    return _run_job(TrainingJob(run_spec, directory), progress, callback, ray)


@use_process_settings()
def resume(
    run: PathLike,
    *,
    steps: int | float | str | None = None,
    minutes: float | None = None,
    env: EnvSource | None = None,
    env_args: Mapping[str, object] | None = None,
    method: MethodSource | None = None,
    features: FeatureSource | None = None,
    context: ContextRanges | None = None,
    randomize: ContextRanges | None = None,
    others: OpponentSource | None = None,
    settings: Mapping[str, object] | None = None,
    progress: Progress = True,
    callback: Callback | None = None,
    ray: str | None = None,
) -> Family:
    """Continue a run from its checkpoint. `steps` and `minutes` are new totals, which can extend a finished run.

    A stored run never imports user code. If the run used any, pass it again as `env`, `method`, `features`,
    `context`, `randomize` or `others`, and a Godot game's executable in `env_args`. `settings` may change the config
    keys that do not affect the weights, such as `offer` and `report`. The last three arguments are as for `train`.

    Before new weights replace those of a family with members, it is copied to family-STEPS.safetensors.
    """
    directory = RunDirectory(Path(run))
    check_can_resume(directory)
    overrides = collect_overrides(
        settings,
        steps=steps,
        minutes=minutes,
        env=env,
        env_args=env_args,
        method=method,
        features=features,
        others=others,
        context=context,
        randomize=randomize,
    )
    return _run_job(TrainingJob(load_run_spec(directory, overrides), directory, resume=True), progress, callback, ray)


@use_process_settings()
def sweep(
    file: PathLike,
    *,
    out: PathLike | None = None,
    workers: int | None = None,
    ray: str | None = None,
    progress: bool = True,
) -> list[SweepGroup]:
    """Train every run of a sweep file, then write their comparison to report.html in the output directory.

    Finished runs are skipped, and interrupted ones are resumed.

    Args:
        out: The output directory. The default is runs/ followed by the stem of `file`.
        workers: The number of concurrent runs.
        ray: The address of a Ray cluster. By default, runs train in local processes.
    """
    output_directory = Path(out) if out else Path("runs") / Path(file).stem
    groups = run_sweep(Path(file), output_directory, SweepExecutor(workers, ray, progress))
    reportable_runs = [run for group in groups for run in group.runs if RunDirectory(run).record.exists()]
    if reportable_runs:
        try:
            report(reportable_runs, output_directory / "report.html")
        except InputError as error:
            warnings.warn(f"The runs are saved, but their comparison failed: {error}", stacklevel=3)
    return groups


def _run_job(job: TrainingJob, progress: Progress, callback: Callback | None, ray: str | None) -> Family:
    with use_ray_env_workers(job.run_spec, ray) as run_spec:
        (family,) = run_training_jobs([job._replace(run_spec=run_spec)], progress, callback)
    return enable_notebook_display(family)
