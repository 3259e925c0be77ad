//! Ends the replies of a client that has stopped reading. Nothing polls them then, so a separate
//! task has to end them.

use std::sync::{Arc, Mutex, MutexGuard, Weak};
use std::task::Poll;
use std::time::Duration;

use futures_util::stream::{self, BoxStream};
use futures_util::{StreamExt, future};
use tokio::time::{Instant, sleep};

use crate::request::{Event, Failure};

type Events = BoxStream<'static, Event>;

/// The replies of one call, which have one reader.
struct Call {
    /// An entry is `None` once its reply has ended or been dropped.
    replies: Vec<Option<Events>>,
    /// When the reader last took output, if it has not asked for more since.
    unread_since: Option<Instant>,
}

/// A handle to one of a call's replies. Dropping the handle drops the reply.
struct ReplyHandle(Arc<Mutex<Call>>, usize);

pub fn watch_reader(replies: Vec<Events>, timeout: Duration) -> Vec<Events> {
    let count = replies.len();
    let replies = replies.into_iter().map(Some).collect();
    let call = Arc::new(Mutex::new(Call { replies, unread_since: None }));
    tokio::spawn(end_when_unread(Arc::downgrade(&call), timeout));
    (0..count).map(|index| ReplyHandle(call.clone(), index).into_events()).collect()
}

async fn end_when_unread(call: Weak<Mutex<Call>>, timeout: Duration) {
    loop {
        sleep(timeout.min(Duration::from_secs(1))).await;
        let Some(call) = call.upgrade() else { return };
        let mut call = lock(&call);
        if call.unread_since.is_some_and(|since| since.elapsed() > timeout) {
            let problem = format!("the reply was not read for {timeout:?} (--client-seconds)");
            let failed = || future::ready(Event::Failed(Failure::Unavailable(problem.clone())));
            call.replies.iter_mut().flatten().for_each(|it| *it = stream::once(failed()).boxed());
            return;
        }
    }
}

impl ReplyHandle {
    fn into_events(self) -> Events {
        let events = stream::poll_fn(move |context| {
            let Self(call, index) = &self;
            let mut call = lock(call);
            let Some(events) = &mut call.replies[*index] else { return Poll::Ready(None) };
            let polled = events.poll_next_unpin(context);
            let is_output = matches!(polled, Poll::Ready(Some(Event::Output(..))));
            call.unread_since = is_output.then(Instant::now);
            if polled.is_ready() && !is_output {
                call.replies[*index] = None;
            }
            polled
        });
        events.boxed()
    }
}

impl Drop for ReplyHandle {
    fn drop(&mut self) {
        lock(&self.0).replies[self.1] = None;
    }
}

/// A reply that panics is dropped at once, so what it left half done is never seen.
fn lock(call: &Mutex<Call>) -> MutexGuard<'_, Call> {
    call.lock().unwrap_or_else(|poisoned| poisoned.into_inner())
}
