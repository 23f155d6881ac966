//! The nodes that a pod could go to. No I/O.

use std::collections::{BTreeMap, HashMap};
use std::sync::{Arc, Mutex};

use super::digest::{Candidate, EnabledNode, Gpus, Labels};
use super::index::Index;
use super::lock;

const MOST_ANSWERS: usize = 16;

type Question = (BTreeMap<String, String>, Option<String>);

#[derive(Default)]
pub struct Candidates {
    pub(super) enabled: Index<Arc<EnabledNode>>,
    pub(super) gpus: Index<Gpus>,
    answers: Mutex<Answers>,
}

/// Sessions come with the same few selectors, and far more often than nodes change.
#[derive(Default)]
struct Answers {
    versions: (u64, u64),
    known: HashMap<Question, Arc<[Candidate]>>,
}

impl Candidates {
    /// The enabled nodes that have these labels, or the one that is pinned if it has.
    pub fn all(&self, selector: &BTreeMap<String, String>, pin: Option<&str>) -> Arc<[Candidate]> {
        let mut answers = lock(&self.answers);
        let versions = (self.enabled.lock().version(), self.gpus.lock().version());
        if answers.versions != versions || answers.known.len() > MOST_ANSWERS {
            (answers.versions, answers.known) = (versions, HashMap::new());
        }
        let answer = answers
            .known
            .entry((selector.clone(), pin.map(str::to_owned)));
        Arc::clone(answer.or_insert_with(|| self.some(selector, pin, usize::MAX)))
    }

    /// At most `limit` of those.
    pub fn some(
        &self,
        selector: &BTreeMap<String, String>,
        pin: Option<&str>,
        limit: usize,
    ) -> Arc<[Candidate]> {
        let (wanted, enabled, gpus) = (Labels::of(selector), self.enabled.lock(), self.gpus.lock());
        let fitting = enabled.iter().filter(|(name, node)| {
            pin.is_none_or(|pin| pin == *name) && node.labels.include(&wanted)
        });
        let candidates = fitting.take(limit).map(|(name, node)| Candidate {
            node: Arc::clone(node),
            gpus: gpus.get(name).cloned(),
        });
        candidates.collect()
    }

    pub fn nodes_with_gpus(&self) -> usize {
        self.gpus.lock().iter().len()
    }
}

#[cfg(test)]
mod tests {
    use kube::runtime::watcher::Event;

    use super::*;

    #[test]
    fn an_answer_is_reused_until_a_node_changes() {
        let candidates = Candidates::default();
        let after = |event: Event<&str>| {
            let node = |offer: &&str| {
                let offer = Some(offer.to_string());
                Some(Arc::new(EnabledNode {
                    offer,
                    ..EnabledNode::default()
                }))
            };
            candidates.enabled.apply(&event, |_| "node".into(), node);
            candidates.all(&BTreeMap::new(), None)
        };
        let first = after(Event::Apply("0"));
        assert!(Arc::ptr_eq(&first, &after(Event::Apply("0"))));
        assert_eq!(after(Event::Apply("1"))[0].node.offer.as_deref(), Some("1"));
        assert!(candidates.all(&BTreeMap::new(), Some("other")).is_empty());
        assert!(after(Event::Delete("1")).is_empty());
        assert_eq!(after(Event::Apply("1")).len(), 1);
        after(Event::Init);
        assert!(after(Event::InitDone).is_empty());
    }
}
