"""The learners, by the name that a config gives them."""

from collections.abc import Mapping

from manyways.learners.base import Learner
from manyways.learners.ppo import PPO, PPOState
from manyways.learners.sac import SAC, SACState

LearnerState = PPOState | SACState
LEARNERS: Mapping[str, type[Learner]] = {PPO.name: PPO, SAC.name: SAC}
