//! A page as a segment holds it: a CRC-32 of the rest, a label in postcard's encoding, the head,
//! and the body unless that has a file of its own.

use std::io;

use bytes::{BufMut, Bytes, BytesMut};
use serde::{Deserialize, Serialize};

use super::Key;
use super::index::{UrlHash, tag};
use super::slabs::allocate_apart;
use crate::digest::Sha256;
use crate::sys::file::SECTOR;

/// A longer body gets a file of its own.
pub const MAX_INLINE_BODY: usize = 256 << 10;
pub const MAX_HEAD: usize = 1 << 20;
/// No record is longer, whatever a damaged index says.
pub const MAX_RECORD: u32 = 2 << 20;
const CHECKSUM_SIZE: usize = 4;
/// The most that the checksum and a label take, apart from the URL.
const MAX_LABEL: usize = 128;

pub struct Record {
    pub key: Key,
    pub variant: Sha256,
    pub head: Bytes,
    pub body: Body,
}

#[derive(Clone)]
pub enum Body {
    Inline(Bytes),
    File(BodyFile),
}

#[derive(Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct BodyFile {
    pub id: u32,
    pub length: u64,
    pub checksum: u32,
}

#[derive(Serialize, Deserialize)]
struct Label<'a> {
    url: &'a str,
    #[serde(with = "serde_bytes")]
    scope: [u8; 32],
    #[serde(with = "serde_bytes")]
    variant: [u8; 32],
    head_length: usize,
    body_file: Option<BodyFile>,
}

/// A record as it will be written. Its memory is aligned, so that it can go straight to the disk.
pub struct Encoded {
    memory: BytesMut,
    body_start: usize,
    pub url: UrlHash,
    pub scope_tag: u32,
    pub variant_tag: u32,
    pub body_file: Option<u32>,
}

/// An [`Encoded`] record that has its checksum, and is padded to whole sectors.
pub struct Sealed {
    pub record: Encoded,
    length: usize,
}

impl Record {
    /// Encodes all but an inline body, and leaves room for `body_capacity` bytes of one.
    pub fn begin(&self, body_capacity: usize, allocate: impl FnOnce(usize) -> BytesMut) -> Encoded {
        let label = Label {
            url: self.key.url(),
            scope: self.key.scope().0,
            variant: self.variant.0,
            head_length: self.head.len(),
            body_file: self.body.file(),
        };
        let mut memory = allocate(MAX_LABEL + label.url.len() + self.head.len() + body_capacity);
        memory.put_bytes(0, CHECKSUM_SIZE);
        postcard::to_io(&label, (&mut memory).writer()).expect("memory takes any label");
        memory.extend_from_slice(&self.head);
        Encoded {
            body_start: memory.len(),
            memory,
            url: self.key.url_hash(),
            scope_tag: self.key.scope_tag(),
            variant_tag: tag(&self.variant),
            body_file: label.body_file.map(|file| file.id),
        }
    }

    pub fn encode(&self) -> Sealed {
        let body = self.body.inline();
        let mut encoded = self.begin(body.len(), allocate_apart);
        encoded.push(&body);
        encoded.seal()
    }

    pub fn decode(bytes: Bytes) -> io::Result<Self> {
        let (checksum, rest) = bytes.split_first_chunk().ok_or_else(damage)?;
        if u32::from_le_bytes(*checksum) != crc32fast::hash(rest) {
            return Err(damage());
        }
        let (label, rest): (Label<'_>, _) =
            postcard::take_from_bytes(rest).map_err(|_| damage())?;
        let (head, body) = rest.split_at_checked(label.head_length).ok_or_else(damage)?;
        Ok(Self {
            key: Key::new(label.url, Sha256(label.scope)),
            variant: Sha256(label.variant),
            head: bytes.slice_ref(head),
            body: label.body_file.map_or_else(|| Body::Inline(bytes.slice_ref(body)), Body::File),
        })
    }
}

impl Encoded {
    /// Makes room for a body of `capacity` bytes in all.
    pub fn reserve(&mut self, capacity: usize, allocate: impl FnOnce(usize) -> BytesMut) {
        if (self.body_start + capacity).next_multiple_of(SECTOR) > self.memory.capacity() {
            let mut memory = allocate(self.body_start + capacity);
            memory.extend_from_slice(&self.memory);
            self.memory = memory;
        }
    }

    /// Adds to the body, for which there must be room.
    pub fn push(&mut self, chunk: &[u8]) {
        self.memory.extend_from_slice(chunk);
    }

    pub fn into_body(self) -> Bytes {
        self.memory.freeze().slice(self.body_start..)
    }

    pub fn seal(mut self) -> Sealed {
        let (checksum, rest) = self.memory.split_at_mut(CHECKSUM_SIZE);
        checksum.copy_from_slice(&crc32fast::hash(rest).to_le_bytes());
        let length = self.memory.len();
        self.memory.resize(length.next_multiple_of(SECTOR), 0);
        Sealed { record: self, length }
    }
}

impl Sealed {
    pub fn bytes(&self) -> &[u8] {
        &self.sectors()[..self.length]
    }

    pub fn sectors(&self) -> &[u8] {
        &self.record.memory
    }

    /// The memory that the record takes.
    pub fn size(&self) -> usize {
        self.record.memory.capacity()
    }
}

impl Body {
    pub fn len(&self) -> u64 {
        match self {
            Self::Inline(bytes) => bytes.len() as u64,
            Self::File(file) => file.length,
        }
    }

    pub fn file(&self) -> Option<BodyFile> {
        if let Self::File(file) = self { Some(*file) } else { None }
    }

    /// The bytes that the record itself holds.
    pub fn inline(&self) -> Bytes {
        if let Self::Inline(bytes) = self { bytes.clone() } else { Bytes::new() }
    }
}

pub fn damage() -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, "the stored page is damaged")
}

/// Whether a page is lost for good, as opposed to unreadable for now.
pub fn is_lost(error: &io::Error) -> bool {
    matches!(error.kind(), io::ErrorKind::InvalidData | io::ErrorKind::NotFound)
}
