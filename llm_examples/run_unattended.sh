#!/usr/bin/env bash
# Run a training script under paddle.distributed.launch, and bring it back after a crash.
#
#   llm_examples/run_unattended.sh --devices 0,1 llm_examples/train_llama.py --output_dir out --save_minutes 30
#
# The arguments are the launcher's. Exits with 0 when the run is finished, and with 75 when it should be queued again.
#
#   MAX_RESTARTS        restarts after a crash (3)
#   TIME_LIMIT_MINUTES  for all starts together (none)
#   PYTHON              the interpreter (python)
set -u

readonly REQUEUE=75
restarts=${MAX_RESTARTS:-3}
limit=${TIME_LIMIT_MINUTES:-0}

say() { echo "${0##*/}: $*" >&2; }
refuse() { say "$*"; exit 2; }

(($#)) || refuse "pass the launcher's options, a training script, and the script's flags."
[[ "$restarts,$limit" =~ ^(0|[1-9][0-9]*),(0|[1-9][0-9]*)$ ]] ||
    refuse "MAX_RESTARTS and TIME_LIMIT_MINUTES must be whole numbers, and are '$restarts' and '$limit'."
command -v pgrep >/dev/null || refuse "pgrep is needed to find the workers. Install procps."
words=" ${*,,} "
words=${words//=/ }
[[ ${words//" --resume_from_checkpoint auto "/ } != *" --resume_from_checkpoint "* ]] ||
    refuse "each start resumes with auto. To begin from another checkpoint, copy or link it into output_dir."
[[ $words != *" --time_limit_minutes "* ]] ||
    refuse "each restart would get --time_limit_minutes anew. Set TIME_LIMIT_MINUTES instead."

signalled=0
trap 'signalled=1' TERM USR1 INT

for ((attempt = 0; ; attempt++)); do
    flags=(--resume_from_checkpoint auto --save_on_signal true)
    if ((limit)); then
        left=$(((limit * 60 - SECONDS) * 100 / 60))
        ((left > 0)) || exit $REQUEUE
        flags+=(--time_limit_minutes "${left}e-2")
    fi

    # The launcher would die of SIGUSR1 and leave its workers behind. With --elastic_level 1, it gives the other
    # workers 30 seconds and not 3 once one has exited.
    (
        trap '' USR1
        exec "${PYTHON:-python}" -m paddle.distributed.launch --elastic_level 1 "$@" "${flags[@]}"
    ) &
    launcher=$!

    # A launcher that is signalled kills its workers after 30 seconds, so the signal goes past it. It is repeated,
    # because a worker ignores it until train() begins. A launcher that still waits for other nodes has no workers.
    while kill -0 $launcher 2>/dev/null; do
        if ((signalled)); then
            workers=$(pgrep -P $launcher) || kill -TERM $launcher 2>/dev/null
            for worker in $workers; do kill -USR1 "$worker" 2>/dev/null; done
        fi
        sleep 0.5
    done
    wait $launcher
    status=$?

    ((status)) || exit 0
    ((signalled || status == REQUEUE)) && exit $REQUEUE
    if ((attempt == restarts)); then
        say "the job failed with status $status. Giving up after $restarts restart(s)."
        exit $status
    fi
    say "the job failed with status $status. Restart $((attempt + 1)) of $restarts."
done
