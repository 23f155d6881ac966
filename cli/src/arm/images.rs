//! Finds the images to arm with: from the flags, or else from the installed chart.

use anyhow::{Context, Result, bail};
use gpuprof_crds::PreviewImages;
use gpuprof_session::arming::Choices;
use kube::Client;
use serde_json::{Value, json};

use super::change::Images;
use crate::cluster::{self, ClusterFlags};
use crate::output;
use crate::run::dry_run;
use crate::session::{self, Sessions};

pub struct Finder<'a> {
    connection: &'a ClusterFlags,
    /// By the session that asked.
    answers: Vec<(Value, PreviewImages)>,
    openshift: bool,
}

impl<'a> Finder<'a> {
    pub fn new(connection: &'a ClusterFlags) -> Self {
        Self {
            connection,
            answers: Vec::new(),
            openshift: false,
        }
    }

    /// Anyone may list a cluster's API groups.
    pub async fn look_for_openshift(&mut self, client: &Client) -> Result<()> {
        let served = client.list_api_groups().await.map_err(cluster::explain)?;
        self.openshift |= (served.groups.iter()).any(|it| it.name == "security.openshift.io");
        Ok(())
    }

    /// `knows_account` if the secrets of the pod's service account are known, and so can be kept.
    pub async fn find(
        &mut self,
        template: &Value,
        how: &Choices,
        knows_account: bool,
    ) -> Result<Images> {
        let spec = &template["spec"];
        let chart = if how.runner_image.is_some() && how.tool_image.is_some() {
            PreviewImages::default()
        } else {
            let answer = self.ask(&spec["nodeSelector"], how).await;
            answer.context("cannot find the images to arm with, which --runner-image and --tool-image can give")?
        };
        let mut pull_secrets = how.pull_secrets.clone();
        if pull_secrets.is_empty() && (knows_account || spec["imagePullSecrets"][0].is_object()) {
            pull_secrets = chart.pull_secrets;
        } else if pull_secrets.is_empty() && !chart.pull_secrets.is_empty() {
            output::warn(&format!(
                "The chart's pull secrets ({}) are left out, since they would hide those of the pod's service account. Add them to that account, or give all that the pod needs with --pull-secret.",
                chart.pull_secrets.join(", ")
            ));
        }
        Ok(Images {
            runner: how.runner_image.clone().unwrap_or(chart.runner),
            tool: how.tool_image.clone().or(chart.tool).unwrap_or_default(),
            pull_secrets,
            openshift: self.openshift || how.openshift,
            architecture: chart.architecture.filter(|_| how.runner_image.is_none()),
        })
    }

    /// A tenant can read neither the chart nor the nodes, so the operator is asked through a dry run.
    async fn ask(&mut self, selector: &Value, how: &Choices) -> Result<PreviewImages> {
        let labels = selector.as_object().cloned().unwrap_or_default();
        let mut question = dry_run::plain_session("nsys", labels.into());
        match (&how.tool_version, &how.tool_image) {
            (Some(version), _) => question["spec"]["tool"] = json!({"version": version}),
            (_, Some(image)) => question["spec"]["tool"] = json!({"image": image}),
            _ => {}
        }
        if let Some((_, known)) = self.answers.iter().find(|(asked, _)| *asked == question) {
            return Ok(known.clone());
        }
        let sessions = Sessions::connect(self.connection).await?;
        self.look_for_openshift(&sessions.client).await?;
        let answer = dry_run::ask(&sessions, &question).await?;
        let preview = session::status(&answer).preview.unwrap_or_default();
        let images = preview
            .images
            .context("the cluster's gpuprof is too old to arm pods")?;
        if images.tool.is_none() {
            let cause = preview.cause.as_ref().map(output::finding);
            bail!("the chart has no such nsys\n{}", cause.unwrap_or_default());
        }
        self.answers.push((question, images.clone()));
        Ok(images)
    }
}
