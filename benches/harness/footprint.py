"""The bound on a gate's memory, which grows with its open connections."""

from report import KIB, MIB
from rig import Server
from sites import drop_rotated_logs

BASE_MIB = 128
# For each open connection, from a crawler or to a site.
CONNECTION_KIB = 32


class Footprint:
    def __init__(self, gate: Server, cache_mib: int) -> None:
        self.gate, self.cache_mib = gate, cache_mib
        self.at_start = self.descriptors = gate.descriptors()

    def watch(self) -> None:
        """Notes the peak of descriptors, and keeps the logs from filling the disk."""
        self.descriptors = max(self.descriptors, self.gate.descriptors())
        drop_rotated_logs(self.gate)

    def connections(self) -> int:
        return self.descriptors - self.at_start

    def limit_mib(self) -> float:
        return self.cache_mib + BASE_MIB + self.connections() * CONNECTION_KIB * KIB / MIB
