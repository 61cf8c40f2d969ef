//! What an ORIGIN on the command line stands for.

use std::path::Path;
use std::str::FromStr;

use crate::digest::Sha256;
use crate::store::{self, Listing, Reader};
use crate::target::{Host, Origin, Scheme, TargetError, split_authority};

#[derive(Clone)]
pub enum Selection {
    Origins(Origins),
    File(Sha256),
}

/// The origins that the user means: a URL's, or all of a host's.
#[derive(Clone)]
pub struct Origins {
    scheme: Option<Scheme>,
    host: Host,
    port: Option<u16>,
}

impl Origins {
    pub fn listings(&self, reader: &Reader) -> Result<Vec<Listing>, store::Error> {
        let mut listings = reader.listings_of(&self.host)?;
        listings.retain(|listing| self.includes(&listing.origin));
        Ok(listings)
    }

    /// The matching origins in the store, and the likely ones whose first fetch may be in flight.
    pub fn resolve(&self, dir: &Path) -> Result<Vec<Origin>, store::Error> {
        let mut origins: Vec<_> = match Reader::open(dir) {
            Err(store::Error::Absent(_)) => Vec::new(),
            reader => self.listings(&reader?)?.into_iter().map(|listing| listing.origin).collect(),
        };
        for scheme in [Scheme::Http, Scheme::Https] {
            let port = self.port.unwrap_or(scheme.default_port());
            let likely = Origin::new(scheme, self.host.clone(), port);
            if self.includes(&likely) && !origins.contains(&likely) {
                origins.push(likely);
            }
        }
        Ok(origins)
    }

    fn includes(&self, origin: &Origin) -> bool {
        self.scheme.is_none_or(|scheme| scheme == origin.scheme)
            && self.port.is_none_or(|port| port == origin.port)
    }
}

impl FromStr for Origins {
    type Err = TargetError;

    fn from_str(text: &str) -> Result<Self, TargetError> {
        let (start, rest) = text.split_at(text.find(['/', '?', '#']).unwrap_or(text.len()));
        if start.ends_with(':') && rest.starts_with("//") {
            let Origin { scheme, host, port, .. } = text.parse()?;
            return Ok(Self { scheme: Some(scheme), host, port: Some(port) });
        }
        let (host, port) =
            start.parse().map(|host| (host, None)).or_else(|_| split_authority(start))?;
        Ok(Self { scheme: None, host, port })
    }
}

impl FromStr for Selection {
    type Err = TargetError;

    /// A hash cannot be mistaken for a host name, since it is one character too long for a label.
    fn from_str(text: &str) -> Result<Self, TargetError> {
        text.parse().map(Self::File).or_else(|_| text.parse().map(Self::Origins))
    }
}
