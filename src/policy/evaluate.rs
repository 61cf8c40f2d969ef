//! Where verdicts are made. The proxy, `check`, the admin listener and replay all call
//! [`evaluate`].

use std::sync::Arc;
use std::time::Duration;

use http::HeaderValue;
use percent_encoding::percent_decode_str;

use super::client::{Client, Mode};
use super::entry::Resource;
use super::file::PolicyFile;
use super::site::{Block, OnUnreachable, Treatment};
use super::usage::{self, Intent, Notice, OptOutFiles, Purpose, Signal, SignalSource};
use crate::digest::Sha256;
use crate::{robots, text};

/// A request, and the settings that apply to it.
pub struct PolicyInput<'a> {
    /// With its query, as the client spelled it.
    pub path: &'a str,
    pub kind: RequestKind,
    pub agents: &'a Arc<[String]>,
    pub intent: Intent<'a>,
    pub mode: Mode,
    pub treatment: &'a Treatment,
    pub on_unreachable: OnUnreachable,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RequestKind {
    /// GET or HEAD, without an upgrade.
    Read,
    /// A CONNECT to a site that is not intercepted.
    Tunnel,
    Other,
}

/// What is known of a site's policy files.
#[derive(Clone, Copy)]
pub struct SiteFiles<'a> {
    pub robots: FileState<'a>,
    pub tdmrep: FileState<'a>,
    pub ai_txt: FileState<'a>,
    /// The site may show this request's credentials another robots.txt than the one that is known.
    pub varies_by_caller: bool,
}

