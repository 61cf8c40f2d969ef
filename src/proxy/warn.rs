//! Warnings whose rate the network decides.

/// Warns at most once in ten seconds per call site.
macro_rules! warn_throttled {
    ($($message:tt)*) => {{
        static THROTTLE: $crate::throttle::Throttle =
            $crate::throttle::Throttle::new(std::time::Duration::from_secs(10));
        if THROTTLE.allows() {
            tracing::warn!($($message)*);
        }
    }};
}
pub(super) use warn_throttled;
