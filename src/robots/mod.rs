//! A robots.txt parser and matcher: RFC 9309, with the leniencies of Google's parser.
//!
//! Parse a file once, then check any number of URLs for any agents. A [`Verdict`] says which rule
//! decided and whose group was obeyed.
//!
//! ```
//! use crawlgate::robots::Robots;
//!
//! let robots = Robots::parse(
//!     b"User-agent: *
//!       Disallow: /
//!
//!       User-agent: OtterBot
//!       Disallow: /private
//!       Crawl-delay: 2",
//! );
//!
//! let verdict = robots.check(&["OtterBot"], "/private/notes?page=2");
//! assert!(!verdict.is_allowed());
//! assert_eq!(verdict.matched_agent(), Some("OtterBot"));
//! assert_eq!(verdict.crawl_delay(), Some(std::time::Duration::from_secs(2)));
//!
//! let rule = verdict.rule().unwrap();
//! assert_eq!((rule.line(), rule.to_string().as_str()), (5, "Disallow: /private"));
//!
//! assert!(robots.check(&["OtterBot"], "/news").is_allowed());
//! assert!(!robots.check(&["OtterBot"], "/news/../%70rivate").is_allowed());
//! assert!(!robots.check(&["HeronBot"], "/news").is_allowed());
//! ```

// `lines` splits a file into directives, and `parse` gathers those into the groups of an `index`.
// For each URL, `path` lists the forms that a server may give it. `matcher` looks each form up in
// the index, and has `wildcard` finish the match. Rules and URLs both pass through `normalize`.
mod agent;
mod index;
mod lines;
mod matcher;
mod normalize;
mod parse;
mod path;
#[cfg(test)]
mod tests;
mod wildcard;

pub(crate) use self::agent::{is_token, mentions, product_token, product_tokens};
pub use self::lines::MAX_SIZE;
pub(crate) use self::lines::{UsageField, cut, decode, is_robots_txt};
pub(crate) use self::matcher::UsageLine;
pub use self::matcher::{Robots, Rule, Verdict};
pub(crate) use self::normalize::normalize_pattern;
pub(crate) use self::path::{RequestPath, remove_dot_segments};
pub(crate) use self::wildcard::{WildcardSearch, WorkCounter};