#[derive(Clone, Copy)]
pub enum FileState<'a> {
    NotLoaded,
    Found(&'a PolicyFile),
    /// The site has said that it has none.
    Missing,
    Unreachable,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Action {
    /// There is no verdict without this file. Load it and evaluate again.
    Load(Resource),
    Forward(AllowReason),
    /// The client asks for robots.txt itself. Forwarding that would be a second fetch.
    AnswerRobotsTxt,
    Refuse(Denial),
}

/// Why a request is forwarded.
#[derive(Clone, Debug, PartialEq)]
pub enum AllowReason {
    RobotsAllowed,
    RobotsMissing,
    /// Under `on_unreachable = "allow"`.
    RobotsUnreachable,
    /// With the operator's reason.
    SiteExempt(Arc<str>),
    /// With the operator's reason.
    Tunnel(Arc<str>),
    /// It would be refused, but for report mode.
    ReportMode(Denial),
}

#[derive(Clone, Debug, PartialEq)]
pub enum Denial {
    SiteBlocked(Block),
    /// A reload ended the site's `tunnel` while a CONNECT to it waited.
    NoLongerTunnel,
    RobotsDisallowed,
    RobotsUnreachable,
    UsageReserved(Signal),
}

/// What the site's files say about a request, whatever the verdict. It goes into the audit log.
#[derive(Debug, Default)]
pub struct Evidence {
    pub robots_sha256: Option<Sha256>,
    pub matched_agent: Option<String>,
    /// The winning rule and its line.
    pub rule: Option<(String, u32)>,
    pub crawl_delay: Option<Duration>,
    pub tdmrep_sha256: Option<Sha256>,
    pub ai_txt_sha256: Option<Sha256>,
    /// The opt-out files that could not be fetched, and so count as absent.
    pub unreachable: Vec<SignalSource>,
    pub signals: Vec<Signal>,
    pub notices: Vec<Notice>,
}

/// Applies the operator's override or `[[site]]` entry, then robots.txt, then the opt-outs.
pub fn evaluate(input: &PolicyInput<'_>, files: SiteFiles<'_>) -> (Action, Evidence) {
    let mut evidence = Evidence::default();
    let action = match (input.treatment, input.kind) {
        (Treatment::Block(block), _) => Action::Refuse(Denial::SiteBlocked(block.clone())),
        (Treatment::Tunnel(why), RequestKind::Tunnel) => {
            match apply_files(input, files, &mut evidence) {
                Action::Forward(_) => Action::Forward(AllowReason::Tunnel(why.clone())),
                other => apply_mode(other, input),
            }
        }
        (_, RequestKind::Tunnel) => Action::Refuse(Denial::NoLongerTunnel),
        (Treatment::Exempt(why), _) => Action::Forward(AllowReason::SiteExempt(why.clone())),
        _ => apply_mode(apply_files(input, files, &mut evidence), input),
    };
    (action, evidence)
}

/// The tokens whose rules apply. The User-Agent counts only where no agents are configured.
pub fn agents(client: &Client, user_agent: Option<&HeaderValue>) -> Arc<[String]> {
    match user_agent.filter(|_| client.agents.is_empty()) {
        Some(header) => {
            let header = text::lossy(header.as_bytes());
            robots::product_tokens(&header).map(str::to_owned).collect()
        }
        None => client.agents.clone(),
    }
}

fn apply_files(input: &PolicyInput<'_>, files: SiteFiles<'_>, evidence: &mut Evidence) -> Action {
    let (agents, path) = (&input.agents[..], input.path);
    let reason = match files.robots {
        FileState::NotLoaded => return Action::Load(Resource::Robots),
        FileState::Found(_) => AllowReason::RobotsAllowed,
        FileState::Missing => AllowReason::RobotsMissing,
        FileState::Unreachable
            if input.on_unreachable == OnUnreachable::Allow && !input.is_for_robots_txt() =>
        {
            AllowReason::RobotsUnreachable
        }
        FileState::Unreachable => return Action::Refuse(Denial::RobotsUnreachable),
    };

    let robots = files.robots.found().and_then(PolicyFile::robots);
    if let Some(robots) = robots {
        let verdict = robots.check(agents, path);
        evidence.robots_sha256 = files.robots.found().map(|file| file.sha256);
        evidence.matched_agent = verdict.matched_agent().map(str::to_owned);
        evidence.rule = verdict.rule().map(|rule| (rule.text().into(), rule.line()));
        evidence.crawl_delay = verdict.crawl_delay();
        evidence.notices = usage::licenses(robots);
        if !verdict.is_allowed() {
            evidence.signals = OptOutFiles { robots: Some(robots), ..OptOutFiles::default() }
                .signals(agents, path);
            return Action::Refuse(Denial::RobotsDisallowed);
        }
    }
    match input.is_for_robots_txt() {
        true if files.varies_by_caller => Action::Forward(reason),
        true => Action::AnswerRobotsTxt,
        false => apply_opt_outs(input, files, evidence).unwrap_or(Action::Forward(reason)),
    }
}

/// `None` if no file reserves the request. A file is loaded only for a purpose that it can reserve,
/// and ai.txt only while nothing else has.
fn apply_opt_outs(
    input: &PolicyInput<'_>,
    files: SiteFiles<'_>,
    evidence: &mut Evidence,
) -> Option<Action> {
    let (agents, path, intent) = (&input.agents[..], input.path, input.intent);
    let robots = files.robots.found().and_then(PolicyFile::robots);
    let mut consulted = OptOutFiles { robots, ..OptOutFiles::default() };
    if usage::includes_mining(intent.purposes) {
        match files.tdmrep {
            FileState::NotLoaded => return Some(Action::Load(Resource::Tdmrep)),
            FileState::Unreachable => evidence.unreachable.push(SignalSource::Tdmrep),
            FileState::Missing => {}
            FileState::Found(file) => {
                (consulted.tdmrep, evidence.tdmrep_sha256) = (file.tdmrep(), Some(file.sha256));
            }
        }
    }
    evidence.signals = consulted.signals(agents, path);
    if intent.purposes.contains(&Purpose::AiTrain)
        && usage::reserving(&evidence.signals, intent).is_none()
    {
        match files.ai_txt {
            FileState::NotLoaded => return Some(Action::Load(Resource::AiTxt)),
            FileState::Unreachable => evidence.unreachable.push(SignalSource::AiTxt),
            FileState::Missing => {}
            FileState::Found(file) => {
                (consulted.ai_txt, evidence.ai_txt_sha256) = (file.robots(), Some(file.sha256));
                evidence.signals = consulted.signals(agents, path);
            }
        }
    }
    let signal = usage::reserving(&evidence.signals, intent)?;
    Some(Action::Refuse(Denial::UsageReserved(signal.clone())))
}

/// Report mode forwards what the site's own files would refuse.
fn apply_mode(action: Action, input: &PolicyInput<'_>) -> Action {
    match action {
        Action::Refuse(denial) if input.mode == Mode::Report && !input.is_for_robots_txt() => {
            Action::Forward(AllowReason::ReportMode(denial))
        }
        other => other,
    }
}

impl PolicyInput<'_> {
    /// Whether a Retry-After on robots.txt backs the host off. It does not where the operator has
    /// chosen that trouble with robots.txt stops no page.
    pub fn obeys_robots_retry_after(&self) -> bool {
        self.mode == Mode::Enforce && self.on_unreachable == OnUnreachable::Deny
    }

    pub fn is_for_robots_txt(&self) -> bool {
        self.kind == RequestKind::Read
            && percent_decode_str(self.path).eq(Resource::Robots.path().bytes())
    }
}

impl<'a> SiteFiles<'a> {
    /// The files of a site that has no other than robots.txt.
    pub fn only(robots: FileState<'a>) -> Self {
        let missing = FileState::Missing;
        Self { robots, tdmrep: missing, ai_txt: missing, varies_by_caller: false }
    }
}

