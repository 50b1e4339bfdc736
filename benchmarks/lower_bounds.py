"""Install the lowest version of every dependency that pyproject.toml allows, and run the tests on them.

python benchmarks/lower_bounds.py DIRECTORY [PYTEST_ARGUMENT...]

Use the lowest supported Python. DIRECTORY receives the virtual environment, and is reused if it exists.
"""

import subprocess
import sys
import tomllib
from pathlib import Path

from packaging.requirements import Requirement
from virtual_envs import PROJECT_DIRECTORY, create_virtual_env

PROJECT = tomllib.loads((PROJECT_DIRECTORY / "pyproject.toml").read_text())["project"]
TESTED_EXTRAS = ("mujoco", "pettingzoo", "onnx", "tensorboard", "ray")


def list_requirements() -> list[str]:
    """Return the project's requirements. The test tools are not among them."""
    extras = PROJECT["optional-dependencies"]
    return [*PROJECT["dependencies"], *(text for extra in TESTED_EXTRAS for text in extras[extra])]


def pin_to_lower_bound(text: str) -> str:
    requirement = Requirement(text)
    bounds = [specifier.version for specifier in requirement.specifier if specifier.operator == ">="]
    return f"{requirement.name}=={bounds[0]}" if bounds else text


def main(directory: str, *pytest_arguments: str) -> int:
    """The installation fails if a bound is below what another dependency requires."""
    pins = list(map(pin_to_lower_bound, list_requirements()))
    print(" ".join(pins), flush=True)
    test_tools = [text for text in PROJECT["optional-dependencies"]["dev"] if not text.startswith(PROJECT["name"])]
    python = create_virtual_env(Path(directory).resolve(), pins + test_tools)
    return subprocess.run([python, "-m", "pytest", *pytest_arguments], cwd=PROJECT_DIRECTORY).returncode


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
