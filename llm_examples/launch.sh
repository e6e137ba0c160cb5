#!/usr/bin/env bash
# What the examples' run_*.sh share: launch.sh NAME [config.json] [flags] runs NAME.py on top of config/NAME.json.
#
#   DEVICE  cpu or gpu (cpu)
#   RANKS   processes on this machine (2)
#   PYTHON  the interpreter (the project's .venv, or else python)
set -eu

here=$(cd "$(dirname "$0")" && pwd)
device=$(echo "${DEVICE:-cpu}" | tr '[:upper:]' '[:lower:]')
ranks=${RANKS:-2}
python=$here/../.venv/bin/python
[[ -x $python ]] || python=python
python=${PYTHON:-$python}

refuse() { echo "${0##*/}: $*" >&2; exit 2; }
[[ -f $here/config/${1:-}.json ]] || refuse "start an example through its run_*.sh."
[[ $device =~ ^(cpu|gpu)$ ]] || refuse "DEVICE must be cpu or gpu, and is '$device'."
[[ $ranks =~ ^[1-9][0-9]*$ ]] || refuse "RANKS must be a whole number from 1 on, and is '$ranks'."

script=("$here/$1.py" "$here/config/$1.json" "${@:2}" --device "$device")
if [[ $device == cpu ]]; then
    # The launcher takes CUDA_VISIBLE_DEVICES for a sign of GPUs, even if it is empty.
    unset CUDA_VISIBLE_DEVICES
    export PADDLE_DISTRI_BACKEND=gloo
    [[ $OSTYPE != linux* ]] || export GLOO_SOCKET_IFNAME=lo
    places=(--nproc_per_node "$ranks")
else
    # Without these, not even two unbroken runs agree bit for bit.
    export FLAGS_cudnn_deterministic=1 FLAGS_embedding_deterministic=1
    places=(--devices "$(echo "${CUDA_VISIBLE_DEVICES:-$(seq -s, 0 $((ranks - 1)))}" | cut -d, -f"1-$ranks")")
fi

((ranks > 1)) || exec "$python" "${script[@]}"
# The launcher writes the whole environment into its log folder, with any keys.
[[ -n ${PADDLE_LOG_DIR:-} ]] || { mkdir -p log && chmod go= log; }
# The launcher picks ports seconds before its workers open them. In its own range, any connection may take one first.
export PORT_RANGE=${PORT_RANGE:-20000:29999}
port=$("$python" -c 'import socket; print(socket.create_server(("127.0.0.1", 0)).getsockname()[1])')
exec "$python" -m paddle.distributed.launch --master "127.0.0.1:$port" --host 127.0.0.1 "${places[@]}" "${script[@]}"
