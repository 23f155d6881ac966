//! `gpuprof wait`: returns once sessions have ended.

use std::time::Duration;

use anyhow::{Result, bail};
use itertools::Itertools;
use jiff::Timestamp;
use kube::ResourceExt;

use crate::answer::Answer;
use crate::cluster::ClusterFlags;
use crate::output::{self, OutputFormat};
use crate::screen::{Mark, Screen};
use crate::session::watch::until_all_over;
use crate::session::{self, Session, Sessions, choice, describe, is_over};
use crate::{completion, values};

#[derive(clap::Args)]
#[command(
    after_help = "Ctrl-C leaves them running. Exits 1 if one failed or was cancelled, or if monitoring has not come
back after it, and 2 if --timeout passes first.

Examples:
  gpuprof wait matmul --timeout 20m
  gpuprof wait -l sweep=lr && gpuprof download -l sweep=lr"
)]
pub struct Args {
    /// The ProfilingSessions
    #[arg(value_name = "SESSION", required_unless_present = "selector")]
    #[arg(value_parser = values::session_name, add = completion::sessions())]
    names: Vec<String>,
    /// Wait for the sessions that have these labels now
    #[arg(long, short = 'l', conflicts_with = "names", value_parser = values::selector)]
    selector: Option<String>,
    /// Give up after this long [default: never]
    #[arg(long, value_name = "DURATION", value_parser = values::seconds)]
    timeout: Option<u32>,
    /// Output format
    #[arg(long, short, value_enum, default_value_t)]
    output: OutputFormat,
    #[command(flatten)]
    connection: ClusterFlags,
}

pub async fn run(args: &Args) -> Result<Answer> {
    let (sessions, screen) = (Sessions::connect(&args.connection).await?, Screen::new());
    let mut chosen = choice::at_least_one(&sessions, &args.names, args.selector.as_deref()).await?;
    let unfinished = chosen.iter().filter(|it| !is_over(it)).count();
    if unfinished > 0 {
        screen.step(Mark::Waiting, "Wait", &format!("{unfinished} to end."));
    }
    let limit = args
        .timeout
        .map_or(Duration::MAX, |it| Duration::from_secs(it.into()));
    let ended = tokio::time::timeout(limit, until_all_over(&sessions, &mut chosen, &screen)).await;
    screen.clear();
    if ended.ok().transpose()?.is_none() {
        let mut left = chosen
            .iter()
            .filter(|it| !is_over(it))
            .map(|it| it.name_any());
        bail!("--timeout has passed, and these go on: {}", left.join(", "));
    }
    output::print(args.output, &session::list_for_output(&chosen), || {
        chosen.iter().map(outcome).collect()
    })?;
    Ok(describe::worst_answer(&chosen))
}

fn outcome(session: &Session) -> String {
    let (name, status) = (session.name_any(), session::status(session));
    let pause = describe::pause_report(&status, Timestamp::now());
    let cause: String = status.cause.iter().map(output::finding).collect();
    format!("{name}: {}. {}\n{cause}", status.phase, pause.trim_end())
}
