//! Aggregates metrics for a reader who is not allowed to see tenants' names or usage.

use std::collections::HashMap;

/// Replaces the series of `page` that differ only in their `tenant` label with their sum.
pub fn sum_over_tenants(page: &str) -> String {
    let (mut lines, mut sums) = (Vec::new(), HashMap::new());
    for line in page.lines() {
        match without_tenant(line) {
            None => lines.push(line.to_owned()),
            Some((series, value)) => {
                let (_, sum) = sums.entry(series).or_insert_with(|| {
                    lines.push(String::new());
                    (lines.len() - 1, 0.0)
                });
                *sum += value;
            }
        }
    }
    for (series, (index, sum)) in sums {
        lines[index] = format!("{series} {sum}");
    }
    lines.into_iter().map(|line| line + "\n").collect()
}

/// Returns the series, minus its `tenant` label, and the value of a line that has that label.
fn without_tenant(line: &str) -> Option<(String, f64)> {
    let (series, value) = line.rsplit_once(' ')?;
    let (before, quoted) = series.split_once("tenant=\"")?;
    let mut characters = quoted.chars();
    while let Some(character) = characters.next().filter(|&it| it != '"') {
        if character == '\\' {
            characters.next();
        }
    }
    let series = match characters.as_str().strip_prefix(',') {
        Some(more_labels) => format!("{before}{more_labels}"),
        None if before.ends_with('{') => before.trim_end_matches('{').into(),
        None => format!("{}}}", before.strip_suffix(',')?),
    };
    Some((series, value.parse().ok()?))
}
