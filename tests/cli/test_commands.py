import json
import shutil
import subprocess
import sys
from contextlib import chdir

import pytest
from typer.testing import CliRunner

import manyways
from manyways.cli import app

NOISY_ENV_SOURCE = """
from probes import CounterEnv

def make(length):
    print("output of user code")
    return CounterEnv(length)
"""


def run_cli(*arguments, expected_status=0):
    result = CliRunner().invoke(app, [str(argument) for argument in arguments], catch_exceptions=False)
    assert result.exit_code == expected_status, result.output
    return result


def test_importing_the_cli_imports_neither_jax_nor_numpy():
    code = "import sys, manyways.cli; sys.exit('jax' in sys.modules or 'numpy' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0


def test_list_json_contains_built_in_environments():
    registry = json.loads(run_cli("list", "--json").stdout)
    assert {"cartpole/left", "multigoal"} <= set(registry["environments"])


def test_list_table_contains_recipes():
    assert "paper/cartpole" in run_cli("list").stdout


@pytest.fixture(scope="module")
def user_code_training(tmp_path_factory):
    """(working directory, CLI result) of `train --json` on an environment from a user's file that prints."""
    directory = tmp_path_factory.mktemp("project")
    (directory / "noisy_env.py").write_text(NOISY_ENV_SOURCE)
    settings = ["--set", "ppo.envs=4", "--set", "ppo.rollout=10", "--set", "offer=0", "--quality", "0"]
    with chdir(directory):
        result = run_cli("train", "noisy_env.py:make", "--env-arg", "length=4", "--steps", "0.08k", "--json", *settings)
    return directory, result


@pytest.fixture
def user_code_run(user_code_training, tmp_path, monkeypatch):
    directory, _ = user_code_training
    monkeypatch.chdir(shutil.copytree(directory, tmp_path / "project"))
    return "runs/make-adap"


def test_stdout_contains_only_the_json_result(user_code_training):
    _, result = user_code_training
    assert json.loads(result.stdout)["run"] == "runs/make-adap"
    assert "steps/s" in result.stderr
    assert "output of user code" in result.stderr


def test_eval_without_user_code_suggests_the_complete_command(user_code_run):
    result = run_cli("eval", user_code_run, expected_status=2)
    assert "manyways eval runs/make-adap --env noisy_env.py:make" in result.stderr


def test_eval_with_user_code_reuses_stored_env_arguments(user_code_run):
    result = run_cli("eval", user_code_run, "--env", "noisy_env.py:make", "--latents", "1", "--json")
    assert json.loads(result.stdout)["mean_return"] == 4


def test_resume_prints_next_commands_with_user_code_flags(user_code_run):
    result = run_cli("train", "--resume", user_code_run, "--env", "noisy_env.py:make", "--steps", "120")
    assert "manyways train --resume runs/make-adap --steps 240 --env noisy_env.py:make" in result.stdout


@pytest.mark.parametrize("strategy", ["gaussian-process", "evolution"])
def test_adapt_stores_a_latent_that_outperforms_random_latents(strategy, cartpole_run_copy):
    output = run_cli("adapt", cartpole_run_copy, "--env", "cartpole/left", "--strategy", strategy, "--json").stdout
    result = json.loads(output)
    assert result["winner"]["mean_return"] > result["typical_return"] + 2 * result["typical_margin"]
    assert manyways.load(cartpole_run_copy).members["adapted"].latent.tolist() == result["winner"]["latent"]


def test_adapt_rejects_an_existing_member_name(cartpole_run_copy):
    existing_name = next(iter(manyways.load(cartpole_run_copy).members))
    result = run_cli("adapt", cartpole_run_copy, "--name", existing_name, expected_status=2)
    assert "already has a member" in result.stderr


def test_member_names_are_not_interpreted_as_markup(cartpole_run_copy):
    name = "[bold red]<script>:smile:[/]"
    run_cli("name", cartpole_run_copy, next(iter(manyways.load(cartpole_run_copy).members)), name)
    assert name in run_cli("eval", cartpole_run_copy).stdout
    assert name in run_cli("select", cartpole_run_copy, "-n", "3").stdout


def test_eval_gives_one_result_for_each_context_value(cartpole_run):
    output = run_cli("eval", cartpole_run, "--context", "gravity=9.8,500", "--json").stdout
    default_gravity, high_gravity = json.loads(output)["evaluations"]
    assert (default_gravity["context"], high_gravity["context"]) == ({"gravity": 9.8}, {"gravity": 500})
    assert default_gravity["mean_return"] > 170 > 100 > high_gravity["mean_return"]


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("train", "ENV is required"),
        ("train cartpole --out {run}", "already contains a run"),
        ("train cartpole --set oops", "Expected KEY=VALUE"),
        ("train --resume {run} --seed 1", "--seed cannot be combined with --resume"),
        ("train --resume {run} --method plain", "'adap'"),
        ("train --resume {run} --steps 50k", "larger total"),
        ("train --resume {run}/missing", "no run to resume"),
        ("eval {run}/config.toml", "not a manyways family"),
        ("eval {run} --episodes 0", "episodes: expected greater than or equal to 2; got 0"),
        ("adapt {run} --env Acrobot-v1", "the observation was Box"),
        ("name {run} m99 x", "Unknown member"),
        ("tournament {run} {run}", "two agents"),
    ],
)
def test_invalid_input_exits_2_with_one_line_and_changes_no_file(command, message, cartpole_run_copy):
    original_contents = {file: file.read_bytes() for file in cartpole_run_copy.iterdir()}
    result = run_cli(*(argument.format(run=cartpole_run_copy) for argument in command.split()), expected_status=2)
    assert message in result.stderr
    assert (result.stdout, result.stderr.count("\n")) == ("", 1)
    assert {file: file.read_bytes() for file in original_contents} == original_contents
