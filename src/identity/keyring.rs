//! The keys that one version of the settings signs with.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::sync::Arc;

use super::error::Error;
use super::key::Key;
use super::signer::Signer;
use crate::config::Settings;
use crate::policy::client::Client;
use crate::policy::identity::SigningIdentity;

pub struct Keyring(HashMap<Arc<SigningIdentity>, Arc<Signer>>);

impl Keyring {
    /// Reads the key of each client that signs.
    pub fn load(settings: &Settings) -> Result<Self, Error> {
        let mut signers = HashMap::new();
        for identity in settings.clients.iter().filter_map(|client| client.identity.as_ref()) {
            if let Entry::Vacant(entry) = signers.entry(identity.clone()) {
                let (key, url) = (Key::read(&identity.key_file)?, identity.url.clone());
                entry.insert(Arc::new(Signer { key, url }));
            }
        }
        Ok(Self(signers))
    }

    pub fn signer(&self, client: &Client) -> Option<&Arc<Signer>> {
        self.0.get(client.identity.as_ref()?)
    }
}
