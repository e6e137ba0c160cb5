#!/usr/bin/env bash
# Run a training script under paddle.distributed.launch, and bring it back after a crash.
#
#   llm_examples/run_unattended.sh --devices 0,1 llm_examples/train_llama.py --output_dir out --save_minutes 30
#
# The arguments are the launcher's. Exits with 0 when the run is finished, with 75 when it should be queued again,
# and with 65 when it has diverged.
#
#   MAX_RESTARTS        restarts after a crash (3)
#   TIME_LIMIT_MINUTES  for all starts together (none)
#   PYTHON              the interpreter (python)
set -u

readonly REQUEUE=75 DIVERGED=65
restarts=${MAX_RESTARTS:-3}
limit=${TIME_LIMIT_MINUTES:-0}

say() { echo "${0##*/}: $*" >&2; }
refuse() { say "$*"; exit 2; }

(($#)) || refuse "pass the launcher's options, a training script, and the script's flags."
[[ "$restarts,$limit" =~ ^(0|[1-9][0-9]*),(0|[1-9][0-9]*)$ ]] ||
    refuse "MAX_RESTARTS and TIME_LIMIT_MINUTES must be whole numbers, and are '$restarts' and '$limit'."
command -v pkill >/dev/null || refuse "ps and pkill are needed to find the workers. Install procps."
words=" ${*,,} "
words=${words//=/ }
[[ ${words//" --resume_from_checkpoint auto "/ } != *" --resume_from_checkpoint "* ]] ||
    refuse "each start resumes with auto. To begin from another checkpoint, copy or link it into output_dir."
[[ $words != *" --time_limit_minutes "* ]] ||
    refuse "each restart would get --time_limit_minutes anew. Set TIME_LIMIT_MINUTES instead."

# The launcher writes the whole environment into its log folder, with any keys. Each of its options takes one value.
logs=log
for ((at = 1; at < $#; at++)); do
    option=${!at}
    [[ $option == -* ]] || break
    [[ $option == *=* ]] || { ((at++)); option+="=${!at}"; }
    [[ $option != --log_d*=* ]] || logs=${option#*=}
done
logs=${PADDLE_LOG_DIR-$logs}
[[ $logs == /* ]] || logs=$PWD/$logs
mkdir -p "$logs" || refuse "pass a --log_dir that can be created."
# A folder that serves another purpose too keeps its mode.
others=$(find "$logs/" -mindepth 1 -maxdepth 1 ! -name '*.log' ! -name '*log.[0-9]*' ! -name 'backup_env.*' -print -quit)
if [[ $others || -k $logs || ! -O $logs ]]; then
    logs=$logs/launcher
    export PADDLE_LOG_DIR=$logs
fi
mkdir -p "$logs" && chmod go= "$logs" || refuse "$logs cannot be made private. Pass another --log_dir."

# The launcher starts each worker in a session of its own. If the worker is a shell script, the rank is a later process
# of that session, and shows itself by catching SIGUSR1. Other processes there might die of the signal.
listeners() {
    local pid state caught bit=$(($(kill -l USR1) - 1))
    [[ $sessions ]] && ps -o pid=,state=,caught= -s "$sessions" | while read -r pid state caught; do
        [[ $state == Z ]] || ((!(16#$caught >> bit & 1))) || echo "$pid"
    done
}

signalled=0
interrupts=0
trap 'signalled=1' TERM USR1 HUP
trap 'signalled=1; ((interrupts++)) || say "saving. Press Ctrl-C again to stop at once."' INT

for ((attempt = 0; ; attempt++)); do
    flags=(--resume_from_checkpoint auto --save_on_signal true)
    if ((limit)); then
        left=$(((limit * 60 - SECONDS) * 100 / 60))
        ((left > 0)) || exit $REQUEUE
        flags+=(--time_limit_minutes "${left}e-2")
    fi

    # The launcher would die of SIGUSR1 and leave its workers behind. With --elastic_level 1, it gives the other
    # workers 30 seconds and not 3 once one has exited. Job control puts it out of the reach of a terminal's Ctrl-C.
    set -m
    (
        trap '' USR1
        exec "${PYTHON:-python}" -m paddle.distributed.launch --elastic_level 1 "$@" "${flags[@]}"
    ) </dev/null &
    launcher=$!
    set +m

    # A launcher that is signalled kills its workers after 30 seconds, so the signal goes past it. It is repeated,
    # because a rank ignores it until train() begins. A launcher that still waits for other nodes has no workers.
    sessions=
    while kill -0 $launcher 2>/dev/null; do
        # A signal to the process group kills ps too, so only a look that began after the signal counts.
        asked=$signalled
        while read -r pid session; do
            [[ $pid != "$session" || ,$sessions, == *,$pid,* ]] || sessions+=${sessions:+,}$pid
        done < <(ps -o pid=,sid= --ppid $launcher)
        ((!asked)) || [[ $sessions ]] || kill -TERM $launcher 2>/dev/null
        ((interrupts < 2)) || kill -KILL $launcher 2>/dev/null
        ((!signalled)) || kill -USR1 $(listeners) 2>/dev/null
        sleep 0.5
    done
    wait $launcher
    status=$?

    if ((status)); then
        # A SIGTERM to every process ends a worker's shell, and with it the launcher, while the rank is still saving.
        while ((signalled && status != REQUEUE && interrupts < 2)) && [[ $(listeners) ]]; do sleep 0.5; done
        # A rank that has outlived its shell would hold on to its device, and to the lock on output_dir.
        [[ ! $sessions ]] || pkill -KILL -s "$sessions"
    fi

    ((status)) || exit 0
    ((interrupts < 2)) || exit 130
    ((status != DIVERGED)) || { say "the run has diverged, and is not restarted."; exit $DIVERGED; }
    ((signalled || status == REQUEUE)) && exit $REQUEUE
    if ((attempt == restarts)); then
        say "the job failed with status $status. Giving up after $restarts restart(s)."
        exit $status
    fi
    say "the job failed with status $status. Restart $((attempt + 1)) of $restarts."
done
