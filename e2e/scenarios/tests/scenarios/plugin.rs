//! `kubectl gpuprof`, used by someone with rights in one namespace only.

use std::fs::{self, File};
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;
use std::process::{Child, Command};

use anyhow::{Context, ensure};
use gpuprof_testbed::{Run, Tenant, images, wait_until};
use serde_json::{Value, json};

use crate::bed::Bed;
use crate::relay::Relay;

/// A running command, whose streams go to files.
struct Job {
    child: Child,
    folder: tempfile::TempDir,
}

impl Job {
    fn start(tenant: &Tenant, line: &str) -> Self {
        Self::of(tenant.plugin(&line.split(' ').collect::<Vec<_>>()))
    }

    fn of(mut command: Command) -> Self {
        let folder = tempfile::tempdir().unwrap();
        let file = |name| File::create(folder.path().join(name)).unwrap();
        command.stdin(std::process::Stdio::null());
        let child = command.stdout(file("out")).stderr(file("err")).spawn();
        Self {
            child: child.unwrap(),
            folder,
        }
    }

    fn stream(&self, name: &str) -> String {
        fs::read_to_string(self.folder.path().join(name)).unwrap()
    }

    fn wait_to_say(&self, words: &str) {
        wait_until(&format!("it says {words:?}"), 120, || {
            let said = self.stream("err");
            ensure!(said.contains(words), "it has said:\n{said}");
            Ok(())
        })
        .unwrap();
    }

    /// kubectl has become the plugin, as it does for a terminal's Ctrl-C.
    fn interrupt(&self) {
        let kill = format!("kill -INT {}", self.child.id());
        Command::new("sh").args(["-c", &kill]).text().unwrap();
    }

    /// Its standard output and standard error.
    fn exits(mut self, code: i32) -> (String, String) {
        let status = wait_until("it ends", 180, || self.child.try_wait()?.context("it runs"));
        let (out, err) = (self.stream("out"), self.stream("err"));
        assert_eq!(status.ok().and_then(|s| s.code()), Some(code), "{out}{err}");
        (out, err)
    }
}

impl Drop for Job {
    fn drop(&mut self) {
        self.child.kill().and_then(|()| self.child.wait()).ok();
    }
}

#[track_caller]
fn assert_in_order(text: &str, parts: &[&str]) {
    parts.iter().fold(text, |rest, part| {
        let found = rest.split_once(part);
        found
            .unwrap_or_else(|| panic!("no {part:?} at its place in:\n{text}"))
            .1
    });
}

fn write_script(tenant: &Tenant, name: &str, body: &str) -> PathBuf {
    let path = tenant.home().join(name);
    fs::write(&path, format!("#!/bin/sh\n{body}\n")).unwrap();
    fs::set_permissions(&path, fs::Permissions::from_mode(0o755)).unwrap();
    path
}

