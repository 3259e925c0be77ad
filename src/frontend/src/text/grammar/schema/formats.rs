//! What a string's `format` requires. Any other name is an annotation, as the standard says.

use anyhow::{Context, Result};
use serde_json::{Value, json};

/// llguidance's own takes 29 February in any year, and the year 0.
const DATE: &str = concat!(
    r"(?:(?:[1-9]\d{3}|0[1-9]\d\d|00[1-9]\d|000[1-9])-",
    r"(?:(?:0[1-9]|1[0-2])-(?:0[1-9]|1\d|2[0-8])|(?:0[13-9]|1[0-2])-(?:29|30)|(?:0[13578]|1[02])-31)",
    r"|(?:\d\d(?:0[48]|[2468][048]|[13579][26])|(?:0[48]|[2468][048]|[13579][26])00)-02-29)",
);

/// llguidance's own takes a leap second in any minute.
const TIME: &str =
    r"(?:[01]\d|2[0-3]):[0-5]\d:[0-5]\d(?:\.\d+)?(?:Z|[+-](?:[01]\d|2[0-3]):[0-5]\d)";

const URI_LETTER: &str = r"(?:[\w.~!$&'()*+,;=-]|%[0-9A-Fa-f]{2})";
const POINTER: &str = r"(?:/(?:[^~/]|~[01])*)*";

/// Returns a schema that llguidance can enforce.
pub fn requirement(format: &str) -> Option<Value> {
    let whole = |regex: String| json!({"pattern": format!("^(?:{regex})$")});
    Some(match format {
        "duration" | "email" | "hostname" | "ipv4" | "ipv6" | "uuid" | "uri" => {
            json!({"format": format})
        }
        "idn-email" | "idn-hostname" => json!({"format": format["idn-".len()..]}),
        "iri" => json!({"format": "uri"}),
        "ipvanyaddress" => json!({"anyOf": [{"format": "ipv4"}, {"format": "ipv6"}]}),
        "uri-reference" | "iri-reference" => {
            let (path, tail) =
                (format!("(?:{URI_LETTER}|[/:@])*"), format!("(?:{URI_LETTER}|[/:@?])*"));
            let path = format!(
                "(?:[A-Za-z][A-Za-z0-9+.-]*:)?(?://[A-Za-z0-9.-]+(?::\\d+)?(?:/{path})?|/|/?{URI_LETTER}+(?:/{path})?)?"
            );
            whole(format!(r"{path}(?:\?{tail})?(?:#{tail})?"))
        }
        "uri-template" => {
            whole(format!(r"(?:{URI_LETTER}|[/:@?#]|\{{[+#./;?&]?\w+\*?(?:,\w+\*?)*\}})*"))
        }
        "json-pointer" => whole(POINTER.into()),
        "relative-json-pointer" => whole(format!(r"(?:0|[1-9]\d*)(?:#|{POINTER})")),
        "regex" => whole(regex()),
        "base64" | "byte" => {
            whole("(?:[A-Za-z0-9+/]{4})*(?:[A-Za-z0-9+/]{2}==|[A-Za-z0-9+/]{3}=)?".into())
        }
        "uuid1" | "uuid3" | "uuid4" | "uuid5" | "uuid6" | "uuid7" | "uuid8" => {
            let (version, hex) = (&format["uuid".len()..], "[0-9a-fA-F]");
            whole(format!(
                "{hex}{{8}}-{hex}{{4}}-{version}{hex}{{3}}-[89abAB]{hex}{{3}}-{hex}{{12}}"
            ))
        }
        "date" => whole(DATE.into()),
        "time" => whole(TIME.into()),
        "date-time" => whole(format!("{DATE}T{TIME}")),
        _ => return None,
    })
}

/// The same as one regex, which is all that llguidance takes for keys.
pub fn key_regex(format: &str) -> Result<Option<String>> {
    let Some(schema) = requirement(format) else { return Ok(None) };
    let uuid =
        (format == "uuid").then_some("^[0-9a-fA-F]{8}(?:-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}$");
    let regex = schema["pattern"].as_str().or(uuid);
    Ok(Some(
        regex.with_context(|| format!("the format {format} cannot be enforced on keys"))?.into(),
    ))
}

/// The regexes that every engine takes, with groups two deep.
fn regex() -> String {
    let escape = r"\\[dDwWsSnrt.^$*+?()\[\]{}|\\/]";
    let class = format!(r"\[\^?(?:a-z|A-Z|a-f|A-F|0-9|1-9|\\-|[^\[\]\\^-]|{escape})+-?\]");
    let atom = format!(r"[^\\.^$*+?()\[\]{{}}|]|\.|{escape}|{class}");
    let repeat = r"(?:(?:[*+?]|\{\d{1,3},?\}|\{[01],[1-9]\d{0,2}\})\??)?";
    let sequence = |atom: &str| format!(r"(?:(?:{atom}){repeat}|[|^$]|\\b)*");
    let nest = |inner: String| sequence(&format!(r"{atom}|\((?:\?:)?{inner}\)"));
    nest(nest(sequence(&atom)))
}
