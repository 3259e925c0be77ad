//! Tells a mistyped field from an unrelated one, because ignoring a typo would remove a limit.

pub const TENANT_FIELDS: &[&str] = &[
    "keys",
    "key_sha256",
    "admin",
    "class",
    "weight",
    "max_concurrent",
    "max_queued",
    "requests_per_minute",
    "tokens_per_minute",
    "tokens_per_day",
    "models",
];

/// Whatever starts like this was meant as a limit, such as `requests_per_second`.
const LIMIT_PREFIXES: [&str; 4] = ["maxconcur", "maxqueue", "requestsper", "tokensper"];

/// The known field that `field` was probably meant to be.
pub fn near_miss<'a>(field: &str, known: &[&'a str]) -> Option<&'a str> {
    let field = letters(field);
    let near = known.iter().filter_map(|&name| {
        let known = letters(name);
        let starts_both = |prefix| field.starts_with(prefix) && known.starts_with(prefix);
        let distance = strsim::osa_distance(&field, &known);
        let is_near = distance <= known.len() / 4 || LIMIT_PREFIXES.into_iter().any(starts_both);
        is_near.then_some((distance, name))
    });
    near.min_by_key(|&(distance, _)| distance).map(|(_, name)| name)
}

/// Makes `maxQueued`, `max-queued` and `max_queued` equal.
fn letters(field: &str) -> String {
    field.to_lowercase().replace(['_', '-', ' '], "")
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    #[test]
    fn the_manual_lists_every_field_of_a_tenant_and_no_other() {
        let (_, table) =
            include_str!("../../../../../docs/tenants.md").split_once("| Field |").unwrap();
        let rows = table.lines().skip(2).map_while(|row| row.split('|').nth(1));
        let listed = BTreeSet::from_iter(rows.flat_map(|cell| cell.split('`').skip(1).step_by(2)));
        assert_eq!(listed, super::TENANT_FIELDS.iter().copied().collect());
    }
}
