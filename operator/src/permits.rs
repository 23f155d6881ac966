//! Keeps the fleet within `policy.maxPausedNodes`: an agent asks before it starts a hold, and this
//! one task answers. Namespaces take turns, each with its earliest session.

mod gang;

use std::collections::HashMap;
use std::time::Duration;

use gpuprof_cluster::is_past_last_resort;
use gpuprof_crds::{Grant, PausePermit, ProfilingNode, whole_seconds};
use gpuprof_diagnosis::{Code, Finding};
use itertools::Itertools;
use jiff::{SignedDuration, Timestamp};
use kube::runtime::reflector::ObjectRef;
use kube::{Client, ResourceExt};
use serde_json::json;
use tokio::sync::Notify;

use crate::api::patch_spec;
use crate::caches::Caches;
use crate::config::NodeLimit;
use crate::objects::{request_of, status_of};
use gang::Gang;

/// A node whose agent is gone stops counting as paused after a timeout, which no watch reports.
const RESYNC: Duration = Duration::from_secs(5);
/// The least time between two passes, so that a burst of changes gets one.
const SPACING: Duration = Duration::from_millis(50);
const NODES_NAMED: usize = 5;

/// The permits that were given, by node, since the cache may not show them yet.
type Given = HashMap<String, PausePermit>;

/// When each namespace last had a node paused.
type Served = HashMap<String, Timestamp>;

/// `changed` is notified when a `ProfilingNode` changes.
pub async fn control(client: &Client, caches: &Caches, limit: NodeLimit, changed: &Notify) {
    let (mut given, mut served) = (Given::new(), served_so_far(caches));
    let arrival = |grant: &Grant| {
        let session = ObjectRef::new(&grant.session).within(&grant.namespace);
        Some(status_of(&*caches.sessions.get(&session)?)?.turn?.arrival)
    };
    loop {
        let pausing = |(name, ()): (&str, &())| caches.profiling_nodes.get(&ObjectRef::new(name));
        let cached: Vec<_> = (caches.indexes.pausing.lock().iter())
            .filter_map(pausing)
            .collect();
        let nodes: Vec<&ProfilingNode> = cached.iter().flat_map(|node| &node.0).collect();
        let limit = limit.of(caches.indexes.gpus.lock().iter().len());
        let (nodes, now) = (in_turn(nodes, &served, arrival), Timestamp::now());
        let answers = answers(&nodes, &gangs(&nodes, caches), &mut given, limit, now);
        note_served(&mut served, &nodes, &given, now);
        for (node, permit) in answers {
            // With an explicit null, since a merge patch keeps the fields that it does not name.
            let permit = permit.map(|permit| {
                json!({"request": permit.request, "at": permit.at, "withheld": permit.withheld})
            });
            if let Err(error) = patch_spec(client, &node, json!({"pausePermit": permit})).await {
                let error = gpuprof_cluster::describe(&error);
                tracing::warn!(node, error, "cannot answer a request to pause");
            }
        }
        tokio::time::sleep(SPACING).await;
        tokio::time::timeout(RESYNC, changed.notified()).await.ok();
    }
}

/// The grant of the pod for which the node asks.
fn asker(node: &ProfilingNode) -> Option<&Grant> {
    node.spec.grants.get(request_of(node)?.pod.as_ref()?)
}

/// The sessions with several members for which any of these nodes asks, by UID.
fn gangs(nodes: &[&ProfilingNode], caches: &Caches) -> HashMap<String, Gang> {
    let mut gangs = HashMap::new();
    for grant in nodes.iter().filter_map(|node| asker(node)) {
        if grant.attach.iter().any(|it| !it.file_prefix.is_empty()) {
            gangs.entry(grant.session_uid.clone()).or_insert_with(|| {
                let session = ObjectRef::new(&grant.session).within(&grant.namespace);
                let session = caches.sessions.get(&session);
                let status = session.as_deref().and_then(status_of);
                let members = status.map_or(&[][..], |it| &it.members);
                Gang::of(&grant.session_uid, members, |node| {
                    caches.profiling_node(node)
                })
            });
        }
    }
    gangs
}

