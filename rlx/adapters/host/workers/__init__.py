"""Stepping Python environments in worker processes.

The trainer starts a `forkserver`, which forks a `supervisor` for each batch, which forks the
processes that run `worker`. `batches` is the client in the trainer. `serialization`, `modules` and
`generators` reconstruct the environment in a worker.
"""
