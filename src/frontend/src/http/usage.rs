//! `GET /v1/usage`.

use axum::{Extension, Json};
use jiff::civil::Date;
use schemars::JsonSchema;
use serde::Serialize;

use super::error::ApiError;
use super::query::Parameters;
use crate::request::Failure;
use crate::service::{Caller, UsageCounts, UsageKey};

pub const PARAMETERS: &[(&str, &str)] =
    &[("start", "The first day, as YYYY-MM-DD"), ("end", "The last day, which is included")];

#[derive(Serialize, JsonSchema)]
pub struct UsageList {
    object: &'static str,
    data: Vec<UsageRow>,
}

#[derive(Serialize, JsonSchema)]
struct UsageRow {
    /// The day in UTC, as YYYY-MM-DD
    date: String,
    tenant: String,
    /// A model's name or an adapter's, as replies give it
    model: String,
    #[serde(flatten)]
    counts: UsageCounts,
}

pub async fn usage(
    Extension(caller): Extension<Caller>,
    parameters: Parameters,
) -> Result<Json<UsageList>, ApiError> {
    let date = |name: &str, default| match parameters.get(name) {
        Some(text) => Date::strptime("%Y-%m-%d", text)
            .map_err(|_| Failure::invalid(name, "must be a date, such as 2030-01-31")),
        None => Ok(default),
    };
    let (start, end) = (date("start", Date::ZERO)?, date("end", Date::MAX)?);
    if end < start {
        return Err(Failure::invalid("end", "must not be before start").into());
    }
    let tenant = caller.tenant.clone();
    let read = move || {
        let rows = tenant.usage.rows(&(start..=end), (!tenant.is_admin).then_some(&*tenant.name));
        rows.map_err(|error| Failure::Internal(format!("cannot read the usage: {error}")))
    };
    let row = |(UsageKey { date, tenant, model }, counts)| UsageRow {
        date: date.to_string(),
        tenant: tenant.to_string(),
        model: model.to_string(),
        counts,
    };
    let data = caller.offload(read).await?.into_iter().map(row).collect();
    Ok(Json(UsageList { object: "list", data }))
}
