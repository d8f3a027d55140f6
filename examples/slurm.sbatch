#!/usr/bin/env bash
# Trains on two nodes of eight GPUs: sbatch examples/slurm.sbatch config.yaml [key=value ...]
# If the job is requeued or submitted again, it resumes from its last checkpoint.
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --requeue
set -euo pipefail

first_node=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)

srun torchrun --nnodes "$SLURM_NNODES" --nproc-per-node gpu \
  --rdzv-backend c10d --rdzv-id "$SLURM_JOB_ID" --rdzv-endpoint "$first_node:29500" \
  -m tigon train "$@"
