//! What all requests share.

use std::sync::Arc;

use arc_swap::ArcSwap;

use super::snapshot::ConfigSnapshot;
use crate::audit::AuditLog;
use crate::pacing::Pacer;
use crate::robots_cache::RobotsCache;

pub struct Gate {
    pub config: ArcSwap<ConfigSnapshot>,
    pub cache: Arc<RobotsCache>,
    pub pacer: Arc<Pacer>,
    pub audit: Arc<AuditLog>,
}
