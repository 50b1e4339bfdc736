"""The `export` subcommand."""

from typing import Annotated, Literal

from typer import Option

import manyways
from manyways.cli import options
from manyways.cli.console import print_json, print_line
from manyways.core.errors import InputError

_FORMAT_HELP = "onnx, unity, godot, c or csharp. The default follows the suffix of --out."
_SKILL_HELP = "Embed a calibrated skill from 0 to 1 as a constant, or add an input for it."


def export_family(
    run: options.Run,
    out: Annotated[str, Option(metavar="FILE", help="FILE.onnx, with metadata in FILE.json; FILE.h; or FILE.cs.")],
    member: Annotated[str | None, Option(metavar="NAME", help="Embed this member's latent as a constant.")] = None,
    format_name: Annotated[str | None, Option("--format", metavar="FORMAT", help=_FORMAT_HELP)] = None,
    skill: Annotated[str | None, Option(metavar="QUALITY|input", help=_SKILL_HELP)] = None,
    json: options.Json = False,
) -> None:
    """Export the family for ONNX runtimes, Unity, Godot, C or C#."""
    from manyways.evaluation.verdict import build_verdict  # imports JAX, which --help does not need

    family = manyways.load(run)
    path = manyways.export(family, out, member=member, format=format_name, skill=_parse_skill(skill))
    verdict = build_verdict(family)
    is_onnx = path.suffix == ".onnx"
    metadata_path = path.with_suffix(".json")
    if json:
        paths = {"onnx": path, "description": metadata_path} if is_onnx else {"source": path}
        print_json({**paths, "verdict": verdict.as_json()})
        return
    metadata_note = f". Its inputs, members and test vectors are in {metadata_path}" if is_onnx else ""
    print_line(f"Wrote {path}{metadata_note}")
    print_line(f"{verdict.headline}." if member is None else f"{member}: {verdict.members[member].reason}.")


def _parse_skill(text: str | None) -> float | Literal["input"] | None:
    if text is None:
        return None
    if text == "input":
        return "input"
    try:
        return float(text)
    except ValueError:
        raise InputError(f"--skill must be a number from 0 to 1, or 'input'; got {text!r}.") from None
