#!/usr/bin/env bash
# Train on Slurm, and requeue the job after a stop or a crash. Submit it from the folder that holds llm_examples:
#
#   sbatch --nodes 2 --gpus-per-node 8 llm_examples/slurm.sbatch train.py --output_dir /shared/run --save_minutes 30
#
# The arguments are those of run_unattended.sh.
#
#   MAX_RESTARTS  requeues after crashes in a row (3)
#   MASTER_PORT   a free port on the first node (8090)
#
#SBATCH --ntasks-per-node=1 --time=04:00:00
#SBATCH --requeue --open-mode=append
#SBATCH --signal=USR1@300
set -u

say() { echo "slurm.sbatch: $*" >&2; }

# The launcher starts its master only on the node whose own IP address is the one in --master. A name never matches.
address_of() {
    local address
    read -r address _ < <(getent ahostsv4 "$1")
    # Debian's /etc/hosts gives this address to a machine's own name.
    [[ $address && ($address != 127.0.1.1 || $SLURM_JOB_NUM_NODES == 1) ]] && echo "$address" && return
    say "$1 resolves to no IPv4 address that other nodes can reach. Give it one in DNS or /etc/hosts."
    return 2
}

start_node() {
    local own
    own=$(address_of "$SLURMD_NODENAME") || exit
    MAX_RESTARTS=0 exec llm_examples/run_unattended.sh --host "$own" --log_dir "slurm-$SLURM_JOB_ID/$SLURMD_NODENAME" "$@"
}

restarts=${MAX_RESTARTS:-3}
[[ $restarts =~ ^(0|[1-9][0-9]*)$ ]] || { say "MAX_RESTARTS must be a whole number, and is '$restarts'."; exit 2; }
master=$(address_of "$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)") || exit
mkdir -p "slurm-$SLURM_JOB_ID" || exit

# Once one node has exited, the others get --wait seconds. That must cover what rank 0 does after train().
srun --wait=600 bash -c "$(declare -f say address_of start_node)"'; start_node "$@"' start_node \
    --nnodes "$SLURM_JOB_NUM_NODES" --master "$master:${MASTER_PORT:-8090}" "$@"
status=$?

# SLURM_RESTART_COUNT counts stops too, so a long run would use up its restarts without a crash.
crashes=slurm-$SLURM_JOB_ID/crashes
if ((status == 0 || status == 75)); then
    rm -f "$crashes"
elif ((status == 65)); then
    say "the run has diverged, and is not requeued."
    exit $status
elif ! echo "$status" >>"$crashes" || (($(wc -l <"$crashes") > restarts)); then
    say "the job failed with status $status, and is not requeued. $crashes lists its crashes in a row."
    exit $status
fi
((status == 0)) || scontrol requeue "$SLURM_JOB_ID"
exit $status
