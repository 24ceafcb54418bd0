#!/bin/sh
# A Slurm epilog. Undoes what clfreq's journal holds for the finished job's GPUs, unless another job leases them.
# It always succeeds, since Slurm drains a node whose epilog fails.
if [ -n "${SLURM_JOB_GPUS:-}" ]; then
    if ! said=$("${0%/*}/clfreq-keeper" reset --gpus "$SLURM_JOB_GPUS" 2>&1); then
        /usr/bin/logger -t clfreq -- "after job ${SLURM_JOB_ID:-}: $said"
    fi
fi
exit 0