/// A new leader goes on where the last one stopped.
fn served_so_far(caches: &Caches) -> Served {
    let mut served = Served::new();
    for session in caches.sessions.state() {
        for paused in status_of(&session).into_iter().flat_map(|it| &it.paused) {
            let last = served.entry(session.namespace().unwrap_or_default());
            let last = last.or_default();
            *last = paused.from.0.max(*last);
        }
    }
    served
}

fn note_served(served: &mut Served, nodes: &[&ProfilingNode], given: &Given, now: Timestamp) {
    served.retain(|_, last| now.duration_since(*last) < SignedDuration::from_hours(24));
    for node in nodes.iter().filter(|node| permit_of(node, given).is_some()) {
        served.extend(asker(node).map(|grant| (grant.namespace.clone(), now)));
    }
}

/// Each namespace's first request comes before any second one, and the namespace that was served
/// longest ago comes first.
fn in_turn<'a>(
    mut nodes: Vec<&'a ProfilingNode>,
    served: &Served,
    arrival: impl Fn(&Grant) -> Option<i64>,
) -> Vec<&'a ProfilingNode> {
    let since = |node| request_of(node).map(|it| it.since.0);
    nodes.sort_by_cached_key(|node| {
        let waits = permit_of(node, &Given::new()).is_none();
        (
            waits,
            asker(node).and_then(&arrival),
            since(node),
            node.name_any(),
        )
    });
    let mut counts: HashMap<Option<&String>, usize> = HashMap::new();
    let ranked = nodes.into_iter().map(|node| {
        let namespace = asker(node).map(|grant| &grant.namespace);
        let count = counts.entry(namespace).or_default();
        *count += 1;
        ((*count, namespace.and_then(|it| served.get(it))), node)
    });
    let ranked = ranked.sorted_by_key(|(rank, _)| *rank);
    ranked.map(|(_, node)| node).collect()
}

/// The permit with which the node may start a hold, or has started it.
fn permit_of<'a>(node: &'a ProfilingNode, given: &'a Given) -> Option<&'a PausePermit> {
    let request = request_of(node)?;
    let mut permits = node
        .spec
        .pause_permit
        .iter()
        .chain(given.get(node.metadata.name.as_ref()?));
    permits.find(|permit| permit.request == request.id && permit.withheld.is_none())
}

/// A node counts as paused until its collectors are back or, if its agent is gone, until the last
/// resorts have undone the pause.
fn is_paused(node: &ProfilingNode, given: &Given, now: Timestamp) -> bool {
    let hold = node.status.as_ref().and_then(|status| status.hold.as_ref());
    let deadline = hold.map(|hold| hold.deadline.0).or_else(|| {
        let length = SignedDuration::from_secs(request_of(node)?.seconds.into());
        permit_of(node, given)?.at.0.checked_add(length).ok()
    });
    deadline.is_some_and(|deadline| !node.spec.stale || !is_past_last_resort(deadline, now))
}

/// The permits to write, for nodes that are [`in_turn`]. None removes one.
fn answers(
    nodes: &[&ProfilingNode],
    gangs: &HashMap<String, Gang>,
    given: &mut Given,
    limit: usize,
    now: Timestamp,
) -> Vec<(String, Option<PausePermit>)> {
    let paused = nodes.iter().filter(|node| is_paused(node, given, now));
    let mut paused: Vec<String> = paused.map(|node| node.name_any()).collect();
    paused.sort();

    let queue = (nodes.iter()).filter_map(|node| Some((*node, request_of(node)?)));
    let (earlier, mut writes) = (std::mem::take(given), Vec::new());
    // Set once a gang waits for room, which later sessions would otherwise keep taking.
    let mut is_reserved = false;
    for (node, request) in queue {
        let permit = match permit_of(node, &earlier) {
            Some(permit) => permit.clone(),
            None if node.spec.stale => continue,
            None => {
                let gang = asker(node).and_then(|grant| gangs.get(&grant.session_uid));
                let mut wanted = Vec::from_iter(
                    gang.iter()
                        .flat_map(|it| it.asking.clone())
                        .chain([node.name_any()])
                        .unique(),
                );
                let fits_ever = wanted.len() <= limit;
                wanted.retain(|it| !paused.contains(it));
                let withheld = match gang.and_then(|it| it.waits_for.clone()) {
                    // The gang's first node has taken the room for all of them.
                    _ if wanted.is_empty() => None,
                    Some(cause) => Some(cause),
                    None if is_reserved || paused.len() + wanted.len() > limit => {
                        is_reserved |= fits_ever;
                        Some(too_many(&paused, limit))
                    }
                    None => None,
                };
                paused.extend(wanted.into_iter().filter(|_| withheld.is_none()));
                PausePermit {
                    request: request.id.clone(),
                    at: whole_seconds(now),
                    withheld,
                }
            }
        };
        let written = node.spec.pause_permit.as_ref();
        if written
            .is_none_or(|old| (&old.request, &old.withheld) != (&permit.request, &permit.withheld))
        {
            writes.push((node.name_any(), Some(permit.clone())));
        }
        given.insert(node.name_any(), permit);
    }
    let spent = nodes
        .iter()
        .filter(|node| node.spec.pause_permit.is_some() && request_of(node).is_none());
    writes.extend(spent.map(|node| (node.name_any(), None)));
    writes
}

