//! Matches one wording against text that may have been wrapped, quoted or prefixed.

use std::ops::Range;

use super::text::is_line_end;

/// The most text that one match can cover.
pub(super) const LONGEST_MATCH: usize = 768;
/// The most text that a `*` stands for.
const LONGEST_GAP: usize = 200;
/// The longest timestamp, rank or pod name that may interrupt a wrapped phrase.
const LONGEST_PREFIX: usize = 120;
/// Bounds the backtracking, whatever the text.
const MOST_STEPS: u32 = 8192;

/// A wording, reduced to what must match: letters in either case, digits, `=`, `[`, and `*` for a gap.
///
/// The text may hold anything but other letters in between, so spacing, punctuation, quotes,
/// line breaks and numbers that the wording leaves out make no difference.
pub(super) struct Phrase(Vec<u8>);

impl Phrase {
    pub(super) fn new(wording: &str) -> Self {
        let kept = |byte: &u8| byte.is_ascii_alphanumeric() || b"=[*".contains(byte);
        Self(wording.to_ascii_lowercase().bytes().filter(kept).collect())
    }

    /// The letters before the first gap.
    pub(super) fn leading_letters(&self) -> Vec<u8> {
        let leading = self.0.iter().copied().take_while(|&byte| byte != b'*');
        leading.filter(u8::is_ascii_alphabetic).collect()
    }

    /// The matches that start within `starts`.
    pub(super) fn matches<'a>(
        &'a self,
        text: &'a [u8],
        starts: Range<usize>,
    ) -> impl Iterator<Item = Range<usize>> + 'a {
        let first = self.0.first().copied().unwrap_or_default();
        places_of(first, text, starts).filter_map(move |start| {
            let text = &text[..text.len().min(start + LONGEST_MATCH)];
            let mut steps = MOST_STEPS;
            Some(start..end_of(&self.0, text, start, &mut steps)?)
        })
    }
}

/// Where the text has this lower-case byte, in either case.
fn places_of(byte: u8, text: &[u8], within: Range<usize>) -> impl Iterator<Item = usize> {
    let offset = within.start;
    memchr::memchr2_iter(byte, byte.to_ascii_uppercase(), &text[within]).map(move |at| offset + at)
}

/// Whether a phrase's letters could lie on both sides of `at`. It rules out most anchors of a
/// healthy log, far more cheaply than a search for the phrase's start.
pub(super) fn may_surround(before: &[u8], after: &[u8], text: &[u8], at: usize) -> bool {
    let text = &text[..text.len().min(at + LONGEST_MATCH)];
    let mut steps = MOST_STEPS;
    // Forwards first: there a wrong letter settles it, while backwards it may be a line's prefix.
    if end_of(after, text, at, &mut steps).is_none() {
        return false;
    }
    let floor = at.saturating_sub(LONGEST_MATCH);
    let mut pairs = (0..before.len()).rev().zip(letters(text, floor..at));
    let wrong = pairs.find(|&(index, place)| text[place].to_ascii_lowercase() != before[index]);
    wrong.is_none_or(|(index, place)| {
        // The prefix's own last letters may have matched by chance.
        let unsure = &before[index..before.len().min(index + 3)];
        may_follow(unsure, text, floor, place)
    })
}

/// The places of the letters, last first.
fn letters(text: &[u8], within: Range<usize>) -> impl Iterator<Item = usize> {
    let places = within.rev();
    places.filter(|&place| text[place].is_ascii_alphabetic())
}

/// Whether `place` could be in the prefix of a line that goes on from one of the `wanted` letters.
fn may_follow(wanted: &[u8], text: &[u8], floor: usize, place: usize) -> bool {
    let line_start = |place: usize| {
        let from = place.saturating_sub(LONGEST_PREFIX);
        memchr::memrchr2(b'\n', b'\r', &text[from..place]).map(|end| from + end + 1)
    };
    let mut line = line_start(place);
    while let Some(last) = line.and_then(|start| letters(text, floor..start).next()) {
        if wanted.contains(&text[last].to_ascii_lowercase()) {
            return true;
        }
        // Only a line with nothing but its prefix is passed over. Its end rules out most others.
        let rest = (last..place).take_while(|&at| !is_line_end(&text[at]));
        let Some(end) = rest.filter(|&at| may_end_prefix(text, at)).last() else {
            return false;
        };
        line = line_start(last).filter(|&start| text[start..=end].iter().any(marks_prefix));
    }
    false
}

