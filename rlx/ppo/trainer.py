"""The public trainer: masked, shaped PPO as pure functions of a state."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from rlx.policy.agents import AgentLike
from rlx.policy.policy import Policy
from rlx.ppo.components import Components
from rlx.ppo.failures import raise_on_failure
from rlx.ppo.imitation import imitate_agent
from rlx.ppo.initialization import apply_warm_start, init_train_state
from rlx.ppo.optimizer_checks import check_learning_rate, check_schedule
from rlx.ppo.optimizers import compute_eval_params
from rlx.ppo.rewards import compute_shaping_weight
from rlx.ppo.state import TrainState
from rlx.ppo.update import run_update
from rlx.types import Metrics


class PPO(Components):
    """Masked, shaped PPO on `env`. It also takes every field of `Settings` as a keyword.

    It is a frozen pytree whose methods can be jitted and vmapped. Called directly, they compile
    themselves, and raise `TrainingError` on a dead end or a non-finite number. Under `jax.jit`
    they cannot raise, so `policy` raises instead.

    Attributes:
        env: The environment.
        network: A flax module; see `rlx.networks`.
        potential: A function of the environment's state, or a key of `env.potentials`.
        optimizer: The name of an optax optimizer, a function of the learning rate such as
            `optax.adamw`, or an optimizer instance, which fixes its own learning rate.
        schedule: The name of an optax schedule. It spans the run, multiplies the learning rate
            and replaces `learning_rate_decay`.
        opponents: In a game, a list or a dict of "self", "past" and other agents. Each episode
            samples one. The default is self-play.
        opponent_weights: The sampling weights of `opponents`. The default is uniform.
        extensions: Instances of `rlx.Extension`, which are applied in order.
        cost_limits: Upper limits on the mean episode sums of `env.counters`, by counter name.
        checks_optimizer: Whether to reject an invalid schedule, and learning rate settings that
            have no effect. A run directory checks them only when it is created.
    """

    def init(self, key: Array, policy: Policy | None = None) -> TrainState:
        """Return the state before the first update.

        Args:
            key: The PRNG key that determines the whole run.
            policy: A policy whose parameters and normalizers to start from.
        """
        self._check_optimizer()
        state = init_train_state(self, key)
        return state if policy is None else self.apply_warm_start(state, policy)

    def update(self, state: TrainState) -> tuple[TrainState, Metrics]:
        """Collect one rollout and train on it.

        Args:
            state: The result of `init` or of the previous update.

        Returns:
            The next state, and scalar metrics by name.
        """
        if self.checks_optimizer:
            check_learning_rate(self)
        self._reject_zero_learning_rate(state.update, pending_updates=1)
        state, metrics = run_update(self, state)
        raise_on_failure(state)
        return state, metrics

    def train(self, key: Array, policy: Policy | None = None) -> tuple[TrainState, Metrics]:
        """Run `init` and all updates.

        Args:
            key: The PRNG key that determines the whole run.
            policy: A policy whose parameters and normalizers to start from.

        Returns:
            The final state, and metrics by name, [num_updates] each.
        """
        self._check_optimizer()
        state, metrics = self._run_updates(key, policy)
        raise_on_failure(state)
        return state, metrics

    def imitate(
        self,
        key: Array,
        teacher: AgentLike,
        steps: int | None = None,
        policy: Policy | None = None,
    ) -> Policy:
        """Clone `teacher` and fit the critic, to get a policy for `train` to start from.

        Args:
            key: A PRNG key.
            teacher: A policy, a function `(key, obs, mask)`, or a key of `env.named_players`.
            steps: The number of environment steps. The default is about `total_steps / 10`.
            policy: A policy whose parameters and normalizers to start from.
        """
        return imitate_agent(self, key, teacher, steps, policy)

    def policy(self, state: TrainState) -> Policy:
        """Return the policy of `state`, which must hold one run and no failure."""
        raise_on_failure(state)
        if shape := jnp.shape(state.update):
            raise ValueError(
                f"state holds a batch of runs with shape {shape}: select one with jax.tree.map, "
                "or use jax.vmap"
            )
        self._reject_zero_learning_rate(state.update, pending_updates=0)
        if self.average_params:
            state = state.replace(params=compute_eval_params(state.opt_state, state.params))
        policy = self.anneal_settings(state.update).make_scaled_policy(state)
        weight = compute_shaping_weight(self, state.update)
        if state.feasibility:
            weight /= state.feasibility.get_reward_weight((state.update - 1) / self.num_updates)
        return policy.replace(shaping_scale=weight * policy.shaping_scale)

    apply_warm_start = apply_warm_start

    @jax.jit
    def _run_updates(self, key: Array, policy: Policy | None) -> tuple[TrainState, Metrics]:
        state = self.init(key, policy)
        return jax.lax.scan(lambda x, _: run_update(self, x), state, length=self.num_updates)

    def _check_optimizer(self) -> None:
        if self.checks_optimizer:
            check_learning_rate(self)
            check_schedule(self)

    def _reject_zero_learning_rate(self, update: Array, pending_updates: int) -> None:
        """Raise ValueError for updates past `total_steps` if the learning rate has reached 0."""
        is_traced = any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves((update, self)))
        if is_traced or np.max(update) + pending_updates <= self.num_updates:
            return
        with jax.ensure_compile_time_eval():
            middle_rate, final_rate = (
                self.anneal_settings(index).get_learning_rate(index)
                for index in (self.num_updates // 2, self.num_updates)
            )
        if middle_rate > 0 and final_rate <= 1e-7 * middle_rate:
            raise ValueError(
                f"the learning rate has decayed to 0 after total_steps={self.total_steps}, so "
                "later updates have no effect: continue with a larger ppo.replace(total_steps=...)"
            )
