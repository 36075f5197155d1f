# shellcheck shell=bash
# What the launch scripts share. Each takes:
#
#   [--dry-run] CONFIG DATA WORKDIR [--download] [--config.a.b=value ...]
#
# CONFIG is a bundled name, TABLE:ROW, or TABLE:all for a whole table. Running the same command
# again resumes. --dry-run prints the commands and runs none.

# shellcheck disable=SC2034  # The scripts that source this file read these variables.
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
dry_run=false
words=()
for word in "$@"; do
    if [[ $word == --dry-run ]]; then dry_run=true; else words+=("$word"); fi
done
set -- ${words[@]+"${words[@]}"}
if (($# < 3)) || [[ $1 == -* || $2 == -* || $3 == -* ]]; then
    sed -n '2,/^set /s/^# \{0,1\}//p' "$0" >&2
    echo "usage: $0 [--dry-run] CONFIG DATA WORKDIR [--download] [--config.a.b=value ...]" >&2
    exit 2
fi
config=$1 data=$2 workdir=$3
shift 3
overrides=("$@")

# Its arguments as one line that a shell reads back unchanged.
quoted() {
    local line
    line=$(printf '%q ' "$@")
    printf '%s\n' "${line% }"
}

run() {
    if $dry_run; then quoted "$@"; else "$@"; fi
}

absolute() {
    if [[ $1 == /* || $1 == *://* ]]; then printf '%s\n' "$1"; else printf '%s\n' "$PWD/$1"; fi
}

# The training command, as one line. Its arguments are further flags.
training() {
    quoted cavp-jax train "--config=$config" "--data=$data" "--workdir=$workdir" "$@" \
        ${overrides[@]+"${overrides[@]}"}
}
