#!/bin/bash
# Usage: run.sh [SECONDS [TARGET...]]. Needs cargo-fuzz and a C++ compiler.
set -euo pipefail
cd "$(dirname "$0")"
seconds=${1:-60}
targets=("${@:2}")
[ ${#targets[@]} -gt 0 ] || mapfile -t targets < <(ls seeds)

# The versions that ship are the ones to fuzz.
cp ../../Cargo.lock .
for target in "${targets[@]}"; do
    mkdir -p "corpus/$target"
    # A sanitizer would need nightly Rust, and the parsers have no unsafe code.
    cargo fuzz run --fuzz-dir . --release --debug-assertions --sanitizer none \
        "$target" "corpus/$target" "seeds/$target" \
        -- -max_total_time="$seconds" -timeout=10 -print_final_stats=1
done
