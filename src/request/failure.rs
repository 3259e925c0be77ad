//! Why a request was refused or broke off. Each dialect maps these to its own status codes.

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Failure {
    #[error("{field}: {problem}")]
    Invalid { field: String, problem: String },
    #[error("the queue is full: {limit} requests are waiting (--max-queue)")]
    QueueFull { limit: usize },
    /// Loading, shutting down, or the engine is dead.
    #[error("{0}")]
    Unavailable(String),
    #[error("{0}")]
    Internal(String),
}
