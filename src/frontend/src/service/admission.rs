//! Submits the prompts of one call, which are accepted or refused together.
//!
//! A list may be longer than the queue. Refusing it would invite retries that can never succeed, so
//! once any of its prompts is queued, the others wait for room.

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::{join_all, ready};
use futures_util::{FutureExt, StreamExt, stream};
use tokio::sync::Mutex;

use crate::request::{Engine, Failure, Request, TokenEvent, TokenStream};

/// The engine does not announce a free place in its queue, so a waiting list asks this often.
const RETRY_INTERVAL: Duration = Duration::from_millis(20);

pub async fn submit_together(
    engine: &Arc<dyn Engine>,
    requests: Vec<Request>,
) -> Result<Vec<TokenStream>, Failure> {
    let results = join_all(requests.iter().map(|request| engine.submit(request.clone()))).await;
    let any_queued = results.iter().any(Result::is_ok);
    let turn = Arc::new(Mutex::new(()));
    let streams = results.into_iter().zip(requests).map(|(result, request)| match result {
        Err(failure) if failure.is_full_queue() && any_queued => {
            Ok(submit_when_there_is_room(engine.clone(), request, turn.clone())
                .flatten_stream()
                .boxed())
        }
        result => result,
    });
    streams.collect()
}

/// Only the holder of `turn` retries, so a long list loads the engine no more than a short one.
async fn submit_when_there_is_room(
    engine: Arc<dyn Engine>,
    request: Request,
    turn: Arc<Mutex<()>>,
) -> TokenStream {
    let _turn = turn.lock().await;
    loop {
        match engine.submit(request.clone()).await {
            Ok(tokens) => return tokens,
            Err(failure) if failure.is_full_queue() => tokio::time::sleep(RETRY_INTERVAL).await,
            Err(failure) => return stream::once(ready(TokenEvent::Failed(failure))).boxed(),
        }
    }
}
