//! `GET /slots`. The engine has no fixed slots, so the caller's open replies stand in for them.

use std::sync::Arc;

use axum::extract::State;
use axum::{Extension, Json};
use schemars::JsonSchema;
use serde::Serialize;

use crate::http::error::ApiError;
use crate::http::query::{self, Parameters};
use crate::service::{Activity, Caller, ModelRegistry};

#[derive(Serialize, JsonSchema)]
pub struct Slot {
    id: usize,
    n_ctx: usize,
    is_processing: bool,
    #[serde(flatten)]
    task: Option<Task>,
}

#[derive(Serialize, JsonSchema)]
struct Task {
    id_task: u64,
    n_prompt_tokens: usize,
    next_token: [Progress; 1],
}

#[derive(Serialize, JsonSchema)]
struct Progress {
    has_next_token: bool,
    n_remain: usize,
    n_decoded: usize,
}

pub async fn slots(
    State(models): State<Arc<ModelRegistry>>,
    Extension(caller): Extension<Caller>,
    parameters: Parameters,
) -> Result<Json<Vec<Slot>>, ApiError> {
    let (open, limits) = models.activity(&caller, query::model(&parameters))?;
    if open.len() >= limits.max_num_seqs && parameters.contains_key("fail_on_no_slot") {
        return Err(ApiError::unavailable("no slot available".into()));
    }
    let slot = |id| Slot {
        id,
        n_ctx: limits.max_sequence_tokens,
        is_processing: id < open.len(),
        task: open.get(id).map(Task::of),
    };
    Ok(Json((0..limits.max_num_seqs).map(slot).collect()))
}

impl Task {
    fn of(reply: &Activity) -> Self {
        let n_decoded = reply.completion_tokens;
        let n_remain = reply.max_tokens.saturating_sub(n_decoded);
        let next_token = [Progress { has_next_token: n_remain > 0, n_remain, n_decoded }];
        Self { id_task: reply.id, n_prompt_tokens: reply.prompt_tokens, next_token }
    }
}
