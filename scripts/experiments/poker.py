"""Compute the exact exploitability of a Kuhn or Leduc poker policy from the full game tree."""

import itertools
from pathlib import Path
from typing import Any, NamedTuple, cast

import jax
import numpy as np

import rlx
from rlx.types import Memory, State

History = tuple[int, ...]

# The card ranks of each game's deck, and the number of cards dealt.
DECKS = {"kuhn_poker": ((0, 1, 2), 2), "leduc_holdem": ((0, 0, 1, 1, 2, 2), 3)}


class DecisionNode(NamedTuple):
    """A betting history at which `player` acts, vectorized over all deals."""

    player: int
    probabilities: np.ndarray  # [deals, actions]
    visible_cards: list[tuple[int, ...]]  # to `player`, in each deal


class TerminalNode(NamedTuple):
    """A betting history that ends the hand, vectorized over all deals."""

    payoffs: np.ndarray  # of player 0, [deals]


GameTree = dict[History, DecisionNode | TerminalNode]


def build_game_tree(env: rlx.Env, policy: rlx.Policy | None) -> GameTree:
    """Return the tree of the pgx game `env`, with the probabilities of `policy` (None: uniform)."""
    native_env = cast(Any, env).factory.build_env()
    deck, dealt_count = DECKS[native_env.id]
    deals = np.array(list(itertools.permutations(deck, dealt_count)), np.int32)
    key = jax.random.key(0)
    step = jax.jit(jax.vmap(lambda state, action: env.step(key, state, action), (0, None)))
    tree: GameTree = {}

    def deal_cards(cards: jax.Array) -> tuple[State, rlx.TimeStep]:
        state, ts = env.reset(key)
        player_ids = state.first_player ^ np.arange(2)  # pgx indexes cards by its own player IDs
        game = state.game.replace(_cards=cards.at[:2].set(cards[player_ids]))
        state = state._replace(game=game.replace(observation=native_env.observe(game)))
        return state, ts.replace(obs=state.obs)

    def expand_node(
        history: History, state: State, ts: rlx.TimeStep, memories: list[Memory]
    ) -> None:
        player, mask = int(ts.player[0]), np.asarray(ts.mask)
        logits, memories = np.zeros(mask.shape), list(memories)
        if policy is not None:
            outputs, memories[player] = policy.forward(ts.obs, memories[player])
            logits = np.asarray(outputs.logits, float)
        weights = mask * np.exp(logits - logits.max(-1, keepdims=True))
        # Card 2 is the public card, which Leduc poker reveals in its second round.
        visible_indices = [player, *[2] * int(np.max(getattr(state.game, "_round", 0)))]
        visible_cards = list(map(tuple, deals[:, visible_indices].tolist()))
        probabilities = weights / weights.sum(-1, keepdims=True)
        tree[history] = DecisionNode(player, probabilities, visible_cards)
        for action in np.flatnonzero(mask[0]).tolist():
            next_state, next_ts = step(state, action)
            if next_ts.terminated[0]:
                tree[*history, action] = TerminalNode(np.asarray(next_ts.reward) * (-1.0) ** player)
            else:
                expand_node((*history, action), next_state, next_ts, memories)

    memory = policy and policy.initial_memory((len(deals),))
    states, ts = jax.jit(jax.vmap(deal_cards))(deals)
    expand_node((), states, ts, [memory] * 2)
    return tree


def compute_exploitability(tree: GameTree) -> float:
    """Return the payoff per hand of a perfect-recall best response, averaged over both players."""

    def compute_values(history: History, responder: int, reach: np.ndarray | float) -> np.ndarray:
        """Return the counterfactual value of `history` for `responder` in each deal."""
        node = tree[history]
        if isinstance(node, TerminalNode):
            return reach * node.payoffs * (-1) ** responder
        weights = (
            np.ones_like(node.probabilities) if node.player == responder else node.probabilities
        )
        action_values = np.array(
            [
                compute_values((*history, action), responder, reach * weights[:, action])
                for action in range(weights.shape[1])
                if (*history, action) in tree
            ]
        )
        if node.player != responder:
            return action_values.sum(0)
        # The responder must choose the same action in all deals of an information set.
        same_set = np.array([[a == b for a in node.visible_cards] for b in node.visible_cards])
        return action_values[(action_values @ same_set).argmax(0), np.arange(len(same_set))]

    return float(np.mean([compute_values((), responder, 1.0) for responder in (0, 1)]))


def compute_open_spiel_exploitability(tree: GameTree) -> float:
    """Return the exploitability of the policy in `tree`, using OpenSpiel's rules and solver."""
    import pyspiel
    from open_spiel.python.algorithms.exploitability import exploitability
    from open_spiel.python.policy import TabularPolicy

    nodes = {history: node for history, node in tree.items() if isinstance(node, DecisionNode)}
    is_leduc = nodes[()].probabilities.shape[1] == 3
    game = pyspiel.load_game("leduc_poker" if is_leduc else "kuhn_poker")
    pgx_actions = (2, 0, 1) if is_leduc else (1, 0)  # indexed by OpenSpiel's action
    suit_count = 2 if is_leduc else 1
    table = TabularPolicy(game)
    for state, row in zip(table.states, table.action_probability_array, strict=True):
        events = state.full_history()
        cards = [event.action // suit_count for event in events if event.player < 0]
        node = nodes[tuple(pgx_actions[event.action] for event in events if event.player >= 0)]
        deal_index = node.visible_cards.index((cards[state.current_player()], *cards[2:]))
        row[:] = node.probabilities[deal_index, pgx_actions]
    return float(exploitability(game, table))


def main(runs: list[Path], /, check: bool = False) -> None:
    """Print the exploitability of uniform play and of each trial of each run, in chips per hand.

    Args:
        runs: Run directories of pgx:kuhn_poker or pgx:leduc_holdem.
        check: Also print OpenSpiel's result. This needs the package open_spiel.
    """
    for run in map(rlx.runs.load, runs):
        policies = {"uniform": None} | {str(lane): run.policy(lane.number) for lane in run.lanes}
        for name, policy in policies.items():
            tree = build_game_tree(run.env, policy)
            suffix = f" (OpenSpiel: {compute_open_spiel_exploitability(tree):.6f})" if check else ""
            print(f"{run.config.env}, {name}: {compute_exploitability(tree):.6f}{suffix}")
