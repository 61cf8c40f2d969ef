//! Finds the Content-Signal and Content-Usage lines that cover a path. What they mean is policy.

use std::iter;

use super::index;
use super::lines::{UsageField, is_space};
use super::matcher::Robots;
use super::path::RequestPath;
use super::wildcard::{WildcardSearch, WorkCounter};

/// Longer values are skipped. With the next limit, this bounds the work for one request.
pub const MAX_VALUE_SIZE: usize = 1024;
const MAX_LINES_PER_PATH: usize = 64;

#[derive(Clone, Copy, Debug)]
pub struct UsageLine<'a> {
    pub field: UsageField,
    pub line: u32,
    /// The whole line: `Content-Usage: /docs/ train-ai=n`.
    pub text: &'a str,
    /// What follows the path: `train-ai=n`.
    pub preferences: &'a str,
    /// The length of the path that matched. `None` if the search gave up, so the line may apply.
    pub length: Option<usize>,
}

impl Robots {
    /// Calls `each_form` for every form of the path that is covered by lines of the obeyed groups,
    /// or by lines above the first group. It gets those lines in file order.
    pub(crate) fn usage_lines<'a>(
        &'a self,
        agents: &'a [impl AsRef<str>],
        path_and_query: &str,
        mut each_form: impl FnMut(&[UsageLine<'a>]),
    ) {
        let obeyed = self.applicable_names(agents, self.matched_agent(agents));
        let groups = iter::once(self.common_usage).chain(obeyed.map(|name| name.usage));
        let groups = groups.map(|lines| &self.usage[lines.range()]);
        if groups.clone().all(<[_]>::is_empty) {
            return;
        }
        let mut work = WorkCounter::default();
        for form in RequestPath::new(path_and_query).forms() {
            let mut search = WildcardSearch::new(&form, &mut work);
            let mut lines = Vec::new();
            for entry in groups.clone().flat_map(|g| index::candidates(g, &self.text, &form)) {
                let length = match entry.matches(&self.text, &mut search) {
                    Some(false) => continue,
                    Some(true) => Some(entry.pattern(&self.text).len()),
                    None => None,
                };
                lines.push(UsageLine::new(entry.line, entry.text(&self.text), length));
                if lines.len() == MAX_LINES_PER_PATH {
                    break;
                }
            }
            lines.sort_unstable_by_key(|line| line.line);
            if !lines.is_empty() {
                each_form(&lines);
            }
        }
    }
}

impl<'a> UsageLine<'a> {
    fn new(line: u32, text: &'a str, length: Option<usize>) -> Self {
        let field = match text.starts_with(UsageField::ContentSignal.name()) {
            true => UsageField::ContentSignal,
            false => UsageField::ContentUsage,
        };
        let value = &text[field.name().len() + ": ".len()..];
        let preferences = value[path_of(value.as_bytes()).len()..].trim_start();
        Self { field, line, text, preferences, length }
    }
}

/// The path that starts a line's value. It is empty if the line covers every path.
pub fn path_of(value: &[u8]) -> &[u8] {
    value.split(is_space).next().filter(|word| word.starts_with(b"/")).unwrap_or_default()
}
