//! OpenTelemetry's environment variables, where its crates do not read them as specified.

use anyhow::{Context, Result, ensure};
use opentelemetry::Key;
use opentelemetry_sdk::resource::{EnvResourceDetector, ResourceDetector};
use reqwest::Url;

const TRACES_PATH: &str = "/v1/traces";

/// The URL to post spans to, or `None` if traces are off.
pub fn traces_endpoint(
    flag: Option<&Url>,
    variable: impl Fn(&str) -> Option<String>,
) -> Result<Option<Url>> {
    let variable = |name| variable(name).filter(|value| !value.trim().is_empty());
    let is = |name, word| variable(name).is_some_and(|it| it.trim().eq_ignore_ascii_case(word));
    if is("OTEL_SDK_DISABLED", "true") || is("OTEL_TRACES_EXPORTER", "none") {
        return Ok(None);
    }
    let url = |name| variable(name).map(|it| web_url(&it).context(name)).transpose();
    let collector = match flag {
        Some(flag) => Some(flag.clone()),
        None => match url("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT")? {
            Some(exact) => return Ok(Some(exact)),
            None => url("OTEL_EXPORTER_OTLP_ENDPOINT")?,
        },
    };
    Ok(collector.map(|mut url| {
        let root = url.path().trim_end_matches('/').trim_end_matches(TRACES_PATH).to_owned();
        url.set_path(&(root + TRACES_PATH));
        url
    }))
}

pub fn service_name(variable: impl Fn(&str) -> Option<String>) -> String {
    let attribute = EnvResourceDetector::new().detect().get(&Key::new("service.name"));
    let names = [variable("OTEL_SERVICE_NAME"), attribute.map(|name| name.to_string())];
    names.into_iter().flatten().find(|name| !name.is_empty()).unwrap_or("slabserve".into())
}

pub fn web_url(text: &str) -> Result<Url> {
    let url = Url::parse(text)?;
    ensure!(["http", "https"].contains(&url.scheme()), "it must start with http:// or https://");
    Ok(url)
}

#[cfg(test)]
mod tests {
    use super::*;

    const GENERAL: &str = "OTEL_EXPORTER_OTLP_ENDPOINT";
    const TRACES: &str = "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT";

    fn endpoint(flag: Option<&str>, variables: &[(&str, &str)]) -> String {
        let variable = |name: &str| Some(variables.iter().find(|it| it.0 == name)?.1.to_owned());
        match traces_endpoint(flag.map(|it| web_url(it).unwrap()).as_ref(), variable) {
            Ok(url) => url.map_or("off".into(), String::from),
            Err(error) => error.to_string(),
        }
    }

    #[test]
    fn the_flag_comes_first_and_then_the_variable_for_traces_as_it_is() {
        let both = [(GENERAL, "http://a/x/"), (TRACES, "http://b/in")];
        assert_eq!(endpoint(Some("http://c/v1/traces"), &both), "http://c/v1/traces");
        assert_eq!(endpoint(None, &both), "http://b/in");
        assert_eq!(endpoint(None, &both[1..]), "http://b/in");
        assert_eq!(endpoint(None, &[both[0], (TRACES, "")]), "http://a/x/v1/traces");
        assert_eq!(endpoint(None, &[(GENERAL, "")]), "off");
        assert_eq!(endpoint(None, &[(TRACES, "b:4318")]), TRACES);
    }

    #[test]
    fn either_switch_turns_traces_off() {
        for (switch, expected) in [
            (("OTEL_SDK_DISABLED", "TRUE"), "off"),
            (("OTEL_TRACES_EXPORTER", "none"), "off"),
            (("OTEL_SDK_DISABLED", "false"), "http://a/v1/traces"),
            (("OTEL_TRACES_EXPORTER", "otlp"), "http://a/v1/traces"),
        ] {
            assert_eq!(endpoint(None, &[switch, (GENERAL, "http://a")]), expected);
        }
    }
}
