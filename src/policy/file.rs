//! A robots.txt, tdmrep.json or ai.txt, parsed.

use bytes::Bytes;

use super::entry::Resource;
use super::sniff::BodyKind;
use super::usage::Tdmrep;
use crate::digest::Sha256;
use crate::robots::Robots;

pub struct PolicyFile {
    pub sha256: Sha256,
    pub bytes: Bytes,
    pub kind: BodyKind,
    content: Content,
}

enum Content {
    Robots(Robots),
    Tdmrep(Tdmrep),
}

impl PolicyFile {
    pub fn parse(resource: Resource, sha256: Sha256, bytes: Bytes) -> Self {
        let content = match resource {
            Resource::Robots => Content::Robots(Robots::parse(&bytes)),
            Resource::AiTxt => Content::Robots(Robots::parse_ai_txt(&bytes)),
            Resource::Tdmrep => Content::Tdmrep(Tdmrep::parse(&bytes)),
        };
        Self { sha256, kind: BodyKind::of(resource, &bytes), bytes, content }
    }

    /// The rules of a robots.txt or an ai.txt.
    pub fn robots(&self) -> Option<&Robots> {
        match &self.content {
            Content::Robots(robots) => Some(robots),
            Content::Tdmrep(_) => None,
        }
    }

    pub fn tdmrep(&self) -> Option<&Tdmrep> {
        match &self.content {
            Content::Tdmrep(tdmrep) => Some(tdmrep),
            Content::Robots(_) => None,
        }
    }

    /// The bytes of memory that the file takes, raw and parsed.
    pub fn size(&self) -> usize {
        let parsed = match &self.content {
            Content::Robots(robots) => robots.heap_size(),
            Content::Tdmrep(tdmrep) => tdmrep.heap_size(),
        };
        size_of::<Self>() + self.bytes.len() + parsed
    }
}
