//! Whole searches on a small node. A process is written `PID<PARENT NAME MARKS`, and starts at its PID in
//! ticks, so those from 100 on have started in the loan.

use super::*;

const LENT_AT: u64 = 100;

/// Returns the node, and the holders on it. The marks:
///
/// - `gpu` has the GPU open. So has what maps `ncu` or `perfworks`, what `holds`, and the driver's `named` holder.
/// - `outside` the pod, in its `sidecar`, or a `fork`.
fn parse(node: &str) -> (Snapshot, Vec<u32>) {
    let (mut snapshot, mut holders) = (Snapshot::default(), Vec::new());
    for process in node.split(',') {
        let words: Vec<&str> = process.split_whitespace().collect();
        let (pid, parent) = words[0].split_once('<').unwrap_or((words[0], "0"));
        let pid: u32 = pid.parse().unwrap();
        let has = |mark: &str| words[2..].contains(&mark);
        let (name, start_ticks) = (words[1].to_owned(), pid.into());
        let libraries = [
            ("ncu", "libcuda-injection.so"),
            ("perfworks", "libnvperf_host.so"),
        ];
        let libraries = libraries.into_iter().filter(|it| has(it.0));
        if ["gpu", "ncu", "perfworks", "holds", "named"]
            .into_iter()
            .any(has)
        {
            snapshot.users.push(GpuProcess {
                pid,
                start_ticks,
                name: name.clone(),
                libraries: libraries.map(|it| it.1.into()).collect(),
                ..GpuProcess::default()
            });
        }
        snapshot.pod.extend((!has("outside")).then(|| PodProcess {
            pid,
            parent: parent.parse().unwrap(),
            start_ticks,
            name,
            container: has("sidecar").to_string(),
            is_fork: has("fork"),
        }));
        snapshot.named.extend(has("named").then_some(pid));
        holders.extend((has("holds") || has("named")).then_some(pid));
    }
    (snapshot, holders)
}

/// Returns what was ended, and then what was left with the counters.
fn outcome(mut search: Search, node: &str) -> String {
    let (mut snapshot, mut holders) = parse(node);
    for _ in 0..100 {
        match search.next(&snapshot) {
            Next::Test => search.tests.push(Some(!holders.is_empty())),
            Next::End(pids) => {
                holders.retain(|it| !pids.contains(it));
                snapshot.users.retain(|it| !pids.contains(&it.pid));
                snapshot.pod.retain(|it| !pids.contains(&it.pid));
                search.ended.extend(pids);
                search.tests.clear();
            }
            Next::Kept(pids) => return format!("{:?} kept {pids:?}", search.ended),
            Next::Done => return format!("{:?}", search.ended),
        }
    }
    panic!("the search of {node} never ends");
}

fn at_the_end() -> Search {
    Search {
        lent_at_ticks: LENT_AT,
        may_test: true,
        ..Search::default()
    }
}

#[test]
fn only_what_holds_the_counters_is_ended() {
    for (node, expected) in [
        ("2<1 kernel gpu, 101<1 a ncu, 102<1 b perfworks", "[]"),
        (
            "2<1 kernel gpu, 101 a ncu holds, 102 b gpu, 103 c perfworks",
            "[101]",
        ),
        ("2<1 kernel perfworks holds, 102 b gpu", "[2]"),
        ("2<1 kernel gpu, 101 a gpu, 102 b holds", "[102]"),
        ("101 nsys holds, 102 traced gpu", "[101]"),
        ("101 a ncu holds, 102 b ncu holds, 103 c gpu", "[102, 101]"),
        ("2<1 kernel named, 101 a ncu", "[2]"),
        ("2<1 kernel holds", "[2]"),
        ("2<1 kernel holds, 3<1 kernel gpu", "[] kept [3, 2]"),
        (
            "101 train ncu holds, 102<101 loader ncu holds fork, 103<102 loader ncu holds fork, 104<101 tool gpu",
            "[101, 102, 103]",
        ),
        ("2<1 server gpu, 3<2 worker perfworks holds fork", "[3]"),
    ] {
        let node = format!("1 jupyter, {node}");
        assert_eq!(outcome(at_the_end(), &node), expected, "{node}");
    }
}

#[test]
fn a_process_that_its_container_would_end_with_is_never_ended() {
    for (node, expected) in [
        ("1 train holds", "[] kept [1]"),
        ("1 train named, 101 a ncu", "[] kept [1]"),
        ("1 train perfworks holds, 101 a gpu", "[] kept [1]"),
        ("1 train gpu, 101 a holds", "[101]"),
        (
            "1 tini, 2<1 sh, 3<2 ncu, 4<3 train ncu holds",
            "[] kept [4]",
        ),
        ("1 jupyter, 101 restarted sidecar holds", "[] kept [101]"),
        ("1 sh, 2<1 sleep, 3<1 train holds", "[3]"),
        ("1 sleep, 2<1 train holds", "[2]"),
        ("1 sh, 101<1 orphan holds", "[101]"),
    ] {
        assert_eq!(outcome(at_the_end(), node), expected, "{node}");
    }
}

