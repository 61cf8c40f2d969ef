//! Finds a client's first `[[site]]` entry for a host, without trying each entry or each client.

use std::collections::hash_map::Entry;

use ahash::HashMap;

use super::host_index::HostIndex;
use super::site::Site;
use crate::target::Host;

/// The index grows with the number of patterns plus the number of clients, not with their product.
#[derive(Debug, Default, PartialEq)]
pub struct SiteIndex {
    /// The entries without `clients`.
    common: HostIndex,
    /// Leads from each pattern of the other entries to its place in `by_pattern`.
    limited: HostIndex,
    /// The positions of the entries that have a pattern, in ascending order.
    by_pattern: Vec<Vec<usize>>,
    /// The positions of the entries that name a client, in ascending order.
    by_client: HashMap<Box<str>, Vec<usize>>,
}

impl SiteIndex {
    pub fn new(entries: &[Site]) -> Self {
        let mut index = Self::default();
        let mut places = HashMap::default();
        for (position, site) in entries.iter().enumerate() {
            for name in site.client_names() {
                index.by_client.entry(name.into()).or_default().push(position);
            }
            for pattern in &site.hosts {
                if site.clients.is_none() {
                    index.common.insert(pattern, position);
                    continue;
                }
                match places.entry(pattern) {
                    Entry::Vacant(place) => {
                        index.limited.insert(pattern, *place.insert(index.by_pattern.len()));
                        index.by_pattern.push(vec![position]);
                    }
                    Entry::Occupied(place) => index.by_pattern[*place.get()].push(position),
                }
            }
        }
        index
    }

    /// The position of the first entry that matches `host` and applies to `client`.
    pub fn first_match(&self, host: &Host, client: Option<&str>) -> Option<usize> {
        let common = self.common.first_match(host);
        let Some(named) = client.and_then(|name| self.by_client.get(name)) else { return common };
        let matching = self.limited.all_matches(host).map(|place| &self.by_pattern[place]);
        matching.filter_map(|matching| first_in_both(matching, named)).chain(common).min()
    }

    /// The positions of the entries with `clients` that match `host`. One may come more than once.
    pub fn limited_matches<'a>(&'a self, host: &'a Host) -> impl Iterator<Item = usize> {
        self.limited.all_matches(host).flat_map(|place| &self.by_pattern[place]).copied()
    }

    /// Whether any entry has `clients`.
    pub fn has_clients(&self) -> bool {
        !self.by_pattern.is_empty()
    }
}

/// Both lists are sorted. Only the shorter is walked, since the other may hold every entry.
fn first_in_both(one: &[usize], other: &[usize]) -> Option<usize> {
    let (short, long) = if one.len() <= other.len() { (one, other) } else { (other, one) };
    short.iter().copied().find(|position| long.binary_search(position).is_ok())
}

#[cfg(test)]
mod tests {
    use std::path::Path;

    use crate::config::Settings;

    #[test]
    fn the_index_agrees_with_a_scan() {
        let mut rng = fastrand::Rng::with_seed(1);
        let patterns = ["a.test", "b.a.test", "*.a.test", "*.test", "b*.test", "*", "192.0.2.7"];
        let lists = ["", ", clients = 'x'", ", clients = 'y'", ", clients = ['y', 'x']"];
        for _ in 0..300 {
            let entries = Vec::from_iter((0..rng.usize(..7)).map(|_| {
                let hosts = [(); 2].map(|()| patterns[rng.usize(..patterns.len())]);
                format!("{{ hosts = {hosts:?}{} }}", lists[rng.usize(..lists.len())])
            }));
            let clients = "client = [{ name = 'x' }, { name = 'y' }, { name = 'z' }]";
            let text = format!("{clients}\nsite = [{}]", entries.join(", "));
            let sites = Settings::parse(&text, Path::new("/")).unwrap().sites;
            for host in ["a.test", "b.a.test", "c.a.test", "b.test", "a.example", "192.0.2.7"] {
                let host = host.parse().unwrap();
                for client in [None, Some("x"), Some("y"), Some("z")] {
                    let scanned = sites.iter().position(|site| {
                        site.applies_to(client) && site.hosts.iter().any(|it| it.matches(&host))
                    });
                    assert_eq!(sites.position(&host, client), scanned, "{host} {client:?} {text}");
                }
            }
        }
    }
}
