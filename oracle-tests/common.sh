# shellcheck shell=sh
# Sourced by the scripts beside it: moves to the top of the checkout and defines what they share.

cd "$(dirname "$0")/.." || exit
PATH=$PATH:/usr/sbin:/sbin
tools=$(realpath -m "${AGBOX_TEST_TOOLS:-.tools}")
export AGBOX_TEST_TOOLS="$tools"

say() {
    echo "== $*" >&2
}

fail() {
    echo "error: $*" >&2
    exit 1
}

as_root() {
    if [ "$(id -u)" = 0 ]; then "$@"; else sudo --preserve-env env PATH="$PATH" "$@"; fi
}

# Builds agbox and the stand-in, and sets `built` to the directory that holds them.
build() {
    cargo build --locked --bin agbox --example agy
    built=$(cargo metadata --format-version 1 --no-deps | sed 's/.*"target_directory":"\([^"]*\)".*/\1/')
    built=$built/debug
}
