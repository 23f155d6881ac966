//! The sessions that one command is to create.

use std::collections::BTreeSet;
use std::path::Path;

use anyhow::{Result, bail, ensure};
use gpuprof_crds::SessionFile;
use gpuprof_session::wire::FileKind;
use serde_json::Value;

use super::manifest;
use super::options::Options;
use crate::cluster::ClusterFlags;
use crate::download::Destination;
use crate::session::Sessions;

/// One session that is to be created.
pub struct NewSession {
    pub manifest: Value,
    pub connection: ClusterFlags,
    pub destination: Destination,
    /// Whether messages about it should name flags, and not fields.
    pub from_flags: bool,
}

impl NewSession {
    pub fn name(&self) -> &str {
        self.manifest["metadata"]["name"]
            .as_str()
            .unwrap_or_default()
    }

    /// One of several that take this one's place.
    pub fn part(&self, manifest: Value) -> Self {
        let name = manifest["metadata"]["name"].as_str().unwrap_or_default();
        Self {
            destination: self.destination.below(name),
            connection: self.connection.clone(),
            from_flags: self.from_flags,
            manifest,
        }
    }
}

pub async fn connect(plan: &NewSession) -> Result<Sessions> {
    let mut sessions = Sessions::connect(&plan.connection).await?;
    sessions.from_flags = plan.from_flags;
    Ok(sessions)
}

pub(super) async fn plan(
    bases: Vec<Value>,
    files: &[SessionFile],
    from_flags: bool,
    args: &Options,
) -> Result<Vec<NewSession>> {
    let (are_several, mut names, mut plans) = (bases.len() > 1, BTreeSet::new(), Vec::new());
    ensure!(
        !are_several || args.spec.session.name.is_none(),
        "--name names one session, and the file holds {}",
        bases.len()
    );
    for base in bases {
        let connection = match base["metadata"]["namespace"].as_str() {
            Some(namespace) if !namespace.is_empty() => args.connection.within(namespace)?,
            _ => args.connection.clone(),
        };
        let copied = match manifest::needs_container_of(&base, &args.spec) {
            Some(workload) => Some(workload.container(connection.client().await?).await?),
            None => None,
        };
        let manifest = manifest::build(base, &args.spec, files, copied)?;
        let name = manifest["metadata"]["name"].as_str().unwrap_or_default();
        // Even in different namespaces, since their files would go to one folder.
        ensure!(
            names.insert(name.to_owned()),
            "the file holds two sessions named {name}"
        );
        plans.push(NewSession {
            destination: if are_several {
                args.destination.below(name)
            } else {
                args.destination.clone()
            },
            manifest,
            connection,
            from_flags,
        });
    }
    Ok(plans)
}

/// Checked first, so that monitoring is not paused for a report that cannot be saved.
fn check_folder(dir: &Path, force: bool) -> Result<()> {
    let mut taken = FileKind::ALL.iter().map(|kind| dir.join(kind.file_name()));
    if let Some(path) = taken.find(|path| !force && path.exists()) {
        bail!("{} exists: use --force or another --dir", path.display());
    }
    let nearest = dir.ancestors().find(|folder| folder.exists());
    let nearest = nearest.unwrap_or(".".as_ref());
    ensure!(
        nearest.is_dir(),
        "{} is no folder: choose another --dir",
        nearest.display()
    );
    if let Err(error) = tempfile::tempfile_in(nearest) {
        bail!(
            "cannot write in {} ({}): choose another --dir",
            nearest.display(),
            error.kind()
        );
    }
    Ok(())
}

const SHORTEST_TTL_SECONDS: u64 = 60;

pub fn check_downloadable(plan: &NewSession) -> Result<()> {
    check_folder(&plan.destination.dir(plan.name()), plan.destination.force)?;
    let ttl = plan.manifest["spec"]["ttlSecondsAfterFinished"].as_u64();
    ensure!(
        ttl.is_none_or(|ttl| ttl >= SHORTEST_TTL_SECONDS),
        "the session would be deleted before its files are downloaded: give a --ttl of at least {SHORTEST_TTL_SECONDS}s"
    );
    Ok(())
}
