//! The Content-Signal, Content-Usage and License lines of robots.txt.

use super::notice::{MAX_LICENSES, Notice, Notices};
use super::signal::{SignalSource, Signals};
use super::vocabulary;
use crate::robots::{Robots, UsageField, UsageLine};

/// Adds the lines that apply to these agents, for each form of the path.
pub fn add_signals(
    signals: &mut Signals,
    robots: &Robots,
    agents: &[String],
    path_and_query: &str,
) {
    robots.usage_lines(agents, path_and_query, |lines| {
        add_longest(signals, lines, UsageField::ContentSignal);
        add_longest(signals, lines, UsageField::ContentUsage);
    });
}

/// The RSL licences that a file names, in whichever group.
pub fn licenses(robots: &Robots) -> Vec<Notice> {
    let mut notices = Notices::new(SignalSource::RobotsTxt);
    robots.licenses().take(MAX_LICENSES).for_each(|url| notices.add_license(url));
    notices.into_vec()
}

/// Of one field's lines, those with the longest path apply, each on its own. A line that says
/// nothing we understand displaces no other.
fn add_longest(signals: &mut Signals, lines: &[UsageLine], field: UsageField) {
    let read = match field {
        UsageField::ContentSignal => vocabulary::content_signal,
        UsageField::ContentUsage => vocabulary::content_usage,
    };
    let lines = lines.iter().filter(|line| line.field == field);
    let understood: Vec<_> = lines.filter_map(|l| Some((l, read(l.preferences)?))).collect();
    let longest = understood.iter().filter_map(|(line, _)| line.length).max();
    for (line, reserves) in understood {
        if line.length.is_none() || line.length == longest {
            signals.add(line.text, SignalSource::RobotsTxt, Some(line.line), reserves);
        }
    }
}
