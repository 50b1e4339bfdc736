"""Load 1,000 corrupt family files and 1,000 corrupt configs, under a 4 GB heap limit.

python benchmarks/corrupt_files.py RUN
"""

import json
import random
import resource
import sys
import tempfile
import time
import tomllib
from collections import Counter
from pathlib import Path

import jax
import numpy as np
import safetensors.numpy
import tomli_w

import manyways
from manyways.builders.run_spec import build_run_spec
from manyways.storage.digests import compute_checksum

sys.path.append(str(Path(__file__).parent.parent / "tests"))
from probes import corrupt_random_entry

FILE_COUNT = 2000
HEAP_LIMIT_BYTES = 2**32


def corrupt_bytes(content: bytes, rng: random.Random) -> bytes:
    """At a random index, truncate `content`, replace one byte or delete a range."""
    index = rng.randrange(len(content))
    suffixes = [b"", rng.randbytes(1) + content[index + 1 :], content[index + rng.randrange(1, 99) :]]
    return content[:index] + rng.choice(suffixes)


def write_corrupt_header(source: Path, destination: Path, rng: random.Random) -> None:
    """Copy a family file with one invalid header entry and a valid checksum."""
    arrays = safetensors.numpy.load_file(source)
    with safetensors.safe_open(source, "numpy") as file:
        metadata = file.metadata()
    header = json.dumps(corrupt_random_entry(json.loads(metadata["header"]), rng))
    metadata |= {"header": header, "sha256": compute_checksum(header, arrays)}
    safetensors.numpy.save_file(arrays, destination, metadata)


def try_loading(path: Path, original: manyways.Family) -> str:
    """Load a config or a family file, and return a label for the outcome."""
    try:
        if path.suffix == ".toml":
            build_run_spec(path, {})
            return "loaded"
        pairs = zip(jax.tree.leaves(manyways.load(path).policy), jax.tree.leaves(original.policy), strict=True)
        return "loaded" if all(np.array_equal(*pair) for pair in pairs) else "LOADED DIFFERENT WEIGHTS"
    except manyways.InputError:
        return "rejected"
    except Exception as error:
        return f"CRASHED with {error!r:.100}"


def main() -> None:
    resource.setrlimit(resource.RLIMIT_DATA, (HEAP_LIMIT_BYTES, HEAP_LIMIT_BYTES))
    run_directory = Path(sys.argv[1])
    original = manyways.load(run_directory)
    rng = random.Random(0)
    outcomes = Counter[str]()
    max_seconds = 0.0
    with tempfile.TemporaryDirectory() as directory:
        for index in range(FILE_COUNT):
            is_family = index % 2 == 1
            source = run_directory / ("family.safetensors" if is_family else "config.toml")
            path = Path(directory, source.name)
            # Half of the files have corrupt bytes. The rest have valid syntax and checksums, and an invalid value.
            if index % 4 < 2:
                path.write_bytes(corrupt_bytes(source.read_bytes(), rng))
            elif is_family:
                write_corrupt_header(source, path, rng)
            else:
                path.write_text(tomli_w.dumps(corrupt_random_entry(tomllib.loads(source.read_text()), rng)))
            start_time = time.perf_counter()
            outcomes[f"{path.name} {try_loading(path, original)}"] += 1
            max_seconds = max(max_seconds, time.perf_counter() - start_time)
    print(dict(sorted(outcomes.items())), f"slowest {max_seconds:.2f} s")


if __name__ == "__main__":
    main()
