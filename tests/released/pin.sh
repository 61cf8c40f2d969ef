#!/bin/sh
# Pins a release: runs a crawl through BINARY, and keeps its state and its interface in a folder
# named after its version. The folder must hold settings.txt; docs/testing.md describes it.
set -eu
[ $# = 1 ] || { echo "usage: $0 BINARY" >&2; exit 2; }
PIN_BINARY=$(realpath "$1")
cd "$(dirname "$0")"
PIN_DIR=$PWD/$("$PIN_BINARY" --version | cut -d' ' -f2)
export PIN_BINARY PIN_DIR
exec cargo test --test it -- --ignored --exact released::pin::pin_a_release
