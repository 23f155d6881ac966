//! `gpuprof cancel`: stops sessions, and waits until their nodes are released.

use anyhow::{Context, Result};
use jiff::Timestamp;
use kube::ResourceExt;

use crate::answer::Answer;
use crate::cluster::ClusterFlags;
use crate::output::{self, OutputFormat};
use crate::screen::{Mark, Screen};
use crate::session::watch::until_all_over;
use crate::session::{self, Session, Sessions, choice, describe, is_over};
use crate::{completion, operator, values};

#[derive(clap::Args)]
#[command(
    after_help = "The log and any readable report are kept. Exits 1 if monitoring has not come back.

Examples:
  gpuprof cancel matmul
  gpuprof cancel -l sweep=lr"
)]
pub struct Args {
    /// The ProfilingSessions
    #[arg(value_name = "SESSION", required_unless_present = "selector")]
    #[arg(value_parser = values::session_name, add = completion::sessions())]
    names: Vec<String>,
    /// Cancel the unfinished sessions with these labels
    #[arg(long, short = 'l', conflicts_with = "names")]
    #[arg(value_parser = values::selector)]
    selector: Option<String>,
    /// Whether to wait until monitoring is back
    #[arg(long, default_value_t = true, action = clap::ArgAction::Set, value_name = "BOOL")]
    #[arg(num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    wait: bool,
    /// Output format
    #[arg(long, short, value_enum, default_value_t)]
    output: OutputFormat,
    #[command(flatten)]
    connection: ClusterFlags,
}

pub async fn run(args: &Args) -> Result<Answer> {
    let (sessions, screen) = (Sessions::unchecked(&args.connection).await?, Screen::new());
    let mut chosen = Vec::new();
    for name in &args.names {
        chosen.push(sessions.get(name).await?);
    }
    if let Some(selector) = &args.selector {
        let found = choice::labelled(&sessions, selector).await?;
        chosen.extend(found.into_iter().filter(|session| !is_over(session)));
    }
    request(&sessions, &mut chosen, &screen).await?;
    let had_ended: Vec<bool> = chosen.iter().map(is_over).collect();
    // Checked after the patches, so that an operator that comes back starts none of these sessions.
    let running = operator::require(&sessions.client).await;
    if had_ended.contains(&false) {
        running.context("the cancellation is recorded, but cannot be carried out")?;
    } else {
        running?;
    }
    if args.wait {
        wait(&sessions, &mut chosen, &screen).await?;
    }

    output::print(args.output, &session::list_for_output(&chosen), || {
        if chosen.is_empty() {
            return "No unfinished session has those labels.".into();
        }
        chosen.iter().zip(had_ended).map(outcome).collect()
    })?;
    let stuck = |s: &Session| is_over(s) && !describe::is_settled(s);
    Ok(Answer::bad_if(chosen.iter().any(stuck)))
}

/// Cancels those that have not ended.
pub async fn request(sessions: &Sessions, chosen: &mut [Session], screen: &Screen) -> Result<()> {
    // Queued sessions first, or one would start as soon as the running one is cancelled.
    chosen.sort_by_key(|session| session::status(session).phase);
    for session in chosen.iter().filter(|session| !is_over(session)) {
        sessions.cancel(session, screen).await?;
    }
    Ok(())
}

/// Replaces each with the session as it ended.
pub async fn wait(sessions: &Sessions, chosen: &mut [Session], screen: &Screen) -> Result<()> {
    let unfinished = Vec::from_iter(chosen.iter().filter(|it| !is_over(it)));
    let text = match unfinished[..] {
        [] => return Ok(()),
        [one] => format!(
            "Waiting for {} to stop and release its node.",
            one.name_any()
        ),
        ref all => format!(
            "Waiting for {} sessions to stop and release their nodes.",
            all.len()
        ),
    };
    screen.step(Mark::Waiting, "Cancel", &text);
    until_all_over(sessions, chosen, screen).await?;
    screen.clear();
    Ok(())
}

fn outcome((session, had_ended): (&Session, bool)) -> String {
    let (name, status) = (session.name_any(), session::status(session));
    let pause = describe::pause_report(&status, Timestamp::now());
    match status.phase {
        phase if had_ended => format!("{name} had already ended: {phase}. {pause}\n"),
        phase if phase.is_final() => format!("{name}: {phase}. {pause}\n"),
        _ => format!("{name} is being cancelled.\n"),
    }
}
