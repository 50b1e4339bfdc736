"""Exporting a family as an ONNX model or as source code."""

from pathlib import Path
from typing import Literal

from manyways.api.loading import FamilySource, PathLike, load
from manyways.api.members import LatentSource
from manyways.api.process_settings import use_process_settings
from manyways.core.errors import InputError, import_extra, make_unknown_name_error
from manyways.exporters.export_function import ExportRequest, build_default_interface
from manyways.exporters.export_metadata import render_export_metadata
from manyways.exporters.godot_interface import build_godot_interface
from manyways.exporters.source_exporter import SOURCE_MARKER, build_verified_source
from manyways.exporters.source_languages import CSHARP, C
from manyways.exporters.unity_interface import build_unity_interface
from manyways.policy.family import Family
from manyways.policy.skill import FULL_SKILL, require_calibration, validate_skill
from manyways.storage.guarded_write import FileType, check_replaceable, write_files

_INTERFACE_BUILDERS = {"onnx": build_default_interface, "unity": build_unity_interface, "godot": build_godot_interface}
_LANGUAGES = {"c": C, "csharp": CSHARP}
_SUFFIXES = dict.fromkeys(_INTERFACE_BUILDERS, ".onnx") | {name: item.suffix for name, item in _LANGUAGES.items()}

_MODEL_FILE = FileType("a model that manyways exported", b"\x12\x08manyways")  # the encoded field producer_name
_METADATA_FILE = FileType("the metadata of an earlier export", b'"test_vectors"')
_SOURCE_FILE = FileType("source code that manyways exported", SOURCE_MARKER.encode())


@use_process_settings()
def export(
    run: FamilySource,
    out: PathLike,
    *,
    member: LatentSource | None = None,
    format: str | None = None,
    skill: float | Literal["input"] | None = None,
) -> Path:
    """Write the policy, as a function from raw observations to actions, to a file that runs without manyways.

    The formats "onnx", "unity" and "godot" write an .onnx file, and its metadata to a .json file with the same stem.
    "c" writes a .h file and "csharp" a .cs file. The default follows the suffix of `out`.

    With `member` (a name or a latent), that latent is a constant. For a calibrated family, `skill` is the quality of
    the sampled action as a constant, or "input" to add an input for it. Source code has that input by default.

    Nothing is written unless the export's outputs match the family's. Source code is checked only if a compiler is
    installed, and there is a warning otherwise.
    """
    family = load(run)
    path = Path(out)
    format_name = _resolve_format(format, path)
    request = ExportRequest(family, None if member is None else family.latent(member), _resolve_skill(family, skill))
    if format_name in _LANGUAGES:
        check_replaceable(path, _SOURCE_FILE, "--out")
        source = build_verified_source(request, _LANGUAGES[format_name], path.stem)
        files = {path: (source.encode(), _SOURCE_FILE)}
    else:
        files = _build_onnx_files(request, format_name, path)
    path.parent.mkdir(parents=True, exist_ok=True)
    write_files(files, "--out")
    return path


def _resolve_format(format_name: str | None, path: Path) -> str:
    if format_name is not None and format_name not in list(_SUFFIXES):
        raise make_unknown_name_error("format", format_name, _SUFFIXES)
    candidates = [format_name] if format_name else list(_SUFFIXES)
    for candidate in candidates:
        if path.suffix == _SUFFIXES[candidate]:
            return candidate
    expected = " or ".join(dict.fromkeys(_SUFFIXES[candidate] for candidate in candidates))
    condition = f" with format={format_name!r}" if format_name else ""
    raise InputError(f"out must end in {expected}{condition}; got {path}.")


def _resolve_skill(family: Family, skill: float | Literal["input"] | None) -> float | None:
    """Return the constant skill of the export, or None if the skill is an input."""
    if skill is None:
        return FULL_SKILL
    if not isinstance(skill, str):
        validate_skill(family.skill_calibration, skill)
        return float(skill)
    if skill != "input":
        raise InputError(f"skill must be a number from 0 to 1, or 'input'; got {skill!r:.80}.")
    require_calibration(family.skill_calibration, skill)
    return None


def _build_onnx_files(request: ExportRequest, format_name: str, path: Path) -> dict[Path, tuple[bytes, FileType]]:
    metadata_path = path.with_suffix(".json")
    check_replaceable(path, _MODEL_FILE, "--out")
    check_replaceable(metadata_path, _METADATA_FILE, "--out")
    for module_name in ("onnx", "onnxruntime"):
        import_extra(module_name, "onnx")
    from manyways.exporters.onnx_exporter import build_verified_model

    interface = _INTERFACE_BUILDERS[format_name](request)
    model_bytes, outputs = build_verified_model(interface)
    metadata_text = render_export_metadata(request, interface, outputs)
    return {path: (model_bytes, _MODEL_FILE), metadata_path: (metadata_text.encode(), _METADATA_FILE)}
