//! The controller's I/O: it reads what [`Decision`] needs, and carries out what that says.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use futures::channel::mpsc::UnboundedReceiver;
use gpuprof_crds::{ProfilingNode, ProfilingSession, SESSION_LABEL};
use jiff::Timestamp;
use k8s_openapi::api::core::v1::{Event, Pod};
use kube::api::{DeleteParams, ListParams, Preconditions};
use kube::core::DeserializeGuard;
use kube::runtime::controller;
use kube::runtime::reflector::ObjectRef;
use kube::{Api, Client, ResourceExt};
use serde_json::json;
use tokio::sync::Mutex;

use super::attach;
use super::copy::source;
use super::create::PodCreator;
use super::decide::cleanup::{self, Next, POLL};
use super::decide::observed::{Action, Observed};
use super::decide::restore::Search;
use super::decide::{Decision, waiting};
use super::placement::budget;
use super::placement::candidates::Candidates;
use super::placement::fit::needs_of;
use super::pod::template::Template;
use super::queue::wants::Wants;
use super::queue::{Place, Report};
use super::turns::Turns;
use super::write::{StatusWriter, refuse_unreadable, write_grants};
use crate::api::{patch_spec, run_controller};
use crate::caches::Caches;
use crate::config::Config;
use crate::metrics::Finished;
use crate::objects::{Session, node_of};
use crate::reports::context::Reports;
use crate::reports::{self, restore};

/// The requeue of a dry run while another is under way.
const DRY_RUN_RETRY: Duration = Duration::from_millis(500);

pub struct Sessions {
    client: Client,
    config: Arc<Config>,
    caches: Arc<Caches>,
    reports: Arc<Reports>,
    turns: Arc<Turns>,
    creator: PodCreator,
    writer: StatusWriter,
    /// A dry run lists every enabled Node, so one runs at a time.
    dry_run: Mutex<()>,
    /// Makes looking at members' nodes and writing their grants one step.
    granting: Mutex<()>,
    leading_since: Timestamp,
}

impl Sessions {
    pub fn new(
        client: &Client,
        config: &Arc<Config>,
        caches: &Arc<Caches>,
        reports: &Arc<Reports>,
        turns: Arc<Turns>,
        finished: Finished,
    ) -> Arc<Self> {
        Arc::new(Self {
            client: client.clone(),
            config: Arc::clone(config),
            caches: Arc::clone(caches),
            reports: Arc::clone(reports),
            turns,
            creator: PodCreator {
                client: client.clone(),
                config: Arc::clone(config),
                caches: Arc::clone(caches),
                candidates: Candidates::new(&caches.indexes),
                devices: Mutex::default(),
            },
            writer: StatusWriter::new(client, finished),
            dry_run: Mutex::default(),
            granting: Mutex::default(),
            leading_since: Timestamp::now(),
        })
    }

    pub async fn control(self: Arc<Self>, queue: UnboundedReceiver<ObjectRef<Session>>) {
        let reconcile = |session| Arc::clone(&self).reconcile(session);
        run_controller(self.caches.sessions.clone(), queue, 32, POLL, reconcile).await;
    }

    async fn reconcile(self: Arc<Self>, cached: Arc<Session>) -> Result<controller::Action> {
        let (namespace, name) = (cached.namespace().unwrap_or_default(), cached.name_any());
        let api = Api::<Session>::namespaced(self.client.clone(), &namespace);
        // The cache may not have our own last write yet, and we would then create a second pod.
        let session = match api.get_opt(&name).await? {
            Some(DeserializeGuard(Ok(session)))
                if session.metadata.deletion_timestamp.is_none() =>
            {
                session
            }
            Some(DeserializeGuard(Err(invalid))) => {
                refuse_unreadable(&self.client, &invalid.metadata, &invalid.error).await?;
                return Ok(controller::Action::await_change());
            }
            _ => return Ok(controller::Action::await_change()),
        };
        let is_final = session.status.iter().any(|it| it.phase.is_final());
        // Waiting for the lock would keep one of the controller's few slots from real sessions.
        let turn = (session.spec.is_dry_run() && !is_final).then(|| self.dry_run.try_lock());
        if matches!(turn, Some(Err(_))) {
            return Ok(controller::Action::requeue(DRY_RUN_RETRY));
        }

        let uid = session.uid().unwrap_or_default();
        let result = self.advance(session).await;
        if result.is_err() {
            // The others must not wait for a session that gets nowhere.
            self.turns
                .with(|queue| queue.report(&uid, Report::default()));
        }
        result
    }

