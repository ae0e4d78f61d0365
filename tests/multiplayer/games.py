"""Games with known solutions."""

import jax
import jax.numpy as jnp

import rlx


class Offers(rlx.Env):
    """Three players stop (0) or pass (1) in turn, with rewards from a payoff matrix.

    By backward induction, player 2 stops and players 1 and 0 pass. A player that maximized
    another's reward, or the sum, would act differently.
    """

    action_space = rlx.spaces.Discrete(2)
    num_players = 3

    def make_timestep(self, turn):
        return rlx.TimeStep(jax.nn.one_hot(turn, 3), jnp.ones(2, bool), player=turn % 3)

    def reset(self, key):
        return 0, self.make_timestep(0)

    def step(self, key, turn, action):
        payoff = jnp.array([[1, 9, 9], [9, 1, 9], [2, 2, 2], [9, 9, 1]], jnp.float32)
        ended = (action == 0) | (turn == 2)
        reward = jnp.where(ended, payoff[turn + action], 0)
        return turn + 1, self.make_timestep(turn + 1).replace(reward=reward, terminated=ended)


class Signal(rlx.Env):
    """Player 0 observes a card and sends a signal. Both get 1 if player 1 guesses the card."""

    action_space = rlx.spaces.Discrete(3)
    num_players = 2
    hidden_information = True

    def make_timestep(self, seat, seen):
        return rlx.TimeStep(jax.nn.one_hot(3 * seat + seen, 6), jnp.ones(3, bool), player=seat)

    def reset(self, key):
        card = jax.random.randint(key, (), 0, 3)
        return (card, 0), self.make_timestep(0, card)

    def step(self, key, state, action):
        card, seat = state
        reward = jnp.full(2, (seat == 1) & (action == card))
        ts = self.make_timestep(1 - seat, action).replace(reward=reward, terminated=seat == 1)
        return (card, 1 - seat), ts


class HiddenCards(rlx.Env):
    """Each player observes its card once, and must later guess it and then the other's card."""

    action_space = rlx.spaces.Discrete(2)
    num_players = 2
    hidden_information = True
    counters = ("own", "other")

    def make_timestep(self, cards, time):
        obs = jnp.append(jax.nn.one_hot(time // 2, 3), (time < 2) * (2 * cards[time % 2] - 1))
        return (cards, time), rlx.TimeStep(obs, jnp.ones(2, bool), player=time % 2)

    def reset(self, key):
        return self.make_timestep(jax.random.randint(key, (2,), 0, 2), 0)

    def step(self, key, state, action):
        cards, time = state
        own = (time // 2 == 1) & (action == cards[time % 2])
        other = (time // 2 == 2) & (action == cards[1 - time % 2])
        state, ts = self.make_timestep(cards, time + 1)
        reward, info = (own | other) * jax.nn.one_hot(time % 2, 2), {"own": own, "other": other}
        return state, ts.replace(reward=reward, terminated=time == 5, info=info)


class RockPaperScissors(rlx.SimultaneousEnv):
    """Paper wins `stake` against rock, so the equilibrium is 1 : 1 : stake."""

    action_space = rlx.spaces.Discrete(3)
    num_players = 2
    stake: float = 2.0

    def begin(self, key):
        return ()

    def view(self, game, seat):
        return jax.nn.one_hot(seat, 2), jnp.ones(3, bool)

    def play(self, key, game, actions):
        payoff = jnp.array([[0, -self.stake, 1], [self.stake, 0, -1], [-1, 1, 0]])[*actions]
        return game, rlx.Outcome(jnp.stack([payoff, -payoff]), terminated=True)


def choose_rock(key, obs, mask):
    return 0


def train_policy(env, seed=0, **settings):
    defaults = {"total_steps": 30_000, "num_envs": 64, "rollout_length": 12, "num_epochs": 2}
    defaults |= {"learning_rate": 1e-2, "network": rlx.networks.MLP((16,)), "num_minibatches": 2}
    ppo = rlx.PPO(env, **defaults | settings)
    state, metrics = ppo.train(jax.random.key(seed))
    return ppo.policy(state), metrics


def init_policy(env, **settings):
    ppo = rlx.PPO(env, **{"num_envs": 4, "network": rlx.networks.MLP((4,))} | settings)
    return ppo.policy(ppo.init(jax.random.key(0)))
