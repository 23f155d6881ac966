//! The one set of cause codes behind status, Events, metrics, the CLI and the docs.

#[macro_use]
mod entry;
mod log;
mod machine;
mod session;

pub use entry::{Code, Entry};

/// Every code, in titled groups.
pub fn catalogue() -> [(&'static str, &'static [Entry]); 3] {
    [
        ("Profiler output", log::ENTRIES),
        ("The machine", machine::ENTRIES),
        ("Sessions", session::ENTRIES),
    ]
}

impl Code {
    /// The catalogue's entry; none for a code from a later release.
    pub fn entry(&self) -> Option<&'static Entry> {
        let mut entries = catalogue().into_iter().flat_map(|(_, entries)| entries);
        entries.find(|entry| entry.code == *self)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_code_is_declared_once_and_is_a_valid_condition_reason() {
        let mut seen = std::collections::BTreeSet::new();
        for entry in catalogue().into_iter().flat_map(|(_, entries)| entries) {
            let name = entry.code.as_str();
            assert!(seen.insert(name), "{name} is declared twice");
            assert!(name.chars().all(|c| c.is_ascii_alphanumeric()), "{name}");
        }
    }

    #[test]
    fn a_code_from_a_later_release_is_read_and_kept() {
        let code: Code = serde_json::from_str("\"FromTheFuture\"").unwrap();
        assert!(code.entry().is_none());
        assert_eq!(serde_json::to_string(&code).unwrap(), "\"FromTheFuture\"");
    }
}
