#!/usr/bin/env bash
# One node's share of a sweep, written to FOLDER/NODE.json. submit-sweep submits it.
# Arguments: FOLDER [BENCH_FLAG]...
#SBATCH --job-name=quantd-sweep
#SBATCH --nodes=1
#SBATCH --exclusive
#SBATCH --gres=gpu:1
#SBATCH --time=30
set -euo pipefail

# A node that has lost its GPUs must fail, not report its CPU.
unset QUANTD_SERVER
export QUANTD_HOST_NAME=$SLURMD_NODENAME
# At the time limit, it writes the rows that it has.
exec quantctl bench --devices "${QUANTD_DEVICES:-all}" --json "${@:2}" >"$1/$SLURMD_NODENAME.json"
