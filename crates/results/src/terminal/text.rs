//! Names, lines and paragraphs, as every table has them.

use itertools::Itertools;

use crate::names::{one_line, shortened};

const NAME_WIDTH: usize = 48;

pub fn names<'a>(names: impl Iterator<Item = &'a str>, wide: bool) -> Vec<String> {
    if wide {
        names.map(one_line).collect()
    } else {
        shortened(names, NAME_WIDTH)
    }
}

pub fn lines(lines: impl IntoIterator<Item = String>) -> String {
    lines.into_iter().map(|line| line + "\n").collect()
}

/// The parts that are not empty, with a blank line between them.
pub fn paragraphs(parts: impl IntoIterator<Item = String>) -> String {
    parts.into_iter().filter(|part| !part.is_empty()).join("\n")
}
