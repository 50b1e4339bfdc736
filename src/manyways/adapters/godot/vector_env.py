"""A connected game as a `HostVectorEnv`, in which each of the game's agents is one env instance."""

import statistics
import time
import warnings
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from operator import itemgetter
from typing import Any

import numpy as np
from jaxtyping import Bool, Float, Int, UInt32

from manyways.adapters.action_masks import MaskReader, get_first_legal_action
from manyways.adapters.features import FeatureReader, InfoKeySelector
from manyways.adapters.godot.connection import GameConnection
from manyways.adapters.godot.messages import (
    HANDSHAKE,
    decode_images,
    encode_actions,
    get_agent_dicts,
    get_agent_values,
    parse_env_info,
)
from manyways.adapters.ignored_keys import remove_ignored_keys
from manyways.adapters.nested import index_nested
from manyways.adapters.result_validation import read_success, validate_flags, validate_rewards
from manyways.core.action_layout import ActionLayout
from manyways.core.env import ArrayTree, Context, HostStep, HostVectorEnv, Outcome, Spec, View
from manyways.core.errors import wrap_env_errors
from manyways.core.observation_layout import ObsLayout
from manyways.core.observation_validation import to_numeric_array

_FINAL_OBS_KEY = "terminal_observation"
_TRUNCATED_KEY = "TimeLimit.truncated"
_PROBE_STEP_COUNT = 5

_AgentDicts = Sequence[dict[str, Any]]