#[test]
fn one_command_goes_from_local_files_to_a_summary_over_a_link_that_breaks() {
    let bed = Bed::new();
    let tenant = bed.cluster.tenant(&bed.namespace).unwrap();
    let plugin = |line: &str, code| Job::start(&tenant, line).exits(code);
    write_script(
        &tenant,
        "k.sh",
        "echo \"given $1\"; sha256sum /in/data; exec workload",
    );
    let data: Vec<u8> = (0..250_000_u32).map(|n| (n % 251) as u8).collect();
    fs::write(tenant.home().join("data"), data).unwrap();
    let sum = tenant.command("sha256sum").arg("data").text().unwrap();

    let relay = Relay::to(tenant.api_address().unwrap());
    tenant.connect_to(&relay.address).unwrap();
    let run = format!(
        "run --image {} --name first --file k.sh --file data:/in/ -e KERNELS=9 -l sweep=a -- ./k.sh $(KERNELS)$$",
        images::WORKLOAD
    );
    let (out, err) = plugin(&run, 0);
    let shown = [
        "ok   Schedule",
        "ok   Start",
        "| given $(KERNELS)$$\n",
        &sum[..64],
        "| ready\n",
        "ok   Profile",
        "ok   Release",
        "first/report.ncu-rep (",
        "sha256 verified",
    ];
    assert_in_order(&err, &shown);
    // The log and the steps come by different ways, so only their own order is fixed.
    assert_in_order(&err, &["ok   Start", "ok   Counters", "ok   Profile"]);
    assert_eq!(err.matches("| given").count(), 1, "{err}");
    assert!(!err.contains(['\x1b', '\r']), "{err}");
    assert_in_order(
        &out,
        &["KERNEL", "fill", "Monitoring on node1 was paused for"],
    );
    assert!(plugin(&run, 2).1.contains("exists: use --force"));

    let (listed, _) = plugin("list -l sweep=a -o wide", 0);
    assert_in_order(&listed, &["first", "Succeeded", "node1", " 9 ", "sweep=a"]);
    assert_in_order(
        &plugin("status first", 0).0,
        &["Release", "fill", "summary.json"],
    );
    let session: Value = serde_json::from_str(&plugin("status first -o json", 0).0).unwrap();
    assert!(session["status"]["download"].is_null() && session["status"]["node"] == "node1");
    let saved = |path: &str| fs::read(tenant.home().join(path)).unwrap();
    assert_eq!(
        plugin("logs first", 0).0.as_bytes(),
        saved("first/profiler.log")
    );
    assert_in_order(&plugin("wait -l sweep=a", 0).0, &["first: Succeeded"]);
    let (again, _) = plugin(
        "rerun first --name next --node-selector pool=none -e A=b --detach -ojson",
        0,
    );
    let again: Value = serde_json::from_str(&again).unwrap();
    assert_eq!(again["spec"]["files"], session["spec"]["files"]);
    let env = json!([{"name": "KERNELS", "value": "9"}, {"name": "A", "value": "b"}]);
    assert_eq!(
        again["spec"]["template"]["spec"]["containers"][0]["env"],
        env
    );
    assert_in_order(
        &plugin("status -l sweep=a", 0).0,
        &["first: Succeeded", "next: Pending"],
    );
    assert_in_order(
        &plugin("wait -l sweep=a --timeout 1", 2).1,
        &["go on: next\n"],
    );
    assert_in_order(
        &plugin("download -l sweep=a --dir all", 2).1,
        &["next has no files yet"],
    );
    assert!(saved("all/first/report.ncu-rep") == saved("first/report.ncu-rep"));
    assert_in_order(&plugin("wait -l sweep=b", 2).1, &["no session"]);
    assert_eq!(plugin("delete next", 0).0, "next was deleted.\n");
    assert_in_order(&plugin("delete first next", 2).1, &["next was not found"]);
    plugin("delete next --ignore-not-found", 0);
    let tab = ["__complete", "gpuprof", "-n", &bed.namespace, "logs", "fi"];
    assert_in_order(
        &tenant.command("kubectl").args(tab).text().unwrap(),
        &["first", ":4"],
    );

    // Cut once while the command waits, and once more before it is killed and run again.
    let before = relay.bytes();
    plugin("download first --dir whole", 0);
    let (whole, report) = (relay.bytes() - before, saved("first/report.ncu-rep"));
    relay.cut_after(whole - report.len() * 2 / 3);
    let download = Job::start(&tenant, "download first --dir again");
    download.wait_to_say("Trying again");
    relay.cut_after(report.len() / 3);
    download.wait_to_say("Connected again.\nInterrupted");
    drop(download);
    assert!(!tenant.home().join("again/report.ncu-rep").exists());
    relay.mend();
    let before = relay.bytes();
    plugin("download first --dir again", 0);
    assert!(saved("again/report.ncu-rep") == report);
    assert!(relay.bytes() - before < whole - report.len() / 2);
    assert_eq!(
        fs::read_dir(tenant.home().join("again")).unwrap().count(),
        3
    );
    bed.assert_node_is_whole();
}

fn deployment() -> String {
    let main = json!({"name": "server", "image": images::WORKLOAD, "args": ["serve"], "resources": {"limits": {"nvidia.com/gpu": 1}}});
    let proxy = json!({"name": "proxy", "image": images::BUSYBOX, "command": ["sh", "-c", "trap exit TERM; sleep 600 & wait"]});
    let labels = json!({"app": "server"});
    let template = json!({"metadata": {"labels": labels}, "spec": {"containers": [proxy, main]}});
    let spec = json!({"replicas": 0, "selector": {"matchLabels": labels}, "template": template});
    json!({"apiVersion": "apps/v1", "kind": "Deployment", "metadata": {"name": "server"}, "spec": spec}).to_string()
}

#[test]
fn a_copys_log_resumes_after_an_outage_and_ctrl_c_gives_the_node_back() {
    let bed = Bed::new();
    let tenant = bed.cluster.tenant(&bed.namespace).unwrap();
    bed.cluster.apply(&bed.namespace, &deployment()).unwrap();
    let ticks = "n=0; while :; do n=$((n+1)); echo tick $n; sleep 0.2; done & exec workload";
    write_script(&tenant, "tick.sh", ticks);
    let relay = Relay::to(tenant.api_address().unwrap());
    tenant.connect_to(&relay.address).unwrap();

    let line = "run deploy/server --name copy --file tick.sh:/tick -e RUN_SECONDS=600 -- /tick";
    let run = Job::start(&tenant, line);
    run.wait_to_say("| tick 3\n");
    relay.cut_after(0);
    run.wait_to_say("Trying again");
    let missed = format!("tick {}\n", run.stream("err").matches("| tick").count() + 5);
    wait_until("the run has gone on", 60, || {
        ensure!(bed.gpuprof("logs copy").1.contains(&missed));
        Ok(())
    })
    .unwrap();
    relay.mend();
    run.wait_to_say(&missed);
    run.wait_to_say("ok   Counters");

    let follower = Job::start(&tenant, "logs copy -f");
    run.interrupt();
    let (out, err) = run.exits(1);
    let end = [
        "Cancelling",
        "FAIL Profile",
        "ok   Release",
        "download copy",
    ];
    assert_in_order(&err, &end);
    assert!(out.contains("Monitoring on node1 was paused for"), "{out}");
    // It has returned only once that was true.
    assert!(
        bed.node1()
            .scrape_exporter()
            .unwrap()
            .contains("DCGM_FI_PROF_")
    );

    let ticks = |text: &str| -> Vec<String> {
        let numbers = text.lines().filter_map(|line| line.split_once("tick "));
        numbers.map(|(_, number)| number.into()).collect()
    };
    let stored = ticks(&Job::start(&tenant, "logs copy").exits(0).0);
    assert!(stored.len() >= 8);
    assert_eq!(ticks(&err), stored);
    assert_eq!(ticks(&follower.exits(0).0), stored);
    bed.assert_node_is_whole();
}

