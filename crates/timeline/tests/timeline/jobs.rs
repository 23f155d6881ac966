//! Several members, and the one that the others wait for.

use gpuprof_timeline::{Bound, Member, Timeline};

use crate::made_up::Program;

const EPOCH: i64 = 1_700_000_000_000_000_000;

/// Four ranks take 40 steps. Each computes for `work(rank, step)`, and then all leave a collective together.
fn ranks(work: impl Fn(i64, i64) -> i64, is_hidden: bool) -> Vec<Timeline> {
    let of = |rank: i64| {
        let (mut program, mut now) = (Program::default(), 0);
        for step in 0..40 {
            let time = |rank| work(rank, step) + (rank * 37 + step * step * 11) % 60;
            let (own, all) = (time(rank), (0..4).map(time).max().unwrap() + 200);
            program.launch("gemm", now, if is_hidden { all } else { own });
            program.launch("ncclAllReduce", now + own, all - own);
            now += all + 10;
        }
        let mut trace = program.trace();
        trace.epoch_ns = Some(EPOCH + rank * 1000);
        Timeline::of(&trace)
    };
    (0..4).map(of).collect()
}

fn job(ranks: Vec<Timeline>) -> Timeline {
    let member = |rank| Member {
        name: format!("pod-{rank}"),
        rank: Some(rank),
    };
    // As a session does it: through each member's summary.
    let stored = |it| serde_json::from_str(&serde_json::to_string(&it).unwrap()).unwrap();
    Timeline::of_members(
        (0..)
            .map(member)
            .zip(ranks.into_iter().map(stored))
            .collect(),
    )
}

#[test]
fn only_a_rank_that_keeps_coming_last_is_a_straggler() {
    type Work = fn(i64, i64) -> i64;
    #[rustfmt::skip]
    let cases: [(&str, Work, Option<u32>); 7] = [
        ("one is slow", |rank, _| if rank == 2 { 1500 } else { 1000 }, Some(2)),
        ("one is slow now and then", |rank, step| if rank == 3 && step % 5 == 0 { 4000 } else { 1000 }, Some(3)),
        ("none is", |_, _| 1000, None),
        ("one is a little slow", |rank, _| if rank == 2 { 1040 } else { 1000 }, None),
        ("two are", |rank, _| if rank < 2 { 1500 } else { 1000 }, None),
        ("they take turns", |rank, step| if rank == step % 4 { 2000 } else { 1000 }, None),
        ("one starts late", |rank, step| if (rank, step) == (1, 0) { 90_000 } else { 1000 }, None),
    ];
    for (case, work, late) in cases {
        let job = job(ranks(work, false));
        assert_eq!(
            job.straggler.map(|it| it.place.rank.unwrap()),
            late,
            "{case}"
        );
        let named = late.map(|rank| format!("Waiting for rank {rank} (pod-{rank}, GPU 0)."));
        let is_waiting = job.headline.bound == Some(Bound::Straggler);
        assert_eq!(is_waiting.then_some(job.headline.text), named, "{case}");
    }
}

#[test]
fn a_wait_behind_other_kernels_is_no_headline_and_other_work_gives_no_straggler() {
    let slow = |rank, _| if rank == 2 { 1500 } else { 1000 };
    let hidden = job(ranks(slow, true));
    assert!(hidden.straggler.is_some() && hidden.headline.bound == Some(Bound::Kernels));
    let mut stages = ranks(slow, false);
    stages[2].gpus[0].collectives.count *= 2;
    assert_eq!(job(stages).straggler, None);
}

#[test]
fn members_share_a_clock_and_runs_at_other_times_are_no_job() {
    let mut ranks = ranks(|_, _| 1000, false);
    let (own, whole) = (ranks[0].clone(), job(ranks.clone()));
    assert_eq!(whole.window_ns, own.window_ns + 3000);
    assert_eq!(
        (whole.window_start, whole.apis[0].count),
        (own.window_start, 320)
    );

    let is_job = |ranks: &[Timeline]| Timeline::are_one_job(&Vec::from_iter(ranks));
    assert!(is_job(&ranks) && !is_job(&[own.clone(), own]));
    ranks[1].window_start.as_mut().unwrap().seconds += 60;
    assert!(!is_job(&ranks));
    ranks[1].window_start = None;
    assert!(!is_job(&ranks));
    (0..)
        .zip(&mut ranks)
        .for_each(|(rank, it)| it.gpus[0].place.rank = Some(rank));
    assert!(is_job(&ranks));
    ranks[1].gpus[0].place.rank = Some(0);
    assert!(!is_job(&ranks));
}
