//! Undoes a response's list of codings (RFC 9110, section 8.4), in bounded memory.
//!
//! [`Codings::decode`] serves a body that is already in memory, such as a robots.txt, and
//! [`Codings::reader`] a page that is scanned as it is decoded. Sites often mislabel bodies, so
//! both go by the first bytes as well as by the headers.

use std::io::{self, BufRead, BufReader, Read};

use brotli_decompressor::{BrotliDecoderParameter, Decompressor};
use flate2::bufread::{DeflateDecoder, GzDecoder, ZlibDecoder};
use http::HeaderMap;
use http::header::{CONTENT_ENCODING, TRANSFER_ENCODING};

use crate::text;

pub const GZIP_MAGIC: &[u8] = &[0x1f, 0x8b];
/// How much longer than its content a compressed prefix may have to be: data that does not compress
/// grows a little, and zstd decodes only whole blocks.
pub const MAX_OVERHEAD: usize = 256 * 1024;

/// A response may have as many codings as curl accepts.
const MAX_CODINGS: usize = 5;
/// How many gzip members are read for each MiB that may be decoded. Even an empty member costs the
/// set-up of a decoder.
const MAX_GZIP_MEMBERS: usize = 1024;
/// HTTP allows a zstd window of at most 8 MiB (RFC 9659).
const MAX_ZSTD_WINDOW_LOG: u32 = 23;
/// How many MiB the windows of a reader's decoders may take together, since all live at once.
const MAX_WINDOW_MIB: u32 = 32;

/// A response's codings, in the order in which the site applied them.
#[derive(Debug, Default)]
pub struct Codings(Vec<Coding>);

pub struct Decoded {
    pub bytes: Vec<u8>,
    /// False if `bytes` is only the start of the content.
    pub is_whole: bool,
    /// A coding that is unknown, or that the bytes were not in. Sites mislabel plain text, so the
    /// caller has to judge whether the bytes make sense.
    pub skipped: Option<String>,
}

#[derive(Debug, PartialEq)]
enum Coding {
    Gzip,
    Deflate,
    Brotli,
    Zstd,
    Unknown(String),
}

/// The format that a body really has. Sites mix gzip and deflate up, so the first bytes decide.
#[derive(Clone, Copy)]
enum Format {
    Gzip,
    Zlib,
    Deflate,
    Brotli,
    Zstd,
}

impl Codings {
    pub fn of(headers: &HeaderMap) -> Self {
        let lines = [CONTENT_ENCODING, TRANSFER_ENCODING].map(|name| headers.get_all(name));
        let names = lines.iter().flatten().flat_map(|line| line.as_bytes().split(|&it| it == b','));
        Self(names.filter_map(Coding::named).take(MAX_CODINGS + 1).collect())
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn has_unknown(&self) -> bool {
        self.0.iter().any(|coding| matches!(coding, Coding::Unknown(_)))
    }

    /// Whether decoding takes little time and memory for each byte that it gives.
    pub fn is_quick(&self) -> bool {
        matches!(self.0[..], [] | [Coding::Gzip | Coding::Deflate])
    }

    /// The most that the windows of a reader's decoders take, in MiB.
    pub fn window_mib(&self) -> u32 {
        self.0.iter().map(Coding::window_mib).sum::<u32>().min(MAX_WINDOW_MIB + 1)
    }

    /// A reader that decodes only as far as it is read, and skips unknown codings. No decoder is
    /// given much more than `limit` bytes.
    pub fn reader<'a>(
        &self,
        body: impl BufRead + 'a,
        limit: u64,
    ) -> io::Result<Box<dyn Read + 'a>> {
        if self.0.len() > MAX_CODINGS || self.window_mib() > MAX_WINDOW_MIB {
            return Err(io::Error::other("it has too many codings"));
        }
        let mut reader: Box<dyn Read> = Box::new(body);
        // The last round has no coding: a page may have been saved as gzip and served unlabelled.
        for coding in self.0.iter().rev().map(Some).chain([None]) {
            let mut start = Vec::new();
            reader.by_ref().take(2).read_to_end(&mut start)?;
            let format = match coding {
                Some(coding) => coding.format(&start),
                None => (start == GZIP_MAGIC).then_some(Format::Gzip),
            };
            reader = Box::new(io::Cursor::new(start).chain(reader));
            if let Some(format) = format {
                let input = BufReader::new(reader.take(limit + MAX_OVERHEAD as u64));
                reader = format.decoder(input, limit)?;
            }
        }
        Ok(reader)
    }

    /// Decodes a whole `body` if the work is small: the body is plain or one gzip member, and
    /// neither it nor its content exceeds `limit`.
    pub fn decode_short(&self, mut body: &[u8], limit: usize) -> Option<Vec<u8>> {
        match (&self.0[..], body.starts_with(GZIP_MAGIC)) {
            _ if body.len() > limit => return None,
            ([], false) => return Some(body.to_vec()),
            ([] | [Coding::Gzip], true) => {}
            _ => return None,
        }
        let mut bytes = Vec::new();
        GzDecoder::new(&mut body).take(limit as u64 + 1).read_to_end(&mut bytes).ok()?;
        (body.is_empty() && bytes.len() <= limit && !bytes.starts_with(GZIP_MAGIC)).then_some(bytes)
    }

    /// Decodes up to `limit` bytes of content. A `body` that is not whole may end anywhere.
    /// Decoding can take long, so it belongs in a blocking task.
    pub fn decode(&self, body: Vec<u8>, is_whole: bool, limit: usize) -> io::Result<Decoded> {
        if self.0.len() > MAX_CODINGS {
            return Err(io::Error::other(format!("it has more than {MAX_CODINGS} codings")));
        }
        let mut decoded = Decoded { bytes: body, is_whole, skipped: None };
        let room = limit + MAX_OVERHEAD;
        for coding in self.0.iter().rev() {
            decoded.undo(coding, room)?;
        }
        // A file may have been saved compressed, and be served without a label.
        for _ in 0..2 {
            if decoded.bytes.starts_with(GZIP_MAGIC) {
                decoded.undo(&Coding::Gzip, room)?;
            }
        }
        decoded.is_whole &= decoded.bytes.len() <= limit;
        decoded.bytes.truncate(limit);
        Ok(decoded)
    }
}

