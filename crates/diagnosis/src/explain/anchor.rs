//! The prefilter: finds the few places in a log where a phrase is worth trying.
//!
//! An anchor is eight letters of a phrase, with anything but letters between them. Substring
//! searchers cannot skip those bytes, so the last eight letters roll through an integer instead.
//! Each phrase has several anchors, because a line prefix can cut one in two.

use std::collections::HashMap;

const LETTERS: usize = 8;
const BITS_PER_LETTER: usize = 5;
const FILTER_BITS: u32 = 16;

/// For each byte, how far to shift the key and what to add. Only letters change it.
static STEPS: [(u8, u8); 256] = {
    let mut steps = [(0, 0); 256];
    let mut letter = 0;
    while letter < 26 {
        steps[(b'a' + letter) as usize] = (BITS_PER_LETTER as u8, letter + 1);
        steps[(b'A' + letter) as usize] = (BITS_PER_LETTER as u8, letter + 1);
        letter += 1;
    }
    steps
};

/// The letters seen last.
#[derive(Clone, Copy, Default)]
pub(super) struct Recent(u64);

impl Recent {
    fn then(self, byte: u8) -> Self {
        let (shift, letter) = STEPS[usize::from(byte)];
        Self(self.0 << shift | u64::from(letter))
    }

    fn key(self) -> u64 {
        self.0 << (64 - LETTERS * BITS_PER_LETTER)
    }

    fn slot(self) -> usize {
        (self.key().wrapping_mul(0x9e37_79b9_7f4a_7c15) >> (64 - FILTER_BITS)) as usize
    }
}

/// Where an anchor ends: after this many letters of that phrase.
#[derive(Clone, Copy)]
pub(super) struct Place {
    pub(super) phrase: usize,
    pub(super) letters: usize,
}

pub(super) struct Anchors {
    /// How many phrases still wanted have an anchor with this hash.
    filter: Box<[u8; 1 << FILTER_BITS]>,
    phrases: HashMap<u64, Vec<Place>>,
    anchors: Vec<Vec<Recent>>,
}

impl Anchors {
    /// Takes each phrase's letters; phrases are then known by their position.
    pub(super) fn new(phrases: &[Vec<u8>]) -> Self {
        let runs = |letters: &Vec<u8>| -> Vec<Recent> {
            let roll = |run: &[u8]| run.iter().copied().fold(Recent::default(), Recent::then);
            letters.windows(LETTERS).map(roll).collect()
        };
        let runs: Vec<_> = phrases.iter().map(runs).collect();
        // What many phrases share, such as "profilin", is also what healthy logs are full of.
        let mut uses = HashMap::<u64, usize>::new();
        for run in runs.iter().flatten() {
            *uses.entry(run.key()).or_default() += 1;
        }
        let rarest = |runs: &[Recent]| runs.iter().copied().min_by_key(|run| uses[&run.key()]);

        let mut this = Self {
            filter: Box::new([0; 1 << FILTER_BITS]),
            phrases: HashMap::new(),
            anchors: Vec::new(),
        };
        for (phrase, runs) in runs.iter().enumerate() {
            let anchors: Vec<_> = parts(runs).filter_map(rarest).collect();
            for anchor in &anchors {
                this.filter[anchor.slot()] += 1;
                let same = (LETTERS..)
                    .zip(runs)
                    .filter(|(_, run)| run.key() == anchor.key());
                let places = same.map(|(letters, _)| Place { phrase, letters });
                this.phrases.entry(anchor.key()).or_default().extend(places);
            }
            this.anchors.push(anchors);
        }
        this
    }

    /// Reads on to the end of the next likely anchor, and returns how many bytes that took.
    pub(super) fn seek(&self, recent: &mut Recent, text: &[u8]) -> Option<usize> {
        let mut rolling = *recent;
        let last = text.iter().position(|&byte| {
            rolling = rolling.then(byte);
            self.filter[rolling.slot()] != 0 && byte.is_ascii_alphabetic()
        });
        *recent = rolling;
        last.map(|last| last + 1)
    }

    /// Where phrases have these letters as an anchor.
    pub(super) fn places(&self, recent: Recent) -> &[Place] {
        self.phrases.get(&recent.key()).map_or(&[], Vec::as_slice)
    }

    /// Stops looking for a phrase, so that a line repeated a million times costs nothing.
    pub(super) fn retire(&mut self, phrase: usize) {
        for anchor in std::mem::take(&mut self.anchors[phrase]) {
            self.filter[anchor.slot()] -= 1;
            if let Some(phrases) = self.phrases.get_mut(&anchor.key()) {
                phrases.retain(|other| other.phrase != phrase);
            }
        }
    }
}

/// Groups a phrase's runs so that runs from different groups overlap as little as can be.
fn parts(runs: &[Recent]) -> impl Iterator<Item = &[Recent]> {
    let letters = runs.len() + LETTERS - 1;
    let count = (letters / (LETTERS + 2)).max(2);
    (0..count).filter_map(move |part| {
        let start = (part * letters / count).min(runs.len().checked_sub(1)?);
        let end = ((part + 1) * letters / count + 1).saturating_sub(LETTERS);
        runs.get(start..end.max(start + 1))
    })
}
