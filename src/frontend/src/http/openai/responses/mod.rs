//! `POST /v1/responses`, and the responses that it stores.

mod events;
mod history;
mod input;
mod output;
mod request;
mod store;
pub mod stored;
mod tools;

use std::sync::Arc;

use events::{Numbered, ResponseEvent};
use history::{History, StoreFields};
pub use output::Response;
use output::{OutputItem, Status};
use request::{ResponseFields, read_job};
pub use store::ResponseStore;
use store::{Item, PendingEntry};
use tools::Callees;

use crate::http::Shared;
use crate::http::blocks::{Blocks, Change};
use crate::http::body::JsonBody;
use crate::http::dialect::Dialect;
use crate::http::error::{ApiError, ErrorBody};
use crate::http::fields::{TemplateFields, ThinkingFields};
use crate::http::job::Job;
use crate::http::openapi::{Describe, describe};
use crate::http::sse::{self, Frame};
use crate::request::{Ending, Failure, FinishReason, Output, Usage};
use crate::service::{Caller, KeyScope, Reply, Service};

pub struct Responses {
    /// Holds the items that have closed.
    response: Response,
    blocks: Blocks,
    callees: Callees,
    events_sent: usize,
    /// The input waits here until the request is accepted, because storing it may evict others.
    to_store: Option<(Arc<ResponseStore>, KeyScope, Vec<Arc<Item>>)>,
    /// Set if the response is to be stored.
    pending: Option<PendingEntry>,
}

impl Dialect for Responses {
    const FIELDS: &[Describe] = &[
        describe::<ResponseFields>,
        describe::<StoreFields>,
        describe::<TemplateFields>,
        describe::<ThinkingFields>,
    ];
    const HAS_CHOICES: bool = false;

    type Whole = Response;
    type Chunk = Numbered;
    type Error = ErrorBody;

    fn read(body: &JsonBody, service: &Service) -> Result<(Job, Self), Failure> {
        let (job, callees) = read_job(body)?;
        let response = Response::new(service.name_for(&job.options), body.parse()?);
        Ok((
            job,
            Self {
                response,
                blocks: Blocks::default(),
                callees,
                events_sent: 0,
                to_store: None,
                pending: None,
            },
        ))
    }

    fn read_for(
        caller: &Caller,
        shared: &Shared,
        body: &JsonBody,
        service: &Service,
    ) -> Result<(Job, Self), ApiError> {
        let history = History::read(body, &shared.responses, caller.key_scope())?;
        let (job, mut this) = match history.added_bytes() {
            0 => Self::read(body, service)?,
            added if body.size() + added > shared.max_body => {
                return Err(history::too_large(shared.max_body));
            }
            added => {
                caller.admission.grow(added)?;
                let whole = history.written_into(body);
                let read = JsonBody::split(&whole).and_then(|whole| Self::read(&whole, service));
                read.map_err(|failure| history.renumber(failure))?
            }
        };
        if history.is_to_be_stored {
            this.to_store =
                Some((shared.responses.clone(), caller.key_scope(), history.into_items()));
        }
        Ok((job, this))
    }

    fn accepted(&mut self) {
        if let Some((store, scope, items)) = self.to_store.take() {
            self.pending = store.begin(scope, &self.response.id, items);
            self.response.store = self.pending.is_some();
        }
    }

    /// Takes the same steps as a stream, and keeps only the result.
    async fn whole(mut self, mut replies: Vec<Reply>) -> Result<Response, Failure> {
        let ending = replies.remove(0).for_each_output(|output| _ = self.push(output)).await?;
        self.finish(&ending);
        Ok(self.response)
    }

    fn output(&mut self, _: usize, output: Output, _: Usage) -> Vec<Frame> {
        self.send(|this| this.push(output))
    }

    fn finished(&mut self, _: usize, ending: Ending) -> Vec<Frame> {
        self.send(|this| {
            let mut events = this.finish(&ending);
            let response = this.response.clone().into();
            events.push(match ending.reason {
                FinishReason::Length => ResponseEvent::Incomplete { response },
                _ => ResponseEvent::Completed { response },
            });
            events
        })
    }

    fn failed(mut self, error: ApiError) -> Vec<Frame> {
        let ErrorBody { error } = error.into();
        self.send(|this| {
            this.response.fail(&error);
            let response = this.response.clone().into();
            vec![ResponseEvent::error(error), ResponseEvent::Failed { response }]
        })
    }
}

impl Responses {
    fn push(&mut self, output: Output) -> Vec<ResponseEvent> {
        let changes = self.blocks.push(output).into_iter();
        changes.flat_map(|change| self.apply(change, Status::Completed)).collect()
    }

    fn finish(&mut self, ending: &Ending) -> Vec<ResponseEvent> {
        let status = self.response.finish(ending);
        let events = self.blocks.close().map_or_else(Vec::new, |change| self.apply(change, status));
        if let Some(pending) = self.pending.take() {
            let output = self.response.output.iter().map(history::output_item).collect();
            self.response.store = pending.finish(output, history::to_bytes(&self.response));
        }
        events
    }

    fn apply(&mut self, change: Change, closes_as: Status) -> Vec<ResponseEvent> {
        match change {
            Change::Opened(block) => {
                events::opened(self.response.item_id(&block), block, &self.callees)
            }
            Change::Grew(block) => {
                Vec::from_iter(events::grew(self.response.item_id(&block), block, &self.callees))
            }
            Change::Closed(block) => {
                let id = self.response.item_id(&block);
                let item = OutputItem::new(id.clone(), &block, closes_as, &self.callees);
                self.response.output.push(item.clone());
                events::closed(id, block, item)
            }
        }
    }

    /// The opening waits for the first token, because load tools time the first event.
    fn send(&mut self, step: impl FnOnce(&mut Self) -> Vec<ResponseEvent>) -> Vec<Frame> {
        let mut events = Vec::new();
        if self.events_sent == 0 {
            events.push(ResponseEvent::Created { response: self.response.clone().into() });
            events.push(ResponseEvent::InProgress { response: self.response.clone().into() });
        }
        events.extend(step(self));
        let first = self.events_sent;
        self.events_sent += events.len();
        let numbered = |(event, sequence_number)| sse::named(&Numbered { event, sequence_number });
        events.into_iter().zip(first..).map(numbered).collect()
    }
}
