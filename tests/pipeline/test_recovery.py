"""Training is never lost: not to a signal, an error, an extension or another writer."""

import shlex
import shutil
import signal
import tempfile
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import jax
import pytest
from probes import SMALL_PPO, CounterEnv, TwoOptimaBandit

import manyways
from manyways import InputError, TrainingInterrupted
from manyways.builders.run_spec import build_run_spec
from manyways.config.schema import Config
from manyways.core.config_base import unflatten_keys
from manyways.core.errors import EnvError
from manyways.pipeline import reporting, training
from manyways.pipeline.recovery import format_resume_command
from manyways.storage.run_directory import RunDirectory
from manyways.training import loop
from manyways.training.checkpoint import restore_checkpoint, save_checkpoint
from manyways.training.loggers import describe_run
from manyways.training.trainer import Trainer

STEPS_PER_ITERATION = 320
ARGUMENTS = {"steps": 3 * STEPS_PER_ITERATION, "quality": 0, "progress": False}
SETTINGS = SMALL_PPO | {"ppo.anneal": False}


@pytest.fixture(autouse=True)
def isolate_run(monkeypatch, tmp_path):
    monkeypatch.setattr(loop, "LOG_INTERVAL_SECONDS", 0)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))


def raise_simulator_error(*_, **__):
    raise RuntimeError("the simulator crashed")


def send_signal(number):
    return lambda *_, **__: signal.raise_signal(number)


@contextmanager
def expect_archive(steps):
    with pytest.warns(UserWarning, match=rf"are in \S+family-{steps}\.safetensors") as warnings:
        yield warnings


def test_an_environment_error_saves_the_checkpoint_the_family_and_the_metrics(tmp_path, monkeypatch):
    run = RunDirectory(tmp_path / "my run")

    def break_env(update):
        monkeypatch.setattr(CounterEnv, "step", raise_simulator_error)

    with pytest.raises(EnvError, match="the simulator crashed") as raised:
        manyways.train(CounterEnv, out=run.path, settings=SETTINGS, callback=break_env, **ARGUMENTS)
    (note,) = raised.value.__notes__
    assert note.endswith(f"manyways train --resume '{run.path}' --env probes:CounterEnv")
    assert manyways.load(run.path).summary["steps"] == run.read_log()[-1]["steps"] == STEPS_PER_ITERATION
    assert raised.value.family.path == run.family
    assert run.checkpoint.exists()
    assert not run.is_finished


def test_without_out_an_interrupted_selection_leaves_the_family_on_the_exception_and_in_a_file(monkeypatch):
    monkeypatch.setattr(training, "select_after_training", send_signal(signal.SIGINT))
    with pytest.raises(TrainingInterrupted, match="manyways-recovered-") as raised:
        manyways.train(CounterEnv, settings=SETTINGS | {"offer": 2}, **ARGUMENTS)
    family = raised.value.family
    assert family.summary["steps"] == ARGUMENTS["steps"]
    assert manyways.load(family.path).compute_digest() == family.compute_digest()


@pytest.fixture(scope="module")
def observed_run(tmp_path_factory):
    """A run that saves after every iteration. In its third, Ctrl-C also ends its environment, as in AsyncVectorEnv."""
    root = tmp_path_factory.mktemp("observed")
    run = SimpleNamespace(root=root, stored_steps=[], save_errors=[])

    def step_as_dead_worker(*_):
        signal.raise_signal(signal.SIGINT)
        raise EOFError

    def inspect_run(update):
        update.family.save(root / "latest.safetensors")
        if RunDirectory(root / "run").family.exists():
            family = manyways.load(root / "run")
            run.stored_steps.append(family.summary["steps"])
            with pytest.raises(InputError) as save_error:
                family.save()
            run.save_errors.append(str(save_error.value))
            monkeypatch.setattr(CounterEnv, "step", step_as_dead_worker)

    settings = SETTINGS | {"checkpoint_seconds": 0}
    with pytest.MonkeyPatch.context() as monkeypatch, pytest.raises(TrainingInterrupted) as raised:
        monkeypatch.setattr(loop, "LOG_INTERVAL_SECONDS", 0)
        manyways.train(CounterEnv, out=root / "run", settings=settings, callback=inspect_run, **ARGUMENTS)
    run.message = str(raised.value)
    return run


def test_each_checkpoint_saves_the_family(observed_run):
    assert observed_run.stored_steps == [320]


def test_a_callback_cannot_write_to_its_run(observed_run):
    assert "Another process" in observed_run.save_errors[0]


def test_a_callback_saves_each_family_to_the_same_file(observed_run):
    assert manyways.load(observed_run.root / "latest.safetensors").summary["steps"] == 640


def test_an_environment_error_that_follows_ctrl_c_is_reported_as_an_interrupt(observed_run):
    assert observed_run.message.startswith("Stopped. The family at 640 steps is saved")


class KeyInStateBandit(TwoOptimaBandit):
    def reset(self, key, context):
        return jax.random.key(3)

    def view(self, state):
        return super().view(jax.random.uniform(state, (1,)))

    def step(self, state, action, noise, context):
        return super().step(jax.random.fold_in(state, 1), action, noise, context)


def test_a_state_with_a_typed_prng_key_is_saved_and_restored(tmp_path):
    trainer = Trainer(build_run_spec(KeyInStateBandit(), unflatten_keys(SETTINGS | {"quality": 0})))
    saved_keys = jax.random.split(jax.random.key(7), trainer.collector.num_envs)
    initial_state = trainer.rollout_state
    trainer.rollout_state = initial_state._replace(env_state=saved_keys)
    save_checkpoint(trainer, tmp_path / "checkpoint")
    trainer.rollout_state = initial_state
    restore_checkpoint(trainer, tmp_path / "checkpoint")
    assert (trainer.rollout_state.env_state == saved_keys).all()


