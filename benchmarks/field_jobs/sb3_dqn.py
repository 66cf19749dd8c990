"""Stable-Baselines3's DQN learns CartPole."""

import reporting
from stable_baselines3 import DQN

TIMESTEPS = 20_000

agent = DQN("MlpPolicy", "CartPole-v1", seed=reporting.SEED)
with reporting.loop(lambda: agent.num_timesteps / TIMESTEPS):
    agent.learn(TIMESTEPS)
reporting.report(agent.policy.parameters(), updates=agent._n_updates, timesteps=agent.num_timesteps)