fn too_many(paused: &[String], limit: usize) -> Finding {
    let named = paused[..paused.len().min(NODES_NAMED)].join(", ");
    let more = if paused.len() > NODES_NAMED {
        " and others"
    } else {
        ""
    };
    Finding::from(Code::TOO_MANY_NODES_PAUSED)
        .with_evidence(format!("the limit is {limit}; paused now: {named}{more}"))
}

#[cfg(test)]
mod tests {
    use serde_json::Value;

    use super::*;

    fn at(second: i64) -> Timestamp {
        Timestamp::from_second(second).unwrap()
    }

    fn node(name: &str, mut status: Value) -> ProfilingNode {
        (status["enabled"], status["state"]) = (json!(true), json!("Pausable"));
        serde_json::from_value(json!({"metadata": {"name": name}, "spec": {}, "status": status}))
            .unwrap()
    }

    fn asking(name: &str, since: i64) -> ProfilingNode {
        node(
            name,
            json!({"pauseRequest": {"id": since.to_string(), "since": at(since), "seconds": 100}}),
        )
    }

    /// Who is told that they may pause.
    fn permitted(
        nodes: &[&ProfilingNode],
        given: &mut Given,
        limit: usize,
        now: i64,
    ) -> Vec<String> {
        let nodes = in_turn(nodes.to_vec(), &Served::new(), |_| None);
        let answers = answers(&nodes, &HashMap::new(), given, limit, at(now)).into_iter();
        let permits = answers.filter(|(_, permit)| {
            permit
                .as_ref()
                .is_some_and(|permit| permit.withheld.is_none())
        });
        permits.map(|(node, _)| node).collect()
    }

    #[test]
    fn a_limit_is_a_count_or_a_percentage_that_allows_at_least_one() {
        let of = |text: &str, nodes| text.parse::<NodeLimit>().map(|limit| limit.of(nodes)).ok();
        assert_eq!(
            [of("3", 2), of("10%", 2), of("10%", 39)],
            [Some(3), Some(1), Some(3)]
        );
        assert!(
            ["0", "0%", "101%", "-1", "1.5", "%", ""]
                .iter()
                .all(|text| of(text, 9).is_none())
        );
    }

    #[test]
    fn nodes_are_served_in_order_of_asking_and_one_that_asks_again_goes_last() {
        let (a, b, c, given) = (
            asking("a", 3),
            asking("b", 1),
            asking("c", 2),
            &mut Given::new(),
        );
        assert_eq!(permitted(&[&a, &b, &c], given, 1, 5), ["b"]);
        assert_eq!(permitted(&[&a, &asking("b", 9), &c], given, 1, 10), ["c"]);
    }

