//! Keeps a copy out of its original's job: one rank of several is refused, or made a job of its own.

mod names;
mod settings;

use std::sync::LazyLock;

use gpuprof_crds::{CopyOf, WorkloadKind};
use gpuprof_diagnosis::{Code, Finding};
use gpuprof_session::rendezvous::{host, is_local, is_own};
use itertools::Itertools;
use regex::Regex;
use serde_json::{Value, json};

use super::draft::{Draft, Original, controller, dropped, is_overridden, overrides_of};
use crate::session::json::{
    amount, containers, containers_mut, gpu_limits, items, name, named, put_first, take_items,
    text, words,
};
use settings::Setting;

/// Owners whose pods work together, unless their settings say that there is one.
const JOB_KINDS: [&str; 8] = [
    "PyTorchJob",
    "TFJob",
    "XGBoostJob",
    "PaddleJob",
    "JAXJob",
    "MXJob",
    "TrainJob",
    "PodClique",
];
/// Owners whose pods only start or serve other pods' processes.
const CLUSTER_KINDS: [&str; 3] = ["MPIJob", "RayCluster", "RayJob"];
/// Containers that those owners add, to wait for the other pods or to scale them.
const HELPERS: [&str; 3] = ["init-pytorch", "wait-gcs-ready", "autoscaler"];

const LWS_SIZE: &str = "leaderworkerset.sigs.k8s.io/size";
const JOBSET_NAME: &str = "jobset.sigs.k8s.io/jobset-name";
const JOBSET_JOBS: &str = "jobset.sigs.k8s.io/global-replicas";

/// Commands that only make sense with other hosts, so that no rewriting helps.
static REACHES_OUT: LazyLock<Regex> = LazyLock::new(|| {
    let ray = r"\bray (?:start|job submit)\b[^;&|]*?--address[= ]\S+|--ray[-_]address[= ]\S+";
    let hosts = r"--(?:hostfile|machinefile)[= ]\S+|\b(?:mpirun|mpiexec|horovodrun)\b[^;&|]*? (?:-H|--?hosts?|-hostfile)[= ]\S+";
    Regex::new(&format!("{ray}|{hosts}")).expect("the pattern is valid")
});

/// `count` is the session's own number of GPUs.
pub fn separate(
    draft: &mut Draft,
    of: &CopyOf,
    original: &Original,
    profiled: &str,
    count: Option<u32>,
) -> Result<(), Finding> {
    let asked = &overrides_of(of)["spec"];
    let given = |container: &Value| {
        let found = containers(asked).find(|it| name(it) == name(container));
        found.unwrap_or(&Value::Null)
    };
    let template = &draft.template;
    let main = named(&template["spec"]["containers"], profiled);
    let gpus = count.map_or_else(|| gpus_of(main), u64::from).max(1);
    let working = || {
        items(&template["spec"]["containers"]).filter(|it| name(it) == profiled || gpus_of(it) > 0)
    };
    let source = &of.kind.template(&original.object)["metadata"];
    let found: Vec<Setting> = working()
        .flat_map(|it| settings::read(it, given(it), &template["metadata"]))
        .collect();
    let is_standalone = working()
        .flat_map(words)
        .any(|it| it.contains("--standalone"));
    let is_one = is_standalone
        || found.iter().any(Setting::says_one)
        || source["annotations"][LWS_SIZE] == "1";

    let mut evidence: Vec<String> = (found.iter())
        .filter(|it| it.says_several(gpus, &found) || !is_one && it.suggests_several())
        .map(|it| format!("it has {}", it.shown))
        .collect();
    evidence.extend(lws_group(source));
    evidence.extend(owner(of.kind, original).filter(|_| !is_one));

    let kind = text(&controller(&original.object)["kind"]);
    let in_cluster = CLUSTER_KINDS.contains(&kind)
        || source["labels"]["training.kubeflow.org/operator-name"] == "mpi-operator";
    let mut needs_command: Vec<String> = working().filter_map(reaches_out).collect();
    if in_cluster {
        let role = "it belongs to an MPI job or a Ray cluster, whose other pods start its work";
        match is_overridden(of, profiled, &["command", "args"]) {
            true => evidence.push(role.into()),
            false => needs_command.push(role.into()),
        }
    }
    let refusal =
        |lines: &[String]| Finding::from(Code::ONE_RANK_OF_MANY).with_evidence(lines.join("\n"));
    if !needs_command.is_empty() {
        let fix = "To trace the job as it runs, use `gpuprof arm` and then `gpuprof capture`. Add --alone (copyOf.alone), and after -- a command that runs the program in one pod (the container's command and args in copyOf.overrides).";
        return Err(refusal(&[needs_command, evidence].concat()).with_fix(fix));
    }
    let alone = of.alone == Some(true);
    if !alone && !evidence.is_empty() {
        return Err(refusal(&evidence));
    }

    // Even the only rank of a job would connect to the original's rendezvous address.
    let peers: Vec<&str> = found.iter().filter_map(Setting::remote_host).collect();
    let metadata = template["metadata"].clone();
    let is_lws = source["annotations"][LWS_SIZE].is_string();
    let spec = &mut draft.template["spec"];
    let is_helper = |it: &Value, is_init: bool| {
        let is_added = HELPERS.contains(&name(it)) && (in_cluster || is_init);
        alone && name(it) != profiled && (is_added || is_init && waits_for(it, &peers))
    };
    let mut helpers = take_items(spec, "/initContainers", |it| is_helper(it, true));
    helpers.extend(take_items(spec, "/containers", |it| is_helper(it, false)));
    let mut unchanged = Vec::new();
    for container in containers_mut(spec) {
        if is_lws {
            // LeaderWorkerSet's webhook would have added them.
            add_variables(container, &names::OF_ONE_LWS_POD);
        }
        if name(container) != profiled && gpus_of(container) == 0 {
            continue;
        }
        let (given, room) = (given(container), alone.then_some(gpus));
        (draft.changes).extend(settings::rewrite(container, given, &metadata, room));
        if alone && settings::has_unread_variables(container) {
            add_variables(container, &names::OF_ONE_POD);
            (draft.changes)
                .push("set the usual rendezvous variables, in case envFrom has them".into());
        }
        let left = settings::read(container, given, &metadata);
        let names_peers = |it: &&Setting| {
            it.remote_host().is_some()
                || alone && (it.says_several(gpus, &left) || it.is_beyond(&left))
        };
        let own = left.iter().filter(|it| it.is_given).filter(names_peers);
        unchanged.extend(own.map(|it| format!("the overrides give it {}", it.shown)));
    }
    if !unchanged.is_empty() {
        let fix = "What -e, the command after -- and copyOf.overrides give is left as it is. Give the values of a job of one pod there: one node, rank 0 and the address 127.0.0.1.";
        return Err(refusal(&unchanged).with_fix(fix));
    }
    let change = dropped("containers that need the job's other pods", &helpers);
    draft.changes.extend(change);
    Ok(())
}

