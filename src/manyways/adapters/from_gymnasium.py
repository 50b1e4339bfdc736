"""Gymnasium environments as a `HostVectorEnv` with one agent."""

from functools import cached_property

import gymnasium
import numpy as np
from jaxtyping import Bool

from manyways.adapters.action_masks import MASK_METHOD, MaskMethod
from manyways.adapters.nested import index_nested
from manyways.adapters.result_validation import call_reset, validate_step_results
from manyways.adapters.sync_vector_env import StepBuffers, SyncHostVectorEnv, get_metadata
from manyways.adapters.wrapper_layers import get_time_limit
from manyways.core.env import ArrayTree, Spec

_DEFAULT_FPS = 30


class GymnasiumAdapter(SyncHostVectorEnv):
    @classmethod
    def infer_spec(cls, env: gymnasium.Env) -> Spec:
        fps = get_metadata(env).get("render_fps") or _DEFAULT_FPS
        return Spec(env.observation_space, env.action_space, max_steps=get_time_limit(env), fps=fps)

    def reset_env(self, env: gymnasium.Env, seed: int, buffers: StepBuffers, batch_index: int) -> None:
        obs, info = call_reset(env, seed=seed)
        buffers.obs[batch_index, 0] = self.obs_layout.flatten(obs)
        buffers.alive[batch_index, 0] = True
        if self.spec.masked:
            self.write_mask(buffers, (batch_index, 0), obs, info, _find_mask_method(env))

    def step_envs(self, action: ArrayTree, active: Bool[np.ndarray, "envs 1"], buffers: StepBuffers) -> None:
        env_indices = np.flatnonzero(active)
        index_list = env_indices.tolist()
        if isinstance(action, np.ndarray):  # one indexing operation for the whole batch
            actions = list(action[env_indices, 0])
        else:
            actions = [index_nested(action, (index, 0)) for index in index_list]
        envs = self.envs
        results = [envs[index].step(env_action) for index, env_action in zip(index_list, actions, strict=True)]
        batch = validate_step_results(results)
        ended = batch.terminated | batch.truncated
        buffers.obs[env_indices, 0] = self.obs_layout.flatten_sequence(batch.observations, ended)
        buffers.alive[env_indices] = True
        self.write_outcomes(buffers, (env_indices, 0), batch)
        if not self.spec.masked and self.source.feature_reader.function is None:
            return
        for position, env_index in enumerate(index_list):
            obs, info = batch.observations[position], batch.infos[position]
            self.write_features(buffers, (env_index, 0), obs, actions[position], info)
            if not ended[position]:
                self.write_mask(buffers, (env_index, 0), obs, info, self._mask_methods[env_index])

    @cached_property
    def _mask_methods(self) -> list[MaskMethod]:
        return [_find_mask_method(env) for env in self.envs]


def _find_mask_method(env: gymnasium.Env) -> MaskMethod:
    method = env.get_wrapper_attr(MASK_METHOD) if env.has_wrapper_attr(MASK_METHOD) else None
    return method if callable(method) else None
