#!/usr/bin/env bash
# Installs this clone on every worker of an existing TPU, and starts training there.
# Set TPU_ZONE, and one of:
#   TPU_INSTANCES  the names of a slice's Compute Engine instances, with spaces between them
#   TPU_NAME       a TPU VM or pod of the older Cloud TPU API
# With several workers, DATA and WORKDIR must be gs:// paths.
# It waits until training has passed its checks, and fails with the log if it has not.
# Training outlives the connection, and writes ~/cavp-jax.log on each worker.
set -euo pipefail
# shellcheck source=launch/common.sh
source "$(dirname "$0")/common.sh"

zone=--zone=${TPU_ZONE:?Set TPU_ZONE.}
archive=${TMPDIR:-/tmp}/cavp-jax-$(id -u).tar.gz
read -r -a instances <<< "$(tr '\n' ' ' <<< "${TPU_INSTANCES:-}")"
distributed=true

if ((${#instances[@]})); then
    if ((${#instances[@]} == 1)); then distributed=false; fi
    copy_to_workers() {
        for instance in "${instances[@]}"; do run gcloud compute scp "$1" "$instance:$2" "$zone"; done
    }
    on_workers() {
        for instance in "${instances[@]}"; do
            run gcloud compute ssh "$instance" "$zone" "--command=$1"
        done
    }
else
    name=${TPU_NAME:?Set TPU_INSTANCES or TPU_NAME.}
    copy_to_workers() { run gcloud compute tpus tpu-vm scp "$1" "$name:$2" "$zone" --worker=all; }
    on_workers() { run gcloud compute tpus tpu-vm ssh "$name" "$zone" --worker=all "--command=$1"; }
fi

# On a pod, gcloud reaches the workers through ssh-agent. This is the key that it uses.
key=$HOME/.ssh/google_compute_engine
if [[ ! -f $key ]]; then
    run mkdir -p "$HOME/.ssh"
    run ssh-keygen -q -t rsa -f "$key"
fi
if [[ -z ${SSH_AUTH_SOCK:-} ]] && ! $dry_run; then
    eval "$(ssh-agent -s)" > /dev/null
    trap 'kill "$SSH_AGENT_PID"' EXIT
fi
run ssh-add "$key"

run tar -czf "$archive" -C "$root" cavp_jax configs pyproject.toml setup.py README.md
copy_to_workers "$archive" cavp-jax.tar.gz
# A new machine runs its own upgrades first, and holds apt's locks meanwhile.
# uv fetches a Python of its own, because the TPU images' may be older than 3.11.
# shellcheck disable=SC2016  # The workers expand it.
on_workers 'set -e
for attempt in $(seq 60); do sudo apt-get update -qq && break; sleep 10; done
sudo apt-get -o DPkg::Lock::Timeout=600 install -y -qq default-jre-headless python3-venv
python3 -m venv uv && uv/bin/pip install --quiet uv
rm -rf cavp-jax && mkdir cavp-jax && tar -xzf cavp-jax.tar.gz -C cavp-jax
uv/bin/uv venv --allow-existing --python 3.12 cavp-env
uv/bin/uv pip install --python cavp-env --reinstall-package cavp-jax "./cavp-jax[tpu]"'
on_workers "rm -f cavp-jax.status; touch cavp-jax.log; wc -l < cavp-jax.log > cavp-jax.lines
nohup sh -c '\"\$@\"; echo \$? > cavp-jax.status' sh \
cavp-env/bin/$(training "--config.runtime.distributed=$distributed") \
>> cavp-jax.log 2>&1 < /dev/null &"
# JAX gives the other workers five minutes to join, so a start is decided within six.
# shellcheck disable=SC2016
on_workers 'this_start() { tail -n "+$(($(cat cavp-jax.lines) + 1))" cavp-jax.log; }
for attempt in $(seq 180); do
    sleep 2
    if [ -s cavp-jax.status ]; then
        this_start | tail -n 30 >&2
        exit "$(($(cat cavp-jax.status) != 0))"
    fi
    if this_start | grep -q "^The checks have passed"; then exit 0; fi
done
this_start | tail -n 30 >&2
echo "Training has not passed its checks in six minutes. See ~/cavp-jax.log." >&2
exit 1'