impl<'a> FileState<'a> {
    fn found(self) -> Option<&'a PolicyFile> {
        match self {
            Self::Found(file) => Some(file),
            Self::NotLoaded | Self::Missing | Self::Unreachable => None,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::FileState::{Found, Missing, NotLoaded, Unreachable};
    use super::*;

    const BLOCK: Block = Block::Setting(None);
    const RULES: &str = "User-agent: *\nDisallow: /private\nCrawl-delay: 2\n";
    const RESERVED: &str = r#"[{"location": "/", "tdm-reservation": 1}]"#;

    fn file(resource: Resource, text: &'static str) -> PolicyFile {
        PolicyFile::parse(resource, Sha256::of(text.as_bytes()), text.into())
    }

    fn get<'a>(path: &'a str, agents: &'a Arc<[String]>) -> PolicyInput<'a> {
        PolicyInput {
            path,
            kind: RequestKind::Read,
            agents,
            intent: Intent::default(),
            mode: Mode::Enforce,
            treatment: &Treatment::Check,
            on_unreachable: OnUnreachable::Deny,
        }
    }

    fn intent(purposes: &[Purpose]) -> Intent<'_> {
        Intent { purposes, content_use: None }
    }

    fn action(input: PolicyInput<'_>, robots: FileState<'_>, tdmrep: FileState<'_>) -> Action {
        evaluate(&input, SiteFiles { tdmrep, ..SiteFiles::only(robots) }).0
    }

    #[test]
    fn a_file_is_asked_for_only_when_the_verdict_depends_on_it() {
        let (rules, agents) = (file(Resource::Robots, RULES), Arc::default());
        let training =
            |path| PolicyInput { intent: intent(&[Purpose::AiTrain]), ..get(path, &agents) };
        assert_eq!(action(training("/"), NotLoaded, NotLoaded), Action::Load(Resource::Robots));
        assert_eq!(action(training("/"), Found(&rules), NotLoaded), Action::Load(Resource::Tdmrep));
        assert_eq!(
            action(training("/private"), Found(&rules), NotLoaded),
            Action::Refuse(Denial::RobotsDisallowed)
        );
        let search = PolicyInput { intent: intent(&[Purpose::Search]), ..get("/", &agents) };
        assert_eq!(action(search, Missing, NotLoaded), Action::Forward(AllowReason::RobotsMissing));
        let blocked = PolicyInput { treatment: &Treatment::Block(BLOCK), ..training("/") };
        assert_eq!(
            action(blocked, NotLoaded, NotLoaded),
            Action::Refuse(Denial::SiteBlocked(BLOCK))
        );
    }

    #[test]
    fn report_mode_forwards_what_the_site_refuses_and_not_what_the_operator_does() {
        let (rules, tdmrep) = (file(Resource::Robots, RULES), file(Resource::Tdmrep, RESERVED));
        let (agents, intent) = (Arc::default(), intent(&[Purpose::AiTrain]));
        let report = |path| PolicyInput { mode: Mode::Report, intent, ..get(path, &agents) };
        let reported = |path, robots| match action(report(path), robots, Found(&tdmrep)) {
            Action::Forward(AllowReason::ReportMode(denial)) => denial,
            other => panic!("{other:?}"),
        };
        assert_eq!(reported("/private", Found(&rules)), Denial::RobotsDisallowed);
        assert_eq!(reported("/", Unreachable), Denial::RobotsUnreachable);
        assert!(matches!(reported("/", Found(&rules)), Denial::UsageReserved(_)));

        let blocked = PolicyInput { treatment: &Treatment::Block(BLOCK), ..report("/") };
        assert_eq!(action(blocked, Missing, Missing), Action::Refuse(Denial::SiteBlocked(BLOCK)));
        let connect = PolicyInput { kind: RequestKind::Tunnel, ..report("/") };
        assert_eq!(action(connect, Missing, Missing), Action::Refuse(Denial::NoLongerTunnel));
    }

    #[test]
    fn no_lenient_setting_forwards_a_request_for_robots_txt() {
        let (rules, agents) = (file(Resource::Robots, RULES), Arc::default());
        let lenient = || PolicyInput {
            mode: Mode::Report,
            on_unreachable: OnUnreachable::Allow,
            ..get("/robots%2Etxt", &agents)
        };
        assert_eq!(action(lenient(), Found(&rules), NotLoaded), Action::AnswerRobotsTxt);
        assert_eq!(action(lenient(), Missing, NotLoaded), Action::AnswerRobotsTxt);
        assert_eq!(
            action(lenient(), Unreachable, NotLoaded),
            Action::Refuse(Denial::RobotsUnreachable)
        );
    }

    #[test]
    fn a_refusal_comes_with_its_evidence() {
        let (rules, agents) = (file(Resource::Robots, RULES), Arc::default());
        let files = SiteFiles::only(Found(&rules));
        let (_, evidence) = evaluate(&get("/private/a", &agents), files);
        assert_eq!(evidence.rule, Some(("Disallow: /private".into(), 2)));
        assert_eq!(evidence.robots_sha256, Some(rules.sha256));
        assert_eq!(evidence.crawl_delay, Some(Duration::from_secs(2)));
    }
}
