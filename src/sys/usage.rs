//! What the process uses of its machine. A figure that the system does not give is absent.

use std::fs;

use nix::sys::resource::{Resource, UsageWho, getrlimit, getrusage};
use nix::sys::time::TimeValLike;

pub fn cpu_seconds() -> Option<f64> {
    let usage = getrusage(UsageWho::RUSAGE_SELF).ok()?;
    Some((usage.user_time() + usage.system_time()).num_microseconds() as f64 / 1e6)
}

pub fn open_descriptors() -> Option<u64> {
    // The listing takes a descriptor of its own, which is not counted.
    Some(super::process::descriptors().ok()?.len().saturating_sub(1) as u64)
}

pub fn descriptor_limit() -> Option<u64> {
    getrlimit(Resource::RLIMIT_NOFILE).ok().map(|(soft, _)| soft)
}

pub fn resident_bytes() -> Option<u64> {
    memory("VmRSS:")
}

pub fn virtual_bytes() -> Option<u64> {
    memory("VmSize:")
}

fn memory(field: &str) -> Option<u64> {
    let status = fs::read_to_string("/proc/self/status").ok()?;
    let value = status.lines().find_map(|line| line.strip_prefix(field))?;
    Some(value.strip_suffix("kB")?.trim().parse::<u64>().ok()? * 1024)
}
