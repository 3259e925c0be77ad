//! The parameters after a URL's `?`.

use std::collections::HashMap;

use axum::extract::Query;

/// Any query can be read as this. Of a repeated parameter, the last counts.
pub type Parameters = Query<HashMap<String, String>>;

/// Describes `model` in the OpenAPI document.
pub const MODEL: (&str, &str) = ("model", "The model, if not the first");

pub fn model(parameters: &Parameters) -> Option<&str> {
    parameters.get(MODEL.0).map(String::as_str)
}
