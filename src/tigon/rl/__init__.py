"""Reinforcement learning: rollouts, advantages and the GRPO update loop."""
