//! What the flags make of one pod template. No I/O.

use anyhow::{Context, Result, anyhow};
use gpuprof_crds::{is_gpu_resource, quantity};
use gpuprof_session::arming::{self, Arming, Choices};
use gpuprof_session::json::{items, name, words};
use serde_json::Value;

use super::flags::How;

/// KubeRay makes a container's command into the first step of a script that starts Ray, unless the command has the
/// words `ray start`. This is the same script, which so comes under nsys as a whole.
const RAY: [&str; 4] = [
    "/bin/bash",
    "-c",
    r#"eval "$*" && ulimit -n ${RAY_START_ULIMIT_OPEN_FILES:-65536}; eval "exec $KUBERAY_GEN_RAY_START_CMD""#,
    "ray start",
];

#[derive(Clone, Default)]
pub struct Images {
    pub runner: String,
    pub tool: String,
    pub pull_secrets: Vec<String>,
    /// Whether OpenShift chooses the user that they run as.
    pub openshift: bool,
    pub architecture: Option<String>,
}

pub struct Change {
    /// The template with nothing of ours.
    pub plain: Value,
    pub container: String,
    /// Whether the flags gave a command to a container that keeps its own.
    pub ignores_command: bool,
    words: Vec<String>,
    pub choices: Choices,
}

impl Change {
    /// Fails if the template cannot be armed. `ray_starts_it` where KubeRay would write its first container's command.
    pub fn of(template: &Value, how: &How, ray_starts_it: bool) -> Result<Self> {
        let mut plain = template.clone();
        let earlier = arming::disarm(&mut plain).unwrap_or_default();
        let containers = || items(&plain["spec"]["containers"]);
        let named = |wanted: &str| containers().find(|it| name(it) == wanted);
        let container = (how.container.as_deref())
            .or_else(|| named(&earlier.container).map(name))
            .or_else(|| {
                containers()
                    .find(|it| asks_for_gpu(&it["resources"]))
                    .map(name)
            })
            .context("none of its containers asks for a GPU: name one with --container")?;
        let own = named(container).unwrap_or(&Value::Null);
        let line = || words(&own["command"]).chain(words(&own["args"]));
        let starts_ray = line().any(|it| it.contains("ray start"));
        let words = if ray_starts_it && !starts_ray && containers().next() == Some(own) {
            RAY.map(String::from).to_vec()
        } else if words(&own["command"]).next().is_some() {
            Vec::new()
        } else if how.command.is_empty() && earlier.container == container {
            earlier.words
        } else {
            // The kubelet expands $(NAME).
            how.command.iter().map(|it| it.replace('$', "$$")).collect()
        };
        let container = container.to_owned();
        let change = Self {
            plain,
            container,
            ignores_command: !how.command.is_empty() && words.is_empty(),
            words,
            choices: how.over(earlier.choices),
        };
        change.armed(&Images::default(), None)?;
        Ok(change)
    }

    /// `admitted` is the plain template's pod, as the API server would store it.
    pub fn armed(&self, images: &Images, admitted: Option<&Value>) -> Result<Value> {
        let how = Arming {
            container: &self.container,
            runner_image: &images.runner,
            tool_image: &images.tool,
            pull_secrets: &images.pull_secrets,
            words: self.words.clone(),
            choices: self.choices.clone(),
            admitted,
            openshift: images.openshift,
            architecture: images.architecture.as_deref(),
        };
        arming::arm(&self.plain, &how).map_err(|why| anyhow!(why))
    }
}

pub fn asks_for_gpu(resources: &Value) -> bool {
    let amounts = ["limits", "requests"].map(|it| resources[it].as_object());
    let is_none =
        |amount: &Value| amount.as_f64().or_else(|| quantity(amount.as_str()?)) == Some(0.0);
    let mut amounts = amounts.into_iter().flatten().flatten();
    amounts.any(|(name, amount)| is_gpu_resource(name) && !amount.is_null() && !is_none(amount))
        || !resources["claims"][0].is_null()
}
