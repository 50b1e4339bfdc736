"""The files that are copied to and from a cluster with no shared file system: user files and run directories."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

from manyways.config.code_references import is_code_reference
from manyways.config.file_references import is_existing_file
from manyways.config.schema import Config
from manyways.core.config_base import flatten_keys
from manyways.core.errors import InputError
from manyways.core.literals import decode_literals
from manyways.storage.atomic import write_atomically
from manyways.storage.run_directory import RunDirectory

MAX_UPLOAD_BYTES = 2**30
FileContents = dict[str, bytes]  # by relative path, with "/" as the separator


def read_user_files(configs: Iterable[Config], patterns: Sequence[str]) -> FileContents:
    """Read the files that `configs` refer to, and those that match the glob `patterns`."""
    files: set[Path] = set()
    for pattern in patterns:
        files.update(_match_pattern(pattern))
    for config in configs:
        files.update(_find_source_files(config), _find_run_files(config), _find_env_argument_files(config))
    for file in files:
        if not _is_under_working_directory(file):
            raise InputError(f"Files for a cluster must be relative paths under the working directory; got {file}.")
    return _read_upload(files)


def read_env_files(config: Config) -> FileContents:
    """Read the code and data that the environment's workers need. Other paths must exist on every node."""
    files = {*_find_source_files(config), *_find_env_argument_files(config)}
    return _read_upload(set(filter(_is_under_working_directory, files)))


def _is_under_working_directory(file: Path) -> bool:
    return not file.anchor and ".." not in file.parts


def _read_upload(files: set[Path]) -> FileContents:
    total_bytes = sum(file.stat().st_size for file in files)
    if total_bytes > MAX_UPLOAD_BYTES:
        raise InputError(f"Files for a cluster must total at most {MAX_UPLOAD_BYTES:,} bytes; got {total_bytes:,}.")
    return {file.as_posix(): file.read_bytes() for file in files}


def read_run_files(directory: RunDirectory, include_family: bool = True) -> FileContents:
    """Read in the reverse of the write order, so that the metrics log is never older than the checkpoint."""
    return {
        file.name: file.read_bytes()
        for file in reversed(_list_files_in_write_order(directory))
        if file.exists() and (include_family or file != directory.family)
    }


def write_run_files(directory: RunDirectory, files: Mapping[str, bytes]) -> None:
    directory.path.mkdir(parents=True, exist_ok=True)
    for file in _list_files_in_write_order(directory):
        if file.name in files:
            write_atomically(file, files[file.name])


def _list_files_in_write_order(directory: RunDirectory) -> list[Path]:
    """Any prefix of this order can resume. A family with no marker is a finished run, so it is last."""
    return [
        directory.unfinished_marker,
        directory.start,
        directory.config,
        directory.metrics,
        directory.checkpoint,
        directory.record,
        directory.report,
        directory.family,
    ]


def _match_pattern(pattern: str) -> list[Path]:
    matches = [] if Path(pattern).anchor else [file for file in Path().glob(pattern) if file.is_file()]
    if not matches:
        raise InputError(f"The `files` pattern {pattern!r} matches no file under the working directory.")
    return matches


def _find_source_files(config: Config) -> Iterator[Path]:
    """Yield each local module that `config` refers to, with the sibling modules that it may import."""
    for reference in (config.env, config.method, config.others, *config.features, *config.setters.values()):
        if not isinstance(reference, str) or not is_code_reference(reference):
            continue
        module_name = reference.rpartition(":")[0]
        source = Path(module_name if module_name.endswith(".py") else module_name.replace(".", "/") + ".py")
        if source.is_file():
            yield from source.parent.glob("*.py")


def _find_run_files(config: Config) -> list[Path]:
    """Return the files of the opponents' run and of the warm start's run. Either may be a bare family file."""
    candidates: list[Path] = []
    if config.others:
        opponents = RunDirectory(Path(config.others))
        candidates += [opponents.path, opponents.family]
    if config.start_from:
        source = RunDirectory(Path(config.start_from))
        candidates += [source.path, source.family, source.config, source.checkpoint]
    return [file for file in candidates if file.is_file()]


def _find_env_argument_files(config: Config) -> Iterator[Path]:
    for value in flatten_keys(decode_literals(config.env_args)).values():
        for item in value if isinstance(value, list | tuple) else [value]:
            if isinstance(item, str) and is_existing_file(item, "data"):
                yield Path(item).expanduser()