    #[test]
    fn namespaces_take_turns_each_with_its_earliest_session() {
        // Each node is named for the namespace that asks there, and for its session's arrival.
        let asks = |name: &str| {
            let request = json!({"id": "r", "since": at(0), "seconds": 100, "pod": "p"});
            let mut node = node(name, json!({"pauseRequest": request}));
            let grant = Grant {
                namespace: name[..1].into(),
                session: name[1..].into(),
                ..Grant::default()
            };
            node.spec.grants.insert("p".into(), grant);
            node
        };
        for limit in [1, 2] {
            let mut left = Vec::from(["a10", "a9", "a1", "b11", "b12"].map(asks));
            let (mut order, mut served) = (Vec::new(), Served::new());
            for second in 0..5 {
                let given = &mut Given::new();
                let nodes = in_turn(left.iter().collect(), &served, |it| it.session.parse().ok());
                let answers =
                    answers(&nodes, &HashMap::new(), given, limit, at(second)).into_iter();
                note_served(&mut served, &nodes, given, at(second));
                order.extend(
                    answers
                        .map(|(node, _)| node)
                        .filter(|it| given[it].withheld.is_none()),
                );
                left.retain(|node| !order.contains(&node.name_any()));
            }
            assert_eq!(order, ["a1", "b11", "a9", "b12", "a10"]);
        }
    }

    #[test]
    fn a_permit_counts_before_the_cache_shows_it_and_for_the_next_leader() {
        let (early, mut b, given) = (asking("a", 1), asking("b", 2), &mut Given::new());
        assert_eq!(permitted(&[&b], given, 1, 5), ["b"]);
        assert_eq!(permitted(&[&early, &b], given, 1, 5), ["b"]);
        b.spec.pause_permit = given.remove("b");
        assert!(permitted(&[&early, &b], &mut Given::new(), 1, 5).is_empty());

        b.spec.stale = true;
        assert!(permitted(&[&early, &b], given, 1, 134).is_empty());
        assert_eq!(permitted(&[&early, &b], given, 1, 135), ["a"]);
    }

    #[test]
    fn a_gang_gets_all_its_permits_at_once_and_is_not_starved() {
        let member = |name: &str, since| {
            let mut node = asking(name, since);
            let request = node.status.as_mut().unwrap().pause_request.as_mut();
            request.unwrap().pod = Some("pod".into());
            let grant = Grant {
                session_uid: "gang".into(),
                ..Grant::default()
            };
            node.spec.grants.insert("pod".into(), grant);
            node
        };
        let hold = json!({"id": "h", "state": "Paused", "deadline": at(99), "paused": []});
        let (a, single, b) = (member("a", 1), asking("single", 2), member("b", 3));
        let held = node("held", json!({"hold": hold}));
        for (is_whole, with_hold, limit, expected) in [
            (true, false, 3, "a single b"),
            (true, false, 2, "a b"),
            (true, true, 2, ""),
            (false, false, 2, "single"),
            (true, false, 1, "single"),
        ] {
            let gang = Gang {
                asking: ["a".to_owned(), "b".to_owned()].into(),
                waits_for: (!is_whole).then(|| Code::NODE_BUSY.into()),
            };
            let nodes = Vec::from_iter(
                [&a, &single, &b]
                    .into_iter()
                    .chain(with_hold.then_some(&held)),
            );
            let gangs = [("gang".to_owned(), gang)].into();
            let answers = answers(&nodes, &gangs, &mut Given::new(), limit, at(5));
            let permitted = answers
                .iter()
                .filter(|(_, it)| it.iter().any(|it| it.withheld.is_none()));
            assert_eq!(
                permitted.map(|(node, _)| node).join(" "),
                expected,
                "{is_whole} {with_hold} {limit}"
            );
        }
    }

    #[test]
    fn a_hold_counts_until_it_is_over_or_a_last_resort_has_ended_it() {
        let hold = json!({"id": "h", "state": "NotRestored", "deadline": at(10), "paused": []});
        let (mut held, b, given) = (
            node("a", json!({"hold": hold})),
            asking("b", 1),
            &mut Given::new(),
        );
        assert!(permitted(&[&held, &b], given, 1, 1000).is_empty());
        assert!(
            given["b"]
                .withheld
                .as_ref()
                .unwrap()
                .evidence
                .ends_with("paused now: a")
        );
        held.spec.stale = true;
        assert!(permitted(&[&held, &b], given, 1, 39).is_empty());
        assert_eq!(permitted(&[&held, &b], given, 1, 40), ["b"]);
    }
}
