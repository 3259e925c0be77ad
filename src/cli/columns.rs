//! Tables for a terminal.

/// The first `texts` columns are aligned to the left, and the rest to the right.
pub fn align<const N: usize>(rows: &[[String; N]], texts: usize) -> String {
    let widths: [usize; N] =
        std::array::from_fn(|at| rows.iter().map(|row| row[at].chars().count()).max().unwrap_or(0));
    let line = |row: &[String; N]| {
        let cells =
            row.iter().zip(widths).enumerate().map(|(at, (cell, width))| match at < texts {
                true => format!("{cell:<width$}"),
                false => format!("{cell:>width$}"),
            });
        format!("{}\n", Vec::from_iter(cells).join("  ").trim_end())
    };
    rows.iter().map(line).collect()
}
