//! Jinja with the settings and the functions that transformers gives it.

use minijinja::syntax::SyntaxConfig;
use minijinja::{Environment, Error, ErrorKind, Value};

use super::string_methods::call_python_method;
use super::tojson::tojson;

/// The instruction budget for one rendering: far above real use, yet a runaway loop ends.
const FUEL: u64 = 20_000_000;

pub fn python_environment() -> Result<Environment<'static>, Error> {
    let mut environment = Environment::new();
    environment.set_syntax(SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build()?);
    environment.set_fuel(Some(FUEL));
    environment.set_unknown_method_callback(call_python_method);
    environment.add_filter("tojson", tojson);
    environment.add_function("raise_exception", raise_exception);
    environment.add_function("strftime_now", strftime_now);
    // Templates write `tools is iterable` to ask whether there are any.
    environment.add_test("iterable", |value: &Value| !value.is_none() && value.try_iter().is_ok());
    Ok(environment)
}

fn raise_exception(message: String) -> Result<String, Error> {
    Err(Error::new(ErrorKind::InvalidOperation, message))
}

pub fn strftime_now(format: &str) -> Result<String, Error> {
    jiff::fmt::strtime::format(format, &jiff::ZonedDateTime::now())
        .map_err(|error| Error::new(ErrorKind::InvalidOperation, error.to_string()))
}

/// `{% generation %}` marks the assistant's text for training. An `if` that always holds renders
/// the same, whitespace control included.
pub fn without_generation_tags(source: &str) -> String {
    let rewrite = |after_opening: &str| {
        let tag = after_opening.split_once("%}").map_or("", |(tag, _)| tag);
        match tag.trim_matches(['-', '+']).trim() {
            "generation" => after_opening.replacen("generation", "if true", 1),
            "endgeneration" => after_opening.replacen("endgeneration", "endif", 1),
            _ => after_opening.to_owned(),
        }
    };
    source.split_inclusive("{%").map(rewrite).collect()
}
