//! The overrides in force in this process.

use std::sync::Arc;

use tokio::sync::watch;

use crate::policy::overrides::{OverrideSet, Overrides};
use crate::policy::site::{Block, Treatment};

/// Its clones share one value.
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
