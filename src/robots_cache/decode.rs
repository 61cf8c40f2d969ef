//! From a response body to the bytes that are obeyed: decompressed, and cut to the size limit.

use std::io::{self, Read};

use bytes::Bytes;
use flate2::bufread::{DeflateDecoder, GzDecoder, ZlibDecoder};
use tokio::task::spawn_blocking;

use crate::robots::{self, MAX_SIZE};

const GZIP_MAGIC: &[u8] = &[0x1f, 0x8b];
/// Compression can make incompressible data a little larger.
const MAX_COMPRESSED: usize = MAX_SIZE + 64 * 1024;
/// Each member costs a decoder's set-up, even if it is empty.
const MAX_GZIP_MEMBERS: usize = 1024;

/// How much of a body that begins with `start` can matter.
pub(super) fn max_length(start: &[u8], encoding: &str) -> usize {
    if is_compressed(start, encoding) { MAX_COMPRESSED } else { MAX_SIZE }
}

/// Like [`decode`], but decompresses off the threads that serve requests.
pub(super) async fn decode_in_background(raw: Vec<u8>, encoding: String) -> io::Result<Bytes> {
    match is_compressed(&raw, &encoding) {
        true => spawn_blocking(move || decode(raw, &encoding)).await?,
        false => decode(raw, &encoding),
    }
}

/// `encoding` is the Content-Encoding in lower case. For gzip the bytes decide, because sites get
/// the header wrong both ways.
pub fn decode(mut raw: Vec<u8>, encoding: &str) -> io::Result<Bytes> {
    match encoding {
        "deflate" => {
            raw = inflate(ZlibDecoder::new(&*raw))
                .or_else(|_| inflate(DeflateDecoder::new(&*raw)))?;
        }
        "br" | "zstd" | "compress" | "x-compress" => {
            return Err(io::Error::other(format!("it is encoded as {encoding}, not as asked")));
        }
        _ => {}
    }
    // Twice, for a server that compresses a file that was saved compressed.
    for _ in 0..2 {
        if raw.starts_with(GZIP_MAGIC) {
            raw = gunzip(&raw)?;
        }
    }
    let raw = Bytes::from(raw);
    Ok(raw.slice_ref(robots::cut(&raw)))
}

fn is_compressed(start: &[u8], encoding: &str) -> bool {
    start.starts_with(GZIP_MAGIC) || encoding == "deflate"
}

/// Reads every member, and ignores padding after the last.
fn gunzip(mut raw: &[u8]) -> io::Result<Vec<u8>> {
    let mut plain = Vec::new();
    for _ in 0..MAX_GZIP_MEMBERS {
        plain.extend(inflate(GzDecoder::new(&mut raw))?);
        if !raw.starts_with(GZIP_MAGIC) || plain.len() > MAX_SIZE {
            return Ok(plain);
        }
    }
    Err(io::Error::other(format!("it has more than {MAX_GZIP_MEMBERS} gzip members")))
}

fn inflate(decoder: impl Read) -> io::Result<Vec<u8>> {
    let mut plain = Vec::new();
    decoder.take(MAX_SIZE as u64 + 2).read_to_end(&mut plain)?;
    Ok(plain)
}

#[cfg(test)]
mod tests {
    use flate2::Compression;
    use flate2::read::{DeflateEncoder, GzEncoder, ZlibEncoder};

    use super::*;

    const FILE: &[u8] = b"User-agent: *\nDisallow: /shed\n";

    fn all(mut encoder: impl Read) -> Vec<u8> {
        let mut bytes = Vec::new();
        encoder.read_to_end(&mut bytes).unwrap();
        bytes
    }

    fn gzip(bytes: &[u8]) -> Vec<u8> {
        all(GzEncoder::new(bytes, Compression::fast()))
    }

    #[test]
    fn every_wrapping_gives_the_clean_file() {
        for (raw, encoding) in [
            (FILE.to_vec(), ""),
            (FILE.to_vec(), "gzip"),
            (FILE.to_vec(), "utf-8"),
            (gzip(FILE), "gzip"),
            (gzip(FILE), ""),
            (gzip(&gzip(FILE)), "gzip"),
            ([gzip(&FILE[..9]), gzip(&FILE[9..]), b"\r\n".to_vec()].concat(), "gzip"),
            (all(ZlibEncoder::new(FILE, Compression::fast())), "deflate"),
            (all(DeflateEncoder::new(FILE, Compression::fast())), "deflate"),
        ] {
            assert_eq!(decode(raw, encoding).unwrap(), FILE, "{encoding}");
        }
    }

    #[test]
    fn what_cannot_be_read_is_an_error_and_not_an_empty_file() {
        let whole = gzip(FILE);
        assert!(decode(whole[..whole.len() - 12].to_vec(), "gzip").is_err());
        assert!(decode(vec![1, 2, 3], "br").is_err());
    }

    #[test]
    fn gzip_members_are_limited_however_little_they_hold() {
        let members = |empty| gzip(&[gzip(b"").repeat(empty), gzip(FILE)].concat());
        assert_eq!(decode(members(MAX_GZIP_MEMBERS - 1), "gzip").unwrap(), FILE);
        let error = decode(members(MAX_GZIP_MEMBERS), "gzip").unwrap_err();
        assert_eq!(error.to_string(), "it has more than 1024 gzip members");
    }

    #[test]
    fn a_bomb_is_cut_at_the_limit_on_a_line_end() {
        let decoded = decode(gzip(&FILE.repeat(200_000)), "gzip").unwrap();
        assert!((MAX_SIZE - FILE.len()..=MAX_SIZE).contains(&decoded.len()));
        assert!(decoded.ends_with(b"\n"));
    }
}
