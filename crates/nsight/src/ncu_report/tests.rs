//! Made-up reports, for what no sample has.

use std::io::Write;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use prost::encoding::encode_varint;
use ruzstd::encoding::{CompressionLevel, compress_to_vec};

use super::*;
use crate::metrics::DURATION;

const START: &[u8] = b"NVR\0\x02\0\0\0\x08\x07";
const NAMES: [&str; 7] = [
    DURATION,
    "dram__bytes.sum",
    "smsp__sass_thread_inst_executed_op_hadd_pred_on.sum",
    "smsp__sass_thread_inst_executed_op_hmul_pred_on.sum",
    "smsp__sass_thread_inst_executed_op_hfma_pred_on.sum",
    "thread_inst_executed_true",
    "launch__function_pcs",
];
/// `HFMA2.MMA R3, -RZ, RZ, 0, 3.8e-06` and `HFMA2 R14, R14, R15, R16`
const CONSTANT: u128 = 0x000fe200000001ff_00000040ff037435;
const FUSED: u128 = 0x000fe40000000010_0000000f0e0e7231;

fn number(field: u64, value: u64) -> Vec<u8> {
    let mut bytes = Vec::new();
    encode_varint(field << 3, &mut bytes);
    encode_varint(value, &mut bytes);
    bytes
}

fn part(field: u64, content: impl AsRef<[u8]>) -> Vec<u8> {
    let mut bytes = number(field, content.as_ref().len() as u64);
    bytes[0] |= 2;
    [&bytes, content.as_ref()].concat()
}

fn framed(message: &[u8]) -> Vec<u8> {
    [&(message.len() as u32).to_le_bytes(), message].concat()
}

/// `field` is the header's count of such messages.
fn block(field: u64, messages: &[Vec<u8>]) -> Vec<u8> {
    let payload = Vec::from_iter(messages.iter().flat_map(|it| framed(it)));
    let header = [
        number(field, messages.len() as u64),
        number(5, payload.len() as u64),
    ];
    [framed(&header.concat()), payload].concat()
}

fn names(names: &[&str]) -> Vec<u8> {
    framed(&part(
        4,
        Vec::from_iter(names.iter().flat_map(|it| part(1, it))),
    ))
}

fn metric(name: u64, value: f64) -> Vec<u8> {
    let double = [&[0x19], &value.to_le_bytes()[..]].concat();
    part(13, [number(1, name), part(2, double)].concat())
}

fn instances(name: u64, all: &[(u64, u64)]) -> Vec<u8> {
    let one = |&(key, value)| {
        part(
            3,
            [part(1, number(5, key)), part(2, number(5, value))].concat(),
        )
    };
    part(
        13,
        [number(1, name), all.iter().flat_map(one).collect()].concat(),
    )
}

/// The values are those of the first [`NAMES`].
fn launch(name: &str, values: &[f64]) -> Vec<u8> {
    let metrics = (0..).zip(values).flat_map(|(id, value)| metric(id, *value));
    [
        part(5, name),
        part(7, name),
        part(15, number(1, 9)),
        metrics.collect(),
    ]
    .concat()
}

/// A module with the kernel `k`, and a function `f` at 0x9000.
fn module(k: &[u128], f: &[u128]) -> Vec<u8> {
    let code = |words: &[u128]| Vec::from_iter(words.iter().flat_map(|it| it.to_le_bytes()));
    let contents = [vec![], b"\0.text.k\0.text.f\0".to_vec(), code(k), code(f)];
    let mut elf = vec![0; 64 * 5];
    elf[..7].copy_from_slice(b"\x7fELF\x02\x01\x01");
    (elf[0x28], elf[0x3a], elf[0x3c], elf[0x3e]) = (64, 64, 4, 1);
    for (index, (name, kind)) in [(0, 0), (0, 3), (1, 1), (9, 1)].into_iter().enumerate() {
        let (at, place) = (64 * (index + 1), [elf.len(), contents[index].len()]);
        (elf[at], elf[at + 4]) = (name, kind);
        elf[at + 24..at + 40].copy_from_slice(&place.map(usize::to_le_bytes).concat());
        elf.extend(&contents[index]);
    }
    let loaded = part(1, [part(1, "f"), number(2, 0x9000)].concat());
    block(
        1,
        &[
            [number(1, 9), part(4, elf)].concat(),
            [number(1, 9), part(9, loaded)].concat(),
        ],
    )
}

fn report(blocks: &[Vec<u8>]) -> Vec<u8> {
    [START, &names(&NAMES), &blocks.concat()].concat()
}

