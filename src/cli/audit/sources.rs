//! Finds the logs that a command reads: those that are named, or all of the state directory.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use anyhow::{Context, bail};
use nix::errno::Errno;
use nix::unistd::{AccessFlags, access};

use super::wording::counted;
use crate::audit::files;
use crate::audit::read::{AtEnd, Log, LogEnd, Machines};
use crate::cli::args::GlobalArgs;
use crate::run::{RunFolder, shell};
use crate::store;

/// How many logs or files a message names one by one.
const MAX_NAMED: usize = 4;

#[derive(clap::Args)]
pub struct SourceArgs {
    /// Log files in any order, gzipped or not, or folders such as a state directory; `-` is stdin
    /// [default: every log of the state directory, the gate's and all runs']
    #[arg(value_name = "FILE")]
    files: Vec<PathBuf>,
    /// Read only the log of the newest run
    #[arg(long, conflicts_with = "files")]
    last_run: bool,
}

/// A log, and the state directory that it belongs to, if that is known.
pub struct Source {
    pub log: Log,
    pub state_dir: Option<PathBuf>,
}

pub struct Found {
    pub logs: Vec<Source>,
    /// Finds the logs that begin later.
    pub finder: Finder,
    /// Says which logs were found, unless that is plain from the command.
    pub announcement: Option<String>,
}

/// The places in which logs are looked for, again and again while they are followed.
#[derive(Default)]
pub struct Finder {
    /// The log that the settings name, which may lie outside the state directory.
    gate_log: Option<(PathBuf, PathBuf)>,
    /// Each folder, with the state directory of its logs.
    folders: Vec<(PathBuf, Option<PathBuf>)>,
    known: HashSet<PathBuf>,
}

impl SourceArgs {
    /// The arguments that give the same logs to a suggested command, each after a space.
    pub fn flags(&self) -> String {
        match &self.files[..] {
            [] if self.last_run => " --last-run".into(),
            files if files.len() > MAX_NAMED => " FILE...".into(),
            files => {
                // The name of a pipe that the shell made means nothing to another command.
                let is_made =
                    |file: &Path| file.starts_with("/dev/fd") || file.starts_with("/proc/self/fd");
                let flag = |file: &PathBuf| match is_made(file) {
                    true => " <(...)".into(),
                    false => format!(" {}", shell::shown(file)),
                };
                files.iter().map(flag).collect()
            }
        }
    }

    pub fn reads_stdin(&self) -> bool {
        self.files.iter().any(|file| file == Path::new("-") || file == Path::new("/dev/stdin"))
    }

    /// A state directory that has no log yet is an error, unless the caller follows the logs.
    pub fn find(self, global: &GlobalArgs, at_end: AtEnd) -> anyhow::Result<Found> {
        if self.last_run {
            return last_run(global);
        }
        if self.files.is_empty() { of_settings(global, at_end) } else { named(self.files, global) }
    }
}

impl Source {
    /// Whether the log has no file left. It was found by its head file.
    pub fn is_gone(&self) -> bool {
        !matches!(self.log, Log::Files(_)) && !files::has_files(self.log.path())
    }
}

impl Finder {
    pub fn is_watching(&self) -> bool {
        !self.folders.is_empty()
    }

    /// The logs that no earlier call has given.
    pub fn new_logs(&mut self) -> anyhow::Result<Vec<Source>> {
        let mut found = Vec::new();
        if let Some((path, state_dir)) = self.gate_log.clone() {
            found.extend(self.if_new(path, Some(&state_dir)));
        }
        for (folder, state_dir) in self.folders.clone() {
            let paths = logs_in(&folder)?.into_iter();
            found.extend(paths.filter_map(|path| self.if_new(path, state_dir.as_deref())));
        }
        Ok(found)
    }

    fn if_new(&mut self, path: PathBuf, state_dir: Option<&Path>) -> Option<Source> {
        if self.known.contains(&path) || !has_begun(&path) {
            return None;
        }
        let is_new = self.known.insert(files::real_path(&path));
        self.known.insert(path.clone());
        let log = if is_of_run(&path) { Log::Run(path) } else { Log::Live(path) };
        is_new.then(|| Source { log, state_dir: state_dir.map(Path::to_owned) })
    }
}