/// Where `wanted` ends, if the text has it at `at`.
fn end_of(mut wanted: &[u8], text: &[u8], mut at: usize, steps: &mut u32) -> Option<usize> {
    while let Some((&next, rest)) = wanted.split_first() {
        *steps = steps.checked_sub(1)?;
        if next == b'*' {
            let gap = at..text.len().min(at + LONGEST_GAP);
            return places_of(*rest.first()?, text, gap)
                .find_map(|at| end_of(rest, text, at, steps));
        }
        let byte = text.get(at)?.to_ascii_lowercase();
        at += 1;
        if byte == next {
            wanted = rest;
            let number_ends =
                next.is_ascii_digit() && !rest.first().is_some_and(u8::is_ascii_digit);
            if number_ends && continues_number(&text[at..]) {
                return None;
            }
        } else if is_line_end(&byte) && !text.get(at).is_some_and(is_line_end) {
            let mut resumptions = std::iter::once(at).chain(prefix_ends(text, at));
            return resumptions.find_map(|at| end_of(wanted, text, at, steps));
        } else if byte.is_ascii_alphabetic() || byte.is_ascii_digit() && next.is_ascii_digit() {
            return None;
        }
    }
    Some(at)
}

/// Status 3 is neither in "35" nor in the timestamp "3:07".
fn continues_number(rest: &[u8]) -> bool {
    matches!(
        rest,
        [b'0'..=b'9', ..] | [b'.' | b':' | b'-' | b'/', b'0'..=b'9', ..]
    )
}

/// Where a prefix on the line at `start` could end. Plain words are no prefix: it has a digit or a
/// bracket of some kind, and does not end in the middle of a sentence.
fn prefix_ends(text: &[u8], start: usize) -> impl Iterator<Item = usize> {
    (start..text.len().min(start + LONGEST_PREFIX))
        .take_while(|&at| !is_line_end(&text[at]))
        .skip_while(|&at| !marks_prefix(&text[at]))
        .filter(|&at| may_end_prefix(text, at))
        .map(|at| at + 1)
}

fn marks_prefix(byte: &u8) -> bool {
    matches!(byte, b'0'..=b'9' | b'[' | b'(' | b'<' | b'|' | b'=')
}

fn may_end_prefix(text: &[u8], at: usize) -> bool {
    match text[at] {
        b' ' | b'\t' => !text[..at]
            .trim_ascii_end()
            .last()
            .is_some_and(u8::is_ascii_lowercase),
        b':' | b']' | b'>' | b'|' => !continues_number(&text[at..]),
        _ => false,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn found(wording: &str, text: &str) -> Option<String> {
        let phrase = Phrase::new(wording);
        let range = phrase.matches(text.as_bytes(), 0..text.len()).next()?;
        Some(text[range].to_owned())
    }

    #[test]
    fn case_punctuation_and_unnamed_numbers_are_ignored() {
        let text = "x Failed on “device” 12, as it";
        assert_eq!(
            found("failed on device as", text).unwrap(),
            &text[2..text.len() - 3]
        );
    }

    #[test]
    fn another_word_in_between_is_no_match() {
        assert_eq!(found("is supported", "is not supported"), None);
        assert_eq!(found("is supported", "is\nnot supported"), None);
        assert_eq!(found("is supported", "is\n[rank0]: not supported"), None);
    }

    #[test]
    fn a_prefix_may_interrupt_a_wrapped_phrase() {
        assert!(found("no kernels", "no ker\r\n12:00:01Z [rank3]: nels").is_some());
    }

    #[test]
    fn the_quick_look_admits_a_phrase_that_is_wrapped_around_blank_lines() {
        for (between, expected) in [
            ("\n[rank3]: ", true),
            ("\n[rank3]:\n[rank3]: ", true),
            ("\r\n12:00:01Z \r\n\r\n12:00:02Z [pod/a]\n12:00:02Z ", true),
            ("\n[rank3]: good\n[rank3]: ", false),
        ] {
            let text = format!("no ker{between}nels were");
            assert_eq!(found("no kernels were", &text).is_some(), expected);
            let anchor = text.len() - "were".len();
            let admitted = may_surround(b"nokernels", b"were", text.as_bytes(), anchor);
            assert_eq!(admitted, expected, "{text:?}");
        }
    }

    #[test]
    fn a_number_must_match_whole() {
        assert!(found("error 35", "error (35)").is_some());
        for text in [
            "error 3",
            "error 350",
            "error 135",
            "error\n10:15:35 x",
            "error\n35:10 x",
        ] {
            assert_eq!(found("error 35", text), None, "{text}");
        }
    }

    #[test]
    fn an_equals_sign_tells_a_tool_from_the_program() {
        assert!(found("ERROR= Unknown", "==ERROR== Unknown").is_some());
        assert_eq!(found("ERROR= Unknown", "CUDA error: unknown"), None);
    }

    #[test]
    fn a_gap_is_bounded() {
        assert!(found("open * lock", "open the big lock").is_some());
        let far = format!("open {} lock", "x".repeat(LONGEST_GAP));
        assert_eq!(found("open * lock", &far), None);
    }

    #[test]
    fn text_made_for_backtracking_is_given_up_on() {
        let text = format!("a{}x", "\n1 1 1 1 1 1".repeat(60));
        assert_eq!(found("ab", &text), None);
    }
}