fn summary(report: &[u8]) -> Result<Summary, Error> {
    let mut file = tempfile::NamedTempFile::new().unwrap();
    file.write_all(report).unwrap();
    summarise(file.path())
}

fn compressed(bytes: &[u8]) -> Vec<u8> {
    compress_to_vec(bytes, CompressionLevel::Fastest)
}

/// The fault, and how many launches were kept.
fn fault(report: &[u8]) -> (String, u64) {
    match summary(report) {
        Err(Error::Faulty { fault, whole }) => {
            assert!(whole.iter().all(|it| it.failure == Some(fault.to_string())));
            (fault.to_string(), whole.map_or(0, |it| it.totals.launches))
        }
        other => panic!("{other:?}"),
    }
}

/// Two launches of `k`, which load constants equally often, and a call of `f`.
fn fp16_report(has_counts: bool, called: u64) -> Vec<u8> {
    let launch = |fused: u64| {
        let counts = [(0x1000, 10), (0x1010, fused), (0x9000, 5)];
        [
            launch("k", &[1.0, 0.0, 0.0, 0.0, 15.0 + fused as f64]),
            instances(5, if has_counts { &counts } else { &[] }),
            instances(6, &[(0, 0x1000), (1, called)]),
        ]
        .concat()
    };
    report(&[
        module(&[CONSTANT, FUSED], &[FUSED]),
        block(2, &[launch(10), launch(1000)]),
    ])
}

#[test]
fn each_launch_has_its_own_share_of_constant_loads() {
    let fp16 = |report: Vec<u8>| summary(&report).unwrap().totals.flops.fp16;
    assert_eq!(fp16(fp16_report(true, 0x9000)), Some(4.0 * 1020.0));
    assert_eq!(fp16(fp16_report(false, 0x9000)), None);
    assert_eq!(fp16(fp16_report(true, 0x7000)), None, "unknown code ran");

    let counted = block(2, &[launch("k", &[1.0, 0.0, 0.0, 0.0, 10.0])]);
    for (code, expected) in [(CONSTANT, 0.0), (FUSED, 40.0)] {
        let report = report(&[module(&[code], &[CONSTANT]), counted.clone()]);
        assert_eq!(fp16(report), Some(expected));
    }
    assert_eq!(fp16(report(&[counted])), None, "the report has no code");
}

#[test]
fn what_is_no_amount_was_not_measured() {
    for value in [f64::NAN, f64::INFINITY, f64::MAX, -1.0] {
        let summary = summary(&report(&[block(2, &[launch("k", &[5.0, value])])])).unwrap();
        let totals = summary.totals;
        assert_eq!((totals.duration_ns, totals.dram_bytes), (Some(5.0), None));
    }
}

#[test]
fn a_failed_launch_costs_only_itself() {
    let launches = [
        launch("lost", &[f64::NAN, f64::NAN]),
        launch("k", &[f64::NAN, 7.0]),
        launch("k", &[10.0, 1.0]),
        launch("k", &[20.0, 2.0]),
        launch("other", &[10.0, 4.0]),
    ];
    let summary = summary(&report(&[block(2, &launches)])).unwrap();
    let figures =
        (summary.kernels.iter()).map(|k| (k.launches, k.measured(), k.median_ns, k.dram_bytes));
    let expected = [
        (3, 2, Some(15.0), Some(3.0)),
        (1, 1, Some(10.0), Some(4.0)),
        (1, 0, None, None),
    ];
    assert_eq!(Vec::from_iter(figures), expected);
    let totals = summary.totals;
    assert_eq!((totals.launches, totals.measured_launches), (5, Some(3)));
    assert_eq!(totals.duration_ns, Some(40.0));
}

#[test]
fn a_name_may_come_after_the_launch_that_uses_it() {
    let launch = block(2, &[launch("k", &[5.0, 7.0])]);
    let report = [START, &names(&NAMES[..1]), &launch, &names(&NAMES[1..])].concat();
    assert_eq!(summary(&report).unwrap().totals.dram_bytes, Some(7.0));
}

#[test]
fn names_beyond_the_limit_matter_only_to_a_launch_that_uses_them() {
    let many = names(&vec![""; 600_000]);
    let with = |id| {
        report(&[
            many.clone(),
            block(2, &[[launch("k", &[5.0]), metric(id, 1.0)].concat()]),
        ])
    };
    assert_eq!(summary(&with(1)).unwrap().totals.duration_ns, Some(5.0));
    assert!(fault(&with(599_999)).0.contains("names take over"));
}

