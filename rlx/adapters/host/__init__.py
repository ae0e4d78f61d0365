"""The host environment adapter, which steps Python environments from compiled code.

`env.HostEnv` is the JAX side. It calls the callbacks in `stepping`, or those in `workers`. `pool`
opens and closes the environment instances on the single thread of `thread`, and `codec` converts
their observations, masks and actions to and from arrays. Every instance follows Gymnasium's API,
which `game.Game` extends to several players.
"""
