//! Everything that a reload replaces.

use std::net::SocketAddr;
use std::sync::Arc;

use crate::audit::{Aia, AuditLog};
use crate::config::Settings;
use crate::overrides::LiveOverrides;
use crate::policy::overrides::OverrideSet;
use crate::tls;
use crate::upstream::Upstream;

pub struct ConfigSnapshot {
    pub settings: Arc<Settings>,
    /// Private to the gate, so that nothing above it can reach a site without a permit.
    pub(super) upstream: Arc<Upstream>,
}

impl ConfigSnapshot {
    pub fn new(settings: Settings, own_listeners: &[SocketAddr]) -> Result<Self, tls::Error> {
        let upstream = Upstream::new(&settings, own_listeners)?;
        Ok(Self { settings: settings.into(), upstream: upstream.into() })
    }

    /// The snapshot for new settings, which shares this one's connection pool and resolver.
    pub fn reconfigured(&self, settings: Settings) -> Result<Self, tls::Error> {
        let upstream = self.upstream.reconfigured(&settings)?;
        Ok(Self { settings: settings.into(), upstream: upstream.into() })
    }

    /// Puts the fetches of certificates on record, under this snapshot and all later ones.
    pub fn record_aia_in(&self, audit: Arc<AuditLog>) {
        self.upstream.observe_aia(move |fetch| {
            audit.aia(&Aia {
                url: fetch.url.to_string(),
                origin: fetch.site.to_string(),
                status: fetch.status.map(u16::from),
                sha256: fetch.result.as_ref().ok(),
                error: fetch.result.as_ref().err().map(|error| error.cause.as_str()),
            });
        });
    }

    /// Closes the pooled connections that these settings would not have made.
    pub fn activate(&self) {
        self.upstream.activate();
    }

    /// They outlive every snapshot.
    pub fn overrides(&self) -> &LiveOverrides {
        &self.upstream.overrides
    }

    /// Puts overrides in force, which cuts the requests that they block.
    pub fn apply_overrides(&self, set: OverrideSet) {
        self.overrides().replace(set);
        self.upstream.close_blocked();
    }

    /// Closes the pooled connections that have been idle for long.
    pub fn sweep(&self) {
        self.upstream.sweep();
    }
}
