//! The cluster around a run breaks or changes, and monitoring still comes back.

use anyhow::ensure;
use gpuprof_testbed::{Node, Run, wait_until};
use serde_json::{Value, json};

use crate::bed::Bed;
use crate::chart;
use crate::collectors::{unit_state, with_exporter_unit};
use crate::failures::fails_and_gives_back;
use crate::session::{Session, condition};

/// A session that profiles until [`end_program`].
fn open_ended<'a>(bed: &'a Bed, name: &str) -> Session<'a> {
    let draft = bed.draft(name).env("RUN_UNTIL", "/end");
    draft.start_holding()
}

/// Needs no API server.
fn end_program(bed: &Bed) {
    // The first file ends the program, and its companion may then be gone before its turn.
    let script = "for p in $(pidof workload); do \
                  if grep -qa RUN_UNTIL /proc/$p/environ && touch /proc/$p/root/end; then echo $p; fi; done";
    assert_ne!(bed.node1().sh(script).unwrap(), "");
}

fn wait_for_unit(bed: &Bed) {
    wait_until("the exporter's unit collects", 90, || {
        let held = bed.node1().driver.held()?;
        ensure!(held.iter().any(|take| take.process == "dcgm-exporter"));
        Ok(())
    })
    .unwrap();
    assert_eq!(unit_state(bed, Node::EXPORTER_UNIT), "active");
}

fn agent_life(bed: &Bed) -> Vec<Value> {
    bed.lives("app.kubernetes.io/component=agent", "node1")
}

#[test]
fn without_the_api_server_a_unit_returns_at_once_and_a_label_when_it_is_back() {
    let bed = Bed::new();
    let session = open_ended(&bed, "label");
    bed.cluster.stop_api_server().unwrap();
    end_program(&bed);
    wait_until("the profiler has ended", 60, || {
        ensure!(bed.node1().driver.held()?.is_empty());
        Ok(())
    })
    .unwrap();
    bed.cluster.start_api_server().unwrap();
    session.succeeds();
    bed.assert_node_is_whole();

    with_exporter_unit(&bed);
    let session = open_ended(&bed, "unit");
    bed.cluster.stop_api_server().unwrap();
    end_program(&bed);
    wait_for_unit(&bed);
    bed.cluster.start_api_server().unwrap();
    session.succeeds();
    bed.assert_node_is_whole();
}

#[test]
#[ignore = "slow"]
fn a_node_that_reboots_in_a_hold_gets_its_collector_back() {
    let bed = Bed::new();
    // The kubelet turns it away, since the device plugin has not registered yet.
    bed.afterwards(|bed| {
        bed.node1().wait_for_agent()?;
        bed.try_kubectl("delete pod production -n default --grace-period 1")?;
        bed.cluster.start_production_pod()
    });
    let session = bed.long_session();
    bed.node1().reboot().unwrap();
    let status = session.fails_with("PodLost");
    session.wait("is released", |status| {
        condition(status, "Released") == "True"
    });
    assert_eq!(status["paused"][0]["method"], "nodeLabel");
    bed.assert_node_is_whole();
}

#[test]
fn a_profile_survives_a_killed_agent_a_helm_upgrade_and_a_kubelet_restart() {
    let bed = Bed::long();
    bed.afterwards(|bed| bed.node1().wait_for_agent());
    let session = open_ended(&bed, "survivor");
    let before = agent_life(&bed);
    assert!(bed.node1().signal("KILL", "gpuprof-agent").unwrap());
    let restarted = wait_until("the agent restarts", 90, || {
        let life = agent_life(&bed);
        ensure!(life != before);
        Ok(life)
    });
    chart::install_with_options(&bed);
    assert_ne!(agent_life(&bed), restarted.unwrap());
    bed.node1().restart_kubelet().unwrap();
    let pod = bed.get("pods")["items"][0]["metadata"]["name"].take();
    wait_until("the kubelet serves the pod again", 90, || {
        bed.try_kubectl(&format!("exec {} -- true", pod.as_str().unwrap()))
    })
    .unwrap();

    assert_eq!(bed.exporter_label(), "paused-for-profiling");
    end_program(&bed);
    assert!(session.succeeds()["paused"][0]["until"].is_string());
    assert!(session.file("report.ncu-rep").starts_with(b"NVR"));
    bed.assert_node_is_whole();
    chart::it_passes_its_test_has_those_options_and_its_operator_is_restricted(&bed);
}

#[test]
#[ignore = "slow"]
fn a_disk_that_fills_in_a_hold_loses_the_report_and_not_the_collector() {
    let bed = Bed::new();
    let (node, state) = (bed.node1(), "/var/lib/gpuprof");
    with_exporter_unit(&bed);
    node.sh(&format!("mount -t tmpfs -o size=300m tmpfs {state}"))
        .unwrap();
    bed.afterwards(move |bed| {
        bed.node1().sh(&format!("umount -l {state}"))?;
        bed.cluster.renew_pods()
    });
    bed.cluster.renew_pods().unwrap();

    let session = open_ended(&bed, "filled");
    let refusal = node
        .sh(&format!("head -c 310M /dev/zero >{state}/filler"))
        .unwrap_err();
    assert!(refusal.to_string().contains("No space left"), "{refusal}");
    end_program(&bed);
    let status = session.fails_with("ReportNotStored");
    assert_eq!(condition(&status, "Released"), "True");
    bed.assert_node_is_whole();

    let cause = bed
        .draft("full")
        .start()
        .fails_early_with("ReportNotStored");
    assert!(cause.contains("disk is nearly full"), "{cause}");
    bed.assert_node_is_whole();
}