/// The rendezvous addresses that `container` could get from `envFrom` or its image, where only its runner sees them.
pub fn unseen_addresses(container: &Value) -> Vec<String> {
    let addresses = names::ADDRESS_VARIABLES.into_iter();
    let unseen = addresses.filter(|it| named(&container["env"], it).is_null());
    unseen.map(String::from).collect()
}

fn gpus_of(container: &Value) -> u64 {
    let amounts = gpu_limits(container).filter_map(|(_, it)| amount(it));
    amounts.max().unwrap_or(0)
}

fn lws_group(metadata: &Value) -> Option<String> {
    let size = metadata["annotations"][LWS_SIZE]
        .as_str()
        .filter(|size| *size != "1")?;
    Some(format!("it is one of a LeaderWorkerSet's group of {size}"))
}

fn owner(kind: WorkloadKind, original: &Original) -> Option<String> {
    let owner = controller(&original.object);
    let is_volcano = text(&owner["apiVersion"]).starts_with("batch.volcano.sh/");
    let owners_kind = text(&owner["kind"]);
    if JOB_KINDS.contains(&owners_kind) && !is_only_replica(&original.object)
        || is_volcano && has_peers(&original.object)
    {
        return Some(format!("it belongs to the {owners_kind} {}", name(owner)));
    }
    let job = original.job(kind);
    let (spec, metadata) = (&job["spec"], &kind.template(&original.object)["metadata"]);
    let at_once = spec["parallelism"].as_u64().unwrap_or(1);
    let pods = at_once.min(spec["completions"].as_u64().unwrap_or(u64::MAX));
    let (labels, annotations) = (&metadata["labels"], &metadata["annotations"]);
    let of_set = |key: &str| labels[key].as_str().or(annotations[key].as_str());
    match of_set(JOBSET_NAME) {
        Some(set) if pods > 1 || of_set(JOBSET_JOBS) != Some("1") => {
            Some(format!("it belongs to the JobSet {set}"))
        }
        _ if pods > 1 && spec["completionMode"] == "Indexed" => Some(format!(
            "the indexed Job {} runs {pods} pods at once",
            name(&job["metadata"])
        )),
        _ => None,
    }
}

/// Kubeflow gives a TFJob of one pod no TF_CONFIG.
fn is_only_replica(pod: &Value) -> bool {
    controller(pod)["kind"] == "TFJob" && variables(pod).all(|it| name(it) != "TF_CONFIG")
}

/// Volcano runs any batch job. It lists the hosts of each task for pods that need each other.
fn has_peers(pod: &Value) -> bool {
    variables(pod).any(|it| name(it).starts_with("VC_") && name(it).ends_with("_HOSTS"))
}

fn variables(pod: &Value) -> impl Iterator<Item = &Value> {
    items(&pod["spec"]["containers"]).flat_map(|container| items(&container["env"]))
}

fn reaches_out(container: &Value) -> Option<String> {
    let line = words(container).join(" ");
    let mut found = REACHES_OUT.find_iter(&line).map(|it| it.as_str());
    let remote = found.find(|it| {
        let hosts = it.rsplit(['=', ' ']).next().unwrap_or_default();
        let hosts = hosts.trim_matches(['"', '\'', ';']);
        if it.starts_with("ray ") || it.starts_with("--ray") {
            // A script's own RAY_ADDRESS decides where `auto` leads.
            return !is_own(hosts) || hosts == "auto" && line.contains("RAY_ADDRESS=");
        }
        // Both values mean that there is no hostfile.
        !["/dev/null", "None"].contains(&hosts) && !hosts.split(',').all(|it| is_local(host(it)))
    })?;
    Some(format!("it runs with {remote}"))
}

/// Whether an init container loops until one of `peers` is there.
fn waits_for(container: &Value, peers: &[&str]) -> bool {
    let says = |part: &str| words(container).any(|word| word.contains(part));
    (says("until ") || says("while "))
        && (says("MASTER_ADDR") || peers.iter().any(|peer| says(peer)))
}

fn add_variables(container: &mut Value, variables: &[(&str, &str)]) {
    for (name, value) in variables {
        put_first(&mut container["env"], json!({"name": name, "value": value}));
    }
}