    async fn advance(&self, session: ProfilingSession) -> Result<controller::Action> {
        let (client, caches, config) = (&self.client, &self.caches, &self.config);
        let namespace = session.namespace().unwrap_or_default();
        let uid = session.uid().unwrap_or_default();
        let (mut observed, mut granting) = (self.observe(&session).await?, None);
        if let Some(attach) = &session.spec.attach
            && matches!(
                Decision::new(&session, &observed, config, Timestamp::now()).advance(),
                Some(Action::Grants(_))
            )
        {
            granting = Some(self.granting.lock().await);
            observed.attached =
                attach::observe(client, caches, config, &session, attach, true).await?;
        }
        let mut decision = Decision::new(&session, &observed, config, Timestamp::now());
        let mut action = decision.advance();
        while let Some(next) = action.take() {
            match next {
                Action::CreatePod(wanted) => {
                    let no_room = self.reports.nodes_without_room(&namespace);
                    let creation = self.creator.create(&decision, &wanted, &no_room).await?;
                    action = decision.after_creation(wanted, creation);
                }
                // Time alone can make them due between the two decisions. The next reconcile looks afresh.
                Action::Grants(_) if session.spec.attach.is_some() && granting.is_none() => {
                    return Ok(controller::Action::requeue(Duration::ZERO));
                }
                Action::Grants(writes) => write_grants(client, writes).await?,
                Action::Summarise {
                    summaries,
                    is_last_try,
                } => {
                    let reader = &self.reports.reader;
                    let stored =
                        reports::summary::store(reader, &namespace, summaries, is_last_try).await;
                    decision
                        .after_summary(stored.map_err(|error| format!("{error:#}")), is_last_try);
                }
            }
        }
        drop(granting);
        let report = decision.report();
        let is_held = decision.is_held() && !report.has_pod && !decision.status.phase.is_final();
        self.turns.with(|queue| queue.report(&uid, report));
        let is_fresh = decision.has_fresh_files();
        let awaits_copy = reports::track(&self.reports, &session, &mut decision.status, is_fresh)?;
        let status = decision.conclude(awaits_copy);
        let session = self.writer.write(session, status).await?;

        // Only after the write: a status that still needed a deleted pod would report it as lost.
        for pod in cleanup::unneeded_pods(&session, &observed, awaits_copy) {
            let (name, uid) = (pod.name_any(), pod.uid().unwrap_or_default());
            gpuprof_cluster::delete_pod(client, &namespace, &name, &uid, None).await?;
        }
        for pod_uid in cleanup::abandoned_grants(&session, &observed) {
            let node = observed.node.as_ref().map(ResourceExt::name_any);
            let removal = json!({"grants": {pod_uid: null}});
            patch_spec(client, &node.unwrap_or_default(), removal).await?;
        }
        if is_held {
            let after = cleanup::while_held(&session, Timestamp::now());
            return Ok(controller::Action::requeue(after));
        }
        restore::note_result(client, &session).await;
        match cleanup::next(&session, config, Timestamp::now()) {
            Next::Requeue(after) => return Ok(controller::Action::requeue(after)),
            Next::AwaitChange => {}
            Next::Delete => {
                let params = DeleteParams::default().preconditions(Preconditions {
                    uid: session.uid(),
                    resource_version: None,
                });
                let api = Api::<Session>::namespaced(client.clone(), &namespace);
                api.delete(&session.name_any(), &params).await?;
            }
        }
        Ok(controller::Action::await_change())
    }

