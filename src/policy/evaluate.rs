//! Where verdicts are made. The proxy, `check`, the admin listener and replay all call
//! [`evaluate`].

use std::sync::Arc;
use std::time::Duration;

use http::HeaderValue;
use percent_encoding::percent_decode_str;

use super::client::{Client, Mode};
use super::entry::Resource;
use super::file::PolicyFile;
use super::identity::tokens_in;
use super::site::{OnUnreachable, Treatment};
use super::usage::{self, Intent, Notice, OptOutFiles, Purpose, Signal, SignalSource};
use super::verdict::{Outcome, Reason, Refusal};
use crate::digest::Sha256;
use crate::text;

/// A request, and the settings that apply to it.
pub struct PolicyInput<'a> {
    /// The path and query, as the client spelled them.
    pub path: &'a str,
    pub kind: RequestKind,
    pub agents: &'a Arc<[String]>,
    pub intent: Intent<'a>,
    pub mode: Mode,
    pub treatment: &'a Treatment,
    /// Whether an exempt request still keeps the Crawl-delay, as it does if only some clients are
    /// exempt: the site has asked that pace of all the gate's clients together.
    pub keeps_crawl_delay: bool,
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
    /// Why robots.txt is unreachable, if it is.
    pub failure: Option<&'a str>,
    /// The site may show this request's credentials another robots.txt than the one that is known.
    pub varies_by_caller: bool,
}

#[derive(Clone, Copy)]
pub enum FileState<'a> {
    NotLoaded,
    Found(&'a PolicyFile),
    /// The site has said that it has no such file.
    Missing,
    Unreachable,
}

/// What [`evaluate`] tells its caller to do with a request.
#[derive(Clone, Debug, PartialEq)]
pub enum Action {
    /// There is no verdict without this file. Load it and evaluate again.
    Load(Resource),
    Forward(Outcome),
    /// The client asks for robots.txt itself. Answer from the cache, since forwarding the request
    /// would be a second fetch.
    AnswerRobotsTxt,
    Refuse(Refusal),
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
        (Treatment::Block(block), _) => Action::Refuse(block.into()),
        (Treatment::Passthrough(why), _) => {
            Action::Forward(Outcome::allowed(Reason::Passthrough, Some(why)))
        }
        (Treatment::Tunnel(why), RequestKind::Tunnel) => {
            match apply_files(input, files, &mut evidence) {
                Action::Forward(_) => Action::Forward(Outcome::allowed(Reason::Tunnel, Some(why))),
                other => apply_mode(other, input),
            }
        }
        (_, RequestKind::Tunnel) => {
            let why = "the site stopped being a tunnel while the CONNECT waited; connect again";
            Action::Refuse(
                Refusal::new(Reason::Overloaded, why).governed_by("tunnel in a [[site]]"),
            )
        }
        (Treatment::Exempt(why), _) if !(input.keeps_crawl_delay && input.is_for_robots_txt()) => {
            read_crawl_delay(input, files, &mut evidence)
                .unwrap_or_else(|| Action::Forward(Outcome::allowed(Reason::SiteExempt, Some(why))))
        }
        _ => apply_mode(apply_files(input, files, &mut evidence), input),
    };
    (action, evidence)
}

/// The tokens whose rules apply. The User-Agent counts only where no agents are configured.
pub fn agents(client: &Client, user_agent: Option<&HeaderValue>) -> Arc<[String]> {
    match user_agent.filter(|_| client.agents.is_empty()) {
        Some(header) => tokens_in(&text::lossy(header.as_bytes())),
        None => client.agents.clone(),
    }
}

