//! Repairs to HTTP/1 responses that curl accepts and hyper does not, made before hyper reads them.
//!
//! A [`Repairer`] turns the bytes of one response into bytes for hyper. It has no I/O, and `stream`
//! puts it on a connection. hyper still parses and judges all that comes out.
//!
//! - A `head` is rewritten only on request, which is after hyper has rejected one from the origin.
//!   On a reused connection, a bad head may be the surplus of another client's response.
//! - Bad framing of `chunks` shows when the client already has the head, too late for another
//!   attempt. So the framing of every response is followed, and tidy bytes stay where they are.
//!
//! A connection on which anything was repaired is never used again.

mod chunks;
mod head;
mod length;
mod stream;

use self::chunks::Chunks;
pub(super) use self::head::misleads_hyper;
use self::head::{HeadScan, HeldHead};
pub(super) use self::stream::{RepairHandle, RepairStream};

/// What may be repaired in a response.
#[derive(Clone, Copy, Default, PartialEq)]
pub enum Repairs {
    #[default]
    Framing,
    HeadAndFraming,
    /// The same, for a file that the gate will obey. A length with a parameter is dropped, since the
    /// parameter might be a unit, and a short robots.txt allows too much.
    OwnFetch,
}

/// The default passes everything on, as is right between responses.
#[derive(Default)]
pub struct Repairer {
    repairs: Repairs,
    /// The head so far, if it is to be rewritten.
    held: Option<HeldHead>,
    stage: Stage,
}

/// Where in the response the next byte is.
#[derive(Default)]
enum Stage {
    Head(HeadScan),
    Chunks(Chunks),
    /// There is nothing more to repair, or nothing that can be.
    #[default]
    Rest,
}

/// What hyper is to read in place of one piece of input: the first `kept` bytes of that piece,
/// and then `added`.
#[derive(Default)]
pub struct Output {
    pub kept: usize,
    pub added: Vec<u8>,
    pub is_repaired: bool,
    /// The repair has ended the head, or changed its length, so a part of the response may be missing.
    pub is_guessed: bool,
    /// The output no longer lines up with the input, so whatever follows must be copied.
    has_diverged: bool,
}

impl Repairer {
    pub fn new(repairs: Repairs) -> Self {
        let held = (repairs != Repairs::Framing).then(HeldHead::default);
        Self { repairs, held, stage: Stage::Head(HeadScan::default()) }
    }

    /// Takes the next bytes from the site. An empty `input` means that the site has closed.
    pub fn feed(&mut self, mut input: &[u8]) -> Output {
        let mut output = Output::default();
        let has_closed = input.is_empty();
        while let Some(held) = &mut self.held {
            output.has_diverged = true;
            let head = if has_closed { Some(held.take()) } else { held.read(&mut input) };
            let Some(head) = head else { return output };
            let tidy = head::tidy(&head, self.repairs, &mut output);
            output.is_repaired |= tidy.as_ref().is_some_and(|tidy| *tidy != head);
            self.stage.read(tidy.as_ref().unwrap_or(&head), &mut output);
            // After an interim response comes another head.
            if tidy.is_none() || has_closed || !matches!(self.stage, Stage::Head(_)) {
                self.held = None;
            }
        }
        match has_closed {
            true => std::mem::take(&mut self.stage).close(&mut output),
            false => self.stage.read(input, &mut output),
        }
        output
    }

    /// Feeds a whole response in pieces of `size`. Gives what hyper would read, and whether that
    /// counts as repaired.
    #[cfg(any(test, fuzzing))]
    pub fn feed_all(mut self, response: &[u8], size: usize) -> (Vec<u8>, bool) {
        let (mut bytes, mut is_repaired) = (Vec::new(), false);
        for piece in response.chunks(size).chain([&[][..]]) {
            let output = self.feed(piece);
            bytes.extend([&piece[..output.kept], &output.added].concat());
            is_repaired |= output.is_repaired;
        }
        (bytes, is_repaired)
    }
}

impl Stage {
    fn read(&mut self, mut input: &[u8], output: &mut Output) {
        while !input.is_empty() {
            let next = match self {
                Self::Head(head) => head.read(&mut input, output),
                Self::Chunks(chunks) => chunks.read(&mut input, output),
                Self::Rest => return output.pass(input),
            };
            if let Some(next) = next {
                *self = next;
            }
        }
    }

    fn close(self, output: &mut Output) {
        match self {
            Self::Head(head) if head.lacks_only_its_end() => {
                output.is_guessed = true;
                output.insert(b"\r\n");
            }
            Self::Chunks(chunks) => chunks.close(output),
            _ => {}
        }
    }
}

impl Output {
    /// Passes on the next bytes of the input, or bytes that were held.
    fn pass(&mut self, bytes: &[u8]) {
        match self.has_diverged {
            true => self.added.extend_from_slice(bytes),
            false => self.kept += bytes.len(),
        }
    }

    /// Leaves the next bytes of the input out for now.
    fn hold(&mut self) {
        self.has_diverged = true;
    }

    /// Leaves bytes out for good.
    fn omit(&mut self) {
        (self.has_diverged, self.is_repaired) = (true, true);
    }

    fn insert(&mut self, bytes: &[u8]) {
        self.omit();
        self.added.extend_from_slice(bytes);
    }
}

/// Takes the bytes up to and including the next line feed, or all of them if there is none.
fn take_line<'a>(input: &mut &'a [u8]) -> &'a [u8] {
    let length = memchr::memchr(b'\n', input).map_or(input.len(), |end| end + 1);
    let (line, rest) = input.split_at(length);
    *input = rest;
    line
}

#[cfg(test)]
mod tests;
