//! Where the [overrides](crate::policy::overrides) that `crawlgate site` orders are kept.
//!
//! A command or a gate reads `overrides.json` into [`OverrideSources`], and syncs the two whenever
//! either changes. A gate puts the result into [`LiveOverrides`], which each request consults and
//! then watches, so that a new block ends its wait or transfer.

mod sources;

use std::sync::Arc;

use tokio::sync::watch;

pub use self::sources::OverrideSources;
use crate::policy::overrides::{OverrideSet, Overrides};
use crate::policy::site::{Block, Treatment};

/// The overrides in force in this process. All clones share one value.
#[derive(Clone, Default)]
pub struct LiveOverrides(watch::Sender<Arc<Overrides>>);

impl LiveOverrides {
    pub fn current(&self) -> Arc<Overrides> {
        self.0.borrow().clone()
    }

    pub fn is_current(&self, overrides: &Arc<Overrides>) -> bool {
        Arc::ptr_eq(&self.0.borrow(), overrides)
    }

    pub fn replace(&self, set: OverrideSet) {
        self.0.send_replace(Arc::new(Overrides::new(set)));
    }

    /// Waits until `look_up` finds a block.
    pub async fn blocked(&self, look_up: impl Fn(&Overrides) -> Option<&Treatment>) -> Block {
        let mut changes = self.0.subscribe();
        loop {
            if let Some(Treatment::Block(block)) = look_up(&changes.borrow_and_update()) {
                return block.clone();
            }
            changes.changed().await.expect("`self` is a sender");
        }
    }
}
