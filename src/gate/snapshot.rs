//! Everything that a reload replaces: the settings, the signing keys, and the way to reach sites.

use std::net::SocketAddr;
use std::sync::Arc;

use crate::audit::{Aia, AuditLog};
use crate::config::Settings;
use crate::identity::{Keyring, Signer};
use crate::overrides::LiveOverrides;
use crate::policy::client::Client;
use crate::policy::overrides::OverrideSet;
use crate::upstream::Upstream;

pub struct ConfigSnapshot {
    pub settings: Arc<Settings>,
    upstream: Arc<Upstream>,
    keyring: Keyring,
}

impl ConfigSnapshot {
    pub fn new(settings: Settings, own_listeners: &[SocketAddr]) -> anyhow::Result<Self> {
        Self::with_upstream(Upstream::new(&settings, own_listeners)?, settings)
    }

    /// The snapshot for new settings, which shares this one's connection pool and resolver.
    pub fn reconfigured(&self, settings: Settings) -> anyhow::Result<Self> {
        Self::with_upstream(self.upstream.reconfigured(&settings)?, settings)
    }

    fn with_upstream(upstream: Upstream, settings: Settings) -> anyhow::Result<Self> {
        let keyring = Keyring::load(&settings)?;
        Ok(Self { settings: settings.into(), upstream: upstream.into(), keyring })
    }

    /// Only the gate may have the upstream, so that nothing above it reaches a site without a
    /// permit.
    pub(super) fn upstream(&self) -> &Arc<Upstream> {
        &self.upstream
    }

    pub(super) fn signer(&self, client: &Client) -> Option<&Arc<Signer>> {
        self.keyring.signer(client)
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

    /// The overrides in force, which all snapshots share.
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
