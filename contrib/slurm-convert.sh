#!/bin/sh
# Converts one model in N parts, each a task of a Slurm array:
#
#   sbatch --array=1-8 slurm-convert.sh 8 model/ out/model.gguf --dtype q4_k_m --max-shard-size 20GB
#
# N comes first, and the rest goes to `tensorferry convert`. Every node must see the output's folder.
# To run a failed part again, give the same command with only its number, as in `--array=3`.
# sbatch's own flags override the lines below. TENSORFERRY names the binary, if it is not on PATH.
#SBATCH --job-name=tensorferry
#SBATCH --cpus-per-task=8
#SBATCH --mem=2G
#SBATCH --output=tensorferry-%A-%a.log
set -eu

if [ $# -lt 3 ] || [ -z "${SLURM_ARRAY_TASK_ID:-}" ]; then
  echo "usage: sbatch --array=1-N slurm-convert.sh N INPUT OUTPUT [OPTION]..." >&2
  exit 2
fi
parts=$1
shift
# With exec, the signal from scancel or a time limit reaches tensorferry, which then cleans up.
exec "${TENSORFERRY:-tensorferry}" convert "$@" \
  --part "$SLURM_ARRAY_TASK_ID/$parts" --threads "$SLURM_CPUS_PER_TASK"
