//! The tasks of one connection, if it has any.

use std::sync::Arc;
use std::time::Duration;

use hyper::rt::Executor;
use parking_lot::Mutex;
use tokio::runtime::Handle;
use tokio::task::AbortHandle;
use tokio::time::sleep;

/// What a connection that is no longer wanted gets to close in good order.
const CLOSE_TIMEOUT: Duration = Duration::from_secs(1);

/// hyper flushes before it closes, and so would wait for ever on a site that has stopped reading.
#[derive(Clone, Default)]
pub(super) struct Tasks(Arc<Mutex<Vec<AbortHandle>>>);

/// Dropping this ends the tasks, whatever the site does.
#[derive(Default)]
pub(super) struct TasksGuard(Tasks);

impl TasksGuard {
    pub fn executor(&self) -> &Tasks {
        &self.0
    }
}

impl<F: Future<Output: Send> + Send + 'static> Executor<F> for Tasks {
    fn execute(&self, task: F) {
        let task = tokio::spawn(task).abort_handle();
        let mut tasks = self.0.lock();
        tasks.retain(|task| !task.is_finished());
        tasks.push(task);
    }
}

impl Drop for TasksGuard {
    fn drop(&mut self) {
        let Self(Tasks(tasks)) = self;
        if tasks.lock().is_empty() {
            return;
        }
        let Ok(runtime) = Handle::try_current() else { return };
        let tasks = tasks.clone();
        runtime.spawn(async move {
            sleep(CLOSE_TIMEOUT).await;
            tasks.lock().iter().for_each(AbortHandle::abort);
        });
    }
}