impl Decoded {
    fn undo(&mut self, coding: &Coding, limit: usize) -> io::Result<()> {
        let input = &self.bytes[..];
        if input.is_empty() {
            return Ok(());
        }
        let Some(format) = coding.format(input) else {
            self.skipped = Some(coding.name().into());
            return Ok(());
        };
        let mut output = Vec::new();
        let read = format.decoder(input, limit as u64)?.take(limit as u64).read_to_end(&mut output);
        // The start of a body may break off anywhere, so the bytes before the error are kept.
        if let Err(error) = read
            && (self.is_whole || output.is_empty())
        {
            return Err(io::Error::other(format!("{}: {error}", coding.name())));
        }
        self.is_whole &= output.len() < limit;
        self.bytes = output;
        Ok(())
    }
}

impl Coding {
    /// Returns `None` for a name that changes no bytes, such as a charset in the wrong header.
    fn named(name: &[u8]) -> Option<Self> {
        Some(match &*name.trim_ascii().to_ascii_lowercase() {
            b"gzip" | b"x-gzip" => Self::Gzip,
            b"deflate" => Self::Deflate,
            b"br" => Self::Brotli,
            b"zstd" => Self::Zstd,
            b"" | b"identity" | b"none" | b"chunked" => return None,
            name if encoding_rs::Encoding::for_label(name).is_some() => return None,
            name => Self::Unknown(text::clipped(&text::lossy(name), 40).into()),
        })
    }

    /// The format of a body that begins with `start`, unless the coding is unknown or was not
    /// applied.
    fn format(&self, start: &[u8]) -> Option<Format> {
        match self {
            Self::Gzip | Self::Deflate if start.starts_with(GZIP_MAGIC) => Some(Format::Gzip),
            Self::Gzip | Self::Deflate if is_zlib(start) => Some(Format::Zlib),
            Self::Deflate => Some(Format::Deflate),
            Self::Brotli => Some(Format::Brotli),
            Self::Zstd => Some(Format::Zstd),
            Self::Gzip | Self::Unknown(_) => None,
        }
    }

    fn window_mib(&self) -> u32 {
        match self {
            Self::Brotli => 16,
            Self::Zstd => 1 << (MAX_ZSTD_WINDOW_LOG - 20),
            Self::Gzip | Self::Deflate | Self::Unknown(_) => 0,
        }
    }

    fn name(&self) -> &str {
        match self {
            Self::Gzip => "gzip",
            Self::Deflate => "deflate",
            Self::Brotli => "br",
            Self::Zstd => "zstd",
            Self::Unknown(name) => name,
        }
    }
}

