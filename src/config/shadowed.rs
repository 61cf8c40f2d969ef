//! Warnings of the hosts of a `[[site]]` that an earlier entry takes first.

use super::error::Error;
use super::host_list::HostList;
use super::table::Table;
use crate::policy::pattern::HostPattern;
use crate::policy::site::{Site, Sites};

const MAX_WARNINGS: usize = 20;

/// Where an entry's patterns were written.
pub struct SiteSource<'a> {
    pub table: Table<'a>,
    pub list: Option<HostList>,
}

/// `sources` has one for each of the `sites`.
pub fn warnings(sites: &Sites, sources: &[SiteSource<'_>]) -> Vec<Error> {
    // Block lists overlap as a matter of course, and to no effect.
    let mut shadowed = sites.shadowed().filter(|&(entry, index, earlier)| {
        let is_listed = matches!(sites[entry].hosts[index], HostPattern::Domain(_));
        !(is_listed && sites[entry].is_blocked() && sites[earlier].is_blocked())
    });
    let warn = |(entry, index, earlier): (usize, usize, usize)| {
        let (site, first) = (&sites[entry], &sites[earlier]);
        let pattern = &site.hosts[index];
        let cover = first.hosts.iter().position(|it| it.covers(pattern))?;
        let message = format!(
            "\"{pattern}\" never reaches its [[site]], since \"{}\" ({}) matches first; move this \
             entry above that one",
            first.hosts[cover],
            sources[earlier].error(first, cover, "").location()
        );
        Some(sources[entry].error(site, index, message))
    };
    let mut warnings: Vec<_> = shadowed.by_ref().take(MAX_WARNINGS).filter_map(warn).collect();
    if let more @ 1.. = shadowed.count() {
        warnings
            .push(Error::new(format!("and {more} more that an earlier [[site]] matches first")));
    }
    warnings
}

impl SiteSource<'_> {
    /// An error at the line of one of the entry's patterns.
    fn error(&self, site: &Site, index: usize, message: impl Into<String>) -> Error {
        let listed = self.list.as_ref().and_then(|list| {
            let inline = site.hosts.len() - list.lines.len();
            Some((&list.path, list.lines[index.checked_sub(inline)?]))
        });
        match listed {
            Some((path, line)) => Error::at_line(line, message).in_file(Some(path)),
            None => self.table.item_error("hosts", index, message),
        }
    }
}
