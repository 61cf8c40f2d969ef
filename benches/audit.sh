#!/bin/bash
# Time and peak memory of the audit commands on logs of growing size.
#
#   benches/audit.sh [RECORDS...]      default: 1000000 10000000, which needs 7 GB in $TMPDIR
#
# Needs python3 and GNU time. CRAWLGATE names a binary to measure in place of a release build.
set -euo pipefail
cd "$(dirname "$0")/.."

if [ -z "${CRAWLGATE:-}" ]; then
    cargo build --release --locked
    CRAWLGATE=target/release/crawlgate
fi
[ $# -gt 0 ] || set -- 1000000 10000000

work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
printf '[pacing]\ndelay = "0s"\n' >"$work/crawlgate.toml"
gate=("$CRAWLGATE" --config "$work/crawlgate.toml" --state-dir "$work/state")

measure() {
    local records=$1
    shift
    timeout 30m /usr/bin/time -o "$work/time" -f '%e %M' \
        "${gate[@]}" audit "$@" "$work/log" >/dev/null
    awk -v records="$records" -v command="$*" \
        '{ printf "%-16s %10d %8.1f %10.2f %9.0f\n", command, records, $1, $1 * 1e6 / records, $2 / 1024 }' \
        "$work/time"
}

# A real request gives the store a file to replay against, and the generator its model records.
"${gate[@]}" run --agent OtterBot --audit "$work/model" -- python3 benches/audit_log.py crawl

printf '%-16s %10s %8s %10s %9s\n' command records seconds us/record 'peak MiB'
for records in "$@"; do
    python3 benches/audit_log.py grow "$work/model" "$records" >"$work/log"
    measure "$records" log
    measure "$records" log --json
    measure "$records" log --lost
    measure "$records" report --csv
    measure "$records" report --json
    measure "$records" report --html -
    measure "$records" verify
    measure "$records" verify --replay
done
