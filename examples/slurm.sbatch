#!/bin/bash
#SBATCH --nodes=16
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#
# Profile an unchanged script on 128 GPUs:  sbatch examples/slurm.sbatch train.py --its --arguments
# Then, from the login node:                profiler trigger profiling/JOB_ID --steps 3 --wait
set -euo pipefail

# All nodes must see this folder.
folder="$SLURM_SUBMIT_DIR/profiling/$SLURM_JOB_ID"
head_node=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)

srun torchrun --nnodes "$SLURM_NNODES" --nproc-per-node "${SLURM_GPUS_PER_NODE:-8}" \
  --rdzv-backend c10d --rdzv-id "$SLURM_JOB_ID" --rdzv-endpoint "$head_node:${PORT:-29500}" \
  -m profiler run --set profile_type=dynamic --set monitor.enable=true --set keep_last=5 \
  --set static_param.save_path="$folder" "$@"
