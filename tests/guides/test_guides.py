"""Runs each guide's commands, with far fewer steps and smaller networks."""

import os
import re
import shlex
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
import tomli_w
from typer.testing import CliRunner

from manyways.cli import app

ROOT = Path(__file__).parents[2]
SMALL_SETTINGS = {"network": {"width": 16}, "members": 2, "clips": False}
GUIDE_SETTINGS = {
    "arena": SMALL_SETTINGS | {"steps": 24_000, "ppo": {"envs": 8, "learning_rate": 0.01, "gamma": 0.8}},
    "robot": SMALL_SETTINGS
    | {"steps": 6000, "quality": 0.05, "sac": {"warmup": 256, "batch": 64, "learning_rate": 0.01}},
    "method": SMALL_SETTINGS
    | {"steps": 10_000, "seeds": [0], "offer": 0, "grid": {"method": ["compass.py:Compass", "plain"]}},
}
SCRIPT_REPLACEMENTS = (
    ("trial.py", "budget=20", "budget=3"),
    ("trial.py", "while not (fell or truncated):", "for _ in range(3):"),  # a barely trained gait can fall by chance
    ("play.py", "range(100)", "range(2)"),
)


@pytest.mark.parametrize("name", GUIDE_SETTINGS)
def test_guide_commands_produce_the_documented_file(name, tmp_path, monkeypatch):
    text = (ROOT / f"docs/guide-{name}.md").read_text()
    setup, *lines = "".join(re.findall(r"```sh\n(.*?)```", text, re.DOTALL)).splitlines()
    monkeypatch.chdir(shutil.copytree(ROOT / re.search(r"cp -r (\S+)", setup)[1], tmp_path / name))
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setattr("manyways.evaluation.evaluator._HOST_STEP_BUDGET", 12_000)
    monkeypatch.setattr("manyways.pipeline.env_check._TRAINING_SECONDS", 0.5)
    (config,) = Path().glob("*.toml")
    config.write_text(tomli_w.dumps(tomllib.loads(config.read_text()) | GUIDE_SETTINGS[name]))
    for script, original, replacement in SCRIPT_REPLACEMENTS:
        if Path(script).exists():
            source = Path(script).read_text()
            assert original in source
            Path(script).write_text(source.replace(original, replacement))
    for line in lines:
        line = re.sub(r"--steps \S+", f"--steps {GUIDE_SETTINGS[name]['steps']}", line).replace("seq 20", "seq 3")
        if line.startswith("manyways"):
            result = CliRunner().invoke(app, shlex.split(line)[1:], catch_exceptions=False)
            assert result.exit_code == 0, result.output
        else:
            subprocess.run(["sh", "-ec", line], check=True)
    assert Path(re.search(r"The result is \*\*`(.*?)`", text)[1]).stat().st_size
