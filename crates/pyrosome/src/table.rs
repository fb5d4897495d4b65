//! Plain text laid out for a terminal.

/// Each title over its indented body, leaving out the empty ones.
pub fn sections<const N: usize>(sections: [(&str, String); N]) -> String {
    let shown = sections.into_iter().filter(|(_, body)| !body.is_empty());
    shown.map(|(title, body)| format!("{title}\n{}", indent(&body))).collect::<Vec<_>>().join("\n\n")
}

pub fn indent(text: &str) -> String {
    text.lines().map(|line| format!("  {line}")).collect::<Vec<_>>().join("\n")
}

pub fn table(rows: impl Iterator<Item = Vec<String>>) -> String {
    let rows: Vec<_> = rows.collect();
    let width = |column: usize| rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0);
    let widths: Vec<usize> = (0..rows.first().map_or(0, Vec::len)).map(width).collect();
    let line = |row: &Vec<String>| {
        let shown = row.iter().enumerate().filter(|&(column, _)| widths[column] > 0);
        // `format!` panics on a width above 65,535.
        let cells =
            shown.map(|(column, cell)| format!("{cell}{}  ", " ".repeat(widths[column] - cell.chars().count())));
        cells.collect::<String>().trim_end().to_owned()
    };
    rows.iter().map(line).collect::<Vec<_>>().join("\n")
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_cell_may_have_any_length() {
        let long = "x".repeat(70_000);
        let rows = [vec!["µ".to_owned(), long.clone()], vec!["ab".to_owned(), "c".to_owned()]];
        assert_eq!(super::table(rows.into_iter()), format!("µ   {long}\nab  c"));
    }
}
