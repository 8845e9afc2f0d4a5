#!/bin/bash
# Slurm's Epilog: Slurm kills a job's guard with the job, so this puts back what that job left changed.
# It runs as root, so the program below must be writable by root alone. If a restore fails, Slurm drains the node.
export AUTOTUNE_HOME="${AUTOTUNE_HOME:-/run/autotune}"
[ -n "$(find /run/autotune {/var,}/tmp/autotune-0 "$AUTOTUNE_HOME/journal" -name '*.json' -print -quit 2>/dev/null)" ] || exit 0
unset CUDA_VISIBLE_DEVICES
cd / && exec @AUTOTUNE@ restore --job="$SLURM_JOB_ID"
