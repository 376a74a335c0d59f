#!/bin/bash
# Trains a deck across as many jobs as it takes: sbatch train.slurm DECK OUTPUT_DIR [key=value ...]
# Options given to sbatch replace those below:
#   sbatch inputs/train.slurm inputs/qwen3_5_35b_h100.yaml runs/qwen
#   sbatch -N 18 --ntasks-per-node=4 --gpus-per-node=4 inputs/train.slurm inputs/qwen3_5_35b_gb300.yaml runs/qwen
# `sheaf` must be on the PATH. Where srun does not start MPI by default, export SLURM_MPI_TYPE, such as pmix.

#SBATCH --job-name=sheaf
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=8
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=8
# All of each node's memory: a rank pins a copy of its shard for checkpoints.
#SBATCH --mem=0
#SBATCH --time=4:00:00
# Ten minutes before the limit, the ranks get the signal and this script does not. That must be enough for
# three steps and two checkpoints, of 12 bytes a parameter each.
#SBATCH --signal=USR1@600
#SBATCH --requeue
#SBATCH --open-mode=append

set -euo pipefail
if (($# < 2)) || [[ $2 =~ ^[a-z_.]+= ]]; then
  echo "usage: sbatch train.slurm DECK OUTPUT_DIR [key=value ...]" >&2
  exit 2
fi
deck=$1
run=$2
shift 2

# An error quotes only NCCL's last warning, and the first often says more.
export NCCL_DEBUG=${NCCL_DEBUG:-WARN}

progress() { cat "$run/metrics.jsonl" "$run/eval.jsonl" 2>/dev/null | cksum || true; }
before=$(progress)

# The folder goes in YAML's quotes, and some versions of srun do not inherit the CPUs.
status=0
srun --kill-on-bad-exit=1 --cpus-per-task="${SLURM_CPUS_PER_TASK:-1}" \
  sheaf train "$deck" "$@" "output.dir='${run//\'/\'\'}'" || status=$?
checkpoints=("$run"/checkpoints/step-*[0-9])

if ((status != 0)); then
  # A fault of the network, a time-out or a lost rank leaves the run `running`. Another job may get past that,
  # unless three have failed since the last checkpoint. Status 2 is a wrong input.
  if ((status == 2)) || ! grep -qsx running "$run/status"; then exit "$status"; fi
  last=${checkpoints[-1]##*/}
  echo "$last" >>"$run/faults"
  if (($(grep -cxF -- "$last" "$run/faults") >= 3)); then
    echo "not requeued: three jobs have failed since the last checkpoint" >&2
    exit "$status"
  fi
  exec scontrol requeue "$SLURM_JOB_ID"
fi

[[ $(<"$run/status") == interrupted ]] || exit 0
if [[ ! -e ${checkpoints[0]} ]]; then
  echo "not requeued: the run saves nothing, and would start anew; set output.checkpoint_every" >&2
  exit 1
fi
if [[ $(progress) == "$before" ]]; then
  echo "not requeued: this job ended no step and no evaluation; raise its time, or evaluate on less data" >&2
  exit 1
fi
scontrol requeue "$SLURM_JOB_ID"
