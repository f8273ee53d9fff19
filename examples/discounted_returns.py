"""Discounted returns for a batch of episodes that end at different steps, in one call."""

import numpy as np

import rowfold as rf

random = np.random.default_rng(0)
rewards = random.random((10_000, 64), np.float32)  # steps, environments
done = random.random(rewards.shape) < 0.01
value_after_last_step = np.ones(64, np.float32)

returns = rf.linear_recurrence(
    0.99, rewards, axis=0, reverse=True, reset=done, initial=value_after_last_step
)

expected = value_after_last_step
for step in reversed(range(len(rewards))):
    expected = rewards[step] + 0.99 * expected * ~done[step]
np.testing.assert_allclose(returns[0], expected, rtol=1e-5)
print("returns at step 0:", returns[0, :4])
