//! Stays with one session from its creation to its summary.

use std::cell::Cell;
use std::path::Path;

use anyhow::{Context, Result, bail};
use gpuprof_crds::{Artifact, Phase};
use gpuprof_results::terminal;
use gpuprof_session::wire::FileKind;
use indicatif::HumanBytes;
use jiff::Timestamp;
use kube::ResourceExt;
use serde_json::json;

use super::interrupts::{Interrupts, create};
use super::plan::NewSession;
use super::printer::Printer;
use crate::answer::Answer;
use crate::download::{self, Destination};
use crate::output::{self, OutputFormat};
use crate::screen::{Mark, Screen};
use crate::session::follow::{Show, follow};
use crate::session::{self, Session, Sessions, describe};

/// Follows the session to its summary, and cancels it on Ctrl-C.
pub async fn create_and_follow(
    sessions: &Sessions,
    plan: &NewSession,
    interrupts: &mut Interrupts,
    printer: &mut Printer,
) -> Result<Answer> {
    let (manifest, name) = (&plan.manifest, plan.name());
    let cancel = sessions.command(&format!("cancel {name}"));
    let session = create(sessions, manifest, interrupts).await?;
    let screen = Screen::new();
    screen.say(&format!(
        "Created session {name} in namespace {}. Ctrl-C cancels it.",
        sessions.namespace()
    ));

    let has_ended = Cell::new(false);
    let to_the_end = async {
        // A running pod's output is its own, and the members' logs are among their files.
        let show = if manifest["spec"]["attach"].is_null() {
            Show::StepsAndLog
        } else {
            Show::Steps
        };
        let ended = follow(sessions, session.clone(), &screen, show).await?;
        has_ended.set(true);
        conclude(sessions, &ended, plan, &screen, printer).await
    };
    let on_interrupt = async {
        if !interrupts.came {
            interrupts.next().await;
        }
        if has_ended.get() {
            let download = download_command(sessions, name, &plan.destination);
            bail!("interrupted: `{download}` resumes the download");
        }
        screen.say("Cancelling, and waiting until monitoring is back. Ctrl-C again leaves now.");
        tokio::select! {
            cancelled = sessions.cancel(&session, &screen) => cancelled?,
            () = interrupts.next() => bail!("{name} may still be running: run `{cancel}`"),
        }
        interrupts.next().await;
        bail!(
            "{name} is being cancelled, and monitoring comes back by itself: `{cancel}` confirms it"
        )
    };
    tokio::select! {
        answer = to_the_end => answer,
        left = on_interrupt => left,
    }
}

async fn conclude(
    sessions: &Sessions,
    session: &Session,
    plan: &NewSession,
    screen: &Screen,
    printer: &mut Printer,
) -> Result<Answer> {
    let (name, status) = (session.name_any(), session::status(session));
    let download = download_command(sessions, &name, &plan.destination);
    let mut summary = None;
    let saved = |path: &Path, file: &Artifact| {
        let size = HumanBytes(file.bytes);
        let text = format!("{} ({size}, sha256 verified)", path.display());
        screen.step(Mark::Done, "Download", &text);
        if file.name == FileKind::Summary.file_name() {
            summary = Some(gpuprof_results::json::summary(&std::fs::read(path)?)?);
        }
        Ok(())
    };
    // A user who cancelled does not want to wait for a download.
    let fetched = if status.phase != Phase::Cancelled {
        download::save(sessions, session, &plan.destination, screen, saved).await
    } else {
        if !status.artifacts.is_empty() {
            screen.say(&format!("`{download}` fetches what it left."));
        }
        Ok(())
    };

    if printer.keeps_summaries {
        printer.summaries.extend(summary.take());
    }
    let wide = printer.format == OutputFormat::Wide;
    let heading = printer
        .are_several
        .then(|| format!("{name}: {}\n", status.phase));
    printer.add(json!(session::for_output(session)), || {
        let failure = (status.cause.as_ref()).filter(|_| status.phase == Phase::Failed);
        let parts = [
            heading,
            wide.then(|| describe::changes(&status)),
            summary.map(|summary| terminal::of_summary(&summary, wide)),
            failure.map(output::finding),
            Some(describe::pause_report(&status, Timestamp::now())),
        ];
        let parts = parts.into_iter().flatten().filter(|part| !part.is_empty());
        parts.map(|part| format!("\n{part}")).collect()
    })?;
    fetched.with_context(|| format!("{name} keeps its files, and `{download}` tries again"))?;
    Ok(describe::answer(&status))
}

fn download_command(sessions: &Sessions, name: &str, destination: &Destination) -> String {
    sessions.command(&format!("download {name}{}", destination.repeated()))
}
