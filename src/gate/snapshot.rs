//! Everything that a reload replaces: the settings, the signing keys, the way to reach sites, the
//! certificate of the TLS listeners, and whether there is a page cache.

use std::fs;
use std::net::SocketAddr;
use std::sync::Arc;

use crate::audit::{Aia, AuditLog};
use crate::config::{CacheMode, Settings};
use crate::digest::Sha256;
use crate::identity::{Keyring, Signer};
use crate::overrides::LiveOverrides;
use crate::page_cache::{PageCache, Usage};
use crate::policy::client::Client;
use crate::policy::overrides::OverrideSet;
use crate::tls::ListenerCertificate;
use crate::upstream::Upstream;

pub struct ConfigSnapshot {
    pub settings: Arc<Settings>,
    upstream: Arc<Upstream>,
    keyring: Keyring,
    /// A client that no `[[site]]` names.
    unnamed_client: Client,
    /// Present while `page_cache.mode` is not off, in a gate that serves requests.
    page_cache: Option<Arc<PageCache>>,
    /// The digest of `upstream.ca_file`, while there is a page cache.
    extra_roots: Option<Sha256>,
    /// Present in a gate that has TLS listeners.
    certificate: Option<ListenerCertificate>,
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
        Ok(Self {
            unnamed_client: settings.implicit_client(),
            settings: settings.into(),
            upstream: upstream.into(),
            keyring,
            page_cache: None,
            extra_roots: None,
            certificate: None,
        })
    }

    /// Opens the page cache if the settings turn it on, unless `previous` has it open. This blocks.
    pub fn with_page_cache(mut self, previous: Option<&Self>) -> anyhow::Result<Self> {
        let settings = &self.settings;
        if settings.page_cache.mode != CacheMode::Off {
            self.page_cache = Some(match previous.and_then(|it| it.page_cache.clone()) {
                Some(open) => open,
                None => {
                    PageCache::open(&settings.page_cache_dir(), settings.page_cache.size)?.into()
                }
            });
            let roots = settings.upstream.ca_file.as_ref().map(fs::read).transpose()?;
            self.extra_roots = roots.map(|roots| Sha256::of(&roots));
        }
        Ok(self)
    }

    /// Reads the certificate of `listen_tls`. Only a restart opens or closes listeners, so after
    /// a reload there is a certificate only if `previous` has one. This blocks.
    pub fn with_certificate(mut self, previous: Option<&Self>) -> anyhow::Result<Self> {
        let loaded = ListenerCertificate::load(&self.settings)?;
        self.certificate = match previous {
            Some(previous) => previous.certificate.clone().map(|old| loaded.unwrap_or(old)),
            None => loaded,
        };
        Ok(self)
    }

    pub fn certificate(&self) -> Option<&ListenerCertificate> {
        self.certificate.as_ref()
    }

    pub(super) fn page_cache(&self) -> Option<&Arc<PageCache>> {
        self.page_cache.as_ref()
    }

    pub(super) fn extra_roots(&self) -> Option<Sha256> {
        self.extra_roots
    }

    /// `None` while the page cache is off.
    pub fn page_cache_usage(&self) -> Option<Usage> {
        self.page_cache.as_deref().map(PageCache::usage)
    }

    /// Writes out the pages that the cache has yet to store.
    pub async fn close_page_cache(&self) {
        if let Some(cache) = &self.page_cache {
            cache.close().await;
        }
    }

    /// Only the gate may have the upstream, so that nothing above it reaches a site without a
    /// permit.
    pub(super) fn upstream(&self) -> &Arc<Upstream> {
        &self.upstream
    }

    /// The client that stands for all: the only one, or else one that no `[[site]]` names.
    pub(super) fn any_client(&self) -> &Client {
        match &self.settings.clients[..] {
            [only] => only,
            _ => &self.unnamed_client,
        }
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

    /// Closes the pooled connections that these settings would not have made, and applies their size
    /// to the page cache.
    pub fn activate(&self) {
        self.page_cache.iter().for_each(|cache| cache.resize(self.settings.page_cache.size));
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
