//! Why a session's pod is not running yet, or no longer.

use gpuprof_diagnosis::{Code, Finding};
use gpuprof_session::remote;
use gpuprof_session::wire::{NO_SHELL_EXIT_CODE, OWN_TOOL_EXIT_CODE, REMOTE_DATA_EXIT_CODE};
use k8s_openapi::api::core::v1::{ContainerStateTerminated, ContainerStatus, Pod};

use super::quota;
use crate::objects::pod_condition;
use crate::session::pod::guards::REMOTE_CONTAINERS;
use crate::session::pod::shell::SHELL_CONTAINER;
use crate::session::pod::tool::{OWN_TOOL_CONTAINER, TOOL_CONTAINER};

/// How registries say that a retry will not help.
const HOPELESS_PULLS: [&str; 5] = [
    "not found",
    "manifest unknown",
    "unauthorized",
    "denied",
    "forbidden",
];
/// How CRI-O refuses an image whose name has no registry.
const SHORT_NAMES: [&str; 2] = ["short name", "short-name"];

#[derive(Debug, PartialEq)]
pub enum Problem {
    Retry(Finding),
    Fatal(Finding),
}

impl Problem {
    /// The cause to wait with, or as an error the cause to fail with.
    pub fn or_fail(self) -> Result<Finding, Finding> {
        match self {
            Self::Retry(cause) => Ok(cause),
            Self::Fatal(cause) => Err(cause),
        }
    }
}

/// What to make of the API server's refusal to create a pod or a claim.
pub fn refusal(refusal: &kube::core::Status) -> Problem {
    let message = &refusal.message;
    let finding = |code: Code| Finding::from(code).with_evidence(message);
    match refusal.code {
        400 | 422 => Problem::Fatal(
            Finding::new(
                Code::INVALID_SESSION,
                "The template does not make a valid pod.",
            )
            .with_evidence(message),
        ),
        403 if message.contains("violates PodSecurity") => {
            Problem::Fatal(finding(Code::POD_SECURITY_REFUSED))
        }
        403 if message.contains("security context constraint") => Problem::Fatal(
            Finding::new(
                Code::POD_SECURITY_REFUSED,
                "No SCC of the pod's service account admits the session's pod.",
            )
            .with_evidence(message)
            .with_fix("If it refuses the added capability: ask an admin for an SCC that allows it, or profile on a pool whose driver has NVreg_RestrictProfilingToAdminUsers=0. Otherwise change the template."),
        ),
        403 if message.contains("pod rejected: RuntimeClass") => Problem::Fatal(
            finding(Code::POD_REFUSED).with_fix(
                "Create that RuntimeClass, or correct runtimeClassName in the template. Its default is the chart's sessions.runtimeClassName.",
            ),
        ),
        // A new namespace gets its default account, and a new quota its status, a moment later.
        403 if message.contains("serviceaccount \"default\" not found")
            || message.contains("status unknown for quota") =>
        {
            Problem::Retry(finding(Code::POD_REFUSED))
        }
        403 => match quota::exceeded(message) {
            Some(Ok(cause)) => Problem::Retry(cause),
            Some(Err(cause)) => Problem::Fatal(cause),
            None => Problem::Fatal(finding(Code::POD_REFUSED)),
        },
        code => Problem::Retry(
            Finding::new(
                Code::POD_REFUSED,
                format!("The API server cannot take the session's pod just now (status {code})."),
            )
            .with_evidence(message)
            .with_fix("The session tries again until its start timeout. Ask an admin to repair what the evidence names, such as an admission webhook that is down."),
        ),
    }
}

pub fn is_running(pod: &Pod, container: &str) -> bool {
    let mut states = statuses(pod)
        .filter(|it| it.name == container)
        .flat_map(|it| &it.state);
    states.any(|state| state.running.is_some())
}

/// Whether the profiled container is the only one left to start.
pub fn has_one_left(pod: &Pod) -> bool {
    pod.spec.iter().any(|spec| spec.containers.len() == 1)
        && pod_condition(pod, "Initialized").is_some_and(|it| it.status == "True")
}

/// Whether the pod's check has found no shell in the program's image.
pub fn lacks_shell(pod: &Pod) -> bool {
    exit(pod, SHELL_CONTAINER).is_some_and(|it| it.exit_code == i32::from(NO_SHELL_EXIT_CODE))
}

/// Whether the pod's check has found its tool image's release in the program's image.
pub fn has_own_tool(pod: &Pod) -> bool {
    exit(pod, OWN_TOOL_CONTAINER).is_some_and(|it| it.exit_code == i32::from(OWN_TOOL_EXIT_CODE))
}

