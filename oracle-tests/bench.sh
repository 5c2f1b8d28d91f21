#!/bin/sh
# Runs the benchmark and prints its table. Arguments choose groups of rows; --help lists them.
#
# It finds or starts engines as run.sh does, and writes about 15 GB under TMPDIR, or /var/tmp. That
# should be a disk, as syncing to it is much of what is measured. See docs/performance.md.
set -eu
# shellcheck source=oracle-tests/common.sh
. "$(dirname "$0")/common.sh"

release=yes
build
use_engines
homes=$(mktemp -d "${TMPDIR:-/var/tmp}/agbox-bench.XXXXXX")
trap 'rm -rf "$homes"; clean_up' EXIT
cargo bench --locked --quiet --bench speed -- --dir "$homes" --agy "$built/examples/agy" "$@"
