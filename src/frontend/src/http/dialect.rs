//! The `Dialect` trait: what differs between the APIs' generation routes.

use schemars::JsonSchema;
use serde::Serialize;

use super::Shared;
use super::body::JsonBody;
use super::error::{ApiError, ErrorBody};
use super::job::Job;
use super::openapi::Describe;
use super::sse::{self, Frame};
use crate::request::{Ending, Failure, Output, Usage};
use crate::service::{Caller, Reply, Service};

/// One API's request and response format. A value holds the state of one response, from
/// [`read`](Self::read) until it has been sent.
pub trait Dialect: Sized + Send + 'static {
    /// The types that `read` parses, beside those that [`Job::read`] does.
    const FIELDS: &[Describe];
    /// Whether a response can hold more than one reply.
    const HAS_CHOICES: bool;

    type Whole: Serialize + JsonSchema;
    /// The data of a streamed event.
    type Chunk: JsonSchema;
    type Error: Serialize + JsonSchema + From<ApiError>;

    fn read(body: &JsonBody, service: &Service) -> Result<(Job, Self), Failure>;

    /// Like [`read`](Self::read), for an API whose requests can refer to the caller's earlier ones.
    fn read_for(
        _: &Caller,
        _: &Shared,
        body: &JsonBody,
        service: &Service,
    ) -> Result<(Job, Self), ApiError> {
        Ok(Self::read(body, service)?)
    }

    /// Runs once the engine has the request, so never for one that is refused.
    fn accepted(&mut self) {}

    /// Builds the non-streaming response.
    fn whole(
        self,
        replies: Vec<Reply>,
    ) -> impl Future<Output = Result<Self::Whole, Failure>> + Send;

    fn output(&mut self, index: usize, output: Output, usage: Usage) -> Vec<Frame>;

    fn finished(&mut self, index: usize, ending: Ending) -> Vec<Frame>;

    /// The frames to send once every reply has finished.
    fn closing(self) -> Vec<Frame> {
        Vec::new()
    }

    /// Ends the stream in place of `closing`, so that no client takes the response for complete.
    fn failed(self, error: ApiError) -> Vec<Frame> {
        vec![sse::data(&ErrorBody::from(error))]
    }
}
