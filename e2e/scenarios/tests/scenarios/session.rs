//! Sessions, made from the demo's.

use anyhow::Result;
use serde_json::{Value, json};

use crate::bed::Bed;

pub struct Draft<'a> {
    bed: &'a Bed,
    manifest: Value,
}

pub struct Session<'a> {
    bed: &'a Bed,
    pub name: String,
}

impl Bed {
    pub fn draft(&self, name: &str) -> Draft<'_> {
        let mut manifest: Value =
            serde_saphyr::from_str(include_str!("../../../demo/session.yaml")).unwrap();
        manifest["metadata"]["name"] = json!(name);
        Draft {
            bed: self,
            manifest,
        }
    }

    /// A session as this YAML has it.
    pub fn example(&self, yaml: &str) -> Draft<'_> {
        Draft {
            bed: self,
            manifest: serde_saphyr::from_str(yaml).unwrap(),
        }
    }

    /// An example with the simulated workload in place of its image.
    pub fn draft_from(&self, name: &str, example: &str) -> Draft<'_> {
        let mut draft = self.example(example);
        draft.manifest["metadata"]["name"] = json!(name);
        draft
            .container("image", json!(gpuprof_testbed::images::WORKLOAD))
            .container("env", json!([]))
    }

    /// A session whose profiler is running, and would for ten minutes.
    pub fn long_session(&self) -> Session<'_> {
        self.draft("long").env("RUN_SECONDS", "600").start_holding()
    }
}

impl<'a> Draft<'a> {
    pub fn spec(mut self, field: &str, value: Value) -> Self {
        self.manifest["spec"][field] = value;
        self
    }

    pub fn named(mut self, name: &str) -> Self {
        self.manifest["metadata"]["name"] = json!(name);
        self
    }

    pub fn with_status(mut self, status: Value) -> Self {
        self.manifest["status"] = status;
        self
    }

    pub fn copy_of(self, kind: &str, name: &str) -> Self {
        self.spec("template", Value::Null)
            .spec("copyOf", json!({"kind": kind, "name": name}))
    }

    /// A second's timeline of running pods.
    pub fn attach(self, attach: Value) -> Self {
        self.spec("template", Value::Null)
            .spec("attach", attach)
            .spec("nsys", json!({"durationSeconds": 1}))
    }

    pub fn pod(mut self, field: &str, value: Value) -> Self {
        self.manifest["spec"]["template"]["spec"][field] = value;
        self
    }

    pub fn container(mut self, field: &str, value: Value) -> Self {
        self.manifest["spec"]["template"]["spec"]["containers"][0][field] = value;
        self
    }

    pub fn env(mut self, name: &str, value: &str) -> Self {
        let env = self.manifest["spec"]["template"]["spec"]["containers"][0]["env"]
            .as_array_mut()
            .unwrap();
        env.retain(|entry| entry["name"] != name);
        env.push(json!({"name": name, "value": value}));
        self
    }

    /// Its report has one launch, then `blocks` blocks that hold no result and `mib` MiB of zeros each.
    pub fn padded_by(self, blocks: u32, mib: u8) -> Self {
        assert!(mib < 128);
        // The header's length, then its field 5, the payload's size, as a varint of four bytes.
        let header = format!(
            r"\5\0\0\0\50\200\{:o}\{:o}\{:o}",
            128,
            128 + 64 * (mib % 2),
            mib / 2
        );
        let script = format!(
            "workload; r=/.gpuprof/report.ncu-rep; for i in $(seq {blocks}); do \
             printf '{header}' >>$r; truncate -s $(expr $(stat -c %s $r) + {mib} \\* 1048576) $r; done"
        );
        self.container("command", json!(["sh", "-ec", script]))
            .spec("ncu", json!({"launchCount": 1}))
            .spec("capture", json!({"then": "Continue"}))
    }

    /// The figures lane: its report is replaced by NVIDIA's samples of these names, joined.
    pub fn reporting(self, samples: &[&str]) -> Self {
        // A report is a header of 10 bytes, and then blocks.
        let script = "workload; { head -c 10 /samples/$1.ncu-rep; \
                      for name; do tail -c +11 /samples/$name.ncu-rep; done; } >/tmp/joined; \
                      mv /tmp/joined /.gpuprof/report.ncu-rep";
        self.container("image", json!(gpuprof_testbed::images::NSIGHT))
            .container("command", json!(["sh", "-ec", script, "sh"]))
            .container("args", json!(samples))
    }

    /// Its capture never counts as idle, and its program has the counters until it ends, as in a long replay.
    pub fn holding(mut self) -> Self {
        self.manifest["spec"]["ncu"]["metrics"] = json!(["gpu__time_duration.sum"]);
        self.manifest["spec"]["capture"]["idleSeconds"] = json!(3600);
        self.env("HOLD_COUNTERS", "1")
    }

