"""Stable-Baselines3's PPO learns CartPole."""

import reporting
from stable_baselines3 import PPO

TIMESTEPS = 8 * 2048

agent = PPO("MlpPolicy", "CartPole-v1", seed=reporting.SEED)
with reporting.loop(lambda: agent.num_timesteps / TIMESTEPS):
    agent.learn(TIMESTEPS)
rollouts = agent.num_timesteps // agent.n_steps
updates = agent.n_epochs * agent.num_timesteps // agent.batch_size
reporting.report(agent.policy.parameters(), updates=updates, timesteps=agent.num_timesteps, rollouts=rollouts)
