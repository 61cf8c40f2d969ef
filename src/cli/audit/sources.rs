//! Finds the logs that a command reads: those that are named, or all of the state directory.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use anyhow::{Context, bail};
use nix::errno::Errno;
use nix::unistd::{AccessFlags, access};

use super::wording::{counted, number};
use crate::audit::files;
use crate::audit::read::Log;
use crate::cli::args::GlobalArgs;
use crate::cli::output::say;
use crate::run::{RunFolder, shell};
use crate::store;
use crate::text::printable;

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
            files => files.iter().map(|file| format!(" {}", shell::shown(file))).collect(),
        }
    }

    /// The logs that there are now, and a finder for later ones. A state directory that has no log
    /// yet is an error, unless the caller `can_wait`.
    pub fn find(
        self,
        global: &GlobalArgs,
        can_wait: bool,
    ) -> anyhow::Result<(Vec<Source>, Finder)> {
        if self.last_run {
            return Ok((vec![last_run(global)?], Finder::default()));
        }
        if self.files.is_empty() {
            of_settings(global, can_wait)
        } else {
            named(self.files, global)
        }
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

/// A number for each log. Those of one state directory get the same, since they share a clock.
pub fn machines(sources: &[Source]) -> Vec<usize> {
    let mut numbers = HashMap::new();
    let number = |(index, source): (usize, &Source)| {
        let folder = files::real_path(source.log.path()).parent().map(Path::to_owned);
        let state_dir = source.state_dir.clone().or_else(|| state_dir_of(&folder?));
        state_dir.map_or(index, |dir| *numbers.entry(files::real_path(&dir)).or_insert(index))
    };
    sources.iter().enumerate().map(number).collect()
}

fn last_run(global: &GlobalArgs) -> anyhow::Result<Source> {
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
    say(printable(&format!("reading the newest run's log, {}", path.display())));
    Ok(Source { log: Log::Run(path), state_dir: Some(state_dir) })
}

fn of_settings(global: &GlobalArgs, can_wait: bool) -> anyhow::Result<(Vec<Source>, Finder)> {
    let (settings, own_dir) = (global.settings()?, global.private_settings()?.state_dir);
    let (path, gate_dir) = (settings.audit_path(), settings.state_dir);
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
    match (&sources[..], left_out) {
        ([], None) if can_wait => say(printable(&format!("{} yet; waiting", absent()))),
        ([], left_out) => bail!(
            "{}, and no run has left one; name the log's files, or give the --config or \
             --state-dir that the gate had",
            left_out.unwrap_or_else(absent)
        ),
        ([only], None) if only.log.path() == path => {}
        (_, None) => say(printable(&describe(&sources))),
        (_, Some(left_out)) => say(printable(&format!("{left_out}; {}", describe(&sources)))),
    }
    Ok((sources, finder))
}

fn named(paths: Vec<PathBuf>, global: &GlobalArgs) -> anyhow::Result<(Vec<Source>, Finder)> {
    let (folders, mut paths): (Vec<_>, Vec<_>) = paths.into_iter().partition(|it| it.is_dir());
    // A folder's own store is used, unless `--state-dir` names another for the only folder.
    let uses_own_stores = folders.len() > 1 || global.state_dir.is_none();
    let mut finder = Finder::default();
    for folder in &folders {
        if !logs_in(folder)?.iter().any(|path| files::has_files(path)) {
            let absent = files::log_in(folder);
            bail!("cannot read {}: the folder has no log, of a gate or a run", absent.display());
        }
        let state_dir = state_dir_of(folder).filter(|_| uses_own_stores);
        finder.folders.push((folder.clone(), state_dir));
    }
    let mut sources = finder.new_logs()?;
    if sources.len() > folders.len() {
        say(printable(&describe(&sources)));
    }
    if !paths.is_empty() {
        // The files may be the archived part of a gate's log, which must be read as one with the rest.
        for Source { log, .. } in sources.extract_if(.., |it| matches!(it.log, Log::Live(_))) {
            let live = files::real_path(log.path());
            let rotated = files::rotated(&live);
            paths.extend(rotated.with_context(|| format!("cannot read {}", live.display()))?);
            paths.extend(live.exists().then_some(live));
        }
        let logs = Log::of_files(paths)?.into_iter();
        sources.extend(logs.map(|log| Source { log, state_dir: None }));
        finder = Finder::default();
    }
    Ok((sources, finder))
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
/// The empty log of a run that ended cleanly has been cut.
fn has_begun(path: &Path) -> bool {
    let is_starting = || {
        path.metadata().is_ok_and(|it| it.len() == 0)
            && files::saved_head(path).is_none()
            && files::rotated(path).is_ok_and(|rotated| rotated.is_empty())
    };
    files::has_files(path) && !(is_of_run(path) && is_starting())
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

/// `reading 3 logs: …`, in one line however many runs there are.
fn describe(sources: &[Source]) -> String {
    let paths = sources.iter().map(|source| source.log.path());
    let (runs, others): (Vec<_>, Vec<_>) =
        paths.partition(|path| sources.len() > MAX_NAMED && is_of_run(path));
    let mut parts =
        Vec::from_iter(others.iter().take(MAX_NAMED).map(|it| it.display().to_string()));
    if others.len() > MAX_NAMED {
        parts.push(format!("{} more of gates", number((others.len() - MAX_NAMED) as u64)));
    }
    let parent = |log: &Path| log.ancestors().nth(2).map(Path::to_owned).unwrap_or_default();
    for runs in runs.chunk_by(|one, other| parent(one) == parent(other)) {
        let count = counted(runs.len() as u64, "run");
        parts.push(format!("{count} in {}", parent(runs[0]).display()));
    }
    format!("reading {}: {}", counted(sources.len() as u64, "log"), parts.join(", "))
}