    /// Returns once the program has the counters.
    pub fn start_holding(self) -> Session<'a> {
        self.holding().start().profiling()
    }

    /// A link takes the place of one of ncu's lock files, so the pause comes first.
    pub fn without_lock(self) -> Self {
        let script = "mkdir -p /.gpuprof/tmp; ln -s elsewhere /.gpuprof/tmp/nsight-compute-lock";
        let mounts = json!([{"name": "gpuprof", "mountPath": "/.gpuprof"}]);
        let image = gpuprof_testbed::images::WORKLOAD;
        let init = json!({"name": "link", "image": image, "command": ["sh", "-ec", script], "volumeMounts": mounts});
        self.pod("initContainers", json!([init]))
    }

    pub fn try_start(self, flags: &[&str]) -> Result<Session<'a>> {
        use gpuprof_testbed::Run;
        let words = [&["create", "-n", &self.bed.namespace, "-f", "-"], flags].concat();
        self.bed
            .cluster
            .kubectl(&words)
            .text_with(self.manifest.to_string())?;
        Ok(Session {
            bed: self.bed,
            name: self.manifest["metadata"]["name"]
                .as_str()
                .unwrap()
                .to_owned(),
        })
    }

    pub fn start(self) -> Session<'a> {
        let (bed, query) = (self.bed, "fieldValidation=Strict");
        let path = format!("{}?{query}", bed.sessions_path());
        let created = bed.cluster.call("POST", &path, &self.manifest).unwrap();
        let name = created["metadata"]["name"].as_str().unwrap().to_owned();
        Session { bed, name }
    }

    /// The API server's words.
    pub fn refusal(self, flags: &[&str]) -> String {
        format!("{:#}", self.try_start(flags).err().unwrap())
    }
}

impl Session<'_> {
    pub fn wait(&self, what: &str, wanted: impl Fn(&Value) -> bool) -> Value {
        self.bed.wait_for(
            &format!("profilingsession/{}", self.name),
            what,
            180,
            |session| wanted(&session["status"]),
        )["status"]
            .take()
    }

    /// Waits until the program's kernels have been profiled.
    pub fn profiling(self) -> Self {
        let status = self.wait("profiles", |status| {
            status["phase"] == "Profiling" || status["finishedAt"].is_string()
        });
        assert_eq!(status["phase"], "Profiling", "{status}");
        gpuprof_testbed::wait_until("a kernel is profiled", 60, || {
            let pod = status["pod"]["name"].as_str().unwrap();
            let log = self.bed.cluster.log(&self.bed.namespace, pod)?;
            anyhow::ensure!(
                log.contains("==PROF== Profiling") && log.contains("ready\n"),
                "{log}"
            );
            Ok(())
        })
        .unwrap();
        let node = self.bed.cluster.node(status["node"].as_str().unwrap());
        let held = node.driver.held().unwrap();
        assert!(
            held.iter().any(|take| take.process == "workload"),
            "{held:?}"
        );
        self
    }

    pub fn finished(&self) -> Value {
        self.wait("finishes", |status| status["finishedAt"].is_string())
    }

    pub fn succeeds(&self) -> Value {
        let status = self.finished();
        assert_eq!(status["phase"], "Succeeded", "{status}");
        assert_eq!(condition(&status, "Released"), "True");
        status
    }

    pub fn fails_with(&self, code: &str) -> Value {
        let status = self.finished();
        assert_failed_with(&status, code);
        status
    }

    /// Fails with nothing paused.
    pub fn fails_early_with(&self, code: &str) -> String {
        let status = self.fails_with(code);
        assert!(
            status["paused"].is_null() && status["startedAt"].is_null(),
            "{status}"
        );
        status["cause"].to_string()
    }

    /// One of its files, through `gpuprof download`.
    pub fn file(&self, name: &str) -> Vec<u8> {
        let dir = tempfile::tempdir().unwrap();
        let (code, output) = self.bed.gpuprof(&format!(
            "download {} --dir {}",
            self.name,
            dir.path().display()
        ));
        assert_eq!(code, 0, "{output}");
        std::fs::read(dir.path().join(name)).unwrap()
    }

    pub fn uid(&self) -> String {
        let session = self.bed.get(&format!("profilingsession/{}", self.name));
        session["metadata"]["uid"].as_str().unwrap().to_owned()
    }

    pub fn log(&self) -> String {
        String::from_utf8(self.file("profiler.log")).unwrap()
    }

    pub fn patch(&self, spec: &Value) -> Result<String> {
        self.bed.try_kubectl(&format!(
            "patch profilingsession {} --type merge -p {}",
            self.name,
            json!({"spec": spec})
        ))
    }
}

pub fn condition<'a>(status: &'a Value, name: &str) -> &'a str {
    let conditions = status["conditions"].as_array().unwrap();
    conditions
        .iter()
        .find(|condition| condition["type"] == name)
        .unwrap()["status"]
        .as_str()
        .unwrap()
}

pub fn assert_failed_with(status: &Value, code: &str) {
    assert_eq!(
        (status["phase"].as_str(), status["cause"]["code"].as_str()),
        (Some("Failed"), Some(code)),
        "{status}"
    );
    assert_eq!(condition(status, "Succeeded"), "False");
    assert_ne!(status["cause"]["fix"], "");
}