fn apply_files(input: &PolicyInput<'_>, files: SiteFiles<'_>, evidence: &mut Evidence) -> Action {
    let PolicyInput { agents, path, .. } = *input;
    let allowed = match files.robots {
        FileState::NotLoaded => return Action::Load(Resource::Robots),
        FileState::Found(_) => Outcome::allowed(Reason::RobotsAllowed, None),
        FileState::Missing => Outcome::allowed(Reason::RobotsMissing, None),
        FileState::Unreachable
            if input.on_unreachable == OnUnreachable::Allow && !input.is_for_robots_txt() =>
        {
            Outcome::allowed(Reason::RobotsUnreachable, files.failure)
        }
        FileState::Unreachable => {
            let cause = files.failure.unwrap_or("no answer");
            let why = format!("the site's robots.txt cannot be fetched: {cause}");
            let refusal = Refusal::new(Reason::RobotsUnreachable, why);
            return Action::Refuse(refusal.governed_by("robots.on_unreachable"));
        }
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
            let refusal =
                Refusal::new(Reason::RobotsDisallowed, "the site's robots.txt disallows it");
            return Action::Refuse(
                refusal.governed_by("exempt in a [[site]], if you have the site's permission"),
            );
        }
    }
    match input.is_for_robots_txt() {
        true if files.varies_by_caller => Action::Forward(allowed),
        true => Action::AnswerRobotsTxt,
        false => apply_opt_outs(input, files, evidence).unwrap_or(Action::Forward(allowed)),
    }
}

/// Reads robots.txt for an exempt request that keeps its Crawl-delay. Returns `None` once the request
/// may go on, which it may whatever the file says, and also without the file.
fn read_crawl_delay(
    input: &PolicyInput<'_>,
    files: SiteFiles<'_>,
    evidence: &mut Evidence,
) -> Option<Action> {
    match files.robots {
        _ if !input.keeps_crawl_delay => None,
        FileState::NotLoaded => Some(Action::Load(Resource::Robots)),
        robots => {
            let verdict = robots.found()?.robots()?.check(input.agents, input.path);
            evidence.matched_agent = verdict.matched_agent().map(str::to_owned);
            evidence.crawl_delay = verdict.crawl_delay();
            None
        }
    }
}

/// Returns `None` if no file reserves the request. A file is loaded only for a purpose that it can
/// reserve, and ai.txt only if no other file has reserved the request.
fn apply_opt_outs(
    input: &PolicyInput<'_>,
    files: SiteFiles<'_>,
    evidence: &mut Evidence,
) -> Option<Action> {
    let PolicyInput { agents, path, intent, .. } = *input;
    let robots = files.robots.found().and_then(PolicyFile::robots);
    let mut consulted = OptOutFiles { robots, ..OptOutFiles::default() };
    if usage::includes_mining(intent.purposes) {
        match files.tdmrep {
            FileState::NotLoaded => return Some(Action::Load(Resource::Tdmrep)),
            FileState::Unreachable => evidence.unreachable.push(SignalSource::Tdmrep),
            FileState::Missing => {}
            FileState::Found(file) => {
                consulted.tdmrep = file.tdmrep();
                evidence.tdmrep_sha256 = Some(file.sha256);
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
                consulted.ai_txt = file.robots();
                evidence.ai_txt_sha256 = Some(file.sha256);
                evidence.signals = consulted.signals(agents, path);
            }
        }
    }
    let signal = usage::reserving(&evidence.signals, intent)?;
    Some(Action::Refuse(signal.into()))
}

/// A dry run forwards what the site's own files would refuse. Only `observe` lets a crawler ask the
/// site for a robots.txt that the gate could not get.
fn apply_mode(action: Action, input: &PolicyInput<'_>) -> Action {
    let forwards = || match input.mode {
        Mode::Enforce => false,
        Mode::Report => !input.is_for_robots_txt(),
        Mode::Observe => true,
    };
    match action {
        Action::Refuse(refusal) if forwards() => {
            Action::Forward(Outcome { enforced: false, ..Outcome::refused(&refusal) })
        }
        other => other,
    }
}

impl Action {
    /// The verdict as the audit log records it, or `None` while a file is still to be loaded.
    pub fn into_outcome(self) -> Option<Outcome> {
        match self {
            Self::Load(_) => None,
            Self::Forward(outcome) => Some(outcome),
            Self::AnswerRobotsTxt => Some(Outcome::ROBOTS_TXT),
            Self::Refuse(refusal) => Some(Outcome::refused(&refusal)),
        }
    }
}

impl From<&Signal> for Refusal {
    fn from(Signal { signal, source, content_use, .. }: &Signal) -> Self {
        Self::new(
            Reason::UsageReserved,
            format!("the site has opted out of this use: {signal} ({source})"),
        )
        .governed_by(content_use.map_or("purposes", |_| "purposes and content_use"))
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
    /// The files of a site that has no policy file but robots.txt.
    pub fn only(robots: FileState<'a>) -> Self {
        let missing = FileState::Missing;
        Self { robots, tdmrep: missing, ai_txt: missing, failure: None, varies_by_caller: false }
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
    use crate::policy::site::Block;
    use crate::policy::verdict::Verdict;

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
            keeps_crawl_delay: false,
            on_unreachable: OnUnreachable::Deny,
        }
    }

