#!/bin/bash
# Train one run on several nodes, and resume it after preemption or the job's time limit:
#
#     sbatch scripts/slurm.sh runs/mining Mining-24x24 --num-envs 4096 --total-steps 1e10
#
# The first argument is the run directory, on a file system that all nodes share. The other arguments
# are passed to `rlx train`. Submit the job with rlx's virtual environment active.
#
#SBATCH --job-name=rlx
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=4
#SBATCH --cpus-per-task=16
#SBATCH --time=04:00:00
#SBATCH --signal=TERM@120
#SBATCH --requeue
#SBATCH --open-mode=append
set -u

run_directory=$1
shift
if [[ -f $run_directory/config.toml ]]; then
    command=(resume "$run_directory")
else
    command=(train "$@" --out "$run_directory")
fi

COORDINATOR=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1):$((20000 + SLURM_JOB_ID % 10000))
export COORDINATOR
# Some versions of srun do not inherit the job's --cpus-per-task. The quotes are single because each
# task must read its own SLURM_PROCID.
srun --cpus-per-task="${SLURM_CPUS_PER_TASK:-1}" bash -c 'exec python -m rlx.cli.multihost \
    --coordinator "$COORDINATOR" --hosts "$SLURM_NTASKS" --host-id "$SLURM_PROCID" "$@"' \
    rlx "${command[@]}"
status=$?

# Slurm requeues a preempted job automatically. Before the time limit it sends the tasks SIGTERM, on
# which rlx saves and exits with 143, and the job must then request the requeue.
if ((status == 143)); then
    scontrol requeue "$SLURM_JOB_ID"
fi
exit $status
