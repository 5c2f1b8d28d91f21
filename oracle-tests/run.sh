#!/bin/sh
# Sets everything up and runs every test. Arguments go to `cargo test`.
#
# It uses the engines at DOCKER_HOST and CONTAINER_HOST. For each that is unset or silent it starts
# a private one, and stops it afterwards. That needs root or sudo; see docs/testing.md.
set -eu
# shellcheck source=oracle-tests/common.sh
. "$(dirname "$0")/common.sh"

image=localhost/agbox-test:latest

# Copies program $1 to $2 in the image's root, with the libraries that it loads.
add_program() {
    install -D "$1" "$work/image/rootfs$2"
    ldd "$1" | grep -o '/[^ ]*' | while read -r library; do
        install -D "$library" "$work/image/rootfs$library"
    done
}

build_image() {
    say "building $image"
    for program in sh cat chmod cp env id ls mkdir sleep; do
        add_program "/bin/$program" "/bin/$program"
    done
    add_program "$built/examples/agy" /usr/local/bin/agy
    install -d -m 1777 "$work/image/rootfs/tmp"
    cp Dockerfile.test "$work/image/Dockerfile"
    tar -C "$work/image" -cf "$work/image.tar" .
    for host in "$DOCKER_HOST" "$CONTAINER_HOST"; do
        log=$(api "$host" "build?t=$image&networkmode=none&forcerm=1" \
            --header 'Content-Type: application/x-tar' --data-binary "@$work/image.tar")
        case $log in *'"error"'*) fail "$host could not build $image: $log" ;; esac
    done
}

oracle-tests/install.sh
build

use_engines
build_image

# Everything is set up, so a test that cannot run has failed. Only the tests run as root.
export CI=true
if [ "$(id -u)" != 0 ]; then
    set -- --config "target.'cfg(unix)'.runner=['sudo','--preserve-env','env','PATH=$PATH']" "$@"
fi
cargo test --locked --no-fail-fast "$@"
