"""Video encoding. Clips are stored and embedded as MP4, and converted to GIF on request."""

import io
import itertools
import math
from collections.abc import Iterable
from fractions import Fraction

import av
import numpy as np
from jaxtyping import UInt8
from PIL import Image

Frame = UInt8[np.ndarray, "height width channels"]

_H264_OPTIONS = {"preset": "veryfast", "crf": "26"}
_MAX_FPS_DENOMINATOR = 100
_DEFAULT_FPS = 20
_GIF_TARGET_FPS = 25  # viewers slow down a GIF whose frame rate exceeds 50
_GIF_TICK_MS = 10
_GIF_PALETTE_SIZE = 128
_GIF_PALETTE_FRAMES = 4


def encode_mp4(frames: Iterable[Frame], fps: float, max_size: int) -> bytes:
    """Stream `frames` into an H.264 MP4 whose width and height are at most `max_size` pixels."""
    frames = iter(frames)
    first_frame = next(frames)
    scale = min(max_size / max(first_frame.shape[:2]), 1)
    buffer = io.BytesIO()
    with av.open(buffer, "w", format="mp4") as container:
        frame_rate = Fraction(fps).limit_denominator(_MAX_FPS_DENOMINATOR)
        stream = container.add_stream("libx264", frame_rate, dict(_H264_OPTIONS))
        assert isinstance(stream, av.VideoStream)
        # yuv420p subsamples the chroma planes by 2, so both dimensions must be even.
        stream.height, stream.width = (max(2 * round(size * scale / 2), 2) for size in first_frame.shape[:2])
        stream.pix_fmt = "yuv420p"
        for frame in itertools.chain([first_frame], frames):
            rgb = np.ascontiguousarray(frame[..., :3], np.uint8)
            container.mux(stream.encode(av.VideoFrame.from_ndarray(rgb, "rgb24")))
        container.mux(stream.encode())
    return buffer.getvalue()


def convert_mp4_to_gif(mp4: bytes) -> bytes:
    with av.open(io.BytesIO(mp4), "r", format="mp4") as container:
        fps = float(container.streams.video[0].average_rate or _DEFAULT_FPS)
        stride = max(round(fps / _GIF_TARGET_FPS), 1)
        images = [frame.to_image() for frame in itertools.islice(container.decode(video=0), 0, None, stride)]
    # A palette shared by all frames prevents color flicker and lets static regions compress.
    palette_pixels = np.vstack(images[:: math.ceil(len(images) / _GIF_PALETTE_FRAMES)])
    palette = Image.fromarray(palette_pixels).quantize(_GIF_PALETTE_SIZE, Image.Quantize.FASTOCTREE)
    first_image, *other_images = (image.quantize(palette=palette, dither=Image.Dither.NONE) for image in images)
    # A GIF stores whole centiseconds. Rounding the timestamps, not the durations, keeps the total duration right.
    timestamps = np.round(np.arange(len(images) + 1) * stride / fps * 1000 / _GIF_TICK_MS).astype(int) * _GIF_TICK_MS
    durations = np.diff(timestamps).tolist()
    buffer = io.BytesIO()
    first_image.save(buffer, "GIF", save_all=True, append_images=other_images, duration=durations, loop=0)
    return buffer.getvalue()
