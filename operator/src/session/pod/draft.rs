//! A session's pod while it is being put together.

use std::collections::BTreeMap;

use gpuprof_diagnosis::Finding;
use gpuprof_session::armed::init_security;
use gpuprof_session::wire::VOLUME;
use serde_json::{Map, Value, json};

use super::template::Template;
use crate::config::Config;
use crate::session::json::{amount, items, list};

/// Where every container of ours has the pod's own volume, and the runner in it.
pub const MOUNT: &str = "/.gpuprof";
pub const RUNNER: &str = "/.gpuprof/runner";
pub const GPU_RESOURCE: &str = "nvidia.com/gpu";

/// `metadata` and `spec` stay JSON, so that fields from a later Kubernetes pass through and the API
/// server judges the rest.
#[derive(Debug)]
pub struct PodDraft {
    pub metadata: Value,
    pub spec: Value,
    /// The labels that its node must have, and the only node that it may go to.
    pub selector: BTreeMap<String, String>,
    pub pin: Option<String>,
    /// The arguments of the first init container, which installs the runner.
    pub install_args: Vec<Value>,
    /// Our other init containers. They run before the template's own.
    pub init: Vec<Value>,
    /// The index of the profiled container.
    main: usize,
    /// What our init containers have in common.
    base: Value,
}

impl PodDraft {
    pub fn new(template: &Template, config: &Config) -> Result<Self, Finding> {
        let ((main, container), spec) = (template.profiled()?, &template.json["spec"]);
        let metadata = &template.json["metadata"];
        let amounts = |kind: &str| -> Map<String, Value> {
            let amount = |it: &str| (it.to_owned(), container["resources"][kind][it].clone());
            let both = ["cpu", "memory"].map(amount).into_iter();
            both.filter(|(_, amount)| !amount.is_null()).collect()
        };
        // They pass the `restricted` Pod Security level, and leave the pod's quota and QoS class as they are.
        let base = json!({
            "image": config.image,
            "imagePullPolicy": config.image_pull_policy,
            // CUDA images ask NVIDIA's runtime for every GPU.
            "env": [{"name": "NVIDIA_VISIBLE_DEVICES", "value": "void"}],
            "volumeMounts": [{"name": VOLUME, "mountPath": MOUNT}],
            "resources": {"requests": amounts("requests"), "limits": amounts("limits")},
            "terminationMessagePolicy": "FallbackToLogsOnError",
            "securityContext": init_security(spec, container, config.openshift),
        });
        Ok(Self {
            metadata: json!({"labels": metadata["labels"], "annotations": metadata["annotations"]}),
            spec: spec.clone(),
            selector: template.selector(),
            pin: template.node_by_affinity().map(str::to_owned),
            install_args: Vec::new(),
            init: Vec::new(),
            main,
            base,
        })
    }

    /// The profiled container.
    pub fn main(&mut self) -> &mut Value {
        &mut self.spec["containers"][self.main]
    }

    /// How many GPUs that container asks a device plugin for. None if it gets them another way: as
    /// MIG instances, or by a claim of its own.
    pub fn whole_gpus(&self) -> Option<u64> {
        let limits = &self.spec["containers"][self.main]["resources"]["limits"];
        amount(&limits[GPU_RESOURCE]).filter(|count| *count > 0)
    }

    /// An init container that runs one of the runner's verbs, in gpuprof's image.
    pub fn init_container(&self, name: &str, verb: &[&str]) -> Value {
        let mut container = self.base.clone();
        container["name"] = json!(name);
        container["command"] = json!([&[RUNNER, "--dir", MOUNT], verb].concat());
        container
    }

    /// The same, in the image of the profiled container.
    pub fn in_programs_image(&self, name: &str, verb: &[&str]) -> Value {
        let mut container = self.init_container(name, verb);
        for field in ["image", "imagePullPolicy"] {
            container[field] = self.spec["containers"][self.main][field].clone();
        }
        container
    }

    /// The same, with the image, user and variables of `container`.
    pub fn in_place_of(&self, container: &Value, name: &str, verb: &[&str]) -> Value {
        let mut ours = self.init_container(name, verb);
        for field in ["image", "imagePullPolicy", "envFrom"] {
            ours[field] = container[field].clone();
        }
        for field in ["runAsUser", "runAsGroup", "runAsNonRoot"] {
            ours["securityContext"][field] = container["securityContext"][field].clone();
        }
        let theirs = items(&container["env"]).filter(|it| it["name"] != "NVIDIA_VISIBLE_DEVICES");
        ours["env"] = theirs.chain(items(&self.base["env"])).cloned().collect();
        ours
    }

    /// Adds `matchFields` or `matchExpressions` that its node must meet, whichever term admits that node.
    pub fn require(&mut self, kind: &str, rules: &[Value]) -> Result<(), Finding> {
        let required = "requiredDuringSchedulingIgnoredDuringExecution";
        let path = ["affinity", "nodeAffinity", required, "nodeSelectorTerms"];
        let terms = list(&mut self.spec, &path)?;
        if terms.is_empty() {
            terms.push(json!({}));
        }
        for term in terms {
            list(term, &[kind])?.extend_from_slice(rules);
        }
        Ok(())
    }

    pub fn into_pod(mut self) -> Result<Value, Finding> {
        let mut install = self.init_container("gpuprof-runner", &[]);
        install["command"] = json!(["/usr/local/bin/gpuprof-runner", "--dir", MOUNT, "install"]);
        gpuprof_session::secrets::mirror(self.main(), &mut install);
        install["args"] = self.install_args.into();
        let ours = [install].into_iter().chain(self.init);
        list(&mut self.spec, &["initContainers"])?.splice(..0, ours);
        Ok(json!({"apiVersion": "v1", "kind": "Pod", "metadata": self.metadata, "spec": self.spec}))
    }
}

/// The `runAsUser` that applies to a container of the pod with this spec.
pub fn user_of(container: &Value, spec: &Value) -> Option<u64> {
    let user = |owner: &Value| owner["securityContext"]["runAsUser"].as_u64();
    user(container).or_else(|| user(spec))
}
