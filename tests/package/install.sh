#!/bin/bash
# Installs crawlgate from the packaged crate and from a git URL, both of the commit at HEAD, and has
# each binary judge and forward requests outside the checkout. Needs curl and python3.
#   PROFILE=dev  uses debug builds
set -euo pipefail
cd "$(dirname "$0")/../.."
checkout=$PWD
profile=${PROFILE:-release}
# Shared, so that the dependencies are built once.
CARGO_TARGET_DIR=$(realpath -m "${CARGO_TARGET_DIR:-target}")
export CARGO_TARGET_DIR

work=$(mktemp -d)
trap 'jobs -p | xargs -r kill; rm -rf "$work"' EXIT
cd "$work"

fail() {
    echo "FAILED: $*" >&2
    exit 1
}

# Waits for a line of FILE to match PATTERN, and prints the match.
await() {
    for _ in $(seq 300); do
        grep -m1 -o "$2" "$1" && return
        sleep 0.1
    done
    fail "no '$2' in: $(cat "$1")"
}

try() {
    local crawlgate=("$work/$1/bin/crawlgate" --config /dev/null --state-dir "$work/$1/state")
    "${crawlgate[@]}" serve --listen 127.0.0.1:0 >"$1/greeting" &
    local gate=$! proxy
    proxy=$(await "$1/greeting" 'http://127.0.0.1:[0-9]*')
    get() { curl -sS --max-time 30 --noproxy '' --proxy "$proxy" "$site$1"; }
    [ "$(get /page)" = welcome ] || fail "$1: the allowed page did not come"
    [[ $(get /private) = *'Disallow: /private'* ]] || fail "$1: no refusal that names the rule"
    kill $gate
    wait $gate
    "${crawlgate[@]}" audit verify --replay
    echo "ok: installed from the $1"
}

git clone -q "$checkout" clone
(cd clone && cargo package --locked --no-verify --target-dir "$work/packed")
tar -xzf packed/package/crawlgate-*.crate
size=$(stat -c %s packed/package/crawlgate-*.crate)
[ "$size" -lt 1000000 ] || fail "the crate has $size bytes; see \`include\` in Cargo.toml"
# Cargo goes by modification times, and the archive's are older than any earlier build.
find crawlgate-* -type f -exec touch {} +
cargo install --locked --profile "$profile" --root crate --path crawlgate-*
cargo install --locked --profile "$profile" --root repository --git "file://$work/clone" crawlgate
rm -rf clone crawlgate-*

mkdir site
printf 'User-agent: *\nDisallow: /private\n' >site/robots.txt
echo welcome >site/page
echo secret >site/private
python3 -u -m http.server 0 --bind 127.0.0.1 --directory site >site.log 2>&1 &
site=$(await site.log 'http://127.0.0.1:[0-9]*')
try crate
try repository
! grep /private site.log || fail "the site saw a disallowed request"
