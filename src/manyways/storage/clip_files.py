"""Exported clips, tagged so that a later export can tell them from a user's own videos."""

from collections.abc import Mapping
from pathlib import Path

from manyways.storage.guarded_write import FileType, write_files

_TAG = b"manyways clip"
_CLIP_FILE = FileType("a clip that manyways wrote", _TAG)
_MP4_BOX_HEADER_BYTES = 8
_MP4_FREE_BOX = (_MP4_BOX_HEADER_BYTES + len(_TAG)).to_bytes(4) + b"free" + _TAG  # players skip it
_GIF_COMMENT = b"\x21\xfe" + len(_TAG).to_bytes(1) + _TAG + b"\x00"
_GIF_TRAILER = b";"


def write_clip_files(directory: Path, clips: Mapping[str, tuple[bytes, bytes]]) -> None:
    """Write STEM.mp4 and STEM.gif for each entry `stem: (mp4, gif)` of `clips`."""
    files = {}
    for stem, (mp4, gif) in clips.items():
        files[directory / f"{stem}.mp4"] = (mp4 + _MP4_FREE_BOX, _CLIP_FILE)
        files[directory / f"{stem}.gif"] = (gif.removesuffix(_GIF_TRAILER) + _GIF_COMMENT + _GIF_TRAILER, _CLIP_FILE)
    directory.mkdir(parents=True, exist_ok=True)
    write_files(files, "--clips")