    fn intent(purposes: &[Purpose]) -> Intent<'_> {
        Intent { purposes, content_use: None }
    }

    fn action(input: PolicyInput<'_>, robots: FileState<'_>, tdmrep: FileState<'_>) -> Action {
        evaluate(&input, SiteFiles { tdmrep, ..SiteFiles::only(robots) }).0
    }

    fn refusal(action: Action) -> Refusal {
        let Action::Refuse(refusal) = action else { panic!("{action:?}") };
        refusal
    }

    #[test]
    fn a_file_is_asked_for_only_when_the_verdict_depends_on_it() {
        let (rules, agents) = (file(Resource::Robots, RULES), Arc::default());
        let training =
            |path| PolicyInput { intent: intent(&[Purpose::AiTrain]), ..get(path, &agents) };
        assert_eq!(action(training("/"), NotLoaded, NotLoaded), Action::Load(Resource::Robots));
        assert_eq!(action(training("/"), Found(&rules), NotLoaded), Action::Load(Resource::Tdmrep));
        assert_eq!(
            refusal(action(training("/private"), Found(&rules), NotLoaded)).reason,
            Reason::RobotsDisallowed
        );
        let search = PolicyInput { intent: intent(&[Purpose::Search]), ..get("/", &agents) };
        let missing = Outcome::allowed(Reason::RobotsMissing, None);
        assert_eq!(action(search, Missing, NotLoaded), Action::Forward(missing));
        let blocked = PolicyInput { treatment: &Treatment::Block(BLOCK), ..training("/") };
        assert_eq!(refusal(action(blocked, NotLoaded, NotLoaded)), (&BLOCK).into());
    }

    #[test]
    fn report_mode_forwards_what_the_site_refuses_and_not_what_the_operator_does() {
        let (rules, tdmrep) = (file(Resource::Robots, RULES), file(Resource::Tdmrep, RESERVED));
        let (agents, intent) = (Arc::default(), intent(&[Purpose::AiTrain]));
        let report = |path| PolicyInput { mode: Mode::Report, intent, ..get(path, &agents) };
        let reported = |path, robots| match action(report(path), robots, Found(&tdmrep)) {
            Action::Forward(Outcome {
                verdict: Verdict::Deny, enforced: false, reason, ..
            }) => reason,
            other => panic!("{other:?}"),
        };
        assert_eq!(reported("/private", Found(&rules)), Reason::RobotsDisallowed);
        assert_eq!(reported("/", Unreachable), Reason::RobotsUnreachable);
        assert_eq!(reported("/", Found(&rules)), Reason::UsageReserved);

        let blocked = PolicyInput { treatment: &Treatment::Block(BLOCK), ..report("/") };
        assert_eq!(refusal(action(blocked, Missing, Missing)), (&BLOCK).into());
        let connect = PolicyInput { kind: RequestKind::Tunnel, ..report("/") };
        assert!(refusal(action(connect, Missing, Missing)).why.contains("stopped being a tunnel"));
    }

    #[test]
    fn only_observe_forwards_a_request_for_robots_txt() {
        let (rules, agents) = (file(Resource::Robots, RULES), Arc::default());
        let lenient = || PolicyInput {
            mode: Mode::Report,
            on_unreachable: OnUnreachable::Allow,
            ..get("/robots%2Etxt", &agents)
        };
        assert_eq!(action(lenient(), Found(&rules), NotLoaded), Action::AnswerRobotsTxt);
        assert_eq!(action(lenient(), Missing, NotLoaded), Action::AnswerRobotsTxt);
        assert_eq!(
            refusal(action(lenient(), Unreachable, NotLoaded)).reason,
            Reason::RobotsUnreachable
        );
        let observed = || PolicyInput { mode: Mode::Observe, ..lenient() };
        assert_eq!(action(observed(), Found(&rules), NotLoaded), Action::AnswerRobotsTxt);
        assert!(matches!(action(observed(), Unreachable, NotLoaded), Action::Forward(_)));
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
