//! What the session controller's tests share.

use clap::Parser;
use gpuprof_crds::{ProfilingSession, SessionPod};
use gpuprof_diagnosis::{Access, Finding};
use jiff::Timestamp;
use serde_json::{Value, from_value, json};

use super::placement::candidates::Eligible;
use super::pod::{self, draft::PodDraft, template::Template};
use crate::caches::digest::Hardware;
use crate::config::Config;

pub fn config() -> Config {
    #[derive(Parser)]
    struct Flags {
        #[command(flatten)]
        config: Config,
    }
    let catalogue = json!({"ncu": [
        {"version": "2025.3.1", "image": "new", "path": "/opt/ncu", "minDriver": 580, "minComputeCapability": "7.5"},
        {"version": "2024.3.2", "image": "old", "minDriver": 535, "maxComputeCapability": "9.0"},
    ]});
    Flags::parse_from([
        "",
        "--image=gpuprof",
        "--pull-secret=mirror",
        &format!("--catalogue={catalogue}"),
    ])
    .config
}

pub fn session(pod: Value, status: Value) -> ProfilingSession {
    let metadata = json!({"name": "s", "namespace": "n", "uid": "session", "creationTimestamp": "1970-01-01T00:00:00Z"});
    from_value(json!({"metadata": metadata, "spec": {"template": {"spec": pod}}, "status": status}))
        .unwrap()
}

pub fn plain(status: Value) -> ProfilingSession {
    session(json!({"containers": [{"name": "main"}]}), status)
}

pub fn hardware(driver: &str, capability: &str, access: &str) -> Hardware {
    let gpu = json!({"uuid": "GPU-a", "state": "Ready", "computeCapability": capability, "access": access});
    let status = json!({"enabled": true, "state": "Ready", "driver": driver, "gpus": [gpu]});
    Hardware::of(&from_value(status).unwrap())
}

pub fn eligible(kinds: &[(Hardware, usize)]) -> Eligible {
    let kinds = kinds
        .iter()
        .map(|(kind, count)| (kind.clone().into(), *count));
    Eligible {
        any: true,
        kinds: kinds.collect(),
        most_gpus: None,
    }
}

pub fn first_pod() -> SessionPod {
    SessionPod {
        name: None,
        uid: None,
        attempt: 1,
        access: Access::Perfmon,
        tool_image: Some("new".into()),
        tool_mounted: false,
        stand_in_shell: false,
    }
}

pub fn at(seconds: i64) -> Timestamp {
    Timestamp::from_second(seconds).unwrap()
}

pub fn draft(session: &ProfilingSession) -> Result<PodDraft, Finding> {
    let template = Template::of(&session.spec, None);
    pod::build(session, &template, &first_pod(), None, &config())
}