#[test]
fn each_fault_is_named_and_the_launches_before_it_are_kept() {
    let good = launch("k", &[5.0]);
    let after_one = |rest: Vec<u8>| report(&[block(2, std::slice::from_ref(&good)), rest]);
    let huge = [number(2, 1), number(5, u32::MAX.into())].concat();
    let mut wrong_sum = compressed(&after_one(vec![]));
    *wrong_sum.last_mut().unwrap() ^= 1;
    for (report, words, kept) in [
        (after_one(vec![9, 0]), "cut short", 1),
        (after_one(vec![0; 99]), "claims a length of 0", 1),
        (
            after_one(vec![0xff; 99]),
            "claims a length of 4294967295",
            1,
        ),
        (
            after_one(framed(&number(2, 1 << 30))),
            "longer than the block",
            1,
        ),
        (
            after_one([framed(&huge), vec![0, 0, 0, 15]].concat()),
            "cut short",
            1,
        ),
        (
            after_one(block(2, &[good.clone(), vec![]])),
            "no kernel name",
            2,
        ),
        (
            after_one(block(2, &[[&good, &[0x6a, 9][..]].concat()])),
            "damaged",
            1,
        ),
        (b"NVR\0\x02\0\0\0\x08\x08".to_vec(), "version 8", 0),
        (wrong_sum, "checksum", 1),
        (
            [compressed(&after_one(vec![])), vec![7; 99]].concat(),
            "decompress",
            1,
        ),
    ] {
        let (said, launches) = fault(&report);
        assert!(
            said.contains(words) && launches == kept,
            "{words}: {said}, {launches}"
        );
    }
    assert!(matches!(
        summary(&compressed(b"other")),
        Err(Error::NotAReport)
    ));
}

#[test]
fn a_cut_frame_keeps_the_launches_in_its_window() {
    let one = |index| block(2, &[launch(&format!("{index}{:9999}", ""), &[5.0])]);
    let whole = compressed(&report(&Vec::from_iter((0..20).map(one))));
    // The encoder's blocks hold 128 KiB, which is six launches.
    assert_eq!(
        fault(&whole[..whole.len() - 9]),
        ("the report is cut short".into(), 19)
    );
}

#[test]
fn the_metrics_that_were_asked_for_are_folded_over_the_launches() {
    let all = [
        DURATION,
        "a.sum",
        "a.max",
        "b.pct",
        "c.sum",
        "regex:^b",
        "gpu__other.sum",
    ];
    let items = ["a", "regex:^b", "absent"].map(|it| part(1, part(1, it)));
    let section = part(
        17,
        [
            part(2, "Command line profiler metrics"),
            part(6, items.concat()),
        ]
        .concat(),
    );
    let list = part(13, [number(1, 5), part(2, part(1, "b.pct,c.sum"))].concat());
    let one = |ns, value| {
        [
            launch("k", &[ns, value, value, value]),
            section.clone(),
            list.clone(),
            metric(6, 1.0),
        ]
        .concat()
    };
    let launches = [one(1.0, 50.0), one(f64::NAN, 99.0), one(3.0, 10.0)];
    let summary = summary(&[START, &names(&all), &block(2, &launches)].concat()).unwrap();
    let expected = serde_json::json!({"a.sum": 60.0, "a.max": 50.0, "b.pct": 20.0});
    assert_eq!(
        serde_json::to_value(&summary.kernels[0].metrics).unwrap(),
        expected
    );
}

#[test]
fn stalls_are_shares_of_a_whole_set_of_counts_or_samples() {
    let counted =
        |state| format!("smsp__average_warps_issue_stalled_{state}_per_issue_active.ratio");
    let sampled = |state| format!("smsp__pcsamp_warps_issue_stalled_{state}");
    let stalls = |all: [String; 4]| {
        let all = names(&all.each_ref().map(String::as_str));
        let launch = block(2, &[launch("k", &[1.0, 1.0, 2.0, 6.0])]);
        let stalls = summary(&[START, &all, &launch].concat())
            .unwrap()
            .kernels
            .remove(0)
            .stalls;
        stalls
            .map(|all| Vec::from_iter(all.iter().map(|it| format!("{} {}", it.reason, it.percent))))
    };
    let whole = stalls(["selected", "wait", "drain", "barrier"].map(counted));
    assert_eq!(whole.unwrap(), ["barrier 60", "drain 20", "wait 10"]);
    let samples = stalls(["selected", "wait", "drain", "wait_not_issued"].map(sampled));
    assert_eq!(samples.unwrap(), ["drain 50", "wait 25"]);
    assert_eq!(
        stalls(["membar", "wait", "drain", "barrier"].map(counted)),
        None
    );
}

fn launches() -> impl Strategy<Value = Vec<(String, u32)>> {
    prop::collection::vec(("[a-c]", 1..1_000_000u32), 1..40)
}

