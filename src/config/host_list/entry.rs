//! Which hosts one entry of a list covers. A list that blocks errs towards more, and one that exempts
//! never covers more than was written.

use super::Problem;
use crate::policy::domain::{self, is_public_suffix};
use crate::policy::pattern::HostPattern;
use crate::target::Host;

/// The options of an ad blocker's rule that leave it a rule about the whole domain.
const WHOLE_DOMAIN_OPTIONS: [&str; 8] =
    ["", "3p", "all", "doc", "document", "important", "popup", "third-party"];

/// What a `[[site]]` does to its hosts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Effect {
    Blocks,
    /// It turns off a check: of robots.txt, or of the certificate.
    Exempts,
    Other,
}

/// One site as a list writes it.
#[derive(Clone, Copy)]
pub enum Entry<'a> {
    /// A name, an address or a URL, as a person would type it.
    Typed(&'a str),
    /// A name in a hosts file.
    HostsFile(&'a str),
    /// What follows the `||` of an ad blocker's rule.
    Rule(&'a str),
}

pub(super) fn pattern(entry: Entry<'_>, effect: Effect) -> Result<HostPattern, Problem> {
    let text = match entry {
        Entry::Typed(text) | Entry::HostsFile(text) => text,
        Entry::Rule(rule) => {
            let (name, options) = rule.split_once('$').unwrap_or((rule, ""));
            let name = name.trim_end_matches(['^', '|', '/']);
            let is_whole = options.split(',').all(|it| WHOLE_DOMAIN_OPTIONS.contains(&it));
            Some(name)
                .filter(|_| is_whole && !name.contains(['/', '^']))
                .ok_or(Problem::PartialRule)?
        }
    };
    let (host, path) = domain::split(text).or(Err(Problem::NoDomain))?;
    let authority = text.split_once("://").map_or(text, |(_, rest)| rest);
    let is_url = authority.len() < text.len();
    let authority = authority.split(['/', '?', '#']).next().unwrap_or_default();
    if effect == Effect::Exempts && (!path.is_empty() || has_user_or_port(authority, is_url)) {
        return Err(Problem::Widened(host.to_string()));
    }
    let Host::Name(name) = &host else { return Ok(HostPattern::Exact(host)) };

    let has_star = authority.starts_with(['*', '.']);
    if is_public_suffix(&host) || !name.contains('.') {
        let is_meant_whole = has_star || matches!(entry, Entry::Rule(_));
        return match entry {
            _ if is_meant_whole && effect != Effect::Exempts => Ok(HostPattern::domain(host)),
            Entry::HostsFile(_) => Ok(HostPattern::Exact(host)),
            _ if !is_meant_whole && (is_url || host.is_literal_loopback()) => {
                Ok(HostPattern::Exact(host))
            }
            _ if is_meant_whole || is_public_suffix(&host) => {
                Err(Problem::PublicSuffix(name.to_string()))
            }
            _ => Err(Problem::SingleWord(name.to_string())),
        };
    }
    Ok(match (effect, entry) {
        (Effect::Exempts, _) if authority.starts_with('*') => {
            HostPattern::Suffix(format!(".{name}").into())
        }
        (Effect::Blocks, Entry::Typed(_)) => HostPattern::domain(without_www(name).unwrap_or(host)),
        _ => HostPattern::domain(host),
    })
}

/// Whoever copies `www.shop.example` from a browser means the site.
fn without_www(name: &str) -> Option<Host> {
    let (first, rest) = name.split_once('.')?;
    let is_www = first.trim_end_matches(|c: char| c.is_ascii_digit()) == "www";
    Some(Host::Name(rest.into())).filter(|it| is_www && rest.contains('.') && !is_public_suffix(it))
}

/// A mail address names a person, and a port one service of a host.
fn has_user_or_port(authority: &str, is_url: bool) -> bool {
    let is_address = authority.parse::<std::net::Ipv6Addr>().is_ok();
    let port =
        authority.rsplit_once(':').map(|(_, port)| port).filter(|it| !it.contains([']', '@']));
    (!is_url && authority.contains('@'))
        || (!is_address && port.is_some_and(|it| !["80", "443"].contains(&it)))
}
