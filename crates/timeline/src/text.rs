//! The program's own text, made fit for a summary.

const MOST_CHARS: usize = 200;

/// On one line, and of bounded length.
pub(crate) fn label(text: &str) -> String {
    let mut shown = text.chars().map(|c| if c.is_control() { ' ' } else { c });
    let mut label: String = shown.by_ref().take(MOST_CHARS).collect();
    label.extend(shown.next().map(|_| '…'));
    label
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn control_characters_become_spaces_and_a_long_text_is_cut() {
        assert_eq!(label("step\n1\x1b"), "step 1 ");
        assert_eq!(label(&"é".repeat(201)), "é".repeat(200) + "…");
    }
}
