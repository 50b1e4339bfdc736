"""The environment arguments of `godot`."""

from typing import Self

from pydantic import Field, model_validator

from manyways.core.config_base import Settings

_PLUGIN_PORT = 11008  # where a game connects if it has no --port flag
_HEADLESS_FIXED_FPS = 60
_LAUNCH_KEYS = ("action_repeat", "speedup", "fixed_fps", "show_window")


class GodotSettings(Settings):
    executable: str = ""  # empty: wait for a game that the user starts, such as from the editor
    port: int | None = Field(None, ge=0, le=65535)  # 0: any free port
    action_repeat: int | None = Field(None, ge=1)  # physics ticks for each action; None: the Sync node's value
    speedup: float | None = Field(None, gt=0)  # None: the Sync node's value
    fixed_fps: int | None = Field(None, ge=0)  # 0: synchronize with real time
    show_window: bool = False
    connect_timeout_seconds: float = Field(120, gt=0, le=10**6)
    max_frame_bytes: int = Field(64 * 2**20, ge=1)

    @model_validator(mode="after")
    def _check_launch_keys(self) -> Self:
        for key in _LAUNCH_KEYS:
            if not self.executable and getattr(self, key):
                raise ValueError(
                    f"The environment argument {key} has no effect without `executable`, because it is a command-line "
                    "flag of the game. Set it in the editor instead"
                )
        return self

    def get_listen_port(self) -> int:
        if self.port is not None:
            return self.port
        return 0 if self.executable else _PLUGIN_PORT

    def list_launch_flags(self, port: int, seed: int) -> list[str]:
        flags = [f"--port={port}", f"--env_seed={seed}"]
        flags += [f"--{key}={value}" for key in ("action_repeat", "speedup") if (value := getattr(self, key))]
        if not self.show_window:
            flags += ["--headless", "--disable-render-loop"]
        # With --fixed-fps the engine never sleeps between frames. The physics time step stays the same.
        default_fixed_fps = 0 if self.show_window else _HEADLESS_FIXED_FPS
        fixed_fps = default_fixed_fps if self.fixed_fps is None else self.fixed_fps
        return [*flags, "--fixed-fps", str(fixed_fps)] if fixed_fps else flags
