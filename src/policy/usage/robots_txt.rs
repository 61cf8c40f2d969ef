//! The Content-Signal, Content-Usage and License lines of robots.txt, and the rules of ai.txt.

use super::notice::{MAX_LICENSES, Notice, Notices};
use super::purpose::Purpose;
use super::signal::{SignalSource, Signals};
use super::vocabulary::Preferences;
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

/// Adds the rule of ai.txt that decides about a path. That file speaks of training alone.
pub fn add_ai_txt(signals: &mut Signals, ai_txt: &Robots, agents: &[String], path_and_query: &str) {
    let verdict = ai_txt.check(agents, path_and_query);
    if let Some(rule) = verdict.rule() {
        let reserves = Vec::from_iter((!verdict.is_allowed()).then_some(Purpose::AiTrain));
        let says = Preferences { reserves: Some(reserves), content_use: None };
        signals.add(rule.text(), SignalSource::AiTxt, Some(rule.line()), says);
    }
}

/// The RSL licences that a file names, in whichever group.
pub fn licenses(robots: &Robots) -> Vec<Notice> {
    let mut notices = Notices::new(SignalSource::RobotsTxt);
    robots.licenses().take(MAX_LICENSES).for_each(|url| notices.add_license(url));
    notices.into_vec()
}

/// Of one field's lines, those with the longest path apply, each on its own. Purposes and `use=` are
/// settled apart, so a line that speaks of only one displaces nothing about the other.
fn add_longest(signals: &mut Signals, lines: &[UsageLine], field: UsageField) {
    let lines = lines.iter().filter(|line| line.field == field);
    let lines: Vec<_> = lines.map(|line| (line, Preferences::parse(line.preferences))).collect();
    let longest = |speaks: fn(&Preferences) -> bool| {
        lines.iter().filter(|(_, says)| speaks(says)).filter_map(|(line, _)| line.length).max()
    };
    let for_purposes = longest(|says| says.reserves.is_some());
    let for_use = longest(|says| says.content_use.is_some());
    for (line, says) in lines {
        let applies = |longest| line.length.is_none() || line.length == longest;
        let says = Preferences {
            reserves: says.reserves.filter(|_| applies(for_purposes)),
            content_use: says.content_use.filter(|_| applies(for_use)),
        };
        signals.add(line.text, SignalSource::RobotsTxt, Some(line.line), says);
    }
}