@pytest.fixture(scope="module")
def stopped_extension(cartpole_run, tmp_path_factory):
    """(directory, earlier family, interrupt, warning) of an extension that got SIGTERM during its selection."""
    path = Path(shutil.copytree(cartpole_run, tmp_path_factory.mktemp("extension") / "run"))
    with manyways.edit_run(path) as earlier:
        earlier.rename(list(earlier.members)[-1], "named")
    config = path / "config.toml"
    config.write_text("# My notes\n" + config.read_text())
    steps = earlier.summary["steps"]
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(training, "select_after_training", send_signal(signal.SIGTERM))
        with expect_archive(steps) as warnings, pytest.raises(TrainingInterrupted) as raised:
            manyways.resume(path, steps=steps + 1, progress=False)
    return RunDirectory(path), earlier, raised.value, str(warnings.pop(UserWarning).message)


def test_sigterm_during_selection_leaves_the_new_weights_and_prints_the_resume_command(stopped_extension):
    run, earlier, interrupt, _ = stopped_extension
    family = manyways.load(run.path)
    assert family.compute_digest() == interrupt.family.compute_digest() != earlier.compute_digest()
    assert str(interrupt).endswith(f"Continue with: manyways train --resume {run.path}")
    assert not run.is_finished


def test_nothing_that_was_measured_with_the_earlier_weights_remains(stopped_extension):
    run, earlier, _, _ = stopped_extension
    family = manyways.load(run.path)
    assert (earlier.feature_map is None, family.feature_map is None) == (False, True)
    assert {name: member.mean_return for name, member in family.members.items()} == {"named": None}
    assert not run.report.exists()


def test_an_extension_keeps_the_weights_behind_the_members_and_announces_their_names(stopped_extension):
    run, earlier, _, warning = stopped_extension
    archived = manyways.load(run.path / f"family-{earlier.summary['steps']}.safetensors")
    assert archived.compute_digest() == earlier.compute_digest()
    assert list(archived.members) == list(earlier.members)
    assert ", ".join(earlier.members) in warning


def test_an_extension_keeps_the_comments_of_an_edited_config(stopped_extension):
    assert (stopped_extension[0].path / "config-edited.toml").read_text().startswith("# My notes")


def test_a_stopped_run_is_evaluated_and_exported_without_members(stopped_extension, tmp_path):
    family = manyways.load(stopped_extension[0].path)
    family.remove("named")
    path = family.save(tmp_path / "unselected.safetensors")
    assert manyways.evaluate(path, episodes=2, latents=2).mean_return > 50
    assert manyways.export(path, tmp_path / "bot.onnx").exists()


def test_a_stopped_selection_is_skipped_with_offer_0(stopped_extension, tmp_path):
    run = RunDirectory(Path(shutil.copytree(stopped_extension[0].path, tmp_path / "run")))
    family = manyways.resume(run.path, settings={"offer": 0, "report": False}, progress=False)
    assert list(family.members) == ["named"]
    assert run.is_finished


def test_an_interrupted_report_is_written_on_resume_and_the_selection_is_kept(cartpole_run_copy, monkeypatch):
    run = RunDirectory(cartpole_run_copy)
    with manyways.edit_run(run.path) as family:
        family.remove(list(family.members)[-1])
    with monkeypatch.context() as patch, pytest.raises(TrainingInterrupted):
        patch.setattr(reporting, "refresh_report", send_signal(signal.SIGINT))
        manyways.resume(run.path, progress=False)
    assert not run.is_finished
    assert list(manyways.resume(run.path, progress=False).members) == list(family.members)
    assert run.is_finished
    assert manyways.load(run.path).compute_digest() == family.compute_digest()


def test_the_resume_command_is_complete_exact_and_quoted():
    values = {"env": "my env.py:make", "context": {"mass": (0.1234567, 2)}, "setters": {"mass": "my env.py:set_mass"}}
    command = shlex.split(format_resume_command(RunDirectory(Path("it's a run")), Config.parse(values)))
    assert command[:-1] == ["manyways", "train", "--resume", "it's a run", "--env", "my env.py:make", "--context"]
    assert command[-1] == "mass=0.1234567:2.0@my env.py:set_mass"


def test_code_without_an_import_path_is_resumed_from_python():
    config = Config.parse({"env": "__main__:<lambda>"})
    assert format_resume_command(RunDirectory(Path("run")), config) == "manyways.resume('run', env=...)"


@pytest.mark.parametrize(("minutes", "seconds", "expected"), [(0, 5, None), (2, 125, 18), (2, 20, 118), (0.1, 7, 6)])
def test_selection_gets_the_unspent_minutes_and_its_share(minutes, seconds, expected):
    config = Config.parse({"env": "cartpole", "minutes": minutes})
    assert training.compute_selection_time_limit(config, seconds) == expected


def test_the_first_line_names_the_learner_the_discount_the_batch_and_the_reward_structure():
    run_spec = build_run_spec("soccer", {"ppo": {"envs": 16, "rollout": 32, "gamma": 0.95}})
    assert "PPO: discount 0.95, 1,024 steps an iteration (16 envs x 2 agents x 32 steps), zero-sum rewards" in (
        describe_run(run_spec)
    )


def test_tensorboard_without_out_is_rejected():
    with pytest.raises(InputError, match=r"tensorboard=true.*`out` is not set"):
        manyways.train(CounterEnv, settings=SETTINGS | {"tensorboard": True}, **ARGUMENTS)
