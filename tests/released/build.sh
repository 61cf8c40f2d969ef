#!/bin/sh
# Builds each pinned release from the repository's history, as target/released/VERSION, for the
# tests that run it beside the current build. It shares that build's dependencies.
set -eu
cd "$(dirname "$0")/../.."
export CARGO_TARGET_DIR="${CARGO_TARGET_DIR:-$PWD/target}"
into=${CRAWLGATE_TEST_RELEASES:-$PWD/target/released}

for release in tests/released/*/; do
    binary=$into/$(basename "$release")
    [ ! -x "$binary" ] || continue
    mkdir -p "$binary.source"
    git archive "$(cat "$release/commit")" | tar -x -C "$binary.source"
    cargo build --locked --manifest-path "$binary.source/Cargo.toml"
    mv "$CARGO_TARGET_DIR/debug/crawlgate" "$binary"
    rm -r "$binary.source"
done
