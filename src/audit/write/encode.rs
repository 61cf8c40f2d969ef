//! The fields of a record as JSON, less those that the chain adds.

use std::cell::Cell;

use serde::Serialize;

/// A thread keeps no more than this between records.
const KEPT_CAPACITY: usize = 16 << 10;

/// Lends `,"event":"NAME"` followed by each field of `record` as `,"key":value`. The buffer is the
/// thread's own, so nothing is allocated.
pub fn with_encoded<T>(event: &str, record: &impl Serialize, take: impl FnOnce(&[u8]) -> T) -> T {
    thread_local!(static BUFFER: Cell<Vec<u8>> = const { Cell::new(Vec::new()) });
    // A drop guard may log while its thread is ending, when the buffer is already gone.
    let mut body = BUFFER.try_with(Cell::take).unwrap_or_default();
    body.extend_from_slice(br#","event":""#);
    body.extend_from_slice(event.as_bytes());
    body.push(b'"');
    let brace = body.len();
    // Not serde_json, whose escaping of keys and URLs is slower.
    sonic_rs::to_writer(&mut body, record).expect("a record serializes into memory");
    // Every record is an object with at least one field. The line has braces of its own.
    body[brace] = b',';
    body.pop();

    let result = take(&body);
    body.clear();
    body.shrink_to(KEPT_CAPACITY);
    let _ = BUFFER.try_with(|slot| slot.set(body));
    result
}

/// The same in a buffer of its own, for the rare events.
pub fn encoded(event: &str, record: &impl Serialize) -> Vec<u8> {
    with_encoded(event, record, <[u8]>::to_vec)
}