/// Puts the logs of each state directory on one machine.
pub fn join_by_state_dir(sources: &[Source], machines: &mut Machines) {
    let mut firsts = HashMap::new();
    for (index, source) in sources.iter().enumerate() {
        let folder = files::real_path(source.log.path()).parent().map(Path::to_owned);
        if let Some(dir) = source.state_dir.clone().or_else(|| state_dir_of(&folder?)) {
            machines.join(index, *firsts.entry(files::real_path(&dir)).or_insert(index));
        }
    }
}

fn last_run(global: &GlobalArgs) -> anyhow::Result<Found> {
    let state_dir = global.private_settings()?.state_dir;
    let runs = RunFolder::parent_in(&state_dir);
    let mut logs = run_logs(&runs)?.into_iter();
    let Some(path) = logs.rfind(|path| is_of_run(path) && has_begun(path)) else {
        bail!(
            "no run has left a log in {}; give the --config or --state-dir that the run had, or \
             name the file that it wrote with --audit",
            runs.display()
        );
    };
    let announcement = Some(format!("reading the newest run's log, {}", path.display()));
    let logs = vec![Source { log: Log::Run(path), state_dir: Some(state_dir) }];
    Ok(Found { logs, finder: Finder::default(), announcement })
}

fn of_settings(global: &GlobalArgs, at_end: AtEnd) -> anyhow::Result<Found> {
    let settings = global.settings()?;
    let own_dir = global.private_settings()?.state_dir;
    let path = settings.audit_path();
    let gate_dir = settings.state_dir;
    let mut finder = Finder::default();
    // Beside the system's service, a user's runs have a state directory of their own.
    let is_closed = own_dir != gate_dir && access(&path, AccessFlags::R_OK) == Err(Errno::EACCES);
    let left_out = if is_closed {
        Some(format!("this user may not read the gate's log, {}", path.display()))
    } else if path == Path::new("-") {
        Some("the gate's log goes to stdout (audit.path)".into())
    } else {
        finder.gate_log = Some((path.clone(), gate_dir.clone()));
        None
    };
    let can_list = access(&gate_dir, AccessFlags::R_OK).is_ok();
    if own_dir != gate_dir && !is_closed && can_list {
        finder.folders.push((gate_dir.clone(), Some(gate_dir)));
    }
    finder.folders.push((own_dir.clone(), Some(own_dir)));

    let sources = finder.new_logs()?;
    let absent = || format!("there is no gate's log at {}", path.display());
    let announcement = match (&sources[..], left_out) {
        ([], None) if at_end == AtEnd::Follow => Some(format!("{} yet; waiting", absent())),
        ([], left_out) => bail!(
            "{}, and no run has left one; name the log's files, or give the --config or \
             --state-dir that the gate had",
            left_out.unwrap_or_else(absent)
        ),
        ([only], None) if only.log.path() == path => None,
        (_, None) => Some(describe(&sources)),
        (_, Some(left_out)) => Some(format!("{left_out}; {}", describe(&sources))),
    };
    Ok(Found { logs: sources, finder, announcement })
}

fn named(paths: Vec<PathBuf>, global: &GlobalArgs) -> anyhow::Result<Found> {
    let (folders, mut paths): (Vec<_>, Vec<_>) = paths.into_iter().partition(|it| it.is_dir());
    // A folder's own store is used, unless `--state-dir` names another for the only folder.
    let uses_own_stores = folders.len() > 1 || global.state_dir.is_none();
    let mut finder = Finder::default();
    for folder in &folders {
        if !logs_in(folder)?.iter().any(|path| files::has_files(path) || files::has_head(path)) {
            let absent = files::log_in(folder);
            bail!("cannot read {}: the folder has no log, of a gate or a run", absent.display());
        }
        let state_dir = state_dir_of(folder).filter(|_| uses_own_stores);
        finder.folders.push((folder.clone(), state_dir));
    }
    let mut sources = finder.new_logs()?;
    let besides = if paths.is_empty() { "" } else { ", besides the files named" };
    let announcement = (sources.len() > folders.len()).then(|| describe(&sources) + besides);
    if !paths.is_empty() {
        // The files may be the archived part of a gate's log, which must be read as one with the rest.
        let is_of_gate = |it: &mut Source| matches!(it.log, Log::Live(_)) && !it.is_gone();
        for Source { log, .. } in sources.extract_if(.., is_of_gate) {
            let live = files::real_path(log.path());
            let rotated = files::rotated(&live);
            paths.extend(rotated.with_context(|| format!("cannot read {}", live.display()))?);
            paths.extend(live.exists().then_some(live));
        }
        let logs = Log::of_files(paths)?;
        // A log that was moved away is not missing if it is among the files.
        let is_named = |log: &Log| matches!(log.end(), LogEnd::Saved(head) if logs.iter().any(|it| it.ends_at(head)));
        sources.retain(|it| !(it.is_gone() && is_named(&it.log)));
        sources.extend(logs.into_iter().map(|log| Source { log, state_dir: None }));
        finder = Finder::default();
    }
    Ok(Found { logs: sources, finder, announcement })
}

