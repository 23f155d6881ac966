//! Which kernel of one run is which of the other.

use std::collections::{BTreeMap, BTreeSet};

use gpuprof_nsight::{Kernel, Summary};

use crate::lookup::{self, UnknownKernel};
use crate::names::{self, one_line};

pub type Pair<'a> = (&'a Kernel, &'a Kernel);

#[derive(Debug, thiserror::Error)]
pub enum InvalidPair {
    #[error("{0} is not of the form OLD=NEW")]
    Form(String),
    #[error("in the {0} run, {1}")]
    Unknown(&'static str, UnknownKernel),
    #[error("{0} names a kernel that another pair has")]
    Twice(String),
}

/// The kernels that the user pairs, each as `OLD=NEW`.
pub fn named<'a>(
    before: &'a Summary,
    after: &'a Summary,
    typed: &[String],
) -> Result<Vec<Pair<'a>>, InvalidPair> {
    let mut pairs: Vec<Pair> = Vec::new();
    for text in typed {
        let find = |side, name, run: &'a Summary| {
            lookup::find(name, &run.kernels).map_err(|error| InvalidPair::Unknown(side, error))
        };
        // A name may have an equals sign of its own.
        let splits = text
            .match_indices('=')
            .map(|(at, _)| (&text[..at], &text[at + 1..]));
        let splits = splits.filter(|(old, new)| !old.trim().is_empty() && !new.trim().is_empty());
        let tries =
            splits.map(|(old, new)| Ok((find("first", old, before)?, find("second", new, after)?)));
        let best = tries.reduce(|first, next| first.or_else(|error| next.or(Err(error))));
        let (old, new) = best.unwrap_or_else(|| Err(InvalidPair::Form(one_line(text))))?;
        if (pairs.iter()).any(|(a, b)| a.name == old.name || b.name == new.name) {
            return Err(InvalidPair::Twice(one_line(text)));
        }
        pairs.push((old, new));
    }
    Ok(pairs)
}

/// Two runs, with their kernels paired.
pub(super) struct Runs<'a> {
    pub before: &'a Summary,
    pub after: &'a Summary,
    pub pairs: Vec<Pair<'a>>,
    pub removed: Vec<&'a Kernel>,
    pub added: Vec<&'a Kernel>,
}

impl<'a> Runs<'a> {
    pub fn paired(before: &'a Summary, after: &'a Summary, named: &[Pair<'a>]) -> Self {
        let mut runs = Self {
            before,
            after,
            pairs: Vec::new(),
            removed: before.kernels.iter().collect(),
            added: after.kernels.iter().collect(),
        };
        runs.take(named.to_vec());
        runs.take(runs.alike(str::to_owned));
        // A kernel that gained a parameter is still that kernel.
        runs.take(runs.alike(|name| names::function(name).to_owned()));

        // Where a template has other instances, as PyTorch's have one for each operation, a new one may be other work.
        let in_use =
            BTreeSet::from_iter(runs.pairs.iter().map(|(old, _)| names::template(&old.name)));
        let mut instances = runs.alike(names::template);
        instances.retain(|(old, new)| {
            old.launches == new.launches || !in_use.contains(&names::template(&old.name))
        });
        runs.take(instances);
        runs
    }

    /// The unpaired kernels whose key occurs once on each side.
    fn alike(&self, key: fn(&str) -> String) -> Vec<Pair<'a>> {
        let mut by_key = BTreeMap::<String, [Vec<&Kernel>; 2]>::new();
        for (side, kernels) in [&self.removed, &self.added].into_iter().enumerate() {
            for kernel in kernels {
                by_key.entry(key(&kernel.name)).or_default()[side].push(kernel);
            }
        }
        let single = by_key
            .values()
            .filter(|[old, new]| old.len() == 1 && new.len() == 1);
        single.map(|[old, new]| (old[0], new[0])).collect()
    }

    fn take(&mut self, pairs: Vec<Pair<'a>>) {
        let (old, new): (BTreeSet<_>, BTreeSet<_>) = pairs
            .iter()
            .map(|(old, new)| (&old.name, &new.name))
            .unzip();
        self.removed.retain(|kernel| !old.contains(&kernel.name));
        self.added.retain(|kernel| !new.contains(&kernel.name));
        self.pairs.extend(pairs);
    }
}
