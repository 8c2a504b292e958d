#!/usr/bin/env bash
# Quantizes one part of a checkpoint in each task. The arguments are `quantctl quantize`'s:
#
#   sbatch --array=0-7 quantize.sbatch /shared/model /shared/model-nvfp4 --format nvfp4
#
# To run some parts again, say how many the job had: QUANTD_PARTS=8 sbatch --array=2,5 ...
#SBATCH --job-name=quantd-quantize
#SBATCH --gres=gpu:1
#SBATCH --cpus-per-task=8
#SBATCH --requeue
#SBATCH --open-mode=append
set -uo pipefail

part=${SLURM_ARRAY_TASK_ID:?submit this with sbatch --array=0-LAST}
quantctl quantize "$@" --shard "$part/${QUANTD_PARTS:-$SLURM_ARRAY_TASK_COUNT}"
status=$?

# Slurm requeues a task whose node failed or was preempted, but not one whose program failed.
# Exit code 2 is wrong input, which a retry cannot mend.
if ((status != 0 && status != 2 && ${SLURM_RESTART_COUNT:-0} < ${QUANTD_RETRIES:-3})); then
  echo "Part $part ended with exit code $status, and goes back in the queue" >&2
  scontrol requeue "${SLURM_ARRAY_JOB_ID}_$part"
fi
exit $status
