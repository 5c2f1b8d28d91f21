#!/bin/sh
# Installs what the tests need and this machine lacks, and says so as it goes.
#
# System programs come from Debian's packages. The real harnesses and ruff are pinned, and go to
# AGBOX_TEST_TOOLS, which is .tools/ in the checkout unless set.
set -eu
# shellcheck source=oracle-tests/common.sh
. "$(dirname "$0")/common.sh"

missing=
# need PACKAGE COMMAND...: the package is missing unless the command succeeds.
need() {
    package=$1
    shift
    "$@" >/dev/null 2>&1 || missing="$missing $package"
}

# pinned NAME INSTALLER PACKAGE...: installs into $tools/NAME, unless those versions are there.
pinned() {
    dir=$tools/$1 installer=$2
    shift 2
    [ "$(cat "$dir/.pins" 2>/dev/null)" != "$*" ] || return 0
    say "installing $* into $dir"
    rm -rf "$dir"
    "$installer" "$dir" "$@"
    echo "$*" >"$dir/.pins"
}

from_npm() {
    npm install --no-audit --no-fund --loglevel=error --prefix "$@"
}

# The system's Python, because a box has /usr but not every other Python on PATH.
from_pypi() {
    venv=$1
    shift
    /usr/bin/python3 -m venv "$venv"
    "$venv/bin/pip" install --quiet --disable-pip-version-check "$@"
}

need curl command -v curl
need docker.io command -v dockerd
need git test -x /usr/bin/git
need iproute2 command -v ip
need npm command -v npm
need openssh-client command -v ssh-agent
need podman command -v podman
need python3-venv /usr/bin/python3 -c 'import ensurepip'
need runc command -v runc
need shellcheck command -v shellcheck
if [ -n "$missing" ]; then
    command -v apt-get >/dev/null || fail "install these, or their equivalents, first:$missing"
    say "installing Debian packages:$missing"
    as_root apt-get update -qq
    # shellcheck disable=SC2086 # One word for each package.
    as_root env DEBIAN_FRONTEND=noninteractive apt-get install -qq --no-install-recommends $missing
fi

pinned ruff from_pypi ruff==0.17.8
pinned antigravity from_pypi google-antigravity==0.1.22
pinned claude from_npm @anthropic-ai/claude-code@2.1.358
pinned codex from_npm @openai/codex@0.177.4
pinned omp from_npm bun@1.5.0 @oh-my-pi/pi-coding-agent@18.2.3

front=$tools/antigravity/bin/agy
{ echo "#!$tools/antigravity/bin/python3" && cat oracle-tests/real_agy.py; } >"$front"
chmod +x "$front"
