//! The operator's own rules for particular hosts.

use std::borrow::Cow;
use std::iter;
use std::ops::Deref;
use std::sync::Arc;
use std::time::Duration;

use super::client::Mode;
use super::domain::www_twin;
use super::identity::SignatureAgent;
use super::named::named_enum;
use super::pacing::SitePacing;
use super::pattern::HostPattern;
use super::site_index::SiteIndex;
use super::verdict::{Reason, Refusal};
use crate::target::Host;

/// The `[[site]]` entries in the order of the file, indexed by host and client. Cheap to clone.
///
/// A method that takes a `client` takes its name. With `None`, only the entries without `clients`
/// apply.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Sites {
    entries: Arc<[Site]>,
    index: Arc<SiteIndex>,
    any_insecure: bool,
    any_passthrough: bool,
    any_pacing: bool,
}

/// One `[[site]]` entry. Where a field is `None`, the general setting applies.
#[derive(Clone, Debug, PartialEq)]
pub struct Site {
    /// The patterns of `hosts`, then those of `hosts_file`.
    pub hosts: Vec<HostPattern>,
    /// `None` if the entry applies to every client.
    pub clients: Option<ClientSet>,
    pub treatment: Treatment,
    /// Replaces the client's mode, whichever of the two is the stricter.
    pub mode: Option<Mode>,
    /// The operator's reason for not verifying the site's certificate.
    pub insecure: Option<Arc<str>>,
    /// All entries of one `group` have the same pacing.
    pub pacing: SitePacing,
    pub on_unreachable: Option<OnUnreachable>,
    pub sign: bool,
    pub signature_agent: Option<SignatureAgent>,
    pub min_age: Option<Duration>,
}

