#!/bin/bash
# Slurm's Prolog: sets what a job asks for with --comment=autotune:KNOB=VALUE,... so that users need no sudo.
# It runs as root, so the program below must be writable by root alone. It never fails: that would drain the node.
case "${SLURM_JOB_COMMENT:-}" in autotune:*) ;; *) exit 0 ;; esac
export AUTOTUNE_HOME="${AUTOTUNE_HOME:-/run/autotune}" CUDA_VISIBLE_DEVICES="${CUDA_VISIBLE_DEVICES:-}"
cd / && @AUTOTUNE@ apply --setting="${SLURM_JOB_COMMENT#autotune:}" 2>&1 | logger -t autotune
exit 0
