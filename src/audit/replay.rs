//! Derives logged verdicts again, from the stored files and the logged agents.

use std::path::PathBuf;
use std::rc::Rc;

use jiff::Timestamp;
use quick_cache::Weighter;
use quick_cache::unsync::Cache;
use serde::Serialize;
use serde_json::json;

use super::id::Id;
use super::link::{MASK, RELEASE};
use super::read::{Event, LogRecord};
use super::record::{Decision, Reason, Response, Verdict};
use crate::digest::Sha256;
use crate::policy::client::Mode;
use crate::policy::entry::Resource;
use crate::policy::evaluate::{
    Action, Denial, FileState, PolicyInput, RequestKind, SiteFiles, evaluate,
};
use crate::policy::file::PolicyFile;
use crate::policy::site::{OnUnreachable, Treatment};
use crate::policy::usage::{self, ContentUse, Intent, Purpose};
use crate::store;

/// The memory for parsed files.
const PARSED_BYTES: u64 = 96 << 20;
/// How many requests in flight have their purposes remembered.
const IN_FLIGHT: usize = 100_000;

pub struct Replay {
    state_dir: PathBuf,
    /// Opened for the first file that is cited: a log that cites none needs no store.
    store: Option<store::Reader>,
    /// A file cited before this time may have been pruned by `audit.keep`.
    kept_since: Option<Timestamp>,
    /// None where the store lacks the file.
    parsed: Cache<(Resource, Sha256), Option<Rc<PolicyFile>>, ByHeapSize>,
    intents: Cache<Id, (Vec<Purpose>, Option<ContentUse>)>,
    /// The release that wrote the current records, if it is not this one.
    other_version: Option<String>,
}

/// What replaying one record showed.
pub enum Finding {
    Agrees,
    /// The decision cites no stored file.
    NoFile,
    Redacted,
    Pruned,
    /// The store lacks a cited file, and pruning does not explain that.
    Lost(Sha256),
    Differs(String),
    /// A corrected matcher is no forgery.
    DiffersFromVersion(String, String),
}

#[derive(Clone)]
struct ByHeapSize;

impl Replay {
    pub fn new(state_dir: PathBuf, kept_since: Option<Timestamp>) -> Self {
        Self {
            state_dir,
            store: None,
            kept_since,
            parsed: Cache::with_weighter(PARSED_BYTES, ByHeapSize),
            intents: Cache::new(IN_FLIGHT),
            other_version: None,
        }
    }

    /// Every decision and retry has a finding. A response has one only if it differs.
    pub fn check(&mut self, record: &LogRecord) -> Result<Option<Finding>, store::Error> {
        if let Some(version) = &record.version {
            self.other_version = (version != RELEASE).then(|| version.clone());
        }
        Ok(match &record.event {
            Event::Decision(decision) => Some(self.check_decision(record.time, decision)?),
            Event::Retry(retry) => Some(self.check_decision(record.time, &retry.decision)?),
            Event::Response(response) => self.check_response(response),
            _ => None,
        })
    }

    fn check_decision(
        &mut self,
        time: Timestamp,
        logged: &Decision,
    ) -> Result<Finding, store::Error> {
        if logged.is_forwarded()
            && !logged.intent().is_empty()
            && logged.reason != Reason::SiteExempt
        {
            self.intents.insert(logged.id, (logged.purposes.to_vec(), logged.content_use));
        }
        if let Err(contradiction) = check_coherence(logged) {
            return Ok(self.differs(contradiction));
        }
        let cited = [
            (Resource::Robots, logged.robots_sha256),
            (Resource::Tdmrep, logged.tdmrep_sha256),
            (Resource::AiTxt, logged.ai_txt_sha256),
        ];
        if cited.iter().all(|(_, sha256)| sha256.is_none()) {
            return Ok(Finding::NoFile);
        }
        let path = logged.origin_and_path().map_or("", |(_, path)| path);
        if logged.redacted && path.contains(MASK) {
            return Ok(Finding::Redacted);
        }
        let mut files = [None, None, None];
        for (file, (resource, sha256)) in files.iter_mut().zip(cited) {
            let Some(sha256) = sha256 else { continue };
            *file = match self.file(resource, sha256)? {
                None if self.kept_since.is_some_and(|since| time < since) => {
                    return Ok(Finding::Pruned);
                }
                None => return Ok(Finding::Lost(sha256)),
                found => found,
            };
        }
        let [robots, tdmrep, ai_txt] = files
            .each_ref()
            .map(|file| file.as_deref().map_or(FileState::Missing, FileState::Found));
        Ok(match compare(logged, path, SiteFiles { tdmrep, ai_txt, ..SiteFiles::only(robots) }) {
            Ok(()) => Finding::Agrees,
            Err(difference) => {
                self.differs(format!("{}: {difference}", logged.url.as_deref().unwrap_or("no URL")))
            }
        })
    }

