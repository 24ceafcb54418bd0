#!/bin/sh
# A Slurm epilog. Undoes whatever clfreq's journal holds for a GPU that no job leases.
# It always succeeds, since Slurm drains a node whose epilog fails.
if ! said=$("${0%/*}/clfreq-keeper" reset 2>&1); then
    /usr/bin/logger -t clfreq -- "after job ${SLURM_JOB_ID:-}: $said"
fi
exit 0
