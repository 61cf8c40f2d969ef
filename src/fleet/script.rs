//! The Lua scripts, and calls to them.

use std::time::Duration;

use redis::{Cmd, ToRedisArgs};

/// Loads a script from this directory, after the prelude that all of them share.
macro_rules! script {
    ($file:literal) => {
        std::sync::LazyLock::new(|| {
            $crate::fleet::script::Script::new(concat!(
                include_str!("prelude.lua"),
                include_str!($file)
            ))
        })
    };
}
pub(super) use script;

/// The redis crate's own type loads a script into every node of a Cluster, which fails while any
/// node is down. This one is loaded by the first call that a server cannot answer by its hash.
pub struct Script {
    source: &'static str,
    hash: String,
}

pub struct Call {
    script: &'static Script,
    /// There is at least one key, and all have the same hash tag.
    keys: Vec<String>,
    args: Vec<Vec<u8>>,
}

impl Script {
    pub fn new(source: &'static str) -> Self {
        Self { source, hash: redis::Script::new(source).get_hash().into() }
    }

    pub fn call<const N: usize>(&'static self, keys: [String; N], args: impl ToRedisArgs) -> Call {
        const { assert!(N > 0) };
        Call { script: self, keys: keys.into(), args: args.to_redis_args() }
    }
}

impl Call {
    pub fn key(&self) -> &str {
        &self.keys[0]
    }

    pub fn by_hash(&self) -> Cmd {
        self.command("EVALSHA", &self.script.hash)
    }

    /// The call for a server that does not know the script yet.
    pub fn with_source(&self) -> Cmd {
        self.command("EVAL", self.script.source)
    }

    fn command(&self, name: &str, script: &str) -> Cmd {
        let mut command = redis::cmd(name);
        command.arg((script, self.keys.len(), &self.keys, &self.args));
        command
    }
}

/// The scripts count time in microseconds.
pub fn micros(duration: Duration) -> u64 {
    duration.as_micros().try_into().unwrap_or(u64::MAX)
}
