#!/bin/bash
# Builds the Debian package and prints its path. Needs cargo-deb and dpkg-dev.
#   PROFILE=dev  packages a debug build
# Arguments go to cargo-deb.
set -euo pipefail
cd "$(dirname "$0")/../.."
profile=${PROFILE:-release}
built=${CARGO_TARGET_DIR:-target}/${profile/#dev/debug}

cargo build --locked --profile "$profile"
mkdir -p "$built/assets"
"$built/crawlgate" man | gzip -9n >"$built/assets/crawlgate.1.gz"
for shell in bash fish zsh; do
    "$built/crawlgate" completions $shell >"$built/assets/$shell"
done
cargo deb --no-build --profile "$profile" "$@"
