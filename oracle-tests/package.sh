#!/bin/sh
# Installs agbox from a git URL and from the output of `cargo package`, and has each binary do the
# main job away from the checkout. Arguments go to `cargo install`; `--debug` is quicker.
set -eu
# shellcheck source=oracle-tests/common.sh
. "$(dirname "$0")/common.sh"

# Runs the agbox that is installed under $1 with the stand-in, and continues on the host.
does_the_job() (
    home=$1/home
    mkdir -p "$home/shop" "$1/tmp"
    cp "$built/examples/agy" "$1/bin/"
    cd "$home/shop"
    set -- env -i HOME="$home" TMPDIR="$1/tmp" PATH="$1/bin:/usr/bin:/bin"
    "$@" agbox run --engine native -- -p "made in a box" </dev/null
    "$@" agy -c -p "and then?" </dev/null | grep "made in a box" || fail "the host cannot continue"
)

build
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
# Both builds share their dependencies, with each other and with the next time.
set -- --locked --target-dir "$built/../package-test" "$@"

say "installing the last commit from a git URL"
cargo install --git "file://$PWD" --root "$work/git" "$@" agbox
does_the_job "$work/git"

say "installing from the package"
cargo package --locked --allow-dirty --no-verify --target-dir "$work/target"
tar -xzf "$work"/target/package/agbox-*.crate -C "$work"
cargo install --path "$work"/agbox-*/ --root "$work/crate" "$@"
rm -r "$work"/agbox-*/
does_the_job "$work/crate"
