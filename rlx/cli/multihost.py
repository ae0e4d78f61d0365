"""Run `rlx train` or `rlx resume` over several hosts. Start it once on each:

rlx-multihost --coordinator node0:29500 --hosts 2 --host-id 0 train ENV --out DIR
rlx-multihost --coordinator node0:29500 --hosts 2 --host-id 1 train ENV --out DIR

Without these three flags, JAX detects a supported cluster, such as a Cloud TPU pod.
Host 0 writes the run directory. To resume, every host must be able to read it.
"""

import argparse
import os
import sys
from collections.abc import Sequence

from rlx import cli
from rlx.cli.cache import enable_compilation_cache


def main(args: Sequence[str] | None = None) -> int:
    """Initialize distributed JAX, run the command in `args`, and return its exit status."""
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--coordinator", help="HOST:PORT of host 0")
    parser.add_argument("--hosts", type=int, help="the number of hosts")
    parser.add_argument("--host-id", type=int, help="the index of this host, from 0")
    parser.add_argument("--bind", help="ADDRESS:PORT where host 0 listens, if not on all addresses")
    parser.add_argument("command", choices=("train", "resume"))
    parser.add_argument("args", nargs=argparse.REMAINDER, help="the arguments of the command")
    options = parser.parse_args(args)
    cluster = options.coordinator, options.hosts, options.host_id
    if 0 < cluster.count(None) < len(cluster):
        parser.error("pass all of --coordinator, --hosts and --host-id, or none of them")
    if options.coordinator is not None and not options.coordinator.partition(":")[2]:
        parser.error(f"--coordinator must be HOST:PORT, not {options.coordinator!r}")

    enable_compilation_cache()
    import jax

    # The service would discard a SIGTERM that arrives before training installs its handler.
    jax.config.update("jax_enable_preemption_service", False)
    try:
        jax.distributed.initialize(
            *cluster,
            # Under Slurm, detection would leave each host with only one of its GPUs.
            cluster_detection_method="deactivate" if options.coordinator else None,
            coordinator_bind_address=options.bind,
        )
    except ValueError as error:
        parser.error(f"{str(error).rstrip('.')}; check --coordinator, --hosts and --host-id")
    status = cli.main([options.command, *options.args])
    if status == cli.EXIT_INVALID_INPUT:
        # The other hosts may not have failed, and a normal exit would wait minutes for them.
        sys.stdout.flush()
        os._exit(status)
    return status


if __name__ == "__main__":
    sys.exit(main())