class GodotVectorEnv(HostVectorEnv):
    """Agents reset themselves, and all act at every step. The protocol's `reset` restarts all of them, with no seed.

    All callers share this object, so `close` does nothing. `close_games_on_exit` closes the connection.
    """

    def __init__(
        self, name: str, connection: GameConnection, feature_reader: FeatureReader, ignore_keys: Sequence[str] = ()
    ) -> None:
        self.name = name
        self._connection = connection
        self._feature_reader = feature_reader
        with wrap_env_errors(name, "the handshake"):
            connection.send(HANDSHAKE)
            self.game = parse_env_info(connection.request({"type": "env_info"}, "env_info"))
        self.num_envs = self.game.agent_count
        observation_space = remove_ignored_keys(self.game.observation_space, ignore_keys)
        self._obs_layout = ObsLayout.from_space(observation_space, "observation")
        self._action_layout = ActionLayout.from_space(self.game.action_space, "action")
        self._mask_reader = MaskReader()
        self._reports_done_after_reset = False
        self._is_time_limit_warning_due = True
        # Until the probe has shown whether there are masks, they are read for any discrete action.
        self.spec = Spec(observation_space, self.game.action_space, masked=bool(self._action_layout.choices))
        self.step_seconds = self._probe_game()
        self.spec = replace(self.spec, features=feature_reader.names, masked=self._mask_reader.has_seen_mask)

    def seed_all(self, seeds: UInt32[np.ndarray, " envs"]) -> None:
        self._reset_game()

    def reset(
        self, env_indices: Int[np.ndarray, " count"], seeds: UInt32[np.ndarray, " count"], context: Context
    ) -> View:
        if self._is_mid_episode[env_indices].any():  # `max_steps` has truncated these episodes
            if len(env_indices) == self.num_envs:
                self._reset_game()
            elif self._is_time_limit_warning_due:
                self._is_time_limit_warning_due = False
                warnings.warn(
                    f"max_steps truncated an episode, but {self.name} cannot reset one agent, so its next episode "
                    "continues from the same state. Raise max_steps, and set `done` at a time limit in the game.",
                    stacklevel=1,
                )
        mask = None if self._view.mask is None else self._view.mask[env_indices]
        return View(self._view.obs[env_indices], self._view.alive[env_indices], mask)

    def step(self, action: ArrayTree, active: Bool[np.ndarray, "envs 1"]) -> HostStep:
        with wrap_env_errors(self.name, "step"):
            reply = self._connection.request(encode_actions(action), "step")
            reward = validate_rewards(get_agent_values(reply, "reward", self.num_envs)).astype(np.float32)
            done = validate_flags(get_agent_values(reply, "done", self.num_envs), "done")
            previous_observations = self._observations
            infos = self._update_view(reply)
            next_observations = list(self._observations)
            next_obs = np.array(self._view.obs)
            truncated = np.zeros(self.num_envs, bool)
            success = np.full(self.num_envs, np.nan, np.float32)
            if done_indices := np.flatnonzero(done).tolist():
                for index in done_indices:
                    next_observations[index] = self._get_final_observation(infos[index], previous_observations[index])
                    truncated[index] = bool(infos[index].get(_TRUNCATED_KEY))
                    success[index] = read_success(infos[index])
                final_observations = [next_observations[index] for index in done_indices]
                next_obs[done, 0] = self._obs_layout.flatten_sequence(final_observations, is_final=True)
            features = self._compute_features(next_observations, action, infos)
        self._is_mid_episode = ~done
        terminated = done & ~truncated
        outcome = Outcome(reward[:, None], terminated[:, None], features[:, None], truncated[:, None], success[:, None])
        mask = None if self._view.mask is None else self._view.mask.copy()
        return HostStep(View(next_obs, active.copy(), mask), outcome)

    def _probe_game(self) -> float:
        """Take a few steps, which fix the feature names. Return the median duration of a step, for one agent."""
        self._reset_game()
        durations = []
        are_all_done = []
        for _ in range(_PROBE_STEP_COUNT):
            start_time = time.perf_counter()
            self._take_default_step()
            durations.append(time.perf_counter() - start_time)
            are_all_done.append(not self._is_mid_episode.any())
        # A game may set `done` whenever an agent resets, including at our request. The next step then reports it.
        self._reports_done_after_reset = are_all_done[0] and not are_all_done[1]
        return statistics.median(durations) / self.num_envs

    def _take_default_step(self) -> None:
        self.step(get_first_legal_action(self._action_layout, self._view), np.asarray(self._view.alive))

    def _reset_game(self) -> None:
        with wrap_env_errors(self.name, "reset"):
            self._update_view(self._connection.request({"type": "reset"}, "reset"))
        if self._reports_done_after_reset:
            self._take_default_step()
        self._is_mid_episode = np.zeros(self.num_envs, bool)

    def _update_view(self, reply: Mapping[str, Any]) -> _AgentDicts:
        """Store the observations on which the agents act next. Return their `info`, which older plugins omit."""
        self._observations = get_agent_dicts(reply, "obs", self.num_envs)
        infos = get_agent_dicts(reply, "info", self.num_envs) if "info" in reply else [{}] * self.num_envs
        decode_images(self._observations, self.game.observation_space)
        obs = self._obs_layout.flatten_sequence(self._observations)
        mask = None
        if self.spec.masked:
            agent_results = zip(self._observations, infos, strict=True)
            masks = [self._mask_reader.read_mask(self._action_layout, *result) for result in agent_results]
            mask = np.array(masks)[:, None]
        self._view = View(obs[:, None], np.ones((self.num_envs, 1), bool), mask)
        return infos

    def _get_final_observation(self, info: Mapping[str, Any], previous_obs: dict[str, Any]) -> dict[str, Any]:
        """The observation beside `done` usually starts the next episode, so the previous one is the substitute."""
        if _FINAL_OBS_KEY not in info:
            return previous_obs
        decode_images([info[_FINAL_OBS_KEY]], self.game.observation_space)
        return info[_FINAL_OBS_KEY]

    def _compute_features(
        self, observations: _AgentDicts, action: ArrayTree, infos: _AgentDicts
    ) -> Float[np.ndarray, "envs features"]:
        reader = self._feature_reader
        if reader.function is None:
            return np.zeros((self.num_envs, 0), np.float32)
        if isinstance(reader.function, InfoKeySelector) and reader.sizes:
            # The usual case, in which every agent has a number for every key, takes one NumPy call.
            with suppress(KeyError):
                values = to_numeric_array(list(map(itemgetter(*reader.sizes), infos)))
                if values is not None and values.size == self.num_envs * len(reader.names):
                    reader.function.seen_keys.update(reader.sizes)
                    return values.astype(np.float32).reshape(self.num_envs, -1)
        features = []
        for index, (obs, info) in enumerate(zip(observations, infos, strict=True)):
            arrays = {key: np.asarray(value) for key, value in obs.items()}
            features.append(reader.compute_features(arrays, index_nested(action, (index, 0)), info))
        return np.array(features)