#[test]
#[ignore = "slow"]
fn a_node_that_is_deleted_in_a_hold_gets_its_collector_back() {
    let bed = Bed::new();
    with_exporter_unit(&bed);
    let labels = bed.get("node/node1")["metadata"]["labels"].take();
    let register = move |bed: &Bed| {
        bed.node1().restart_kubelet()?;
        let patch = json!({"metadata": {"labels": labels}});
        wait_until("the node registers", 90, || {
            bed.try_kubectl(&format!("patch node node1 -p {patch}"))
        })?;
        bed.node1().wait_for_agent()
    };
    bed.afterwards(|bed| {
        bed.try_kubectl("delete pod production -n default --grace-period 1 --ignore-not-found")?;
        bed.cluster.start_production_pod()
    });
    let earlier = bed.draft("earlier").start();
    assert_eq!(
        earlier.succeeds()["kept"]["nodes"],
        json!(["node1", "node2"])
    );
    let session = bed.long_session();

    bed.kubectl("delete node node1");
    let outcome = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| {
        wait_for_unit(&bed);
        session.fails_with("PodLost");
        earlier.wait("has one copy left", |it| {
            it["kept"]["nodes"] == json!(["node2"])
        });
        assert!(earlier.file("report.ncu-rep").starts_with(b"NVR"));
    }));
    register(&bed).unwrap();
    outcome.unwrap();
    bed.assert_node_is_whole();
}

#[test]
fn a_deleted_namespace_gives_the_node_back() {
    let bed = Bed::new();
    let stubborn = bed.draft("doomed").env("IGNORE_SIGTERM", "1");
    stubborn.env("RUN_SECONDS", "600").start_holding();
    bed.kubectl(&format!(
        "delete namespace {} --timeout 180s",
        bed.namespace
    ));
    bed.assert_node_is_whole();
}

#[test]
fn a_removal_that_skips_the_hook_still_starts_a_paused_unit() {
    let bed = Bed::new();
    with_exporter_unit(&bed);
    let session = bed.long_session();
    let uninstall = ["uninstall", "gpuprof", "-ngpuprof", "--no-hooks", "--wait"];
    bed.cluster.helm(&uninstall).text().unwrap();
    wait_for_unit(&bed);
    bed.install_chart(&[]);
    assert_eq!(session.finished()["phase"], "Failed");
    bed.assert_node_is_whole();
}

/// libfaketime moves the agent's wall clock, since the nodes share this machine's.
#[test]
#[ignore = "slow"]
fn a_jump_of_the_agents_clock_neither_shortens_nor_prolongs_a_hold() {
    const LIBRARIES: &str = "/host/usr/lib/x86_64-linux-gnu";
    let bed = Bed::long();
    let set_offset = |hours: u32| {
        let script = format!("echo +{hours}h >/run/offset.new; mv /run/offset.new /run/offset");
        bed.node1().sh(&script).unwrap();
    };
    let wait_for_offset = |hours: u32| {
        wait_until("the agent's clock has jumped", 60, || {
            let pods = bed.node1().pods("gpuprof", "app.kubernetes.io/component=agent")?;
            let address = pods[0]["status"]["podIP"].as_str().unwrap_or_default();
            let seen = bed.node1().sh(&format!(
                "busybox wget -qO- http://{address}:9464/metrics | \
                 awk -v now=$(date +%s) '/^gpuprof_probe_timestamp/ {{printf \"%d\", ($2 - now + 1800) / 3600}}'"
            ))?;
            ensure!(seen == hours.to_string(), "it is {seen} hours ahead");
            Ok(())
        })
        .unwrap();
    };
    let set_environment = |bed: &Bed, settings: &str| {
        bed.try_kubectl(&format!(
            "set env -n gpuprof daemonset/gpuprof-agent {settings}"
        ))?;
        bed.try_kubectl("rollout status -n gpuprof daemonset/gpuprof-agent --timeout 120s")
            .map(drop)
    };
    bed.afterwards(move |bed| {
        set_environment(
            bed,
            "LD_PRELOAD- FAKETIME_TIMESTAMP_FILE- FAKETIME_NO_CACHE- FAKETIME_DONT_FAKE_MONOTONIC-",
        )
    });
    set_offset(4);
    let settings = format!(
        "LD_PRELOAD={LIBRARIES}/faketime/libfaketime.so.1 FAKETIME_TIMESTAMP_FILE=/host/run/offset \
         FAKETIME_NO_CACHE=1 FAKETIME_DONT_FAKE_MONOTONIC=1"
    );
    set_environment(&bed, &settings).unwrap();

    let session = open_ended(&bed, "forward");
    set_offset(8);
    wait_for_offset(8);
    assert_eq!(bed.exporter_label(), "paused-for-profiling");
    end_program(&bed);
    session.succeeds();

    // With the runner stopped, the agent alone keeps the time.
    let draft = bed.draft("backward").env("RUN_SECONDS", "600");
    let session = draft.spec("timeoutSeconds", json!(15)).start_holding();
    assert!(bed.node1().signal("STOP", "runner").unwrap());
    set_offset(0);
    wait_for_offset(0);
    fails_and_gives_back(&bed, &session, "TimedOut");
}
