import subprocess
import sys

import pytest

import manyways


@pytest.mark.parametrize("name", manyways.__all__)
def test_export_resolves_to_the_function_or_class_of_that_name(name):
    assert getattr(manyways, name).__name__ == name


def test_importing_the_env_interface_does_not_import_jax():
    script = "import sys; from manyways import Env, Sphere, InputError; sys.exit('jax' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0
