//! What all requests share.

use std::sync::Arc;

use arc_swap::ArcSwap;

use super::hang_up::HangUpWarnings;
use super::snapshot::ConfigSnapshot;
use crate::audit::AuditLog;
use crate::pacing::Pacer;
use crate::robots_cache::RobotsCache;

pub struct Gate {
    pub config: ArcSwap<ConfigSnapshot>,
    pub cache: Arc<RobotsCache>,
    pub pacer: Arc<Pacer>,
    pub audit: Arc<AuditLog>,
    pub(super) hang_ups: HangUpWarnings,
}

impl Gate {
    pub fn new(
        config: ConfigSnapshot,
        cache: Arc<RobotsCache>,
        pacer: Arc<Pacer>,
        audit: Arc<AuditLog>,
    ) -> Arc<Self> {
        let (config, hang_ups) = (ArcSwap::from_pointee(config), HangUpWarnings::default());
        Arc::new(Self { config, cache, pacer, audit, hang_ups })
    }
}
