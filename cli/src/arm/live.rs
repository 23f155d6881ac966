//! Arms or disarms a workload in place, and follows its rollout.

use std::io::{self, IsTerminal, Write};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use gpuprof_session::arming;
use gpuprof_session::json::{items, name};
use kube::Client;
use kube::api::{DeleteParams, ListParams, Preconditions};
use serde_json::{Value, json};

use super::change::Change;
use super::check::{try_images, try_pod};
use super::flags::{How, Subject};
use super::images::Finder;
use super::rollout::{self, Progress};
use super::target::{self, Target};
use crate::answer::Answer;
use crate::screen::{Mark, Screen};
use crate::{cluster, invocation};

/// For a template that others keep changing.
const ATTEMPTS: usize = 5;
const POLL: Duration = Duration::from_secs(1);
const OTHER_IMAGES: &str = "--runner-image, --tool-image and --pull-secret can give other images.";

/// A template that `arm` has changed.
struct Replaced {
    before: Value,
    /// The whole workload, as it was stored.
    after: Value,
}

struct Work<'a> {
    client: Client,
    target: &'a Target,
    subject: &'a Subject,
    screen: Screen,
    may_restart: bool,
}

enum Ending {
    Over(Answer),
    Stuck(String),
}

pub async fn arm(target: &Target, subject: &Subject, how: &How) -> Result<Answer> {
    let mut work = Work::new(target, subject).await?;
    let earlier_pods = work.pods(&target::selection(&work.get().await?)?).await;
    let earlier_pods = earlier_pods.map_err(cluster::explain)?;
    let armed = work.arm(how, &earlier_pods).await;
    let Some(replaced) = armed.with_context(|| format!("cannot arm {target}"))? else {
        work.screen.say(&format!("{target} is armed already."));
        return Ok(Answer::Fine);
    };
    match work.follow(true, Some(&earlier_pods)).await? {
        Ending::Over(Answer::Fine) => {
            let capture = work.command("capture");
            work.screen
                .say(&format!("{target} is armed. To record it: {capture}"));
            Ok(Answer::Fine)
        }
        Ending::Over(answer) => {
            work.screen
                .say(&format!("To undo it: {}", work.command("disarm")));
            Ok(answer)
        }
        Ending::Stuck(why) => {
            work.screen.step(Mark::Failed, "Rollout", &why);
            work.screen
                .say(&format!("Changing it back. {OTHER_IMAGES}"));
            let undone = work.undo(&replaced).await;
            let is_armed = undone.with_context(|| format!("{target} is still armed"))?;
            work.follow(is_armed, None).await?;
            Ok(Answer::Bad)
        }
    }
}

pub async fn disarm(target: &Target, subject: &Subject) -> Result<Answer> {
    let mut work = Work::new(target, subject).await?;
    if !work
        .disarm()
        .await
        .with_context(|| format!("cannot disarm {target}"))?
    {
        work.screen.say(&format!("{target} is not armed."));
        return Ok(Answer::Fine);
    }
    match work.follow(false, None).await? {
        Ending::Over(answer) => Ok(answer),
        Ending::Stuck(why) => bail!(why),
    }
}

impl<'a> Work<'a> {
    async fn new(target: &'a Target, subject: &'a Subject) -> Result<Self> {
        Ok(Self {
            client: subject.connection.client().await?,
            target,
            subject,
            screen: Screen::new(),
            may_restart: subject.yes,
        })
    }

