#!/bin/sh
# Shows agbox at work on Linux with nothing but Rust and a C compiler: no harness, Docker or root.
set -eu
# shellcheck source=oracle-tests/common.sh
. "$(dirname "$0")/common.sh"

# Shows a command, then runs it as a new user would in a project of theirs.
show() {
    printf '\n$ %s\n' "$1"
    env -i HOME="$home" TMPDIR="$demo/tmp" PATH="$home/.local/bin:/usr/bin:/bin" sh -c "$1" </dev/null
}

build
demo=$(mktemp -d)
trap 'rm -rf "$demo"' EXIT
home=$demo/home
mkdir -p "$home/.local/bin" "$home/shop" "$demo/tmp"
cp "$built/agbox" "$built/examples/agy" "$home/.local/bin/"
cd "$home/shop"

say "This is the real agbox, in a throwaway home. The agy is a stand-in from the tests:"
say "it writes Antigravity's files, and answers with what it remembers instead of asking a model."
show 'agbox run --engine native -- -p "Add a cart page"'
show 'ls ~/.gemini/antigravity-cli/conversations'
show 'agy -c -p "Now, on the host, add a checkout"'
show 'agbox run --engine native -- -c -p "And back in a box: what have we done?"'
