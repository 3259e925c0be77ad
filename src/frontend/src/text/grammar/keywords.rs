//! Relaxes the parts of a schema that llguidance could not enforce as it stands.

use anyhow::{Result, ensure};
use serde_json::{Map, Value};

/// llguidance keeps numbers as f64, which skips whole numbers beyond this.
const LARGEST_EXACT: i64 = (1 << 53) - 1;

const UPPER_BOUNDS: [&str; 2] = ["maximum", "exclusiveMaximum"];
const LOWER_BOUNDS: [&str; 2] = ["minimum", "exclusiveMinimum"];

/// Schema generators give a 64-bit integer its type's bounds. Tighter ones still give valid
/// replies.
pub fn narrow_bounds(schema: &mut Value) {
    each_subschema(schema, &mut |keywords| {
        for (names, sign) in [(UPPER_BOUNDS, 1), (LOWER_BOUNDS, -1)] {
            for (_, bound) in keywords.iter_mut().filter(|(name, _)| names.contains(&name.as_str()))
            {
                if bound.as_f64().is_some_and(|it| it * sign as f64 > LARGEST_EXACT as f64) {
                    *bound = (sign * LARGEST_EXACT).into();
                }
            }
        }
    });
}

pub fn check_constants(schema: &mut Value) -> Result<()> {
    let mut are_exact = true;
    each_subschema(schema, &mut |keywords| {
        let listed = keywords.get("enum").and_then(Value::as_array).into_iter().flatten();
        let mut whole =
            listed.chain(keywords.get("const")).filter_map(|it| it.as_number()?.as_i128());
        are_exact &= whole.all(|it| it.abs() <= LARGEST_EXACT.into());
    });
    ensure!(are_exact, "a whole number in enum or const is beyond {LARGEST_EXACT}");
    Ok(())
}

/// Keeps the structure, and drops what most often cannot be compiled.
pub fn drop_details(schema: &mut Value) {
    each_subschema(schema, &mut |keywords| {
        keywords.retain(|name, value| match name.as_str() {
            "pattern" => !value.is_string(),
            "$ref" => value.as_str().is_none_or(|target| target.starts_with('#')),
            "const" => true,
            _ => !value.is_number(),
        });
    });
}

/// Visits every subschema, and also the `properties` maps, whose values are never strings or
/// numbers.
fn each_subschema(value: &mut Value, visit: &mut impl FnMut(&mut Map<String, Value>)) {
    match value {
        Value::Array(items) => items.iter_mut().for_each(|item| each_subschema(item, visit)),
        Value::Object(keywords) => {
            visit(keywords);
            let inner =
                keywords.iter_mut().filter(|(name, _)| !["const", "enum"].contains(&name.as_str()));
            inner.for_each(|(_, value)| each_subschema(value, visit));
        }
        _ => {}
    }
}