    /// None if the template stays as it is.
    async fn arm(&mut self, how: &How, pods: &[Value]) -> Result<Option<Replaced>> {
        let (client, target) = (self.client.clone(), self.target);
        let mut finder = Finder::new(&self.subject.connection);
        finder.look_for_openshift(&client).await?;
        for _ in 0..ATTEMPTS {
            let seen = self.get().await?;
            let template = &seen["spec"]["template"];
            if arming::is_armed(template) && !how.is_given() {
                return Ok(None);
            }
            check_unowned(&seen, "arm")?;
            let change = Change::of(template, how, false)?;
            ensure!(
                !change.ignores_command,
                "container {} has a command of its own: leave out what follows --",
                change.container
            );
            let plain_pod = try_pod(&client, &seen, &change.plain).await?;
            let images = finder
                .find(template, &change.choices, plain_pod.is_ok())
                .await?;
            let armed = change.armed(&images, plain_pod.as_ref().ok())?;
            // Only with the server's defaults can it be compared.
            match target
                .replace_template(&client, &seen, &armed, true)
                .await?
            {
                Some(tried) if tried["spec"]["template"] == *template => return Ok(None),
                Some(_) => {}
                None => continue,
            }
            match try_pod(&client, &seen, &armed).await? {
                Ok(_) => self.screen.step(Mark::Done, "Check", "the cluster admits the armed pod"),
                // Such as a quota that the running pods fill.
                Err(why) if plain_pod.as_ref().err() == Some(&why) => self.screen.say(&format!(
                    "The armed pod could not be checked in full, since a pod of the present template gets the same answer: {why}"
                )),
                Err(why) => bail!("the cluster would refuse its pods, so nothing was changed: {why}"),
            }
            self.ask(&format!(
                "Container {} will start under nsys from {}, which takes about 600 MB of its memory for each process that uses CUDA.",
                change.container, images.tool
            ))?;
            self.screen.step(
                Mark::Waiting,
                "Images",
                "starting them in a pod of their own",
            );
            // Another node may have another architecture, or reach other registries.
            let node = pods.iter().find_map(|it| it["spec"].get("nodeName"));
            match try_images(&client, &seen, &armed, node, &images, self.subject.timeout).await {
                Ok(Ok(())) => self.screen.step(Mark::Done, "Images", "both start"),
                Ok(Err(why)) => {
                    bail!("its images do not start, so nothing was changed: {why}\n{OTHER_IMAGES}")
                }
                Err(why) => self
                    .screen
                    .say(&format!("The images could not be tried first: {why:#}")),
            }
            let stored = target.replace_template(&client, &seen, &armed, false);
            if let Some(after) = stored.await? {
                let before = template.clone();
                return Ok(Some(Replaced { before, after }));
            }
        }
        bail!("something else keeps changing its pod template")
    }

    /// Puts the last template back, which restarts no pod that still has it. If another has changed the new one
    /// meanwhile, disarms that. Returns whether the workload is left armed.
    async fn undo(&mut self, Replaced { before, after }: &Replaced) -> Result<bool> {
        let stored = (self.target).replace_template(&self.client, after, before, false);
        match stored.await? {
            Some(_) => Ok(arming::is_armed(before)),
            None => self.disarm().await.map(|_| false),
        }
    }

    /// Returns whether that changed the template.
    async fn disarm(&mut self) -> Result<bool> {
        for _ in 0..ATTEMPTS {
            let seen = self.get().await?;
            let mut template = seen["spec"]["template"].clone();
            if arming::disarm(&mut template).is_none() {
                return Ok(false);
            }
            check_unowned(&seen, "disarm")?;
            self.ask("The program will start without nsys.")?;
            let stored = self
                .target
                .replace_template(&self.client, &seen, &template, false);
            if stored.await?.is_some() {
                return Ok(true);
            }
        }
        bail!("something else keeps changing its pod template")
    }

    fn ask(&mut self, effect: &str) -> Result<()> {
        if !self.may_restart {
            ensure!(
                io::stdin().is_terminal(),
                "that restarts its pods, and there is no terminal to ask on: pass --yes"
            );
            self.screen.say(effect);
            let (target, namespace) = (self.target, self.client.default_namespace());
            write!(
                io::stderr(),
                "Restart the pods of {target} in namespace {namespace}? [y/N] "
            )?;
            let mut answer = String::new();
            io::stdin().read_line(&mut answer)?;
            self.may_restart = ["y", "yes"].contains(&&*answer.trim().to_lowercase());
        }
        ensure!(self.may_restart, "you declined, so nothing was changed");
        Ok(())
    }