/// The `clients` of an entry, as one text: `clients:` and the sorted names, with commas between
/// them. What the pacer keeps for these clients alone is stored under that text.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct ClientSet(Arc<str>);

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Treatment {
    /// Requests are checked against robots.txt, as for any other host.
    Check,
    Block(Block),
    /// robots.txt is not consulted, for the reason given.
    Exempt(Arc<str>),
    /// TLS is relayed without interception, for the reason given.
    Tunnel(Arc<str>),
    /// The host is a service of the crawler's own, and is relayed untouched for the reason given.
    Passthrough(Arc<str>),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Block {
    /// `block` in a `[[site]]`, with its reason if it gives one.
    Setting(Option<Arc<str>>),
    /// `crawlgate site block`, with its reason.
    Override(Arc<str>),
    /// The host is not among the client's `hosts`.
    OutOfScope,
}

named_enum! {
    /// What a request gets when robots.txt cannot be fetched and no earlier copy is cached.
    pub enum OnUnreachable {
        Deny = "deny",
        Allow = "allow",
    }
}

impl Site {
    /// The names in `clients`.
    pub fn client_names(&self) -> impl Iterator<Item = &str> {
        self.clients.iter().flat_map(ClientSet::names)
    }

    pub fn applies_to(&self, client: Option<&str>) -> bool {
        self.clients.is_none() || self.client_names().any(|name| Some(name) == client)
    }

    pub fn is_blocked(&self) -> bool {
        matches!(self.treatment, Treatment::Block(_))
    }

    /// Whether requests to the site may be signed. An `insecure` site gets no signature, because an
    /// impostor could replay it to the real site.
    pub fn is_signed_for(&self) -> bool {
        self.sign && self.insecure.is_none()
    }
}

impl ClientSet {
    const PREFIX: &str = "clients:";

    pub fn new(mut names: Vec<Arc<str>>) -> Self {
        names.sort();
        names.dedup();
        Self(format!("{}{}", Self::PREFIX, names.join(",")).into())
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }

    /// The names in a text that [`Self::as_str`] has given. Any other text has none.
    pub fn names_in(text: &str) -> impl Iterator<Item = &str> {
        text.strip_prefix(Self::PREFIX).into_iter().flat_map(|names| names.split(','))
    }

    fn names(&self) -> impl Iterator<Item = &str> {
        Self::names_in(&self.0)
    }
}

impl Treatment {
    pub fn is_passthrough(&self) -> bool {
        matches!(self, Self::Passthrough(_))
    }
}

impl From<&Block> for Refusal {
    fn from(block: &Block) -> Self {
        const WHY: &str = "the operator has blocked this site";
        let (reason, setting) = match block {
            Block::Setting(reason) => (reason.as_ref(), "block in a [[site]]"),
            Block::Override(reason) => {
                (Some(reason), "`crawlgate site block`; see `crawlgate site list`")
            }
            Block::OutOfScope => {
                let why = "this host is not on the list of hosts that the client may ask for";
                return Self::new(Reason::OutOfScope, why).governed_by("hosts in a [[client]]");
            }
        };
        let why = reason.map_or(Cow::from(WHY), |reason| format!("{WHY}: {reason}").into());
        Self::new(Reason::SiteBlocked, why).governed_by(setting)
    }
}

impl Sites {
    /// The entry whose pacing keys apply to `host`, whose own entry is `own`. A name shares its pace
    /// with its `www.` form, so if its own entry has no such keys, those of the other name's apply.
    pub fn pacing_entry<'a>(
        &'a self,
        host: &Host,
        client: Option<&str>,
        own: Option<&'a Site>,
    ) -> Option<&'a Site> {
        let has_keys = |site: &&Site| site.pacing != SitePacing::default();
        let of_twin = || self.first_match(&www_twin(host)?, client).filter(has_keys);
        self.any_pacing.then(|| own.filter(has_keys).or_else(of_twin))?
    }

    /// The position of the client's first entry with a pattern that matches `host`.
    pub fn position(&self, host: &Host, client: Option<&str>) -> Option<usize> {
        self.index.first_match(host, client)
    }

    /// The position of the client's first entry with the pattern `*`.
    pub fn position_of_catch_all(&self, client: Option<&str>) -> Option<usize> {
        self.position(&Host::Name("*".into()), client)
    }

    /// The client's first entry with a pattern that matches `host`.
    pub fn first_match(&self, host: &Host, client: Option<&str>) -> Option<&Site> {
        self.position(host, client).map(|position| &self.entries[position])
    }

    /// Everything that [`Self::first_match`] gives for `host`, to one client or another.
    pub fn first_matches<'a>(&'a self, host: &'a Host) -> impl Iterator<Item = Option<&'a Site>> {
        let named = self.index.limited_matches(host).flat_map(|at| self[at].client_names());
        iter::once(None).chain(named.map(Some)).map(|client| self.first_match(host, client))
    }

    pub fn blocks(&self, host: &Host, client: Option<&str>) -> bool {
        self.first_match(host, client).is_some_and(Site::is_blocked)
    }

    pub fn has_passthrough(&self) -> bool {
        self.any_passthrough
    }

    /// Whether any entry has `clients`.
    pub fn has_clients(&self) -> bool {
        self.index.has_clients()
    }

    /// Finds each pattern that earlier entries make unreachable for all the clients of its entry.
    /// Yields the position of its entry, its position within that entry, and the position of the
    /// first of the earlier entries.
    pub fn shadowed(&self) -> impl Iterator<Item = (usize, usize, usize)> {
        self.iter().enumerate().skip(1).flat_map(move |(entry, site)| {
            site.hosts.iter().enumerate().filter_map(move |(index, pattern)| {
                let host = pattern.stand_in()?;
                let earlier = |client| self.position(&host, client).filter(|&it| it < entry);
                let first = match site.clients {
                    None => earlier(None)?,
                    Some(_) => (site.client_names())
                        .try_fold(entry, |first, name| Some(first.min(earlier(Some(name))?)))?,
                };
                Some((entry, index, first))
            })
        })
    }

    /// Finds each block of particular hosts that some clients never reach, because of an earlier
    /// entry of theirs for `*`. Yields the positions of that entry and of the block.
    pub fn blocks_hidden_by_catch_all(&self) -> impl Iterator<Item = (usize, usize)> {
        let star = Host::Name("*".into());
        let mut catch_alls = Vec::from_iter(self.index.limited_matches(&star));
        catch_alls.retain(|&entry| !self[entry].is_blocked());
        catch_alls.sort_unstable();
        let blocks =
            self.iter().enumerate().filter(|(_, it)| it.is_blocked() && it.clients.is_none());
        blocks.filter_map(move |(block, site)| {
            let host =
                site.hosts.iter().filter_map(HostPattern::stand_in).find(|it| *it != star)?;
            let hides = |&entry: &usize| {
                self[entry].client_names().any(|it| self.position(&host, Some(it)) == Some(entry))
            };
            let mut earlier = catch_alls.iter().copied().take_while(|&entry| entry < block);
            Some((earlier.find(hides)?, block))
        })
    }

    /// Whether the client takes any certificate from `host`.
    pub fn is_insecure(&self, host: &Host, client: Option<&str>) -> bool {
        self.any_insecure && self.first_match(host, client).is_some_and(|it| it.insecure.is_some())
    }

    /// True only if the same hosts are `insecure` for the same clients under both lists. Every entry
    /// up to the last insecure one is compared, because an entry can shadow later ones.
    pub fn verifies_like(&self, other: &Self) -> bool {
        self.insecure_patterns().eq(other.insecure_patterns())
    }

    fn insecure_patterns(
        &self,
    ) -> impl Iterator<Item = (&[HostPattern], &Option<ClientSet>, bool)> {
        let end = self.iter().rposition(|site| site.insecure.is_some()).map_or(0, |last| last + 1);
        self[..end].iter().map(|site| (&site.hosts[..], &site.clients, site.insecure.is_some()))
    }
}

impl FromIterator<Site> for Sites {
    fn from_iter<I: IntoIterator<Item = Site>>(entries: I) -> Self {
        let entries: Arc<[Site]> = entries.into_iter().collect();
        let index = SiteIndex::new(&entries).into();
        let any_insecure = entries.iter().any(|site| site.insecure.is_some());
        let any_passthrough = entries.iter().any(|site| site.treatment.is_passthrough());
        let any_pacing = entries.iter().any(|site| site.pacing != SitePacing::default());
        Self { entries, index, any_insecure, any_passthrough, any_pacing }
    }
}

impl Deref for Sites {
    type Target = [Site];

    fn deref(&self) -> &[Site] {
        &self.entries
    }
}
