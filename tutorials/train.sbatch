#!/bin/bash
# Train for longer than the time limit: save on SLURM's signal, go back into the queue, and resume.
#
#     sbatch tutorials/train.sbatch tutorials/swinunetr.py --epochs 500 --out runs/long
#
# The script must call safeddp.should_stop(), and resume by itself, as the tutorials do. Submit it with your Python
# environment active. Options given to sbatch overrule those below.
#
#SBATCH --job-name=train
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=4
#SBATCH --cpus-per-task=16
#SBATCH --time=04:00:00
#SBATCH --signal=B:USR1@180
#SBATCH --requeue
#SBATCH --open-mode=append

# With one task per node, safeddp.launch starts a rank for each GPU. No address or port is needed.
trap 'signalled=1; scancel --signal=USR1 "$SLURM_JOB_ID"' USR1
srun --cpus-per-task="$SLURM_CPUS_PER_TASK" python "$@" &
step=$!

wait "$step"
status=$?
if [ -n "$signalled" ]; then
    wait "$step" # the signal only interrupted the first wait, and the ranks are saving now
    status=$?
    if [ "$status" = 0 ]; then # a step that failed would only fail again
        scontrol requeue "$SLURM_JOB_ID"
    fi
fi
exit "$status"