    /// Headers and pages are not stored, so only the step from their signals to the outcome is checked.
    fn check_response(&mut self, logged: &Response) -> Option<Finding> {
        let (_, (purposes, content_use)) = self.intents.remove(&logged.id)?;
        let intent = Intent { purposes: &purposes, content_use };
        let reserved = usage::reserving(&logged.signals, intent).is_some();
        same("reserved", logged.reserved, reserved).err().map(|difference| self.differs(difference))
    }

    fn differs(&self, difference: String) -> Finding {
        match &self.other_version {
            Some(version) => Finding::DiffersFromVersion(difference, version.clone()),
            None => Finding::Differs(difference),
        }
    }

    fn file(
        &mut self,
        resource: Resource,
        sha256: Sha256,
    ) -> Result<Option<Rc<PolicyFile>>, store::Error> {
        if let Some(file) = self.parsed.get(&(resource, sha256)) {
            return Ok(file.clone());
        }
        let store = match &mut self.store {
            Some(store) => store,
            None => self.store.insert(store::Reader::open(&self.state_dir)?),
        };
        let parse = |bytes| Rc::new(PolicyFile::parse(resource, sha256, bytes));
        let file = store.file(&sha256)?.map(Into::into).map(parse);
        self.parsed.insert((resource, sha256), file.clone());
        Ok(file)
    }
}

impl<K> Weighter<K, Option<Rc<PolicyFile>>> for ByHeapSize {
    fn weight(&self, _: &K, file: &Option<Rc<PolicyFile>>) -> u64 {
        (512 + file.as_ref().map_or(0, |file| file.size())) as u64
    }
}

/// What must hold between a decision's own fields.
fn check_coherence(logged: &Decision) -> Result<(), String> {
    use Reason::*;
    let reason = logged.reason.as_str();
    let verdict = match logged.reason {
        RobotsAllowed | RobotsMissing | RobotsTxt | SiteExempt | Tunnel => Verdict::Allow,
        RobotsUnreachable => logged.verdict,
        _ => Verdict::Deny,
    };
    same("verdict", logged.verdict.as_str(), verdict.as_str())?;
    let is_reserved = usage::reserving(&logged.signals, logged.intent()).is_some();
    match logged.reason {
        RobotsAllowed | RobotsDisallowed if logged.robots_sha256.is_none() => {
            Err(format!("the reason is {reason}, but no robots.txt is cited"))
        }
        RobotsMissing if logged.robots_sha256.is_some() => {
            Err(format!("the reason is {reason}, but a robots.txt is cited"))
        }
        RobotsAllowed | RobotsMissing | Tunnel if is_reserved => {
            Err(format!("the reason is {reason}, but a signal reserves one of the purposes"))
        }
        UsageReserved if !is_reserved => {
            Err(format!("the reason is {reason}, but no signal reserves any of the purposes"))
        }
        _ => Ok(()),
    }
}

/// Evaluates the request again. The operator's settings are not stored, so it is what the site's
/// files say that is compared.
fn compare(logged: &Decision, path: &str, files: SiteFiles<'_>) -> Result<(), String> {
    // The kind matters only for a crawler's own read of robots.txt, which no opt-out covers.
    let is_read =
        matches!(logged.method.as_deref(), Some("GET" | "HEAD")) && logged.signals.is_empty();
    let input = PolicyInput {
        path,
        kind: if is_read { RequestKind::Read } else { RequestKind::Other },
        agents: &logged.agents[..].into(),
        intent: logged.intent(),
        mode: Mode::Enforce,
        treatment: &Treatment::Check,
        on_unreachable: OnUnreachable::Deny,
    };
    let (action, evidence) = evaluate(&input, files);
    if evidence.robots_sha256.is_some() {
        let (reason, (rule, rule_line)) = (logged.reason.as_str(), evidence.rule.unzip());
        match (logged.reason, action == Action::Refuse(Denial::RobotsDisallowed)) {
            (Reason::RobotsDisallowed, false) => {
                return Err(format!("the reason is {reason}, but robots.txt allows it"));
            }
            (Reason::RobotsAllowed | Reason::Tunnel | Reason::UsageReserved, true) => {
                let rule = rule.unwrap_or_default();
                return Err(format!(
                    "the reason is {reason}, but robots.txt disallows it ({rule})"
                ));
            }
            _ => {}
        }
        same("rule", logged.rule.as_deref(), rule.as_deref())?;
        same("rule_line", logged.rule_line, rule_line)?;
        same("matched_agent", logged.agent(), evidence.matched_agent.as_deref().unwrap_or("*"))?;
    }
    // A request that ended early may not have looked for signals.
    let got_to_signals =
        matches!(logged.reason, Reason::RobotsAllowed | Reason::RobotsMissing | Reason::Tunnel);
    if !got_to_signals && logged.signals.is_empty() {
        return Ok(());
    }
    same("signals", &*logged.signals, &*evidence.signals)
}

fn same<T: PartialEq + Serialize>(field: &str, logged: T, derived: T) -> Result<(), String> {
    match logged == derived {
        true => Ok(()),
        false => Err(format!("{field} is {}, but replay gives {}", json!(logged), json!(derived))),
    }
}
