//! What connections to sites share, and what of it a reload replaces.

use std::net::SocketAddr;
use std::sync::Arc;

use jiff::Timestamp;

use super::aia_attempts::AiaAttempts;
use super::connectors::Connectors;
use super::pool::Pool;
use super::resolver::Resolver;
use crate::config::{self, Settings};
use crate::overrides::LiveOverrides;
use crate::policy::site::Sites;
use crate::target::Host;
use crate::tls::{self, Intermediates, TrustedRoots};

/// Reaches sites under one version of the settings. All versions share the pool, the resolver and
/// the overrides, which live as long as the process.
pub struct Upstream {
    pub(super) pool: Arc<Pool>,
    pub(super) resolver: Arc<Resolver>,
    pub(super) own_listeners: Arc<[SocketAddr]>,
    pub(super) settings: config::Upstream,
    pub(super) sites: Sites,
    pub overrides: LiveOverrides,
    pub(super) connectors: Arc<Connectors>,
    pub(super) intermediates: Arc<Intermediates>,
    pub(super) aia: Arc<AiaAttempts>,
    /// Goes up with each reload that changes what is dialled or trusted. A connection is reused
    /// only within the generation that made it.
    pub(super) generation: u64,
}

impl Upstream {
    /// `own_listeners` are the gate's addresses, which are never a destination.
    pub fn new(settings: &Settings, own_listeners: &[SocketAddr]) -> Result<Self, tls::Error> {
        let roots = TrustedRoots::load(settings.upstream.ca_file.as_deref())?;
        let intermediates = Arc::default();
        Ok(Self {
            pool: Arc::new(Pool::new(settings.limits.idle_upstream)),
            resolver: Arc::new(Resolver::new()),
            overrides: LiveOverrides::default(),
            own_listeners: own_listeners.into(),
            settings: settings.upstream.clone(),
            sites: settings.sites.clone(),
            connectors: Arc::new(Connectors::new(roots, &intermediates)?),
            intermediates,
            aia: Arc::new(AiaAttempts::new()),
            generation: 0,
        })
    }

    /// The version for new settings. Nothing changes until [`Upstream::activate`].
    pub fn reconfigured(&self, settings: &Settings) -> Result<Self, tls::Error> {
        let (old, new) = (&self.settings, &settings.upstream);
        let roots = TrustedRoots::load(new.ca_file.as_deref())?;
        let same_trust = self.connectors.trust(&roots) && self.sites.verifies_like(&settings.sites);
        let same_routes = (&old.allow, old.allow_loopback, &old.hosts, &old.parent)
            == (&new.allow, new.allow_loopback, &new.hosts, &new.parent);
        Ok(Self {
            pool: self.pool.clone(),
            resolver: self.resolver.clone(),
            overrides: self.overrides.clone(),
            own_listeners: self.own_listeners.clone(),
            settings: new.clone(),
            sites: settings.sites.clone(),
            connectors: match same_trust {
                true => self.connectors.clone(),
                false => Arc::new(Connectors::new(roots, &self.intermediates)?),
            },
            intermediates: self.intermediates.clone(),
            aia: self.aia.clone(),
            generation: self.generation + u64::from(!(same_trust && same_routes)),
        })
    }

    /// Whether a `[[site]]` or an override blocks every path of the host.
    pub fn is_blocked(&self, host: &Host) -> bool {
        self.sites.blocks(host) || self.overrides.current().host_treatment(host).is_some()
    }

    /// Closes the idle connections to blocked hosts.
    pub fn close_blocked(&self) {
        self.pool.close(|origin| self.is_blocked(&origin.host));
    }

    /// Closes the idle connections that these settings would not have made, and picks up changes to
    /// the system's resolver files.
    pub fn activate(&self) {
        self.pool.set_generation(self.generation);
        self.close_blocked();
        self.aia.forget();
        self.resolver.refresh();
    }

    /// Since when the same certificates have been accepted.
    pub fn trusts_since(&self) -> Timestamp {
        self.connectors.created
    }

    /// Closes connections that have been idle for long.
    pub fn sweep(&self) {
        self.pool.sweep();
    }
}