impl Format {
    fn decoder<'a>(self, input: impl BufRead + 'a, limit: u64) -> io::Result<Box<dyn Read + 'a>> {
        Ok(match self {
            Self::Gzip => Box::new(GzipMembers::new(input, limit)),
            Self::Zlib => Box::new(ZlibDecoder::new(input)),
            Self::Deflate => Box::new(DeflateDecoder::new(input)),
            Self::Brotli => {
                let mut decoder = Decompressor::new(input, 4096);
                // By default the decoder takes windows of up to 1 GiB, which RFC 7932 does not
                // allow.
                decoder.set_parameter(BrotliDecoderParameter::BROTLI_DECODER_PARAM_LARGE_WINDOW, 0);
                Box::new(decoder)
            }
            Self::Zstd => {
                let mut decoder = zstd::Decoder::with_buffer(input)?;
                decoder.window_log_max(MAX_ZSTD_WINDOW_LOG)?;
                Box::new(decoder)
            }
        })
    }
}

/// Reads every member of a gzip body, and ignores padding after the last.
struct GzipMembers<R> {
    /// The member being read, or `None` after the last one.
    member: Option<GzDecoder<R>>,
    members_left: u64,
}

impl<R: BufRead> GzipMembers<R> {
    fn new(input: R, limit: u64) -> Self {
        let members_left = MAX_GZIP_MEMBERS as u64 * (limit >> 20).max(1) - 1;
        Self { member: Some(GzDecoder::new(input)), members_left }
    }
}

impl<R: BufRead> Read for GzipMembers<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while let Some(member) = &mut self.member {
            let length = member.read(buffer)?;
            if length > 0 || buffer.is_empty() {
                return Ok(length);
            }
            let has_next = member.get_mut().fill_buf()?.first() == GZIP_MAGIC.first();
            if let Some(ended) = self.member.take().filter(|_| has_next) {
                let left = self.members_left.checked_sub(1);
                self.members_left =
                    left.ok_or_else(|| io::Error::other("the body has too many gzip members"))?;
                self.member = Some(GzDecoder::new(ended.into_inner()));
            }
        }
        Ok(0)
    }
}

/// Whether `bytes` start with a zlib header that has no preset dictionary (RFC 1950, section 2.2).
fn is_zlib(bytes: &[u8]) -> bool {
    matches!(*bytes, [method, flags, ..]
        if method & 0x8f == 8 && flags & 0x20 == 0 && u16::from_be_bytes([method, flags]) % 31 == 0)
}

#[cfg(test)]
mod tests {
    use flate2::Compression;
    use flate2::read::{DeflateEncoder, GzEncoder, ZlibEncoder};

    use super::*;

    const FILE: &[u8] = b"User-agent: *\nDisallow: /shed\n";
    const LIMIT: usize = 4096;

    fn all(mut encoder: impl Read) -> Vec<u8> {
        let mut bytes = Vec::new();
        encoder.read_to_end(&mut bytes).unwrap();
        bytes
    }

    fn gzip(bytes: &[u8]) -> Vec<u8> {
        all(GzEncoder::new(bytes, Compression::fast()))
    }

    fn zlib(bytes: &[u8]) -> Vec<u8> {
        all(ZlibEncoder::new(bytes, Compression::fast()))
    }

    fn zstd(bytes: &[u8]) -> Vec<u8> {
        zstd::encode_all(bytes, 1).unwrap()
    }

    /// One uncompressed meta-block, and the empty last one.
    fn brotli(bytes: &[u8]) -> Vec<u8> {
        let header = (bytes.len() - 1) << 4 | 1 << 20;
        [&header.to_le_bytes()[..3], bytes, &[3]].concat()
    }

    #[test]
    fn only_a_short_file_that_is_plain_or_one_gzip_member_is_decoded_at_once() {
        let short = |list, body: &[u8]| codings(list).decode_short(body, LIMIT);
        for (list, body) in [("", FILE), ("gzip", &gzip(FILE)), ("", &gzip(FILE))] {
            assert_eq!(short(list, body).as_deref(), Some(FILE));
        }
        let (long, packed) = ([b'#'; LIMIT + 1], gzip(FILE));
        for body in [&gzip(&long), &gzip(&packed), &packed.repeat(2), &packed[..20], FILE] {
            assert_eq!(short("gzip", body), None);
        }
        assert_eq!((short("", &long), short("zstd", &zstd(FILE))), (None, None));
    }

