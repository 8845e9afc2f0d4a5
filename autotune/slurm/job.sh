#!/bin/bash
#SBATCH --job-name=autotune
#SBATCH --nodes=4
#SBATCH --ntasks-per-node=1
#SBATCH --exclusive
#SBATCH --time=00:20:00
# Submit with: sbatch [--gpus-per-node=N] THIS_FILE train.py -- ARGS
# Each node runs its own copy of the job. For one training over all the nodes, use --distributed instead.
export AUTOTUNE_STORAGE="${AUTOTUNE_STORAGE:-$HOME/autotune.journal}"
srun @AUTOTUNE@ run --replicas --max-time 15min "$@"
