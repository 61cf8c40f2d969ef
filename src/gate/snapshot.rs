//! Everything that a reload replaces.

use std::net::SocketAddr;
use std::sync::Arc;

use crate::config::Settings;
use crate::tls;
use crate::upstream::Upstream;

pub struct ConfigSnapshot {
    pub settings: Arc<Settings>,
    pub upstream: Arc<Upstream>,
}

impl ConfigSnapshot {
    pub fn new(settings: Settings, own_listeners: &[SocketAddr]) -> Result<Self, tls::Error> {
        Ok(Self {
            upstream: Arc::new(Upstream::new(&settings, own_listeners)?),
            settings: settings.into(),
        })
    }
}