    fn codings(lines: &str) -> Codings {
        Codings::of(&lines.lines().map(|line| (CONTENT_ENCODING, line.parse().unwrap())).collect())
    }

    fn decode(lines: &str, body: Vec<u8>) -> io::Result<Decoded> {
        codings(lines).decode(body, true, LIMIT)
    }

    #[test]
    fn every_wrapping_gives_the_clean_file() {
        let skippable_frame = b"\x50\x2a\x4d\x18\x01\0\0\0x".to_vec();
        for (list, body) in [
            ("", FILE.to_vec()),
            ("UTF-8", FILE.to_vec()),
            ("", gzip(FILE)),
            ("X-Gzip", gzip(FILE)),
            ("gzip", gzip(&gzip(FILE))),
            ("gzip", zlib(FILE)),
            ("gzip", [gzip(&FILE[..9]), gzip(&FILE[9..]), b"\r\n".to_vec()].concat()),
            ("deflate", zlib(FILE)),
            ("deflate", all(DeflateEncoder::new(FILE, Compression::fast()))),
            ("br", brotli(FILE)),
            ("br", brotli(&gzip(FILE))),
            ("zstd", [zstd(&FILE[..9]), skippable_frame, zstd(&FILE[9..])].concat()),
            ("deflate, gzip", gzip(&zlib(FILE))),
            ("zstd ,identity,, BR\ngzip", gzip(&brotli(&zstd(FILE)))),
        ] {
            let Decoded { bytes, is_whole, skipped } = decode(list, body).unwrap();
            assert_eq!((&*bytes, is_whole, skipped), (FILE, true, None), "{list}");
        }
    }

    #[test]
    fn an_empty_body_is_empty_in_every_coding() {
        assert!(decode("zstd, br, deflate, gzip", Vec::new()).unwrap().bytes.is_empty());
    }

    #[test]
    fn a_coding_that_does_not_apply_is_reported() {
        for name in ["gzip", "compress"] {
            assert_eq!(decode(name, FILE.to_vec()).unwrap().skipped.as_deref(), Some(name));
        }
    }

    #[test]
    fn a_body_that_ends_early_is_an_error_unless_it_is_a_prefix() {
        let bodies = [gzip(FILE), zlib(FILE), brotli(FILE), zstd(FILE)];
        for (name, mut body) in ["gzip", "deflate", "br", "zstd"].into_iter().zip(bodies) {
            body.truncate(body.len() - 10);
            assert!(decode(name, body).is_err(), "{name}");
        }
        let start = codings("br").decode(brotli(FILE)[..13].to_vec(), false, LIMIT).unwrap();
        assert_eq!((&*start.bytes, start.is_whole), (&FILE[..10], false));
    }

    #[test]
    fn windows_are_bounded() {
        let zstd_frame = |log: u8| vec![0x28, 0xb5, 0x2f, 0xfd, 0, (log - 10) << 3, 9, 0, 0, b'#'];
        assert_eq!(decode("zstd", zstd_frame(23)).unwrap().bytes, b"#");
        assert!(decode("zstd", zstd_frame(24)).is_err());
        let empty_with_a_window_of_1_gib = vec![0x11, 0xde];
        assert!(decode("br", empty_with_a_window_of_1_gib).is_err());
    }

    #[test]
    fn codings_and_gzip_members_are_limited_however_little_they_hold() {
        let members = |empty| gzip(&[gzip(b"").repeat(empty), gzip(FILE)].concat());
        assert_eq!(decode("gzip", members(MAX_GZIP_MEMBERS - 1)).unwrap().bytes, FILE);
        assert!(decode("gzip", members(MAX_GZIP_MEMBERS)).is_err());

        let nested = |depth| (0..depth).fold(FILE.to_vec(), |body, _| zlib(&body));
        assert_eq!(decode(&"deflate,".repeat(5), nested(5)).unwrap().bytes, FILE);
        assert!(decode(&"deflate,".repeat(6), nested(6)).is_err());
    }

    #[test]
    fn a_bomb_ends_at_the_limit() {
        let decoded = decode("zstd, gzip", gzip(&zstd(&FILE.repeat(200_000)))).unwrap();
        assert_eq!((decoded.bytes.len(), decoded.is_whole), (LIMIT, false));
    }
}
