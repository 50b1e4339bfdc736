"""PPO and SAC as pure functions of a state and a rollout. They never step an environment."""
