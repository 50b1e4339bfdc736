"""The `info` of Gymnasium vector environments, for each instance.

Batching gives each key the dtype of the first instance that reports it, so an integer 0 there turns another
instance's 0.7 into 0. `InfoRecorder` therefore keeps each instance's `info` as it was before batching.
"""

import copy
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import gymnasium
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv, VectorEnv


def unbatch_info(info: Mapping[str, Any], env_index: int) -> dict[str, Any]:
    """Return one instance's entries. `info["_key"]` marks the instances that reported `key`."""
    return {
        key: unbatch_info(value, env_index) if isinstance(value, Mapping) else value[env_index]
        for key, value in info.items()
        if not str(key).startswith("_") and (f"_{key}" not in info or info[f"_{key}"][env_index])
    }


class _RecordingWrapper(gymnasium.Wrapper):
    """Records the `info` of an instance of a `SyncVectorEnv`."""

    step_info: Mapping[str, Any]

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        obs, reward, terminated, truncated, info = self.env.step(action)
        if terminated or truncated:  # an automatic reset may overwrite the environment's own buffers
            obs = copy.deepcopy(obs)
            info = {key: copy.copy(value) if hasattr(value, "shape") else value for key, value in info.items()}
        self.step_info = info
        return obs, reward, terminated, truncated, info


class _RecordingConnection:
    """Records the `info` in the step replies of a worker of an `AsyncVectorEnv`."""

    step_info: Mapping[str, Any]

    def __init__(self, connection: Any) -> None:
        self._connection = connection

    def __getattr__(self, name: str) -> Any:
        return getattr(self._connection, name)

    def recv(self) -> Any:
        reply = self._connection.recv()
        match reply:
            case ((_, _, _, _, Mapping() as info), True):
                self.step_info = info.get("final_info", info)
        return reply


class InfoRecorder:
    """Records nothing for a natively vectorized environment, which builds its batched `info` itself."""

    def __init__(self, env: VectorEnv) -> None:
        base_env = env.unwrapped
        self._sources: list[Any] = []
        self._recorders: list[_RecordingWrapper | _RecordingConnection] = []
        if isinstance(base_env, SyncVectorEnv):
            self._sources = base_env.envs
            self._recorders += map(_RecordingWrapper, self._sources)
        elif isinstance(base_env, AsyncVectorEnv):
            self._sources = base_env.parent_pipes
            self._recorders += map(_RecordingConnection, self._sources)

    @contextmanager
    def record_step(self) -> Iterator[None]:
        """Install the recorders during the block only, because the vector environment belongs to the user."""
        originals = self._sources[:]
        for index, recorder in enumerate(self._recorders):
            recorder.step_info = {}
            self._sources[index] = recorder
        try:
            yield
        finally:
            for index, recorder in enumerate(self._recorders):
                if self._sources[index] is recorder:  # Gymnasium replaces the connection of a failed worker with None
                    self._sources[index] = originals[index]

    def get_step_info(self, env_index: int) -> Mapping[str, Any]:
        return self._recorders[env_index].step_info if self._recorders else {}