    /// After arming, takes the pods that were there before, whose troubles are not this rollout's.
    async fn follow(&self, is_armed: bool, earlier_pods: Option<&[Value]>) -> Result<Ending> {
        let started = Instant::now();
        let selection = target::selection(&self.get().await?)?;
        loop {
            let progress = match self.look(&selection, is_armed, earlier_pods).await {
                Ok(progress) => progress,
                Err(error) if matches!(&error, kube::Error::Api(it) if it.code < 429) => {
                    return Err(self.target.explain(&self.client, error));
                }
                Err(error) => {
                    Progress::Waiting(format!("for the cluster: {}", cluster::reason(error)))
                }
            };
            let is_late = started.elapsed().as_secs() >= self.subject.timeout.into();
            let (mark, text, answer) = match progress {
                Progress::Waiting(text) if !is_late => {
                    self.screen.step(Mark::Waiting, "Rollout", &text);
                    tokio::time::sleep(POLL).await;
                    continue;
                }
                Progress::Waiting(text) => (
                    Mark::Failed,
                    format!("not over within --timeout, and goes on: {text}"),
                    Answer::Undecided,
                ),
                Progress::Done => (Mark::Done, "all pods are updated".into(), Answer::Fine),
                Progress::Held(why) => (
                    Mark::Done,
                    format!("the template is changed, but {why}"),
                    Answer::Fine,
                ),
                Progress::Failed(why) => (Mark::Failed, why, Answer::Bad),
                Progress::Stuck(why) => return Ok(Ending::Stuck(why)),
            };
            self.screen.step(mark, "Rollout", &text);
            return Ok(Ending::Over(answer));
        }
    }

    async fn look(
        &self,
        selection: &ListParams,
        is_armed: bool,
        earlier_pods: Option<&[Value]>,
    ) -> kube::Result<Progress> {
        let workload = self.target.get(&self.client).await?;
        if arming::is_armed(&workload["spec"]["template"]) != is_armed {
            return Ok(Progress::Failed("something else has changed the template back, as a GitOps tool would: change its manifest with -f".into()));
        }
        let uid = |object: &Value| object["metadata"]["uid"].as_str().map(str::to_owned);
        for pod in self.pods(selection).await? {
            let Some(why) = rollout::stuck(&pod) else {
                continue;
            };
            let is_new = |earlier: &[Value]| earlier.iter().all(|it| uid(it) != uid(&pod));
            if earlier_pods.is_some_and(is_new) {
                return Ok(Progress::Stuck(why));
            }
            // A StatefulSet waits for ever for a pod that never was ready, even once its template is mended.
            let mut owners = items(&pod["metadata"]["ownerReferences"]);
            let is_its_own = owners.any(|it| it["uid"] == workload["metadata"]["uid"]);
            if workload["kind"] == "StatefulSet" && is_its_own && rollout::is_observed(&workload) {
                let this_one = DeleteParams::default().preconditions(Preconditions {
                    uid: uid(&pod),
                    resource_version: None,
                });
                match target::pods(&self.client)
                    .delete(name(&pod["metadata"]), &this_one)
                    .await
                {
                    Err(kube::Error::Api(status)) if [404, 409].contains(&status.code) => {}
                    other => drop(other?),
                }
            }
        }
        Ok(rollout::progress(&workload))
    }

    async fn get(&self) -> Result<Value> {
        let found = self.target.get(&self.client).await;
        found.map_err(|error| self.target.explain(&self.client, error))
    }

    async fn pods(&self, selection: &ListParams) -> kube::Result<Vec<Value>> {
        let found = target::pods(&self.client).list(selection).await?;
        Ok(found.iter().map(|pod| json!(pod)).collect())
    }

    fn command(&self, verb: &str) -> String {
        let flags = self.subject.connection.repeated();
        format!("{} {verb} {}{flags}", invocation::name(), self.target)
    }
}

fn check_unowned(workload: &Value, verb: &str) -> Result<()> {
    let mut owners = items(&workload["metadata"]["ownerReferences"]);
    if let Some(owner) = owners.find(|it| it["controller"] == true) {
        let kind = owner["kind"].as_str().unwrap_or_default();
        bail!(
            "it belongs to {kind} {}, which would change it back: give that one's manifest to `{} {verb} -f`",
            name(owner),
            invocation::name()
        );
    }
    Ok(())
}