#[test]
fn counters_that_another_may_have_cost_the_pod_nothing() {
    let with = |paused: &[u32], resumed: &[u32]| Search {
        paused: paused.iter().map(|&it| (it, it.into())).collect(),
        resumed: resumed.iter().map(|&it| (it, it.into())).collect(),
        ..at_the_end()
    };
    for (search, node, expected) in [
        (
            with(&[], &[]),
            "101 a ncu, 102 exporter outside perfworks holds",
            "[]",
        ),
        (with(&[], &[]), "101 a ncu, 5 engine outside named", "[]"),
        (
            with(&[], &[5]),
            "101 a ncu, 5 engine outside perfworks holds",
            "[]",
        ),
        (
            with(&[], &[]),
            "101 a gpu, 5 engine outside perfworks holds",
            "[]",
        ),
        (
            with(&[], &[]),
            "101 a gpu, 102 stranger outside holds",
            "[]",
        ),
        (
            with(&[], &[]),
            "101 a ncu holds, 102 nvidia-smi outside gpu",
            "[101]",
        ),
        (
            with(&[5], &[]),
            "101 a holds, 5 engine outside perfworks, 6 persistenced outside gpu",
            "[101]",
        ),
        (
            with(&[102], &[]),
            "101 a holds, 102 starved outside perfworks",
            "[101]",
        ),
    ] {
        assert_eq!(
            outcome(search, &format!("1 jupyter, {node}")),
            expected,
            "{node}"
        );
    }
}

#[test]
fn while_a_collector_starts_only_a_late_ncu_or_a_named_holder_is_ended() {
    for (node, expected) in [
        (
            "1 jupyter, 101 idle ncu, 201 late ncu, 202 b holds",
            "[201]",
        ),
        ("1 jupyter, 101 a named", "[101]"),
        ("201 restarted ncu", "[]"),
    ] {
        let search = Search {
            may_test: false,
            no_ncu_since_ticks: Some(200),
            ..at_the_end()
        };
        assert_eq!(outcome(search, node), expected, "{node}");
    }
}

#[test]
fn one_test_decides_only_where_it_cannot_mislead() {
    let (held, free, end) = (Some(true), Some(false), Next::End(vec![101]));
    for (library, ended, tests, expected) in [
        ("libcuda-injection.so", None, vec![free], Next::Test),
        ("libcuda-injection.so", None, vec![free, held], end.clone()),
        ("libcuda-injection.so", None, vec![None], end.clone()),
        ("libcuda-injection.so", Some(102), vec![held; 3], Next::Test),
        (
            "libcuda-injection.so",
            Some(101),
            vec![],
            Next::Kept(vec![101]),
        ),
        ("libnvperf_host.so", None, vec![None], Next::Done),
        ("libnvperf_host.so", None, vec![held], Next::Test),
        ("libnvperf_host.so", None, vec![held, free], Next::Done),
        ("libnvperf_host.so", None, vec![held; 3], end.clone()),
    ] {
        let in_pod = |pid| PodProcess {
            pid,
            ..PodProcess::default()
        };
        let user = GpuProcess {
            pid: 101,
            libraries: [library.to_owned()].into(),
            ..GpuProcess::default()
        };
        let snapshot = Snapshot {
            pod: vec![in_pod(1), in_pod(101)],
            users: vec![user],
            named: Vec::new(),
        };
        let search = Search {
            tests,
            ended: Vec::from_iter(ended),
            ..at_the_end()
        };
        assert_eq!(search.next(&snapshot), expected, "{library} {search:?}");
    }
}

#[test]
fn a_search_that_runs_out_of_time_calls_the_counters_free_only_if_it_has_seen_that() {
    let (snapshot, _) = parse("1 sleep, 101 a ncu, 102 b ncu, 7 other gpu outside");
    let kept = Next::Kept(vec![101, 102]);
    for (tests, may_test, expected) in [
        (vec![], true, &kept),
        (vec![Some(true)], true, &kept),
        (vec![Some(false)], true, &Next::Done),
        (vec![], false, &Next::Done),
    ] {
        let search = Search {
            tests,
            may_test,
            ..at_the_end()
        };
        assert_eq!(search.give_up(&snapshot), *expected, "{search:?}");
    }
}

#[test]
fn a_named_holder_is_noted_and_a_test_that_did_not_run_tells_nothing() {
    let gpus = [GpuObservation {
        holder: HolderQuery::Held { pid: 101 },
        ..GpuObservation::default()
    }];
    let (mut snapshot, mut search) = (Snapshot::default(), at_the_end());
    snapshot.narrow_to(&gpus);
    assert_eq!(snapshot.named, [101]);
    for tested in [&gpus[..], &[GpuObservation::default()], &[]] {
        search.tested(tested);
    }
    assert_eq!(search.tests, [Some(true), None, None]);
}
