"""Compares the public array functions with float64 formulas, in every chex variant."""

import chex
import numpy as np
from scipy import special, stats

import rlx

RNG = np.random.default_rng(0)
LOGITS, OTHER_LOGITS = 3 * RNG.normal(size=(2, 6, 5))
MASK = (RNG.random((6, 5)) < 0.5) | np.eye(6, 5, dtype=bool) | (np.arange(5) == 4)
P, Q = (special.softmax(np.where(MASK, x, -np.inf), -1) for x in (LOGITS, OTHER_LOGITS))

variants = chex.variants(with_jit=True, without_jit=True, with_device=True, without_device=True)


def assert_close(actual, expected):
    chex.assert_trees_all_close(np.asarray(actual, float), expected, atol=1e-5)


class TestArrayFunctions(chex.TestCase):
    @variants
    def test_masked_functions_match_scipy(self):
        assert_close(np.exp(self.variant(rlx.masked_log_softmax)(LOGITS, MASK)), P)
        assert_close(self.variant(rlx.masked_entropy)(LOGITS, MASK), stats.entropy(P, axis=-1))
        assert_close(
            self.variant(rlx.masked_kl)(LOGITS, OTHER_LOGITS, MASK), stats.entropy(P, Q, axis=-1)
        )
        assert_close(self.variant(rlx.masked_greedy)(LOGITS, MASK), P.argmax(-1))

    @variants
    def test_shaping_reward_telescopes_over_episode(self):
        potential, terminated = LOGITS.ravel(), np.arange(29) == 28
        shaping = self.variant(rlx.shaping_reward)
        rewards = shaping(potential[:-1], potential[1:], gamma=0.9, terminated=terminated)
        assert_close(0.9 ** np.arange(29) @ np.asarray(rewards), -potential[0])

    @variants
    def test_gae_equals_discounted_sum_of_td_errors(self):
        reward, value, not_done = LOGITS[:5], OTHER_LOGITS, np.zeros((5, 5), bool)
        weights = np.triu((0.9 * 0.8) ** (np.arange(5) - np.arange(5)[:, None]))
        gae = self.variant(rlx.gae)
        advantage = gae(
            reward, value[:-1], value[1:], not_done, not_done, gamma=0.9, gae_lambda=0.8
        )
        assert_close(advantage, weights @ (reward + 0.9 * value[1:] - value[:-1]))

    @variants
    def test_clipped_policy_loss_is_maximum_of_both_terms(self):
        new, old, advantage = LOGITS[0] / 9, LOGITS[1] / 9, OTHER_LOGITS[0]
        ratio = np.exp(new - old)
        loss = self.variant(rlx.clipped_policy_loss)(new, old, advantage, clip_epsilon=0.2)
        assert_close(loss, np.maximum(-ratio * advantage, -ratio.clip(0.8, 1.2) * advantage))
