#!/usr/bin/env bash
# Submits a Slurm job, from an environment that has cavp-jax[cuda] installed.
# Set NODES (1), GPUS for each node (1) and TIME (24:00:00); sbatch reads SBATCH_PARTITION and
# the like itself. A job saves five minutes before its limit: submit it again to resume.
set -euo pipefail
# shellcheck source=launch/common.sh
source "$(dirname "$0")/common.sh"

nodes=${NODES:-1} gpus=${GPUS:-1} distributed=false
if ((nodes * gpus > 1)); then
    distributed=true # Under Slurm, JAX expects a process for each GPU.
fi
line=$(training "--config.runtime.distributed=$distributed")
run sbatch --job-name=cavp-jax "--nodes=$nodes" "--ntasks-per-node=$gpus" "--gres=gpu:$gpus" \
    --cpus-per-task=4 --mem-per-cpu=4G "--time=${TIME:-24:00:00}" \
    --signal=TERM@300 --requeue --open-mode=append \
    "--wrap=srun --cpus-per-task=4 --kill-on-bad-exit=1 $line"
