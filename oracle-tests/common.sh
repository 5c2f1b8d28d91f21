# shellcheck shell=sh
# Sourced by the scripts beside it: moves to the top of the checkout and defines what they share.

cd "$(dirname "$0")/.." || exit
PATH=$PATH:/usr/sbin:/sbin
tools=$(realpath -m "${AGBOX_TEST_TOOLS:-.tools}")
export AGBOX_TEST_TOOLS="$tools"
# A script sets it to have `build` optimise.
release=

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
    cargo build --locked ${release:+--release} --bin agbox --example agy
    built=$(cargo metadata --format-version 1 --no-deps | sed 's/.*"target_directory":"\([^"]*\)".*/\1/')
    if [ -n "$release" ]; then built=$built/release; else built=$built/debug; fi
}

# api URL PATH [CURL_OPTION...]: one call to an engine.
api() {
    socket=${1#unix://} path=$2
    shift 2
    as_root curl --silent --fail --noproxy '*' --unix-socket "$socket" "$@" "http://engine/$path"
}

# Prints the address of engine $1: the one given as $2 if it answers, else a private one.
engine() {
    if [ -n "$2" ] && api "$2" _ping >/dev/null; then
        echo "$2"
    else
        say "starting a private $1 engine in $work"
        as_root oracle-tests/engines.sh start "$work" "$1" >&2
        echo "unix://$work/$1.sock"
    fi
}

clean_up() {
    as_root oracle-tests/engines.sh stop "$work"
    as_root rm -rf "$work"
}

# Exports the addresses of both engines, and sets `work` to a directory that goes at exit.
use_engines() {
    # Short, because sockets go beneath it, and open, because some tests run as another user.
    work=$(mktemp -d /tmp/agbox-engines.XXXXXX)
    chmod 755 "$work"
    trap clean_up EXIT
    trap 'exit 130' HUP INT TERM
    DOCKER_HOST=$(engine docker "${DOCKER_HOST-}")
    CONTAINER_HOST=$(engine podman "${CONTAINER_HOST-}")
    export DOCKER_HOST CONTAINER_HOST
}
