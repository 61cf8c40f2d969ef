//! The opt-outs that sites publish beside Allow and Disallow.

use serde::{Deserialize, Serialize};

/// What a crawl is for, as its operator declares it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Purpose {
    Search,
    AiInput,
    AiTrain,
}

/// One statement by a site about one URL.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Signal {
    /// As the site wrote it, with its name: `Content-Signal: ai-train=no`.
    pub signal: String,
    pub source: Source,
    /// Its line in robots.txt.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub line: Option<u32>,
    pub reserves: Vec<Purpose>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Source {
    #[serde(rename = "robots.txt")]
    RobotsTxt,
    #[serde(rename = "tdmrep.json")]
    Tdmrep,
    #[serde(rename = "header")]
    Header,
}
