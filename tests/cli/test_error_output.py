import json
import os
import subprocess
import sys

import pytest
from typer.testing import CliRunner

import manyways
from manyways.cli import app

FAILING_ENV_SOURCE = """
def make():
    raise RuntimeError("red: \\x1b[31m")
"""
# The subcommand prints a character that cp1252 lacks. Native code writes to descriptor 1 during it and at exit.
DESCRIPTOR_1_PROGRAM = """
import atexit, os, manyways, manyways.cli
def catalogue():
    os.write(1, b"native output")
    atexit.register(os.write, 1, b" at exit")
    return {"environments": {"a": "\\u2192"}}
manyways.catalogue = catalogue
manyways.cli.main()
"""


@pytest.fixture
def train_failing_env(tmp_path):
    (tmp_path / "failing_env.py").write_text(FAILING_ENV_SOURCE)
    return lambda *flags: CliRunner().invoke(app, ["train", f"{tmp_path / 'failing_env.py'}:make", *flags])


def run_list_command(*flags):
    command = [sys.executable, "-c", DESCRIPTOR_1_PROGRAM, "list", *flags]
    environment = os.environ | {"PYTHONIOENCODING": "cp1252"}
    return subprocess.run(command, capture_output=True, text=True, check=True, env=environment)


def test_an_error_line_escapes_control_characters(train_failing_env):
    result = train_failing_env()
    assert (result.exit_code, result.stderr.count("\n")) == (2, 1)
    assert r"red: \x1b[31m (--debug shows the traceback)" in result.stderr


def test_debug_shows_the_traceback_of_the_users_code(train_failing_env):
    result = train_failing_env("--debug")
    assert result.exit_code == 2
    assert 'failing_env.py", line 3, in make' in result.stderr


def test_json_is_one_document_although_native_code_writes_to_descriptor_1():
    result = run_list_command("--json")
    assert json.loads(result.stdout) == {"environments": {"a": "\u2192"}}
    assert result.stderr == "native output at exit"


def test_a_character_that_the_encoding_of_stdout_lacks_is_escaped():
    assert r"\u2192" in run_list_command().stdout


def test_remove_deletes_a_member_and_prints_its_latent(cartpole_run_copy):
    *remaining, (name, member) = manyways.load(cartpole_run_copy).members.items()
    result = CliRunner().invoke(app, ["remove", str(cartpole_run_copy), name, "--json"])
    assert json.loads(result.stdout)["removed"] == {name: member.latent.tolist()}
    assert list(manyways.load(cartpole_run_copy).members) == list(dict(remaining))