#[test]
fn a_dry_run_a_wait_and_a_mistake_are_explained_and_pause_nothing() {
    let bed = Bed::new();
    let tenant = bed.cluster.tenant(&bed.namespace).unwrap();
    let plugin = |line: &str, code| Job::start(&tenant, line).exits(code);
    let exporter = bed.exporter_life();
    let run = format!("run --image {}", images::WORKLOAD);

    let script = write_script(&tenant, "k.sh", "  echo 'a: b' # c\t\n\n");
    let (yaml, _) = plugin(&format!("{run} --dry-run --file k.sh -e A=on -e B=010"), 0);
    let pod = &bed.node1().exporter_pods().unwrap()[0]["metadata"]["name"];
    let pod = format!("(pod gpu-operator/{})", pod.as_str().unwrap());
    assert_in_order(
        &yaml,
        &["kind: ProfilingSession", "# node1", "SYS_ADMIN", &pod],
    );
    assert!(!yaml.contains("node2"), "{yaml}");
    let mut create = tenant.command("kubectl");
    let created = create
        .args(["create", "-f-", "-ojson", "--dry-run=server"])
        .text_with(&yaml);
    let spec = serde_json::from_str::<Value>(&created.unwrap()).unwrap()["spec"].take();
    assert_eq!(
        spec["files"][0]["text"],
        fs::read_to_string(script).unwrap()
    );
    let env = json!([{"name": "A", "value": "on"}, {"name": "B", "value": "010"}]);
    assert_eq!(spec["template"]["spec"]["containers"][0]["env"], env);
    assert!(
        plugin(&format!("{run} --dry-run --node node2"), 1)
            .0
            .contains("NoEligibleNode")
    );
    assert!(
        plugin("run deploy/absent --dry-run", 1)
            .0
            .contains("WorkloadNotFound")
    );
    assert!(
        plugin(&format!("{run} --ttl 0"), 2)
            .1
            .contains("--ttl of at least")
    );
    assert!(plugin("list", 0).1.contains("No sessions"));

    let (name, _) = plugin(&format!("{run} --detach --node-selector pool=none"), 0);
    let name = name.trim();
    let watch = Job::start(&tenant, &format!("status {name} --watch"));
    let wait = Job::start(&tenant, &format!("wait {name}"));
    watch.wait_to_say("fix:");
    assert!(plugin(&format!("logs {name}"), 2).1.contains("no log yet"));
    let (cancelled, _) = plugin(&format!("cancel {name}"), 0);
    assert_eq!(
        cancelled,
        format!("{name}: Cancelled. Monitoring was not paused.\n")
    );
    assert!(wait.exits(1).0.starts_with(&cancelled));
    assert_in_order(&watch.exits(1).1, &["NoEligibleNode", "FAIL Schedule"]);
    assert!(
        plugin(&format!("{run} --name {name}"), 2)
            .1
            .contains("the name is taken")
    );
    assert_in_order(
        &plugin("-n default list", 2).1,
        &["forbidden", "ask an admin"],
    );

    let on_a_terminal = |setting: (&str, &str)| {
        let mut script = tenant.command("script");
        let line = format!("kubectl gpuprof {run} --ncu-arg --no-such-flag");
        script
            .args(["-qec", &line, "/dev/null"])
            .env("TERM", "xterm");
        script.env_remove("NO_COLOR").env(setting.0, setting.1);
        let (screen, _) = Job::of(script).exits(1);
        assert_in_order(&screen, &["✗", "InvalidSession", "--no-such-flag", "fix:"]);
        screen.contains("\x1b[31m")
    };
    assert!(on_a_terminal(("CLICOLOR", "1")) && !on_a_terminal(("NO_COLOR", "1")));
    assert_eq!(bed.exporter_life(), exporter);
    bed.assert_node_is_whole();
}

#[test]
fn a_session_that_expires_while_another_is_slow_to_stop_is_no_error_to_cancel() {
    let bed = Bed::new();
    bed.free_second_gpu();
    let long = |name| bed.draft(name).env("RUN_SECONDS", "600");
    long("slow").env("IGNORE_SIGTERM", "1").start_holding();
    let brief = long("brief").spec("ttlSecondsAfterFinished", json!(2));
    brief.start_holding();
    let (code, output) = bed.gpuprof("cancel slow brief");
    assert_eq!(code, 0, "{output}");
    assert_in_order(&output, &["slow: Cancelled", "brief: Cancelled"]);
    bed.assert_node_is_whole();
}
