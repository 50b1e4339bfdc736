"""A user's Gymnasium vector environment as a `HostVectorEnv`, in any autoreset mode."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv
from gymnasium.vector.utils import batch_space, iterate
from jaxtyping import Bool, Float, Int, PyTree

from manyways.adapters.action_masks import MASK_METHOD, MaskReader, get_first_legal_action
from manyways.adapters.features import FeatureReader
from manyways.adapters.ignored_keys import remove_ignored_keys
from manyways.adapters.nested import index_nested
from manyways.adapters.result_validation import (
    STEP_FIELDS,
    SUCCESS_KEYS,
    call_reset,
    read_success,
    unpack_result,
    validate_flags,
    validate_mapping,
    validate_rewards,
)
from manyways.adapters.sync_vector_env import StepBuffers
from manyways.adapters.vector_info import InfoRecorder, unbatch_info
from manyways.adapters.wrapper_layers import NORMALIZER_ATTRIBUTE, TIME_LIMIT_ATTRIBUTE, list_normalizing_wrappers
from manyways.core.action_layout import ActionLayout
from manyways.core.env import Context, HostStep, HostVectorEnv, Outcome, Spec, View
from manyways.core.errors import InputError, wrap_env_errors
from manyways.core.observation_layout import ObsLayout

_ENVPOOL_NO_LIMIT = 2**31 - 1


class GymnasiumVectorAdapter(HostVectorEnv):
    """The vector environment resets its own instances, so `reset` acts only on those that `max_steps` has truncated.

    In next-step mode an instance uses one step to reset, during which it has no live agent.
    """

    def __init__(
        self, name: str, env: VectorEnv, feature_reader: FeatureReader, ignore_keys: Sequence[str] = ()
    ) -> None:
        self.name = name
        self.env = env
        self.feature_reader = feature_reader
        self.num_envs = env.num_envs
        # Unlike a natively vectorized environment, these two accept a seed for each instance, and a `reset_mask`.
        self.has_separate_instances = isinstance(env.unwrapped, SyncVectorEnv | AsyncVectorEnv)
        # EnvPool's own `observation_space` has no batch axis. `iterate` needs only the structure, not the size.
        self._batched_space = batch_space(env.single_observation_space, 1)
        self._pool_config = getattr(env.spec, "config", None)  # EnvPool's settings
        if (batch_size := getattr(self._pool_config, "batch_size", 0)) not in (0, env.num_envs):
            raise InputError(
                f"{name} steps batch_size={batch_size} of its {env.num_envs} instances at a time, but a rollout needs "
                "all of them. Create it without a batch_size."
            )
        observation_space = remove_ignored_keys(env.single_observation_space, ignore_keys)
        self.obs_layout = ObsLayout.from_space(observation_space, "observation")
        self.action_layout = ActionLayout.from_space(env.single_action_space, "action")
        self.autoreset_mode = AutoresetMode(env.metadata.get("autoreset_mode", AutoresetMode.NEXT_STEP))
        self._info_recorder = InfoRecorder(env)
        self._mask_reader = MaskReader()
        self._has_mask_method = self._has_instance_attribute(MASK_METHOD) or hasattr(env.unwrapped, MASK_METHOD)
        has_choices = bool(self.action_layout.choices)
        self.spec = Spec(observation_space, env.single_action_space, max_steps=self._get_limit(), masked=has_choices)
        # One step gives the feature names, and shows whether there are masks.
        self.seed_all(np.arange(self.num_envs))
        self.step(get_first_legal_action(self.action_layout, self._current.view), self._current.alive)
        self.spec = replace(self.spec, features=feature_reader.names, masked=self._mask_reader.has_seen_mask)

    def list_normalizing_wrappers(self) -> list[str]:
        if self._has_instance_attribute(NORMALIZER_ATTRIBUTE) and any(self._call_instances(NORMALIZER_ATTRIBUTE)):
            return ["NormalizeObservation or NormalizeReward"]
        return list_normalizing_wrappers(self.env)

    def seed_all(self, seeds: Int[np.ndarray, " envs"]) -> None:
        self._current = StepBuffers.allocate(self.spec, self.obs_layout, self.action_layout, self.num_envs)
        self._current.alive[:] = True
        self._is_mid_episode = np.zeros(self.num_envs, bool)
        with wrap_env_errors(self.name, "reset"):
            obs, info = call_reset(self.env, seed=seeds.tolist() if self.has_separate_instances else int(seeds[0]))
            self._update_current_view(obs, info, np.ones(self.num_envs, bool))

    def reset(self, env_indices: Int[np.ndarray, " batch"], seeds: Int[np.ndarray, " batch"], context: Context) -> View:
        if self.has_separate_instances and self._is_mid_episode[env_indices].any():
            with wrap_env_errors(self.name, "reset"):
                self._reset_instances(self._is_mid_episode & np.isin(np.arange(self.num_envs), env_indices))
        current = self._current
        mask = None if current.mask is None else current.mask[env_indices]
        return View(current.obs[env_indices], current.alive[env_indices], mask)

    def step(self, action: PyTree, active: Bool[np.ndarray, "envs 1"]) -> HostStep:
        action = index_nested(action, np.s_[:, 0])
        with wrap_env_errors(self.name, "step"):
            with self._info_recorder.record_step():
                obs, reward, terminated, truncated, info = unpack_result(self.env.step(action), "step", STEP_FIELDS)
            reward = validate_rewards(reward).astype(np.float32)
            terminated = validate_flags(terminated, "terminated").copy()
            truncated = validate_flags(truncated, "truncated").copy()
            validate_mapping(info, "step", "info")
            ended = terminated | truncated
            was_reset = ended & (self.autoreset_mode is AutoresetMode.SAME_STEP)
            next_obs = self.obs_layout.flatten_host_batch(obs, ended)
            for env_index in np.flatnonzero(was_reset):
                next_obs[env_index] = self.obs_layout.flatten(info["final_obs"][env_index], is_final=True)
            step_infos = self._get_step_infos(info, active[:, 0], was_reset)
            features = self._compute_features(obs, action, info, step_infos, was_reset)
            self._update_current_view(obs, info, ~ended | was_reset)
            self._is_mid_episode = self._current.alive[:, 0] & ~ended
            if self.autoreset_mode is AutoresetMode.DISABLED and ended.any():
                self._reset_instances(ended)
        self._current.alive[:, 0] = ~(ended & (self.autoreset_mode is AutoresetMode.NEXT_STEP))
        mask = None if self._current.mask is None else self._current.mask.copy()
        success = np.full((self.num_envs, 1), np.nan, np.float32)
        success[list(step_infos), 0] = list(map(read_success, step_infos.values()))
        outcome = Outcome(reward[:, None], terminated[:, None], features, truncated[:, None], success)
        return HostStep(View(next_obs[:, None], active.copy(), mask), outcome)

    def _call_instances(self, name: str, *arguments: object) -> Sequence[Any]:
        """Call a method of each instance, or read an attribute."""
        base_env: Any = self.env.unwrapped
        return base_env.call(name, *arguments) if self.has_separate_instances else getattr(base_env, name)(*arguments)

    def _has_instance_attribute(self, name: str) -> bool:
        return self.has_separate_instances and all(self._call_instances("has_wrapper_attr", name))

    def _get_limit(self) -> int | None:
        """Return the time limit in effect. The spec's own field keeps the registered one when `make_vec` changes it."""
        if self._has_instance_attribute(TIME_LIMIT_ATTRIBUTE):
            return max(self._call_instances(TIME_LIMIT_ATTRIBUTE))
        if self.has_separate_instances or self.env.spec is None:
            return None
        arguments = getattr(self.env.spec, "kwargs", {})
        limit = getattr(self._pool_config or self.env.spec, "max_episode_steps", None)
        return arguments.get("max_episode_steps", None if limit == _ENVPOOL_NO_LIMIT else limit)

    def _reset_instances(self, reset_mask: Bool[np.ndarray, " envs"]) -> None:
        obs, info = call_reset(self.env, options={"reset_mask": reset_mask})
        self._update_current_view(obs, info, reset_mask)
        self._is_mid_episode &= ~reset_mask

    def _update_current_view(self, obs: PyTree, info: Mapping[str, Any], updated: Bool[np.ndarray, " envs"]) -> None:
        self._current.obs[updated, 0] = self.obs_layout.flatten_host_batch(obs, ~updated)[updated]
        if self._current.mask is None:
            return
        observations = list(iterate(self._batched_space, obs))
        method_masks = self._call_instances(MASK_METHOD) if self._has_mask_method else None
        for env_index in np.flatnonzero(updated).tolist():
            env_info = unbatch_info(info, env_index)
            if method_masks is not None:
                env_info.setdefault(MASK_METHOD, method_masks[env_index])
            mask = self._mask_reader.read_mask(self.action_layout, observations[env_index], env_info)
            self._current.mask[env_index, 0] = mask

    def _get_step_infos(
        self, info: Mapping[str, Any], active: Bool[np.ndarray, " envs"], was_reset: Bool[np.ndarray, " envs"]
    ) -> dict[int, Mapping[str, Any]]:
        """Return the `info` of each active instance's step, or nothing if no entry will be read."""
        has_success = any(key in info or key in info.get("final_info", ()) for key in SUCCESS_KEYS)
        if self.feature_reader.function is None and not has_success:
            return {}
        step_infos: dict[int, Mapping[str, Any]] = {}
        for env_index in np.flatnonzero(active).tolist():
            env_info = unbatch_info(info, env_index)
            if was_reset[env_index]:
                env_info = env_info.get("final_info", {})
            step_infos[env_index] = {**env_info, **self._info_recorder.get_step_info(env_index)}
        return step_infos

    def _compute_features(
        self,
        obs: PyTree,
        action: PyTree,
        info: Mapping[str, Any],
        step_infos: Mapping[int, Mapping[str, Any]],
        was_reset: Bool[np.ndarray, " envs"],
    ) -> Float[np.ndarray, "envs 1 features"]:
        if self.feature_reader.function is None:
            return np.zeros((self.num_envs, 1, 0), np.float32)
        observations = list(iterate(self._batched_space, obs))
        features_by_env = {}
        for env_index, step_info in step_infos.items():
            env_obs = info["final_obs"][env_index] if was_reset[env_index] else observations[env_index]
            env_action = index_nested(action, env_index)
            features_by_env[env_index] = self.feature_reader.compute_features(env_obs, env_action, step_info)
        # Allocated after the loop, because the reader's first call determines the size.
        features = np.zeros((self.num_envs, 1, len(self.feature_reader.names)), np.float32)
        for env_index, env_features in features_by_env.items():
            features[env_index, 0] = env_features
        return features
