//! The framing of a chunked body (RFC 9112, section 7.1).
//!
//! Line ends, junk after a size, and trailers are repaired. A size never is: where a chunk does not
//! end as its size says, the rest passes unchanged and hyper reports the body as cut short.

use super::{Output, Stage, take_line};
use crate::text::without_line_end;

/// hyper's limit on all the extensions of a body, and on its trailers.
const MAX_EXTRAS: usize = 16 * 1024;

#[derive(Default)]
pub(super) struct Chunks {
    place: Place,
    /// The size of the chunk, and then how much of its data is still to come.
    size: u64,
    extension_bytes: usize,
    /// The line of the trailer section that is being held.
    trailer: Vec<u8>,
}

#[derive(Clone, Copy, Default, PartialEq)]
enum Place {
    #[default]
    BeforeSize,
    Size,
    /// In whitespace after the size.
    AfterSize,
    Extension,
    /// In the rest of a size's line, which is left out.
    Junk,
    /// The same, after a carriage return that has been passed on.
    SizeLineFeed,
    Data,
    AfterData,
    DataLineFeed,
    Trailers,
}

impl Chunks {
    /// Takes the next bytes of `input`. Returns the next stage if there is no more to repair.
    pub fn read(&mut self, input: &mut &[u8], output: &mut Output) -> Option<Stage> {
        while let Some((&byte, rest)) = input.split_first() {
            match self.place {
                Place::Data => {
                    let length = input.len().min(self.size.try_into().unwrap_or(usize::MAX));
                    output.pass(input.split_off(..length)?);
                    self.size -= length as u64;
                    if self.size == 0 {
                        self.place = Place::AfterData;
                    }
                }
                Place::Trailers => {
                    if !self.read_trailer(take_line(input), output) {
                        return Some(Stage::Rest);
                    }
                }
                _ => {
                    let Some(next) = self.step(byte, output) else { return Some(Stage::Rest) };
                    (self.place, *input) = (next, rest);
                }
            }
        }
        None
    }

    /// Ends the body if the site has closed after the last chunk, where only trailers can be missing.
    pub fn close(self, output: &mut Output) {
        if self.place == Place::Trailers {
            output.insert(b"\r\n");
        }
    }

    /// Takes one byte of framing, and gives the place after it. `None` leaves the byte to hyper.
    fn step(&mut self, byte: u8, output: &mut Output) -> Option<Place> {
        use Place::*;
        let next = match (self.place, byte) {
            (BeforeSize | Size, _) if let Some(digit) = char::from(byte).to_digit(16) => {
                self.size = self.size.checked_mul(16)? + u64::from(digit);
                Size
            }
            (BeforeSize, _) => return None,
            (AfterData, b'\r') => DataLineFeed,
            (AfterData | DataLineFeed, b'\n') => BeforeSize,
            (AfterData | DataLineFeed, _) => return None,
            (_, b'\n') if self.size == 0 => Trailers,
            (_, b'\n') => Data,
            (Size | AfterSize | Extension, b'\r') => SizeLineFeed,
            (Size | AfterSize, b' ' | b'\t') => AfterSize,
            (Size | AfterSize, b';') => Extension,
            // A size such as `0x40` must not pass for the end of the body.
            (Size, _) if self.size == 0 => return None,
            (Extension, _) if self.extension_bytes + 1 < MAX_EXTRAS => {
                self.extension_bytes += 1;
                Extension
            }
            (place, _) => {
                output.omit();
                return Some(if place == SizeLineFeed { place } else { Junk });
            }
        };
        if byte == b'\n' && !matches!(self.place, SizeLineFeed | DataLineFeed) {
            output.insert(b"\r");
        }
        output.pass(&[byte]);
        Some(next)
    }

    /// Takes a line of the trailer section, or a part of one, and says whether the section goes on.
    /// A malformed trailer is dropped.
    fn read_trailer(&mut self, part: &[u8], output: &mut Output) -> bool {
        if self.trailer.is_empty() && part == b"\r\n" {
            output.pass(part);
            return false;
        }
        output.hold();
        self.trailer.extend_from_slice(part);
        if self.trailer.len() > MAX_EXTRAS {
            output.pass(&self.trailer);
            return false;
        }
        if !part.ends_with(b"\n") {
            return true;
        }
        let line = std::mem::take(&mut self.trailer);
        let field = without_line_end(&line);
        let section = [field, b"\r\n\r\n"].concat();
        if httparse::parse_headers(&section, &mut [httparse::EMPTY_HEADER]).is_ok() {
            output.is_repaired |= !line.ends_with(b"\r\n");
            output.pass(&section[..field.len() + 2]);
        } else {
            output.omit();
        }
        !field.is_empty()
    }
}
