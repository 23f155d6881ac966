//! Shares the [`Queue`] between the sessions' watch and their reconciles, and wakes those with news.

use std::collections::HashSet;
use std::sync::Mutex;

use gpuprof_crds::ProfilingSession;
use kube::ResourceExt;
use kube::runtime::watcher::Event;

use super::queue::{Arrival, Queue};
use crate::caches::index::lock;
use crate::objects::{Session, first_turn};
use crate::triggers::Triggers;

pub struct Turns {
    queue: Mutex<Queue>,
    /// The UIDs in the listing that is under way.
    listed: Mutex<HashSet<String>>,
    triggers: Triggers,
}

impl Turns {
    pub fn new(triggers: &Triggers) -> Self {
        Self {
            queue: Mutex::default(),
            listed: Mutex::default(),
            triggers: triggers.clone(),
        }
    }

    pub(super) fn with<T>(&self, change: impl FnOnce(&mut Queue) -> T) -> T {
        let mut queue = lock(&self.queue);
        let result = change(&mut queue);
        for (namespace, name) in queue.take_woken() {
            self.triggers.session(&namespace, &name);
        }
        result
    }

    pub fn on_session(&self, event: &Event<Session>) {
        let uid = |session: &Session| session.uid().unwrap_or_default();
        let mut listed = lock(&self.listed);
        if let Event::InitApply(session) = event {
            listed.insert(uid(session));
        }
        self.with(|queue| match event {
            Event::Init => listed.clear(),
            Event::InitDone => queue.keep_only(&std::mem::take(&mut listed)),
            Event::Delete(session) => queue.leave(&uid(session)),
            Event::Apply(session) | Event::InitApply(session) => {
                match session.0.as_ref().ok().and_then(arrival) {
                    Some(arrival) => queue.arrive(arrival),
                    None => queue.leave(&uid(session)),
                }
            }
        });
    }
}

/// None for a session that will make no more pods.
fn arrival(session: &ProfilingSession) -> Option<Arrival> {
    let (metadata, status) = (&session.metadata, session.status.as_ref());
    let is_over = status.is_some_and(|it| it.phase.is_final());

    let makes_pod = session.spec.attach.is_none() && !session.spec.is_dry_run();
    (!is_over && makes_pod && metadata.deletion_timestamp.is_none()).then(|| Arrival {
        uid: session.uid().unwrap_or_default(),
        namespace: session.namespace().unwrap_or_default(),
        name: session.name_any(),
        created: session
            .creation_timestamp()
            .map_or(0, |it| it.0.as_second()),
        turn: status.and_then(|it| it.turn).unwrap_or(first_turn(session)),
        has_node: status.is_some_and(|it| it.node.is_some()),
    })
}
