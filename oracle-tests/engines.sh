#!/bin/sh
# Starts and stops private Docker and Podman engines for the tests. Needs root.
#
#   engines.sh start DIR [docker|podman]   serves DIR/docker.sock and DIR/podman.sock
#   engines.sh stop DIR [docker|podman]
#
# All of an engine's state is under DIR, and each engine has a network namespace of its own, so the
# machine's network and any installed engine stay as they are. To these engines "host" is that
# namespace: `nsenter --net -t "$(cat DIR/docker.pid)"` enters it. Every user may open the sockets,
# and an engine's socket is as good as root, so use this on a disposable machine.
set -eu

fail() {
    echo "engines.sh: $*" >&2
    exit 1
}

answers() {
    curl --silent --fail --max-time 2 --noproxy '*' --output /dev/null \
        --unix-socket "$dir/$1.sock" http://engine/_ping
}

# Prints the engine's pid, unless it has exited or the number now belongs to another program.
running_pid() {
    pid=$(cat "$dir/$1.pid" 2>/dev/null) || return 1
    grep -qsF "unix://$dir/$1.sock" "/proc/$pid/cmdline" && echo "$pid"
}

# Runs engine $1 as the remaining arguments, detached, with a clean environment.
launch() {
    name=$1
    shift
    mkdir -p "$dir/$name/home"
    # shellcheck disable=SC2016 # The inner shell expands these.
    env -i PATH=/usr/sbin:/usr/bin:/sbin:/bin HOME="$dir/$name/home" \
        setsid unshare --net sh -c 'echo $$ >"$0" && ip link set lo up && exec "$@"' \
        "$dir/$name.pid" "$@" </dev/null >"$dir/$name.log" 2>&1 &
}

launch_docker() {
    mkdir -p "$dir/docker"
    echo '{}' >"$dir/docker/daemon.json"
    rm -f "$dir/docker/own.pid"
    launch docker dockerd --host "unix://$dir/docker.sock" --config-file "$dir/docker/daemon.json" \
        --data-root "$dir/docker/data" --exec-root "$dir/docker/x" --pidfile "$dir/docker/own.pid" \
        --iptables=false --ip-masq=false
}

# Podman's default limits exceed what a nested machine may grant, and crun refuses hybrid cgroups.
# `CONTAINERS_CONF=DIR/podman/containers.conf podman --url unix://DIR/podman.sock` talks to it.
launch_podman() {
    mkdir -p "$dir/podman"
    printf '[containers]\ndefault_ulimits = ["nofile=4096:4096", "nproc=4096:4096"]\n' \
        >"$dir/podman/containers.conf"
    launch podman env CONTAINERS_CONF="$dir/podman/containers.conf" podman \
        --root "$dir/podman/root" --runroot "$dir/podman/run" --tmpdir "$dir/podman/tmp" \
        --network-config-dir "$dir/podman/net" --runtime runc --cgroup-manager cgroupfs \
        --events-backend file system service --time 0 "unix://$dir/podman.sock"
}

# Waits up to a minute for a command to succeed.
eventually() {
    tries=600
    until "$@"; do
        tries=$((tries - 1))
        [ "$tries" -gt 0 ] || return 1
        sleep 0.1
    done
}

stopped() {
    ! running_pid "$1" >/dev/null
}

start() {
    for engine in $engines; do
        stopped "$engine" || continue
        rm -f "$dir/$engine.sock"
        "launch_$engine"
    done
    for engine in $engines; do
        eventually answers "$engine" || fail "$engine did not start: $(tail -n 5 "$dir/$engine.log")"
        chmod 666 "$dir/$engine.sock"
    done
}

stop() {
    for engine in $engines; do
        if pid=$(running_pid "$engine"); then
            kill "$pid"
            eventually stopped "$engine" || fail "$engine (pid $pid) did not stop"
        fi
        rm -f "$dir/$engine.pid" "$dir/$engine.sock"
        # Engines leave mounts behind, which would keep DIR from being removed.
        findmnt --list --noheadings --output TARGET | grep -F "$dir/$engine/" | sort -r |
            while read -r mount; do umount --lazy "$mount"; done
    done
}

case "${1-}:${2:+dir}:${3-}" in
start:dir: | start:dir:docker | start:dir:podman | stop:dir: | stop:dir:docker | stop:dir:podman) ;;
*) fail "usage: engines.sh start|stop DIR [docker|podman]" ;;
esac
[ "$(id -u)" = 0 ] || fail "starting and stopping an engine needs root"
engines=${3:-docker podman}
dir=$(realpath -m "$2")
[ "${#dir}" -le 39 ] || fail "$dir is too long for the sockets beneath it; use at most 39 bytes"
mkdir -p "$dir"
"$1"
