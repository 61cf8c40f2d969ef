"""Outside programs that listen on a port of ours."""

import os
import shutil
import socket
import subprocess
from pathlib import Path

from waiting import wait_until


class ReservedPort:
    """Bound but not listening: a server with SO_REUSEADDR can take it, and chance cannot."""

    def __init__(self) -> None:
        self.socket = socket.socket()
        self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        self.socket.bind(("127.0.0.1", 0))
        self.number: int = self.socket.getsockname()[1]

    def is_listening(self) -> bool:
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self.number)) == 0


class Daemon:
    def __init__(self, program: str, arguments: list[str], port: ReservedPort, home: Path) -> None:
        path = shutil.which(program, path=f"{os.environ.get('PATH', os.defpath)}:/usr/sbin")
        if not path:
            raise SystemExit(f"the soak needs {program}")
        self.command, self.port, self.output = [path, *arguments], port, home / f"{program}.out"
        self.start()

    def start(self) -> None:
        with self.output.open("a") as output:
            self.process = subprocess.Popen(
                self.command, cwd=self.output.parent, stdout=output, stderr=output
            )
        wait_until(lambda: self.port.is_listening() or self.process.poll() is not None)
        if not self.port.is_listening():
            self.kill()
            raise SystemExit(f"{self.command[0]} did not start:\n{self.output.read_text()}")

    def kill(self) -> None:
        self.process.kill()
        self.process.wait()


def start_redis(home: Path) -> Daemon:
    """It saves nothing, so it comes back empty."""
    port = ReservedPort()
    arguments = ["--bind", "127.0.0.1", "--port", str(port.number), "--save", ""]
    return Daemon("redis-server", arguments, port, home)