fn blocks(launches: &[(String, u32)]) -> Vec<Vec<u8>> {
    let one = |(name, ns): &(String, u32)| block(2, &[launch(name, &[f64::from(*ns); 2])]);
    launches.iter().map(one).collect()
}

/// A launch of the kernel `k2`, with `name` wherever NVTX can put one.
fn named_launch(name: &str) -> Vec<u8> {
    let attributes = [part(4, part(8, name)), part(5, part(2, name))].concat();
    let string = [number(1, u64::from(b'2')), part(2, name)].concat();
    let domain = [part(2, name), part(3, &string), part(4, part(2, &string))].concat();
    let pushed = part(3, [part(1, name), part(2, &attributes)].concat());
    let started = part(3, [part(2, name), part(3, &attributes)].concat());
    let state = [part(1, domain), part(2, part(2, pushed)), part(3, started)].concat();
    let names = [26, 27].map(|field| part(field, name));
    [launch("k2", &[1.0]), part(21, state), names.concat()].concat()
}

#[test]
fn a_secret_of_one_byte_goes_from_every_nvtx_name_and_from_nothing_else() {
    let named = |name: &str| report(&[block(2, &[named_launch(name), named_launch(name)])]);
    let (file, mut secrets) = (
        tempfile::NamedTempFile::new().unwrap(),
        crate::Secrets::default(),
    );
    std::fs::write(&file, named("pin 2")).unwrap();
    secrets.add(b"2");
    redact(file.path(), &secrets).unwrap();
    assert!(std::fs::read(&file).unwrap() == named("pin *"));

    let next = block(2, &[named_launch("pin 2")]);
    std::fs::write(&file, [&named("pin 2"), &next[..next.len() - 1]].concat()).unwrap();
    let (bytes, mut copy) = (intact_length(file.as_file()).unwrap(), Vec::new());
    copy_without_names(file.as_file(), bytes, &mut copy).unwrap();
    assert!(copy == named("*****"));
}

proptest! {
    // With PROPTEST_CASES in the millions, these are the fuzzer.
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn kernels_add_up_to_the_totals_in_any_order(launches in launches()) {
        let figures = |blocks: &[Vec<u8>]| {
            let mut summary = summary(&report(blocks)).unwrap();
            summary.kernels.iter_mut().for_each(|kernel| kernel.follows = None);
            summary
        };
        let mut blocks = blocks(&launches);
        let forward = figures(&blocks);
        blocks.reverse();
        prop_assert_eq!(&forward, &figures(&blocks));
        let total: f64 = launches.iter().map(|(_, ns)| f64::from(*ns)).sum();
        prop_assert_eq!(forward.totals.duration_ns, Some(total));
        prop_assert_eq!(forward.kernels.iter().filter_map(|it| it.duration_ns).sum::<f64>(), total);
    }

    #[test]
    fn a_cut_keeps_exactly_the_launches_before_it(launches in launches(), which: prop::sample::Index, at: prop::sample::Index) {
        let blocks = blocks(&launches);
        let kept = which.index(blocks.len());
        let intact = report(&blocks[..kept]);
        let cut = [&intact, &blocks[kept][..1 + at.index(blocks[kept].len() - 1)]].concat();
        prop_assert_eq!(fault(&cut), (Fault::Cut.to_string(), kept as u64));
        let mut file = tempfile::tempfile().unwrap();
        file.write_all(&cut).unwrap();
        prop_assert_eq!(intact_length(&file), (kept > 0).then_some(intact.len() as u64));
    }

    #[test]
    fn frames_may_end_anywhere(launches in launches(), at: prop::sample::Index) {
        let report = report(&blocks(&launches));
        let (first, second) = report.split_at(at.index(report.len()));
        let skipped = b"\x50\x2a\x4d\x18\x02\0\0\0hi".to_vec();
        let frames = [compressed(first), skipped, compressed(second)].concat();
        prop_assert_eq!(summary(&frames).unwrap(), summary(&report).unwrap());
    }

    #[test]
    fn no_damage_panics_or_gives_a_summary_that_does_not_open(
        changes in prop::collection::vec((any::<prop::sample::Index>(), any::<u8>()), 1..6),
        is_compressed: bool,
    ) {
        let plain = fp16_report(true, 0x9000);
        let mut report = if is_compressed { compressed(&plain) } else { plain };
        for (at, byte) in changes {
            *at.get_mut(&mut report) = byte;
        }
        if let Ok(summary) = summary(&report) {
            let json = serde_json::to_string(&summary).unwrap();
            prop_assert!(serde_json::from_str::<Summary>(&json).is_ok(), "{json}");
        }
    }
}
