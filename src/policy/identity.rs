//! Who a crawler is to a site: its product token, and the Web Bot Auth identity that signs for it.

use std::borrow::Cow;
use std::cell::RefCell;
use std::collections::VecDeque;
use std::path::PathBuf;
use std::sync::Arc;

use super::named::named_enum;
use crate::robots;
use crate::target::Origin;

/// Where a verifier looks for the keys of an origin.
pub const DIRECTORY_PATH: &str = "/.well-known/http-message-signatures-directory";
const BEFORE_KEY: &str = "(key ";
/// How many User-Agents each thread remembers the tokens of, and how long each may be.
const MAX_REMEMBERED: usize = 8;
const MAX_REMEMBERED_LENGTH: usize = 512;

type Tokens = Arc<[String]>;

/// A signing key, and where sites find its public half.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct SigningIdentity {
    /// The HTTPS origin that serves the key directory.
    pub url: Origin,
    pub key_file: PathBuf,
    /// Earlier keys, which are still published but sign no request.
    pub previous_keys: Vec<PathBuf>,
}

named_enum! {
    /// The form of the Signature-Agent header.
    pub enum SignatureAgent {
        String = "string",
        Dictionary = "dictionary",
    }
}

/// The product tokens in a User-Agent, most specific first. A crawler sends the same header with
/// every request, so the latest results are remembered.
pub fn tokens_in(user_agent: &str) -> Tokens {
    thread_local! {
        static REMEMBERED: RefCell<VecDeque<(Box<str>, Tokens)>> =
            const { RefCell::new(VecDeque::new()) };
    }
    REMEMBERED.with_borrow_mut(|remembered| {
        if let Some((_, tokens)) = remembered.iter().find(|(known, _)| **known == *user_agent) {
            return tokens.clone();
        }
        let tokens: Tokens = robots::product_tokens(user_agent).map(str::to_owned).collect();
        if user_agent.len() <= MAX_REMEMBERED_LENGTH {
            remembered.truncate(MAX_REMEMBERED - 1);
            remembered.push_front((user_agent.into(), tokens.clone()));
        }
        tokens
    })
}

/// The name under which a site's refusals are counted: `OtterBot`, or `OtterBot (key ID)`.
pub fn crawler_name<'a>(token: &'a str, key_id: Option<&str>) -> Cow<'a, str> {
    match key_id {
        Some(id) => format!("{token} {BEFORE_KEY}{id})").trim_start().to_owned().into(),
        None => token.into(),
    }
}

/// Whether two results of [`crawler_name`] have the same key, or are both unsigned.
pub fn share_a_key(one: &str, other: &str) -> bool {
    let [one, other] = [one, other].map(|name| name.split_once(BEFORE_KEY).map(|(_, id)| id));
    one == other
}

#[cfg(test)]
mod tests {
    use super::*;

    fn user_agent(number: usize) -> String {
        format!("Mozilla/5.0 (compatible; Bot{number}/1.0)")
    }

    #[test]
    fn only_the_latest_short_user_agents_are_remembered() {
        let first = tokens_in(&user_agent(0));
        assert!(Arc::ptr_eq(&first, &tokens_in(&user_agent(0))));
        for number in 1..=MAX_REMEMBERED {
            assert_eq!(*tokens_in(&user_agent(number)), [format!("Bot{number}")]);
        }
        let again = tokens_in(&user_agent(0));
        assert!(again == first && !Arc::ptr_eq(&again, &first));

        let long = format!("OtterBot/{}", "1".repeat(MAX_REMEMBERED_LENGTH));
        assert!(!Arc::ptr_eq(&tokens_in(&long), &tokens_in(&long)));
    }
}
