"""Cloning an agent before PPO starts, as an extension of the ordinary update.

The teacher acts in the first rollouts. In the others the student acts, and the teacher labels its
states (DAgger; Ross et al., arXiv 1011.0686). The critic trains throughout, because the advantages
of an untrained critic would make PPO undo the cloning.
"""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.tree_util import Partial
from jax.typing import ArrayLike

from rlx import episodes
from rlx.env import Env, Potential, TimeStep, static
from rlx.errors import TrainingError, require_integer
from rlx.host_protocol import get_host_resources
from rlx.player_axis import PlayerMemories
from rlx.policy.agents import Agent, AgentLike, make_agent, step_agent
from rlx.policy.policy import Outputs, Policy
from rlx.ppo.batch import Batch
from rlx.ppo.components import LEARNED_FIELDS, Components
from rlx.ppo.extension import Extension
from rlx.ppo.failures import raise_on_failure
from rlx.ppo.initialization import apply_warm_start, init_train_state
from rlx.ppo.rollout import Rollout
from rlx.ppo.state import TrainState
from rlx.ppo.update import run_update
from rlx.spaces import Space
from rlx.trees import Tree, select_rows
from rlx.types import Action, Memory, Metrics, PyTree

_TEACHER_FRACTION = 0.25  # of the rollouts
_LEARNING_RATE = 3e-3


class _DaggerState(NamedTuple):
    inner: episodes.EnvState
    teacher_memory: Memory


class _DaggerEnv(Env):
    """Wraps `env` to report the teacher's action, and to take it if `uses_teacher` is set."""

    env: Env
    teacher: Agent
    uses_teacher: Array
    student_space: Space = static()

    action_space = property(lambda self: self.env.action_space)
    num_players = property(lambda self: self.env.num_players)
    hidden_information = property(lambda self: self.env.hidden_information)
    on_host = property(lambda self: self.env.on_host)
    obs_categories = property(lambda self: self.env.obs_categories)
    reserve = property(lambda self: self.env.reserve)

    def reset(self, key: Array) -> tuple[_DaggerState, TimeStep]:
        return self._wrap_start(episodes.start_episode(self.env, key))

    def restart(self, key: Array, state: _DaggerState) -> tuple[_DaggerState, TimeStep]:
        return self._wrap_start(episodes.restart_episode(self.env, key, state.inner))

    def step(
        self, key: Array, state: _DaggerState, action: Action
    ) -> tuple[_DaggerState, TimeStep]:
        current, (teacher_key, key) = state.inner, jax.random.split(key)
        teacher_action, memory = step_agent(
            self.env, self.teacher, teacher_key, current, state.teacher_memory
        )
        label = self.student_space.judge(current.mask, teacher_action)
        action = select_rows(self.uses_teacher & ~label.illegal, teacher_action, action)
        following, ts = episodes.step_episode(self.env, key, current, action)
        return _DaggerState(following, memory), ts.replace(info={"label": label})

    def close(self, result: Tree, state: _DaggerState, when: ArrayLike) -> Tree:
        return get_host_resources(self.env).close(result, state.inner.state, when)

    def _wrap_start(self, start: episodes.EnvState) -> tuple[_DaggerState, TimeStep]:
        memory = PlayerMemories(self.num_players).create_initial_memories(self.teacher)
        ts = TimeStep(start.obs, start.mask, player=start.player, critic_obs=start.critic_obs)
        return _DaggerState(start, memory), ts


class _BehaviorCloning(Extension):
    """Replaces the policy gradient with the negative log-likelihood of the teacher's actions."""

    info_keys = property(lambda self: ("label",))

    def process_batch(
        self, state: PyTree, policy: Policy, rollout: Rollout, batch: Batch
    ) -> tuple[PyTree, Batch, Metrics]:
        label = rollout.info["label"]
        batch = batch._replace(decision=label, advantage=jnp.zeros_like(batch.advantage))
        return state, batch, {"illegal_labels": label.illegal.sum()}

    def compute_loss(self, policy: Policy, outputs: Outputs, batch: Batch) -> Metrics:
        logits = policy.get_head_logits(outputs)
        log_prob, _ = policy.space.score_decision(logits, batch.decision, joint=False)
        return {"cloning_loss": -batch.sum_over_units(log_prob)}


def imitate_agent(
    ppo: Components, key: Array, teacher: AgentLike, steps: int | None, start: Policy | None
) -> Policy:
    """Return a policy for `ppo` that is trained for `steps` steps to act like `teacher`."""
    default_steps = max(min(ppo.total_steps // 10, 1_000_000), 40 * ppo.batch_size)
    steps = require_integer("imitation_steps", default_steps if steps is None else steps, 1)
    policy, state, illegal_count = _run_dagger(ppo, key, make_agent(ppo.env, teacher), start, steps)
    if not isinstance(illegal_count, jax.core.Tracer) and illegal_count:
        raise TrainingError(
            f"illegal demonstration: the teacher's action violates the mask in "
            f"{illegal_count:.0f} steps"
        )
    raise_on_failure(state)
    return policy


def _call_inner_potential(potential: Potential, state: _DaggerState) -> PyTree:
    return potential(state.inner.state)


@partial(jax.jit, static_argnames="steps")
def _run_dagger(
    ppo: Components, key: Array, teacher: Agent, start: Policy | None, steps: int
) -> tuple[Policy, TrainState, Array]:
    template = ppo.make_policy(jax.eval_shape(init_train_state, ppo, key))
    env = _DaggerEnv(ppo.env, teacher, jnp.array(True), template.space)
    student = ppo.replace(
        env=env,
        potential=template.potential and Partial(_call_inner_potential, template.potential),
        extensions=(_BehaviorCloning(),),
        cost_limits={},
        total_steps=steps,
        num_epochs=max(ppo.num_epochs, 2),
        masking="masked",
        opponents=(),
        opponent_weights=(),
        entropy_weight=0.0,
        value_clip=None,
        target_kl=None,
        kl_limit=None,
        entropy_floor=None,
        normalize_advantages=False,
        shaping_span=None,  # the critic must fit the shaped rewards with which PPO starts
        optimizer="adam",
        learning_rate=_LEARNING_RATE,
        schedule="linear",
    )

    def update_student(state: TrainState, _: None) -> tuple[TrainState, Array]:
        uses_teacher = state.update < _TEACHER_FRACTION * student.num_updates
        current = student.replace(env=env.replace(uses_teacher=uses_teacher))
        state, metrics = run_update(current, state)
        return state, metrics["illegal_labels"]

    state = init_train_state(student, jax.random.fold_in(key, 1))
    state = state if start is None else apply_warm_start(student, state, start)
    state, illegal_counts = jax.lax.scan(update_student, state, length=student.num_updates)
    # Nothing can be raised under `jax.jit`, so an invalid policy gets NaN and fails on first use.
    is_valid = (illegal_counts.sum() == 0) & (state.failure == 0)
    policy = template.replace(**{name: getattr(state, name) for name in LEARNED_FIELDS}).replace(
        params=jax.tree.map(lambda x: jnp.where(is_valid, x, jnp.nan), state.params),
        reward_scale=state.return_rms.get_scale(jnp.float32(1)),
    )
    return policy, state, illegal_counts.sum()