/// The paths at which `folder` may have logs: those of gates, and then those of runs. A folder with
/// no log of its own and no `runs` may itself be `runs`, or hold a folder for each gate.
fn logs_in(folder: &Path) -> anyhow::Result<Vec<PathBuf>> {
    let entries = match folder.read_dir() {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(Vec::new()),
        entries => entries.with_context(|| format!("cannot read {}", folder.display()))?,
    };
    let names = BTreeSet::from_iter(entries.flatten().map(|it| files::live_name(&it.path())));
    let is_log = |path: &PathBuf| *path == files::log_in(folder) || files::is_live_log(path);
    let mut logs = Vec::from_iter(names.into_iter().filter(is_log));
    let runs = RunFolder::parent_in(folder);
    logs.extend(run_logs(if logs.is_empty() && !runs.exists() { folder } else { &runs })?);
    Ok(logs)
}

fn run_logs(runs: &Path) -> anyhow::Result<Vec<PathBuf>> {
    RunFolder::logs_in(runs).with_context(|| format!("cannot read {}", runs.display()))
}

/// A run that is just starting has an empty log, and so has one that was killed at that moment.
/// A log with a head file has begun, even if it has since been emptied or deleted.
fn has_begun(path: &Path) -> bool {
    let is_starting = || {
        path.metadata().is_ok_and(|it| it.len() == 0)
            && files::rotated(path).is_ok_and(|rotated| rotated.is_empty())
    };
    files::has_head(path) || files::has_files(path) && !(is_of_run(path) && is_starting())
}

fn is_of_run(log: &Path) -> bool {
    log.parent().is_some_and(RunFolder::is_named_like)
}

/// The state directory that `folder` is, or in which it is `runs` or the folder of one run.
fn state_dir_of(folder: &Path) -> Option<PathBuf> {
    let folder = files::real_path(folder);
    let holds = |dir: &&Path| *dir == folder || folder.starts_with(RunFolder::parent_in(dir));
    let is_state_dir = |dir: &&Path| store::is_in(dir) || RunFolder::parent_in(dir).is_dir();
    folder.ancestors().take(3).filter(holds).find(is_state_dir).map(Path::to_owned)
}

/// `reading 4 logs: audit.jsonl and 3 runs in DIR`, which names each folder once.
fn describe(sources: &[Source]) -> String {
    let paths = Vec::from_iter(sources.iter().map(|source| source.log.path()));
    let folders = Vec::from_iter(paths.chunk_by(|one, other| folder_of(one) == folder_of(other)));
    let part = |logs: &&[&Path]| {
        let (runs, gates): (Vec<&Path>, Vec<_>) = logs.iter().partition(|log| is_of_run(log));
        let gates = match gates[..] {
            [] => None,
            [only] => only.file_name().map(|name| name.display().to_string()),
            _ => Some(counted(gates.len() as u64, "gate")),
        };
        let runs = (!runs.is_empty()).then(|| counted(runs.len() as u64, "run"));
        let logs_there = Vec::from_iter(gates.into_iter().chain(runs)).join(" and ");
        format!("{logs_there} in {}", folder_of(logs[0]).display())
    };
    let mut parts = Vec::from_iter(folders.iter().take(MAX_NAMED).map(part));
    if folders.len() > MAX_NAMED {
        parts.push(counted((folders.len() - MAX_NAMED) as u64, "more folder"));
    }
    format!("reading {}: {}", counted(sources.len() as u64, "log"), parts.join(", "))
}

/// The folder of a gate's log, or the state directory of a run's.
fn folder_of(log: &Path) -> &Path {
    let folder = log.ancestors().nth(if is_of_run(log) { 2 } else { 1 }).unwrap_or(log);
    let is_state_dir =
        |dir: &&Path| !dir.as_os_str().is_empty() && RunFolder::parent_in(dir) == folder;
    folder.parent().filter(is_state_dir).unwrap_or(folder)
}
