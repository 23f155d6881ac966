//! Folds the members' statuses and files into their session's.

use gpuprof_crds::{
    Artifact, CounterCheck, Member, Paused, Phase, ProfilingSessionStatus, Release, whole_seconds,
};
use gpuprof_diagnosis::{Code, Finding};
use gpuprof_session::wire::FileKind;
use itertools::Itertools;
use kube::ResourceExt;

use crate::session::decide::Decision;
use crate::session::decide::ending::finish;
use crate::session::decide::observed::Action;

/// How many members a session's cause names. Each has its own in `members`.
const MEMBERS_NAMED: usize = 10;
/// For how long after the window the members' summaries are asked for again.
const SUMMARY_PATIENCE_SECONDS: i64 = 300;

impl Decision<'_> {
    /// May ask for the summary, once every member has finished.
    pub(super) fn describe_members(&mut self) -> Option<Action> {
        let alone = Vec::from_iter(self.status.members.iter().map(|it| self.summarised(it)));
        self.status.paused = paused_for_any(&self.status.members);
        let release = alone.iter().map(|it| it.release).max_by_key(concern);
        self.status.release = release.flatten();
        if self.status.phase.is_final() {
            return None;
        }
        let counters = alone.iter().filter_map(|it| it.counters).max_by_key(doubt);
        self.status.counters = counters.or(self.status.counters);
        let first = self.status.members.first()?.clone();
        if let Some(run) = self.run_of(&first) {
            (self.status.gpus, self.status.tool) = (run.gpus.clone(), run.tool.clone());
            self.status.summary.clone_from(&run.summary);
            self.status.budget_seconds = run.limit_seconds.filter(|_| run.cut_by_budget);
        }
        if self.requirements.needs.report.is_none() {
            self.status.tool = Some(ProfilingSessionStatus::MANUAL.into());
        }
        self.status.node = first.node;
        let starts = alone.into_iter().filter_map(|it| it.started_at);
        self.status.started_at = starts.map(|it| it.0).min().map(whole_seconds);

        if let Some(least) = self.unfinished().map(|it| it.phase).min() {
            self.status.phase = match self.status.started_at {
                Some(_) => least.max(Phase::Profiling),
                None => least,
            };
            let waiting = self.unfinished().filter(|it| it.cause.is_some());
            self.status.cause = self.named(&waiting.collect_vec(), "wait");
            return None;
        }
        (self.status.phase, self.status.cause) = (Phase::Releasing, None);
        if self.status.artifacts.is_empty() {
            let summaries = self.summaries();
            if summaries.iter().any(|(_, file)| file.is_some()) {
                let window = i64::from(self.requirements.needs.least_seconds);
                let is_late = |it: &Member| self.has_run_for(it, window + SUMMARY_PATIENCE_SECONDS);
                let is_last_try = self.session.spec.cancel == Some(true)
                    || self.status.started_at.is_none()
                    || self.status.members.iter().any(is_late);
                return Some(Action::Summarise {
                    summaries,
                    is_last_try,
                });
            }
            self.status.artifacts = self.files();
        }
        self.end_session();
        None
    }

    /// Records what came of [`Action::Summarise`]: the summary's file, or why there is none.
    pub fn after_summary(&mut self, summary: Result<Artifact, String>, is_last_try: bool) {
        let mut files = self.files();
        match summary {
            Ok(summary) => {
                // An only member's own summary had the same name.
                files.retain(|it| it.name != summary.name);
                files.push(summary);
            }
            // The error's text may differ at each retry, and each new status would trigger the next at once.
            Err(_) if !is_last_try => return,
            Err(error) => tracing::warn!(
                session = self.session.name_any(),
                error,
                "cannot store the summary"
            ),
        }
        self.status.artifacts = files;
        self.end_session();
    }

    fn end_session(&mut self) {
        let all = || self.status.members.iter();
        let has_summary = |it: &Artifact| it.name == FileKind::Summary.file_name();
        let failed = all().filter(|it| it.phase == Phase::Failed).collect_vec();
        let cause = if let Some(cancelled) = all().find(|it| it.phase == Phase::Cancelled) {
            cancelled.cause.clone()
        } else if !failed.is_empty() {
            self.named(&failed, "failed")
        } else if self.requirements.needs.report.is_some()
            && !self.status.artifacts.iter().any(has_summary)
        {
            let summary = "The members' reports are kept, but no node could store their summary.";
            Some(Finding::new(Code::REPORT_NOT_STORED, summary))
        } else {
            None
        };
        finish(&mut self.status, cause);
    }

    /// The first of these members' causes, with their names.
    fn named(&self, members: &[&Member], verb: &str) -> Option<Finding> {
        let (first, all) = (members.first()?, self.status.members.len());
        let mut cause = first.cause.clone()?;
        // A cause that all share, such as a refusal of the whole session, is no one pod's.
        if members.len() == all && members.iter().all(|it| it.cause == first.cause) {
            return Some(cause);
        }
        cause.summary = format!("Pod {}: {}", first.pod, cause.summary);
        let code = |it: &Member| it.cause.iter().map(|it| it.code.to_string()).join("");
        let mut names = members
            .iter()
            .take(MEMBERS_NAMED)
            .map(|it| format!("{} ({})", it.pod, code(it)));
        let more = if members.len() > MEMBERS_NAMED {
            " and others"
        } else {
            ""
        };
        let count = members.len();
        Some(cause.with_evidence(format!(
            "{count} of {all} members {verb}: {}{more}",
            names.join(", ")
        )))
    }

    /// Only under the names that were granted, so that no node can pass a file off as another member's.
    fn file_of(&self, member: &Member, kind: FileKind) -> Option<Artifact> {
        let name = self.prefix_of(member) + kind.file_name();
        let file = self
            .run_of(member)?
            .artifacts
            .iter()
            .find(|it| it.name == name)?;
        Some(Artifact {
            location: Artifact::node_location(member.node.as_ref()?, &self.session.uid()?, &name),
            ..file.clone()
        })
    }

    fn files(&self) -> Vec<Artifact> {
        let all = self.status.members.iter().cartesian_product(FileKind::ALL);
        all.filter_map(|(member, kind)| self.file_of(member, kind))
            .collect()
    }

    fn summaries(&self) -> Vec<(Member, Option<Artifact>)> {
        let with_file = |it: &Member| (it.clone(), self.file_of(it, FileKind::Summary));
        self.status.members.iter().map(with_file).collect()
    }
}

