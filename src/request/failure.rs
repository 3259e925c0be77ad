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

impl Failure {
    pub fn invalid(field: impl Into<String>, problem: impl Into<String>) -> Self {
        Self::Invalid { field: field.into(), problem: problem.into() }
    }

    /// For a dialect that has its own name for a field.
    pub fn rename_field(self, ours: &str, theirs: &str) -> Self {
        match self {
            Self::Invalid { field, problem } if field == ours => Self::invalid(theirs, problem),
            other => other,
        }
    }
}
