//! Exports, written by the real SQLite that comes with nsys.

use std::fs;
use std::process::Command;
use std::sync::LazyLock;

use gpuprof_timeline::{Error, Timeline, Trace};
use proptest::prelude::*;

use crate::made_up::is_nccl;

const TABLES: &str = "
    CREATE TABLE StringIds (id INTEGER NOT NULL PRIMARY KEY, value TEXT);
    CREATE TABLE CUPTI_ACTIVITY_KIND_KERNEL (start, end, deviceId, streamId, correlationId, globalPid, demangledName);";

/// Two processes, which each see their own GPU as device 0.
const JOB: &str = "
    INSERT INTO StringIds VALUES (1, 'gemm'), (2, 'ncclAllReduce'), (3, 'cudaFree_v3020'), (4, 'step, seq = 7, op_id = 9');
    INSERT INTO CUPTI_ACTIVITY_KIND_KERNEL VALUES
        (0, 100, 0, 7, 1, 11 << 24, 1), (50, 300, 0, 8, 2, 11 << 24, 2), (900, 1000, 0, 7, 1, 12 << 24, 1);
    CREATE TABLE CUPTI_ACTIVITY_KIND_MEMCPY AS SELECT 700 start, 800 end, 0 deviceId, 11 << 24 globalPid, 5e9 bytes;
    CREATE TABLE TARGET_INFO_CUDA_DEVICE (gpuId, cudaId, pid);
    INSERT INTO TARGET_INFO_CUDA_DEVICE VALUES (2, 0, 11), (5, 0, 12);
    CREATE TABLE MPI_RANKS AS SELECT (12 << 24) + 12 globalTid, 9 rank;
    CREATE TABLE CUPTI_ACTIVITY_KIND_RUNTIME AS SELECT 310 start, 690 end, (11 << 24) + 11 globalTid, 3 nameId;
    CREATE TABLE NVTX_EVENTS (start, end, eventType, text, globalTid);
    INSERT INTO NVTX_EVENTS VALUES (-40, 60, 59, 'step, op_id = 8', 11 << 24), (400, NULL, 34, 'mark', 11 << 24);
    ALTER TABLE NVTX_EVENTS ADD textId;
    INSERT INTO NVTX_EVENTS VALUES (200, NULL, 59, NULL, (11 << 24) + 11, 4);
    CREATE TABLE TARGET_INFO_GPU_METRICS (typeId, metricId, metricName);
    INSERT INTO TARGET_INFO_GPU_METRICS VALUES ((1 << 48) + 5, 0, 'SMs Active'), ((1 << 48) + 5, 1, 'GPC Clock Frequency'), (7, 0, 'Unused GPU');
    CREATE TABLE GPU_METRICS (timestamp, typeId, metricId, value);
    INSERT INTO GPU_METRICS VALUES (0, (1 << 48) + 5, 0, 20), (1000, (1 << 48) + 5, 0, 70), (2000, (1 << 48) + 5, 0, 99),
        (5, (1 << 48) + 5, 1, 2500000000 - (1 << 32)), (5, 7, 0, 1);";

fn database(sql: &str) -> Vec<u8> {
    let dir = tempfile::tempdir().unwrap();
    let (root, file) = (
        gpuprof_tools::nsight_root("2025.3").unwrap(),
        dir.path().join("db"),
    );
    let mut sqlite = Command::new(root.join("host/target-linux-x64/sqlite3"));
    assert!(
        sqlite
            .arg(&file)
            .arg(format!("PRAGMA synchronous = OFF; {sql}"))
            .status()
            .unwrap()
            .success()
    );
    fs::read(file).unwrap()
}

pub fn read(bytes: &[u8]) -> Result<Trace, Error> {
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, bytes).unwrap();
    gpuprof_timeline::read(file.path(), is_nccl)
}

#[test]
fn every_table_reaches_the_figures() {
    let timeline = Timeline::of(&read(&database(&[TABLES, JOB].concat())).unwrap());
    let gpus = timeline.gpus.iter().map(|it| {
        (
            it.place.to_string(),
            it.busy_ns,
            it.exposed_communication_ns,
            it.copy_bytes,
        )
    });
    assert_eq!(
        Vec::from_iter(gpus),
        [
            ("GPU 2".into(), 400, 200, 5_000_000_000),
            ("rank 9 (GPU 5)".into(), 100, 0, 0)
        ]
    );
    let ([gap], [range]) = (&timeline.gaps[..], &timeline.ranges[..]) else {
        panic!("{timeline:?}")
    };
    assert_eq!(
        (gap.range.as_deref(), gap.call.as_deref()),
        (Some("step"), Some("cudaFree"))
    );
    assert_eq!(
        (range.count, range.total_ns),
        (2, 100 + 800),
        "an open range lasts to the end"
    );
    let metrics = timeline
        .metrics
        .iter()
        .map(|it| (it.place.rank, it.mean, it.max));
    assert_eq!(
        Vec::from_iter(metrics),
        [(Some(9), 45.0, 70.0), (Some(9), 2500.0, 2500.0)]
    );
}

