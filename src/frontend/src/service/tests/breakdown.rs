//! What callers see when the engine's thread goes wrong. Tests that run a model are in `tests/e2e`.

use std::sync::{Arc, mpsc};
use std::time::Duration;

use anyhow::{Result, bail};
use futures_util::StreamExt;
use slabserve_engine::{Command, EngineHandle, EngineId, EngineThread, Inbox, StepLoop};

use crate::request::{Event, Failure, Prompt, ReplyOptions, Token, TokenEvent};
use crate::service::scripted::LIMITS;
use crate::service::{Caller, Service, Settings};
use crate::text::fixtures;

/// Longer than any test, so that only a dead thread can explain a failure.
const ENDLESS_TIMEOUT: Duration = Duration::from_secs(3600);

#[tokio::test]
async fn a_panic_fails_everything() {
    check_breakdown(ENDLESS_TIMEOUT, "stopped", || panic!("a fault in a step")).await;
}

#[tokio::test]
async fn an_error_fails_everything() {
    check_breakdown(ENDLESS_TIMEOUT, "stopped", || bail!("the device failed")).await;
}

#[tokio::test]
async fn a_hang_fails_everything() {
    let (_until_the_test_ends, hold) = mpsc::channel::<()>();
    check_breakdown(Duration::from_secs(1), "stuck", move || Ok(hold.recv()?)).await;
}

#[tokio::test]
async fn a_breakdown_while_loading_is_that_loads_error_and_the_thread_goes_on() {
    type Load = fn() -> Result<StepLoop>;
    let thread = EngineThread::spawn(ENDLESS_TIMEOUT).unwrap();
    let cases: [(Load, _); _] = [
        (|| bail!("no such tensor"), "no such tensor"),
        (|| panic!("a fault in loading"), "panicked"),
    ];
    for (load, cause) in cases {
        let error = thread.load(move |_| load()).await.err().unwrap();
        assert!(error.to_string().contains(cause), "{error}");
    }
    thread.stop().await.unwrap();
}

/// The engine breaks with one request running, one queued, and one that it has not yet answered.
async fn check_breakdown(
    timeout: Duration,
    cause: &str,
    fault: impl FnOnce() -> Result<()> + Send + 'static,
) {
    let body = move |inbox: &Inbox| {
        let mut submissions = std::iter::repeat_with(|| inbox.receive(true)).flatten();
        let mut open = Vec::new();
        for command in submissions.by_ref().take(2) {
            let Command::Submit(_, mut call, admitted) = command else { bail!("not a request") };
            let events = call.remove(0).events;
            if open.is_empty() {
                events.send(TokenEvent::Token(Token { id: b'a'.into(), logprobs: None }))?;
            }
            open.push(events);
            _ = admitted.send(Ok(()));
        }
        let _unanswered = submissions.next();
        fault()
    };
    let thread = EngineThread::spawn_with(timeout, body).unwrap();
    let engine = Arc::new(EngineHandle::new(thread.clone(), EngineId(0), LIMITS));
    let service = Service::new(fixtures::model(&[]), engine, Settings::default()).unwrap();
    let (caller, options) = (Caller::default(), ReplyOptions::default());
    let ask = || service.generate(&caller, Prompt::Tokens(vec![1]), &options);

    let (mut running, queued) = (ask().await.unwrap(), ask().await.unwrap());
    assert!(matches!(running.next().await, Some(Event::Output(..))));
    let (unanswered, running, queued) = tokio::join!(ask(), running.complete(), queued.complete());
    let outcomes = [
        ("unanswered", unanswered.err()),
        ("running", running.err()),
        ("queued", queued.err()),
        ("new", ask().await.err()),
        ("health", service.health().err()),
        ("stop", thread.stop().await.err()),
    ];
    for (what, failure) in outcomes {
        let is_right = matches!(&failure, Some(Failure::Unavailable(why)) if why.contains(cause));
        assert!(is_right, "{what}: {failure:?}");
    }
}
