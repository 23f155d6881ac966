//! Values that must not stay in the names that a program gives to its NVTX ranges.

use std::collections::BTreeSet;
use std::io;
use std::ops::Range;

use aho_corasick::AhoCorasick;

pub(crate) const BLANK: u8 = b'*';
/// A shorter value, such as `1` or `cuda`, occurs in names by chance.
const SHORTEST: usize = 6;
/// The same for a part of a file, which also has words such as `password` or `default`.
const SHORTEST_PART: usize = 12;

#[derive(Default, PartialEq)]
pub struct Secrets(BTreeSet<Vec<u8>>);

impl Secrets {
    /// A value that is known to be a Secret's.
    pub fn add(&mut self, value: &[u8]) {
        let value = value.trim_ascii();
        (self.0).extend((!value.is_empty()).then(|| value.to_vec()));
    }

    /// A value that may be one.
    pub fn add_unless_short(&mut self, value: &[u8]) {
        if value.trim_ascii().len() >= SHORTEST {
            self.add(value);
        }
    }

    /// A program may take one line or one field out of a file.
    pub fn add_file(&mut self, contents: &[u8]) {
        self.add(contents);
        let parts = contents.split(|it| it.is_ascii_whitespace() || b"\"',:;=@".contains(it));
        (parts.filter(|it| it.len() >= SHORTEST_PART)).for_each(|it| self.add(it));
    }

    pub(crate) fn eraser(&self) -> io::Result<Eraser> {
        AhoCorasick::new(&self.0)
            .map(Eraser)
            .map_err(io::Error::other)
    }
}

pub(crate) struct Eraser(AhoCorasick);

impl Eraser {
    /// Overwrites each secret where it stands. Returns whether there was one.
    pub fn erase(&self, bytes: &mut [u8]) -> bool {
        // All are found first, since they may overlap.
        let found = self.0.find_overlapping_iter(&*bytes);
        let found = Vec::from_iter(found.filter_map(|it| to_blank(bytes, it.range())));
        found.iter().for_each(|it| bytes[it.clone()].fill(BLANK));
        !found.is_empty()
    }
}

/// A short secret takes its whole word or number along, since `****uct` would give `prod` away.
fn to_blank(text: &[u8], found: Range<usize>) -> Option<Range<usize>> {
    let is_edge = |at: &usize| is_edge(text, *at);
    match found.len() {
        // One letter of a word tells nothing.
        1 => (is_edge(&found.start) && is_edge(&found.end)).then_some(found),
        2..SHORTEST => Some((0..=found.start).rfind(is_edge)?..(found.end..).find(is_edge)?),
        _ => Some(found),
    }
}

/// Whether `at` is anywhere but between two letters or two digits.
fn is_edge(text: &[u8], at: usize) -> bool {
    let pair = at.checked_sub(1).and_then(|before| text.get(before..=at));
    !pair.is_some_and(|it| {
        it.iter().all(u8::is_ascii_alphabetic) || it.iter().all(u8::is_ascii_digit)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn whole_values_and_a_files_fields_are_erased_and_plain_words_stay() {
        let mut secrets = Secrets::default();
        for value in ["hf_abcdef\n", "cdef-1234", "step"] {
            secrets.add_unless_short(value.as_bytes());
        }
        secrets.add_file(b"hunter2\n");
        secrets.add_file(br#"{"password": "Zq81xWv0Kp7J", "url": "db://me:Lc5Ne3Gd6H9u@db"}"#);
        let mut name = *b"step hf_abcdef-1234 hunter2 password=Zq81xWv0Kp7J Lc5Ne3Gd6H9u";
        assert!(secrets.eraser().unwrap().erase(&mut name));
        assert_eq!(
            &name,
            b"step ************** ******* password=************ ************"
        );
    }

    #[test]
    fn a_short_secret_is_erased_with_the_word_or_number_that_it_is_part_of() {
        let mut secrets = Secrets::default();
        secrets.add(b"prod");
        secrets.add(b" ");
        secrets.add_file(b"4711\n");
        secrets.add(b"2");
        let mut name = *b"prod dot_product pin4711 147110 layer2 128 mydbprod";
        assert!(secrets.eraser().unwrap().erase(&mut name));
        assert_eq!(
            &name,
            b"**** dot_******* pin**** ****** layer* 128 ********"
        );
    }
}
