//! The fields of each event as JSON, less those that the chain adds.

use std::cell::Cell;

use serde::Serialize;

/// A thread keeps no more than this between records.
const KEPT_BUFFER: usize = 16 << 10;

/// Lends this thread's empty buffer.
pub fn with_buffer<T>(work: impl FnOnce(&mut Vec<u8>) -> T) -> T {
    thread_local!(static BUFFER: Cell<Vec<u8>> = const { Cell::new(Vec::new()) });
    // A drop guard may log while its thread is ending, when the buffer is already gone.
    let mut buffer = BUFFER.try_with(Cell::take).unwrap_or_default();
    let result = work(&mut buffer);
    buffer.clear();
    buffer.shrink_to(KEPT_BUFFER);
    let _ = BUFFER.try_with(|slot| slot.set(buffer));
    result
}

/// Appends `,"event":"NAME"` and each field of `record` as `,"key":value`.
pub fn encode(body: &mut Vec<u8>, event: &str, record: &impl Serialize) {
    body.extend_from_slice(br#","event":""#);
    body.extend_from_slice(event.as_bytes());
    body.push(b'"');
    let brace = body.len();
    serde_json::to_writer(&mut *body, record).expect("a record serializes into memory");
    // Every record is an object with at least one field. Its braces are the line's own.
    body[brace] = b',';
    body.pop();
}

/// The same in a buffer of its own, for the rare events.
pub fn encoded(event: &str, record: &impl Serialize) -> Vec<u8> {
    let mut body = Vec::new();
    encode(&mut body, event, record);
    body
}
