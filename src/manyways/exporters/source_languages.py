"""What differs between the languages that a policy is exported in."""

import re
import shutil
import string
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

from manyways.core.errors import InputError

_PLAIN_CHARACTERS = frozenset(string.ascii_letters + string.digits + " _-.,()[]")
# A C# class cannot share its name with one of its members, nor with the namespace that it uses.
_RESERVED_CLASS_NAMES = re.compile(
    r"System|Act(Greedy|WithSkill)?|Find(Member|Latent)|(Member|Feature|Context)Names|Feature(Lows|Highs)|CheckLength|Tanh"
    r"|(Obs|Latent|Context|Mask|Memory|Noise|Action)Size"
)


@dataclass(frozen=True)
class Language:
    """In `functions` and `constant_name`, {prefix} is the result of `make_prefix`."""

    suffix: str
    functions: Mapping[str, str]
    constant_name: str
    infinity: str
    nan: str
    make_prefix: Callable[[str], str]  # from the file's stem
    quote_string: Callable[[str], str]
    check_suffix: str
    required_tools: str
    # The commands that build the check program in a directory and run it, or None if a tool is not installed.
    find_check_commands: Callable[[Path], tuple[list[str], list[str]] | None]


def _make_identifier(stem: str) -> str:
    if not re.match("[A-Za-z]", stem):
        raise InputError(f"The name of out becomes an identifier, so it must start with a letter A to Z; got {stem!r}.")
    return re.sub("[^A-Za-z0-9]", "_", stem)


def _make_class_name(stem: str) -> str:
    identifier = _make_identifier(stem)
    class_name = identifier[0].upper() + identifier[1:]  # every keyword is in lowercase
    if _RESERVED_CLASS_NAMES.fullmatch(class_name):
        raise InputError(f"The name of out becomes the class name, and {class_name!r} is reserved. Choose another.")
    return class_name


def _quote_c_string(text: str) -> str:
    """Escape UTF-8 bytes in octal, which has a fixed length and rules out trigraphs."""
    characters = (chr(byte) if chr(byte) in _PLAIN_CHARACTERS else f"\\{byte:03o}" for byte in text.encode())
    return f'"{"".join(characters)}"'


def _quote_csharp_string(text: str) -> str:
    characters = (character if character in _PLAIN_CHARACTERS else f"\\U{ord(character):08x}" for character in text)
    return f'"{"".join(characters)}"'


def _find_c_commands(directory: Path) -> tuple[list[str], list[str]] | None:
    compiler = shutil.which("cc") or shutil.which("gcc") or shutil.which("clang")
    program = str(directory / "check.exe")
    return ([compiler, "-std=c99", "-O1", "-o", program, "check.c", "-lm"], [program]) if compiler else None


def _find_csharp_commands(directory: Path) -> tuple[list[str], list[str]] | None:
    compiler = shutil.which("mcs")
    runtime = shutil.which("mono")
    program = str(directory / "check.exe")
    if not compiler or not runtime:
        return None
    return [compiler, "-optimize+", f"-out:{program}", "check.cs", "policy.cs"], [runtime, program]


C = Language(
    suffix=".h",
    functions={
        "abs": "fabsf",
        "cos": "cosf",
        "exp": "expf",
        "log": "logf",
        "round": "rintf",
        "sqrt": "sqrtf",
        "tanh": "{prefix}_tanh",
        "trunc": "truncf",
    },
    constant_name="{prefix}_constant_{index}",
    infinity="INFINITY",
    nan="NAN",
    make_prefix=_make_identifier,
    quote_string=_quote_c_string,
    check_suffix=".c",
    required_tools="a C compiler (cc, gcc or clang)",
    find_check_commands=_find_c_commands,
)
CSHARP = Language(
    suffix=".cs",
    functions={
        "abs": "System.Math.Abs",
        "cos": "(float)System.Math.Cos",
        "exp": "(float)System.Math.Exp",
        "log": "(float)System.Math.Log",
        "round": "(float)System.Math.Round",
        "sqrt": "(float)System.Math.Sqrt",
        "tanh": "Tanh",
        "trunc": "(float)System.Math.Truncate",
    },
    constant_name="constant{index}",
    infinity="float.PositiveInfinity",
    nan="float.NaN",
    make_prefix=_make_class_name,
    quote_string=_quote_csharp_string,
    check_suffix=".cs",
    required_tools="Mono (mcs and mono)",
    find_check_commands=_find_csharp_commands,
)