#[test]
fn a_launchers_rank_counts_only_for_a_single_process() {
    for (second, rank) in [(11, Some(3)), (12, None)] {
        let trace = read(&database(&format!(
            "{TABLES} INSERT INTO CUPTI_ACTIVITY_KIND_KERNEL VALUES (0, 9, 0, 7, 1, 11 << 24, 1), (0, 1, 1, 7, 1, {second} << 24, 1);
            CREATE TABLE META_DATA_CAPTURE AS SELECT 'PROCESS_0:ENVIRONMENT_VARIABLE' name, column1 value
                FROM (VALUES ('SLURM_PROCID=1'), ('RANK=\"3\"'), ('LOCAL_RANK=0'));"
        )));
        assert_eq!(Timeline::of(&trace.unwrap()).gpus[0].place.rank, rank);
    }
}

#[test]
fn rows_of_every_length_and_numbers_of_every_width_are_read_at_any_page_size() {
    for page in [512, 4096, 65536] {
        let trace = read(&database(&format!(
            "PRAGMA page_size = {page}; {TABLES}
            WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < 1500)
            INSERT INTO StringIds SELECT i, hex(zeroblob(i * iif(i % 100, 2, 40))) || i FROM n;
            INSERT INTO CUPTI_ACTIVITY_KIND_KERNEL SELECT -(1 << id % 61), 1 << id % 61, 0, 7, id, 0, id FROM StringIds;
            DELETE FROM CUPTI_ACTIVITY_KIND_KERNEL WHERE correlationId % 7 = 0;"
        )));
        let trace = trace.unwrap();
        assert_eq!(trace.operations().count(), 1500 - 1500 / 7);
        for event in trace.operations().map(|it| it.event) {
            let id = event.correlation as usize;
            let name =
                "00".repeat(id * if id.is_multiple_of(100) { 40 } else { 2 }) + &id.to_string();
            assert!(trace.name(&event) == name, "{page} {id}");
            assert_eq!(
                (event.start, event.end),
                (-(1 << (id % 61)), 1 << (id % 61))
            );
        }
    }
}

#[test]
fn each_fault_has_its_own_words() {
    let silent = format!(
        "{TABLES} CREATE TABLE DIAGNOSTIC_EVENT AS SELECT column1 severity, column2 text FROM (VALUES
            (2, 'No OpenGL events collected.'), (2, 'This CUDA driver is not supported.'), (1, 'CUDA injected.'),
            (3, 'CUPTI_ERROR_INVALID_DEVICE'), (3, 'CUPTI_ERROR_INVALID_DEVICE'));"
    );
    let whole = database(&silent);
    for (bytes, words) in [
        (
            &whole[..],
            "no kernels\n  nsys recorded: CUPTI_ERROR_INVALID_DEVICE\n  nsys recorded: This CUDA driver is not supported.",
        ),
        (&whole[..whole.len() - 1], "shorter than its header says"),
        (&whole[..50], "it has no header"),
        (
            &database("CREATE TABLE cookies (a)"),
            "it has no table StringIds",
        ),
        (
            &database("CREATE TABLE StringIds (id)"),
            "StringIds has no column value",
        ),
    ] {
        let error = read(bytes).unwrap_err().to_string();
        assert!(error.ends_with(words), "{error}");
    }
}

static SMALL: LazyLock<Vec<u8>> =
    LazyLock::new(|| database(&["PRAGMA page_size = 512;", TABLES, JOB].concat()));

proptest! {
    #[test]
    fn damage_gives_an_error_or_figures_that_add_up(
        changes in prop::collection::vec((16..SMALL.len(), any::<u8>()), 1..12),
    ) {
        let mut bytes = SMALL.clone();
        changes.into_iter().for_each(|(at, byte)| bytes[at] = byte);
        if let Ok(trace) = read(&bytes) {
            let timeline = Timeline::of(&trace);
            prop_assert!(timeline.gpus.iter().all(|gpu| gpu.window_ns() == timeline.window_ns));
        }
    }
}