/// What keeps a scheduled pod's container from running, if anything does.
pub fn problem(pod: &Pod, container: &str) -> Option<Problem> {
    let has_failed = |container: &str| exit(pod, container).is_some_and(|it| it.exit_code != 0);
    if has_failed(TOOL_CONTAINER) {
        let evidence = exit_text(pod, TOOL_CONTAINER)?;
        return Some(Problem::Fatal(
            Finding::from(Code::TOOL_NOT_FOUND).with_evidence(evidence),
        ));
    }
    let checks = statuses(pod).filter(|it| it.name.starts_with(REMOTE_CONTAINERS));
    let mut exits = checks.filter_map(|it| exit(pod, &it.name));
    if let Some(found) = exits.find(|it| it.exit_code == i32::from(REMOTE_DATA_EXIT_CODE)) {
        let places = found.message.as_deref().unwrap_or_default();
        return Some(Problem::Fatal(remote::refusal(places.trim().into())));
    }
    if gpuprof_cluster::has_ended(pod) || exit(pod, container).is_some() {
        let failed = statuses(pod).find(|status| has_failed(&status.name));
        let summary = "The session's pod ended before the profiler could start.";
        let cause =
            Finding::new(Code::POD_LOST, summary).with_fix("Correct what the evidence names.");
        let failed = failed.map_or(container, |status| &status.name);
        return Some(Problem::Fatal(with_exit(cause, Some(pod), failed)));
    }
    statuses(pod).find_map(|status| {
        let waiting = status.state.as_ref()?.waiting.as_ref()?;
        let (reason, message) = (waiting.reason.as_deref()?, waiting.message.as_deref());
        let message = message.unwrap_or_default();
        let evidence = format!("{} ({}): {reason}: {message}", status.name, status.image);
        let finding = |code: Code| Finding::from(code).with_evidence(evidence);
        let says = |words: &[&str]| words.iter().any(|it| message.to_lowercase().contains(it));
        Some(match reason {
            "PodInitializing" | "ContainerCreating" => return None,
            "ImageInspectError" | "ErrImagePull" | "ImagePullBackOff" if says(&SHORT_NAMES) => {
                Problem::Fatal(finding(Code::IMAGE_PULL_FAILED).with_fix(
                    "Give the image's full name, with its registry, as in docker.io/library/python:3. For the profiler's image, see the chart's tools values.",
                ))
            }
            // Any other failure to inspect may be the runtime's own.
            "ImageInspectError" => Problem::Retry(finding(Code::IMAGE_PULL_FAILED)),
            "ErrImagePull" | "ImagePullBackOff" if !says(&HOPELESS_PULLS) => {
                Problem::Retry(finding(Code::IMAGE_PULL_FAILED))
            }
            "ErrImagePull" | "ImagePullBackOff" | "InvalidImageName" | "ErrImageNeverPull" => {
                Problem::Fatal(finding(Code::IMAGE_PULL_FAILED))
            }
            _ => Problem::Retry(finding(Code::POD_NOT_STARTED)),
        })
    })
}

/// Adds to `PodLost` what the kubelet knows of how the pod or its container ended.
pub fn with_exit(cause: Finding, pod: Option<&Pod>, container: &str) -> Finding {
    let of_pod = pod.and_then(|pod| pod.status.as_ref()?.message.clone());
    match of_pod.or_else(|| exit_text(pod?, container)) {
        Some(text) if cause.code == Code::POD_LOST => cause.with_evidence(text),
        _ => cause,
    }
}

fn exit_text(pod: &Pod, container: &str) -> Option<String> {
    let exit = exit(pod, container)?;
    let [reason, message] =
        [&exit.reason, &exit.message].map(|it| it.as_deref().unwrap_or_default());
    let text = format!(
        "{container} exited with code {} ({reason}) {message}",
        exit.exit_code
    );
    Some(text.trim_end().to_owned())
}

fn exit<'a>(pod: &'a Pod, container: &str) -> Option<&'a ContainerStateTerminated> {
    let status = statuses(pod).find(|status| status.name == container)?;
    status.state.as_ref()?.terminated.as_ref()
}

fn statuses(pod: &Pod) -> impl Iterator<Item = &ContainerStatus> {
    let lists =
        (pod.status.iter()).flat_map(|it| [&it.init_container_statuses, &it.container_statuses]);
    lists.flatten().flatten()
}
