"""The binary under test, in a directory of its own."""

import json
import os
import re
import signal
import subprocess
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sites import DOMAIN

SETTINGS = """
listen = "127.0.0.1:0"
state_dir = "state"
purposes = ["ai-train"]
robots = {{ ttl = "3s", miss_ttl = "1s", fetch_timeout = "2s" }}
pacing = {{ delay = "0s", concurrency = {concurrency}, max_wait = "2s" }}
audit = {{ rotate_size = "1MiB" }}
limits = {{ idle_timeout = "2s", handshake_timeout = "2s", client_timeout = "1s" }}

[upstream]
allow = ["127.0.0.1/32"]
hosts = {{ "*" = "127.0.0.1" }}
ca_file = "site.pem"
connect_timeout = "{connect_timeout}s"
read_timeout = "1s"
"""
VARIANTS = [SETTINGS.format(concurrency=c, connect_timeout=t) for c in (16, 8) for t in (2, 3)]
# With these, mimalloc gives freed memory back at once, so the resident size follows what is in use.
MALLOC = {
    "MIMALLOC_PURGE_DELAY": "0",
    "MIMALLOC_GENERIC_COLLECT": "1",
    "MIMALLOC_PAGE_FULL_RETAIN": "0",
}


@dataclass
class Level:
    descriptors: int
    memory_kib: int

    def __str__(self) -> str:
        return f"{self.descriptors} descriptors, {self.memory_kib} KiB"


def make_site_certificate(home: Path) -> None:
    command = (
        "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2 "
        f"-subj /CN={DOMAIN} -addext subjectAltName=DNS:*.{DOMAIN} "
        "-addext basicConstraints=CA:FALSE -keyout site.key -out site.pem"
    )
    subprocess.run(command.split(), cwd=home, check=True, capture_output=True)


class Gate:
    def __init__(self, binary: Path, home: Path) -> None:
        self.home = home
        self.command = [str(binary), "--config", str(home / "crawlgate.toml")]
        self.configure(VARIANTS[0])
        with (home / "stderr").open("w") as stderr:
            self.process = subprocess.Popen(
                [*self.command, "serve"],
                env={"SSL_CERT_FILE": str(home / "site.pem"), **MALLOC},
                stdout=subprocess.PIPE,
                stderr=stderr,
            )
        assert self.process.stdout
        greeting = re.search(rb"127.0.0.1:(\d+)", self.process.stdout.readline())
        if not greeting:
            self.process.kill()
            raise SystemExit(f"the gate did not start:\n{self.stderr()}")
        self.port = int(greeting[1])

    def configure(self, settings: str) -> None:
        (self.home / "next.toml").write_text(settings)
        (self.home / "next.toml").replace(self.home / "crawlgate.toml")

    def reload(self, settings: str) -> None:
        self.configure(settings)
        self.process.send_signal(signal.SIGHUP)

    def stop(self) -> int:
        self.process.terminate()
        try:
            return self.process.wait(60)
        except subprocess.TimeoutExpired:
            self.process.kill()
            return self.process.wait()

    def level(self) -> Level:
        if self.process.poll() is not None:
            raise SystemExit(f"the gate died ({self.process.returncode}):\n{self.stderr()[-2000:]}")
        proc = Path("/proc", str(self.process.pid))
        memory = (proc / "status").read_text().split("RssAnon:")[1].split()[0]
        return Level(len(os.listdir(proc / "fd")), int(memory))

    def stderr(self) -> str:
        return (self.home / "stderr").read_text(errors="replace")

    def panics(self) -> list[str]:
        return re.findall(r"panicked.*\n?.*", self.stderr())

    def records(self) -> list[dict[str, Any]]:
        files = (self.home / "state").glob("audit.jsonl*")
        return [json.loads(line) for file in files for line in file.read_bytes().splitlines()]

    def verify(self) -> subprocess.CompletedProcess[str]:
        command = [*self.command, "audit", "verify", "--replay"]
        return subprocess.run(command, capture_output=True, text=True, check=False)
