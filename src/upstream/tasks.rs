//! The tasks that drive one connection.

use std::time::Duration;

use hyper::rt::Executor;
use tokio::time::sleep;
use tokio_util::sync::{CancellationToken, DropGuard};

/// What a connection that is no longer wanted gets to close in good order.
const GRACE: Duration = Duration::from_secs(1);

/// hyper flushes before it closes, and so would wait for ever on a site that has stopped reading.
#[derive(Clone, Default)]
pub(super) struct Tasks(CancellationToken);

impl Tasks {
    /// Dropping this ends the tasks, whatever the site does.
    pub fn guard(&self) -> DropGuard {
        self.0.clone().drop_guard()
    }
}

impl<F: Future + Send + 'static> Executor<F> for Tasks {
    fn execute(&self, task: F) {
        // The box keeps the wrapper from holding a second copy of the task's state.
        let (task, unwanted) = (Box::pin(task), self.0.clone());
        tokio::spawn(async move {
            let overdue = async {
                unwanted.cancelled().await;
                sleep(GRACE).await;
            };
            tokio::select! {
                biased;
                _ = task => {}
                () = overdue => {}
            }
        });
    }
}
