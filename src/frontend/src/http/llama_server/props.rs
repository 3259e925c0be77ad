//! `GET /props`.

use std::sync::Arc;

use axum::extract::State;
use axum::{Extension, Json};
use schemars::JsonSchema;
use serde::Serialize;

use super::settings::GenerationSettings;
use crate::http::error::ApiError;
use crate::http::query::{self, Parameters};
use crate::media::Vision;
use crate::request::{ReplyOptions, Task};
use crate::service::{Caller, ModelRegistry};

#[derive(Serialize, JsonSchema)]
pub struct Props {
    default_generation_settings: Defaults,
    total_slots: usize,
    model_alias: String,
    /// The same as `model_alias`
    model_path: String,
    /// Empty if the model has none that works
    chat_template: String,
    bos_token: String,
    eos_token: String,
    modalities: Modalities,
    endpoint_slots: bool,
    endpoint_metrics: bool,
    is_sleeping: bool,
    build_info: &'static str,
}

#[derive(Serialize, JsonSchema)]
struct Defaults {
    n_ctx: usize,
    params: GenerationSettings,
}

#[derive(Serialize, JsonSchema)]
struct Modalities {
    vision: bool,
    video: bool,
    audio: bool,
}

pub async fn props(
    State(models): State<Arc<ModelRegistry>>,
    Extension(caller): Extension<Caller>,
    parameters: Parameters,
) -> Result<Json<Props>, ApiError> {
    let service = models.resolve(&caller, query::model(&parameters), Some(Task::Generate)).await?;
    let (text, limits) = (service.text(), service.limits());
    let params = GenerationSettings::of(ReplyOptions::default(), &service)?;
    Ok(Json(Props {
        default_generation_settings: Defaults { n_ctx: limits.max_sequence_tokens, params },
        total_slots: limits.max_num_seqs,
        model_alias: service.model_name().to_owned(),
        model_path: service.model_name().to_owned(),
        chat_template: text.chat_template.as_ref().map_or("", |it| it.source()).to_owned(),
        bos_token: text.bos_text.clone().unwrap_or_default(),
        eos_token: text.eos_text.clone().unwrap_or_default(),
        modalities: Modalities {
            vision: service.vision().is_some(),
            video: service.vision().is_some_and(Vision::takes_video),
            audio: false,
        },
        endpoint_slots: true,
        endpoint_metrics: true,
        is_sleeping: false,
        build_info: concat!("slabserve-", env!("CARGO_PKG_VERSION")),
    }))
}
