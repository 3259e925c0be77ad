//! Why a request was refused or broke off. Each API maps these to its own status codes.

use std::time::Duration;

use bytesize::ByteSize;

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Failure {
    #[error("{field}: {problem}")]
    Invalid { field: String, problem: String },
    #[error("the queue is full: {limit} requests are waiting (--max-queue)")]
    QueueFull { limit: usize },
    #[error("the tenant's queue is full: {limit} of its requests are waiting (max_queued)")]
    TenantQueueFull { limit: usize },
    #[error("the queue is full: open requests hold over {limit} of images (--media-memory)")]
    ImagesFull { limit: ByteSize },
    #[error("the queue is full: the bodies of waiting requests take {limit} (--body-memory)")]
    BodiesFull { limit: ByteSize },
    #[error("the tenant is over its {setting}")]
    RateLimited { setting: &'static str, retry_after: Duration },
    #[error("a valid API key is needed, as `Authorization: Bearer KEY` or `x-api-key: KEY`")]
    Unauthorized,
    /// The request may come from a web page that the operator has not allowed.
    #[error("{0}")]
    Forbidden(String),
    /// `served` has only the models that the caller may use.
    #[error("there is no such model: this server has {}", only(served))]
    UnknownModel { served: Vec<String> },
    /// The server is loading or shutting down, or the engine is dead.
    #[error("{0}")]
    Unavailable(String),
    #[error("{0}")]
    Internal(String),
}

fn only(models: &[String]) -> String {
    if models.is_empty() {
        "none for this key".into()
    } else {
        format!("only {}", models.join(", "))
    }
}

impl Failure {
    pub fn invalid(field: impl Into<String>, problem: impl Into<String>) -> Self {
        Self::Invalid { field: field.into(), problem: problem.into() }
    }

    /// The refusal of a call that is too large even for an empty queue, so that no retry can help.
    pub fn too_many_replies(replies: usize, has_choices: bool, limit: &Self) -> Self {
        let setting = match limit {
            Self::TenantQueueFull { .. } => "the tenant's max_queued",
            _ => "--max-queue",
        };
        let problem =
            format!("{replies} replies are more than can run and wait at once ({setting})");
        Self::invalid(if has_choices { "n" } else { "prompt" }, problem)
    }

    pub fn engine_stopped() -> Self {
        Self::Unavailable("the engine has stopped".into())
    }

    /// `what` says what the request waited for, as in "for its turn".
    pub fn waited_too_long(limit: Duration, what: &str) -> Self {
        Self::Unavailable(format!("the request waited over {limit:?} {what} (--queue-seconds)"))
    }

    pub fn is_full_queue(&self) -> bool {
        matches!(
            self,
            Self::QueueFull { .. }
                | Self::TenantQueueFull { .. }
                | Self::ImagesFull { .. }
                | Self::BodiesFull { .. }
        )
    }

    /// Seconds to wait before a retry, if the same request is likely to succeed then.
    pub fn retry_after(&self) -> Option<u64> {
        match self {
            Self::RateLimited { retry_after, .. } => Some(retry_after.as_secs() + 1),
            _ => self.is_full_queue().then_some(1),
        }
    }

    /// Renames the field at fault, for an API that has its own name for it.
    pub fn rename_field(self, ours: &str, theirs: &str) -> Self {
        match self {
            Self::Invalid { field, problem } if field == ours => Self::invalid(theirs, problem),
            other => other,
        }
    }
}
