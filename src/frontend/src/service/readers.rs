//! Ends the replies of a client that has stopped reading. Nothing polls them then, so a separate
//! task has to end them.

use std::sync::{Arc, Mutex, MutexGuard, Weak};
use std::task::{Context, Poll, Wake, Waker};
use std::time::Duration;

use futures_util::stream::{self, BoxStream};
use futures_util::task::AtomicWaker;
use futures_util::{StreamExt, future};
use tokio::time::{Instant, sleep};

use crate::request::{Event, Failure};

type Events = BoxStream<'static, Event>;

/// The replies of one call, which have one reader.
struct Call {
    /// An entry is `None` once its reply has ended or been dropped.
    replies: Vec<Option<Events>>,
    unread_since: UnreadSince,
}

/// Since when the reader has had a reason to ask for more, and has not asked.
type UnreadSince = Arc<Mutex<Option<Instant>>>;

/// Notes when a reply wakes its reader. gRPC's encoder asks until there is nothing more and only
/// then blocks on its client, so a reader that last heard "not yet" may have stopped too.
struct NotingWaker {
    unread_since: UnreadSince,
    reader: AtomicWaker,
}

impl Wake for NotingWaker {
    fn wake(self: Arc<Self>) {
        lock(&self.unread_since).get_or_insert_with(Instant::now);
        self.reader.wake();
    }
}

/// A handle to one of a call's replies. Dropping the handle drops the reply.
struct ReplyHandle(Arc<Mutex<Call>>, usize);

pub fn watch_reader(replies: Vec<Events>, timeout: Duration) -> Vec<Events> {
    let count = replies.len();
    let replies = replies.into_iter().map(Some).collect();
    let call = Arc::new(Mutex::new(Call { replies, unread_since: Arc::default() }));
    tokio::spawn(end_when_unread(Arc::downgrade(&call), timeout));
    (0..count).map(|index| ReplyHandle(call.clone(), index).into_events()).collect()
}

async fn end_when_unread(call: Weak<Mutex<Call>>, timeout: Duration) {
    loop {
        sleep(timeout.min(Duration::from_secs(1))).await;
        let Some(call) = call.upgrade() else { return };
        let mut call = lock(&call);
        let unread_since = *lock(&call.unread_since);
        if unread_since.is_some_and(|since| since.elapsed() > timeout) {
            let problem = format!("the reply was not read for {timeout:?} (--client-seconds)");
            let failed = || future::ready(Event::Failed(Failure::Unavailable(problem.clone())));
            call.replies.iter_mut().flatten().for_each(|it| *it = stream::once(failed()).boxed());
            return;
        }
    }
}

impl ReplyHandle {
    fn into_events(self) -> Events {
        let unread_since = lock(&self.0).unread_since.clone();
        let noting = Arc::new(NotingWaker { unread_since, reader: AtomicWaker::new() });
        let waker = Waker::from(noting.clone());
        let events = stream::poll_fn(move |context| {
            let Self(call, index) = &self;
            let mut call = lock(call);
            let Some(events) = &mut call.replies[*index] else { return Poll::Ready(None) };
            noting.reader.register(context.waker());
            *lock(&noting.unread_since) = None;
            let polled = events.poll_next_unpin(&mut Context::from_waker(&waker));
            let is_output = matches!(polled, Poll::Ready(Some(Event::Output(..))));
            if is_output {
                *lock(&noting.unread_since) = Some(Instant::now());
            } else if polled.is_ready() {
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
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(|poisoned| poisoned.into_inner())
}
