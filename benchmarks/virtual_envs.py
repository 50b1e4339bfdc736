"""Virtual environments for the benchmarks that need other packages or versions. They require `uv`."""

import subprocess
import sys
from pathlib import Path

PROJECT_DIRECTORY = Path(__file__).resolve().parent.parent


def create_virtual_env(directory: Path, requirements: list[str]) -> Path:
    """Install the project and `requirements` in `directory`, unless that is done. Return its interpreter."""
    python = directory / "bin" / "python"
    if not python.with_name("manyways").exists():
        subprocess.run(["uv", "venv", "--quiet", "--allow-existing", "--python", sys.executable, directory], check=True)
        install_command = ["uv", "pip", "install", "--quiet", "--python", python, "--editable", PROJECT_DIRECTORY]
        subprocess.run([*install_command, *requirements], check=True)
    return python
