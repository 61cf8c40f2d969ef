//! A network namespace in which `a.test` and `b.test` are sites beyond loopback, on ports 80 and 443.

use std::ffi::OsStr;
use std::fs;
use std::process::Output;

use super::{ROBOTS, stderr, stdout};
use crate::isolate::{FETCH, STRANGER, as_stranger, in_place_of};
use crate::support::{Gate, Namespace, Site};

/// Crawlers' own guards take this address for public. It is in a range that has no sites.
pub const ADDRESS: &str = "192.31.196.10";
pub const ADDRESS_V6: &str = "2001:db8:2::10";

pub struct Internet {
    pub namespace: Namespace,
    pub gate: Gate,
    /// On port 80, and on 8080, which is not a web port unless `--port` names it.
    pub http: Site,
    pub https: Site,
}

impl Internet {
    pub async fn new(settings: &str) -> Self {
        let (http, https) = (Site::http(ROBOTS).await, Site::https(ROBOTS).await);
        let gate = Gate::prepare(&format!(
            "upstream = {{ allow = ['{ADDRESS}'], hosts = {{}} }}\n{settings}"
        ));
        let namespace = namespace_for(&gate);
        for (port, site) in [(80, &http), (8080, &http), (443, &https)] {
            namespace.forward(port, site.port);
        }
        as_stranger(&gate);
        Self { namespace, gate, http, https }
    }

    /// Runs a shell script as a user without privileges, and returns its stdout and stderr. The
    /// script has `crawlgate` on its PATH, and the functions of [`FETCH`] in `./fetch`.
    #[track_caller]
    pub fn sh(&self, script: &str) -> (String, String) {
        self.sh_as(&format!("setpriv --reuid {STRANGER} --regid {STRANGER} --clear-groups"), script)
    }

    /// Like [`Self::sh`], with `launcher` in front of the shell.
    #[track_caller]
    pub fn sh_as(&self, launcher: &str, script: &str) -> (String, String) {
        let output = self.output(launcher, "/usr/bin:/bin".as_ref(), script);
        assert!(output.status.success(), "{script}\n{}{}", stdout(&output), stderr(&output));
        (stdout(&output), stderr(&output))
    }

    pub fn output(&self, launcher: &str, path: &OsStr, script: &str) -> Output {
        fs::write(self.gate.path("fetch"), format!("#!/bin/sh\n{FETCH}\neval \"$*\"")).unwrap();
        let setup = format!(
            "mount --bind hosts /etc/hosts; PATH=$HOME:$PATH; exec {launcher} sh -ec \"$0\""
        );
        let mut command = in_place_of(&self.gate.command(), "unshare");
        command.env("PATH", path).args(["--mount", "sh", "-ec", &setup, script]);
        self.namespace.enter(|| command.output()).unwrap()
    }

    pub fn write(&self, name: &str, text: &str) {
        fs::write(self.gate.path(name), text).unwrap();
    }
}

/// A namespace that has the sites' addresses. Their names are in the file `hosts` of the gate's home.
pub fn namespace_for(gate: &Gate) -> Namespace {
    let hosts = format!("127.0.0.1 localhost\n{ADDRESS} a.test b.test db.test\n");
    fs::write(gate.path("hosts"), hosts).unwrap();
    let namespace = Namespace::new();
    namespace.sh(&format!("ip addr add {ADDRESS} dev lo; ip addr add {ADDRESS_V6} dev lo"));
    namespace
}

/// The lines of `text`, without the spaces at their ends.
pub fn lines(text: &str) -> Vec<&str> {
    text.lines().map(str::trim).collect()
}