    /// Reads each part of [`Observed`] only when its comment says that it is filled.
    async fn observe(&self, session: &ProfilingSession) -> Result<Observed> {
        let (client, namespace) = (&self.client, session.namespace().unwrap_or_default());
        let (uid, status) = (session.uid().unwrap_or_default(), session.status.clone());
        let (status, mut observed) = (status.unwrap_or_default(), Observed::default());
        if let Some(folder) = restore::earlier_uid(session) {
            let found = restore::find_result(&self.reports, session, &folder).await;
            observed.search = Some(Search {
                found: found.map_err(|error| format!("{error:#}")),
                leading_since: self.leading_since,
            });
        }
        if let Some(attach) = &session.spec.attach {
            observed.attached =
                attach::observe(client, &self.caches, &self.config, session, attach, false).await?;
            if status.members.is_empty() {
                observed.bytes_kept = self.reports.bytes_kept_by(&namespace);
            }
            return Ok(observed);
        }
        let recorded = status.pod.and_then(|pod| pod.uid);
        if let Some(of) = &session.spec.copy_of
            && recorded.is_none()
            && !status.phase.is_final()
        {
            observed.copy = Some(source::copy_workload(client, session, of.clone()).await?);
        }

        let labelled = ListParams::default().labels(&format!("{SESSION_LABEL}={uid}"));
        let pods = Api::<Pod>::namespaced(client.clone(), &namespace);
        let mut pods = pods.list(&labelled).await?.items;
        pods.retain(|pod| pod.owner_references().iter().any(|owner| owner.uid == uid));
        let index = pods.iter().position(|pod| pod.uid() == recorded);
        (observed.pod, observed.other_pods) = (index.map(|it| pods.swap_remove(it)), pods);

        let pod = observed.pod.as_ref();
        if let Some(name) = pod.and_then(node_of).or(status.node.as_deref()) {
            let nodes = Api::<ProfilingNode>::all(client.clone());
            observed.node = nodes.get_opt(name).await?;
        }
        if !status.phase.is_final() && pod.and_then(node_of).is_none() {
            let template = Template::of(&session.spec, observed.copy.iter().flatten().next());
            observed.eligible = self.creator.candidates.eligible(&template, pod);
            if pod.is_none() && self.config.max_namespace_mib > 0 {
                observed.bytes_kept = self.reports.bytes_kept_by(&namespace);
            }
        }
        let events = async |pod: &Pod, filter: &str| {
            let uid = pod.uid().unwrap_or_default();
            let about = ListParams::default().fields(&format!("{filter}involvedObject.uid={uid}"));
            let events = Api::<Event>::namespaced(client.clone(), &namespace);
            events.list(&about).await.map(|list| list.items)
        };
        if let Some(pod) = pod.filter(|pod| waiting::lacks_sandbox(pod)) {
            observed.warnings = events(pod, "type=Warning,").await?;
        }
        if let Some(pod) = pod.filter(|pod| waiting::scheduler_message(pod).is_some()) {
            observed.scheduling = events(pod, "").await?;
        }
        if let Some(node) = pod.and_then(budget::awaited) {
            observed.awaited_budget = self.caches.indexes.budget_spent.lock().get(node).cloned();
        }
        if !status.phase.is_final() && !session.spec.is_dry_run() {
            observed.place = self.ask_queue(session, &observed).await?;
        }
        Ok(observed)
    }

    async fn ask_queue(&self, session: &ProfilingSession, observed: &Observed) -> Result<Place> {
        let (uid, mut reread) = (session.uid().unwrap_or_default(), None);
        // A new leader has not seen the template of a copy whose pod waits for a node.
        if let Some(of) = &session.spec.copy_of
            && observed.pod.iter().any(|pod| node_of(pod).is_none())
            && self.turns.with(|queue| queue.lacks_wants(&uid))
        {
            reread = Some(source::copy_workload(&self.client, session, of.clone()).await?);
        }
        let copy = observed.copy.iter().chain(&reread).flatten().next();
        let may_pause = needs_of(&session.spec).counters;
        let wants = Wants::of(session, &Template::of(&session.spec, copy), may_pause);
        Ok(self.turns.with(|queue| queue.ask(&uid, wants)))
    }
}

#[cfg(test)]
mod tests;
