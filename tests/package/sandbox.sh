# What container.sh and kubernetes.sh share. Source it inside new mount and network namespaces.

ip link set lo up
started=()
trap 'kill "${started[@]}" 2>/dev/null; wait' EXIT

fail() {
    echo "FAILED: $*" >&2
    exit 1
}

# expect WHAT WANTED COMMAND...: the command's output must hold WANTED.
expect() {
    local output
    output=$("${@:3}" 2>&1) || true
    [[ $output == *"$2"* ]] || fail "$1: $output"
    echo "ok: $1"
}

await() {
    for _ in $(seq 300); do
        "$@" >/dev/null 2>&1 && return
        sleep 0.2
    done
    fail "still waiting for $*"
}

# start_site DIR: https://example.com/ on loopback, with its certificate as DIR/site.pem.
start_site() {
    mkdir -p "$1"
    printf 'User-agent: *\nDisallow: /private\n' >"$1/robots.txt"
    echo 'the page' | tee "$1/page" >"$1/private"
    openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -noenc -subj /CN=example.com \
        -addext subjectAltName=DNS:example.com -keyout "$1/site.key" -out "$1/site.pem" 2>/dev/null
    env -C "$1" openssl s_server -quiet -WWW -accept 127.0.0.1:443 -cert site.pem -key site.key >/dev/null 2>&1 &
    started+=($!)
}

# The only settings that differ from the examples': where that site is.
site_settings=(--set 'upstream.hosts={"example.com"="127.0.0.1"}' --set upstream.allow=127.0.0.1)
