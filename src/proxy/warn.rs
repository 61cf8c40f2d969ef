//! Warnings whose rate the network decides.

/// Warns at most once in ten seconds per call site.
macro_rules! warn_throttled {
    ($($message:tt)*) => {{
        static LAST: parking_lot::Mutex<Option<tokio::time::Instant>> = parking_lot::Mutex::new(None);
        let mut last = LAST.lock();
        if last.is_none_or(|last| last.elapsed().as_secs() >= 10) {
            *last = Some(tokio::time::Instant::now());
            tracing::warn!($($message)*);
        }
    }};
}
pub(super) use warn_throttled;