/// One entry for each collector: from its first pause on any node to its last return.
fn paused_for_any(members: &[Member]) -> Vec<Paused> {
    let mut all: Vec<Paused> = Vec::new();
    for next in members
        .iter()
        .flat_map(|it| &it.paused)
        .sorted_by_key(|it| it.from.0)
    {
        let same = |it: &&mut Paused| it.collector == next.collector && it.method == next.method;
        match all.iter_mut().find(same) {
            None => all.push(next.clone()),
            Some(so_far) => {
                for (time, other) in [
                    (&mut so_far.undone, &next.undone),
                    (&mut so_far.until, &next.until),
                ] {
                    *time = time.take().zip(other.clone()).map(|(a, b)| a.max(b));
                }
            }
        }
    }
    all
}

/// The session shows the member whose monitoring is furthest from being back.
fn concern(release: &Option<Release>) -> u8 {
    match release {
        Some(Release::Complete) => 0,
        Some(Release::SharedPause) => 1,
        None => 2,
        Some(Release::Restoring) => 3,
        Some(Release::Paused) => 4,
        Some(Release::Unconfirmed) => 5,
        Some(Release::AgentUnavailable) => 6,
        Some(Release::NotRestored) => 7,
    }
}

fn doubt(counters: &CounterCheck) -> u8 {
    match counters {
        CounterCheck::NotNeeded | CounterCheck::Free => 0,
        CounterCheck::Untested => 1,
        CounterCheck::Pausing => 2,
        CounterCheck::Waiting => 3,
    }
}
