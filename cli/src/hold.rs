//! `gpuprof hold`: frees the counters of a running pod's GPUs, for a profiler that the user runs there.

mod remote;
mod terminal;

use std::cell::Cell;
use std::future::pending;
use std::pin::pin;
use std::time::Duration;

use anyhow::{Result, bail};
use futures::FutureExt;
use futures::future::{Fuse, FusedFuture};
use gpuprof_crds::{Phase, ProfilingSessionStatus};
use jiff::Timestamp;
use kube::ResourceExt;
use serde_json::{Value, json};
use tokio::sync::watch;

use crate::answer::Answer;
use crate::cluster::ClusterFlags;
use crate::output::{self, OutputFormat};
use crate::run::interrupts::{self, Interrupts};
use crate::run::manifest;
use crate::screen::Screen;
use crate::session::follow::{Show, follow_and_tell};
use crate::session::{self, Session, Sessions, describe};
use crate::values;
use remote::{CommandFlags, Remote};

#[derive(clap::Args)]
#[command(
    after_help = "The hold ends with its time, with COMMAND, or on Ctrl-C. A process of the pod that still holds the counters
is then ended, unless it is a container's main one. Exits with COMMAND's code if that is not 0. Otherwise it
exits 0 if the counters were free throughout and monitoring is back, 1 if not, and 2 if that is unknown.

Examples:
  gpuprof hold pod/notebook --for 5m
  gpuprof hold pod/notebook -- ncu -o /work/report python train.py
  gpuprof hold pod/notebook --for 15m -it -- bash"
)]
pub struct Args {
    /// A running pod; it need not be armed
    #[arg(value_name = "pod/NAME", value_parser = pod_name)]
    pod: String,
    /// How long the counters are yours at most
    #[arg(long = "for", value_name = "DURATION", default_value = "5m", value_parser = length)]
    length: u32,
    /// The container that profiles [default: the one with a GPU]
    #[arg(long, short)]
    container: Option<String>,
    /// Accept a GPU that others use too, if the cluster's policy does
    #[arg(long)]
    allow_shared: bool,
    /// The session's name [default: the pod's, and five letters]
    #[arg(long, value_parser = values::object_name)]
    name: Option<String>,
    /// How long to wait behind other sessions [default: 30m]
    #[arg(long, value_name = "DURATION", value_parser = values::seconds)]
    start_timeout: Option<u32>,
    /// Delete the session this long after it ends [default: never]
    #[arg(long, value_name = "DURATION", value_parser = values::seconds)]
    ttl: Option<u32>,
    /// Create the session, print its name, and return
    #[arg(long, conflicts_with = "command")]
    detach: bool,
    /// Output format; json and yaml print the session
    #[arg(long, short, value_enum, default_value_t, conflicts_with = "command")]
    output: OutputFormat,
    #[command(flatten)]
    remote: CommandFlags,
    #[command(flatten)]
    connection: ClusterFlags,
}

fn pod_name(text: &str) -> Result<String, String> {
    match text.split_once('/') {
        None => values::object_name(text),
        Some((kind, name)) if ["po", "pod", "pods"].contains(&&*kind.to_lowercase()) => {
            values::object_name(name)
        }
        Some(_) => Err("a hold is for one pod: give pod/NAME, from `kubectl get pods`".into()),
    }
}

fn length(text: &str) -> Result<u32, String> {
    Some(values::seconds(text)?)
        .filter(|it| (1..=86400).contains(it))
        .ok_or_else(|| "give from 1s to 24h".into())
}

fn manifest(args: &Args) -> Value {
    let spec = json!({
        "attach": {"pod": args.pod},
        "manual": {},
        "container": args.container,
        "gpu": args.allow_shared.then(|| json!({"allowShared": true})),
        "timeoutSeconds": args.length,
        "startTimeoutSeconds": args.start_timeout,
        "ttlSecondsAfterFinished": args.ttl,
    });
    manifest::named(args.name.as_deref(), &args.pod, &spec)
}

pub async fn run(args: &Args) -> Result<Answer> {
    let mut sessions = Sessions::connect(&args.connection).await?;
    sessions.from_flags = true;
    if args.detach {
        let session = sessions.create(&manifest(args), false).await?;
        let name = session.name_any();
        output::print(args.output, &session::for_output(&session), || name.clone())?;
        let [follow, cancel] = [format!("status {name} --watch"), format!("cancel {name}")]
            .map(|words| sessions.command(&words));
        output::warn(&format!(
            "`{follow}` shows when the counters are yours, and `{cancel}` gives them back."
        ));
        return Ok(Answer::Fine);
    }
    let remote = Remote::prepare(&args.remote, &args.connection, &args.pod).await?;
    let screen = match remote {
        Some(_) => Screen::plain(),
        None => Screen::new(),
    };
    let mut interrupts = Interrupts::catch()?;
    let session = interrupts::create(&sessions, &manifest(args), &mut interrupts).await?;
    screen.say(&format!(
        "Created session {} in namespace {}. It lasts {} at most, and Ctrl-C ends it sooner. A process of the pod that still holds the counters then is ended.",
        session.name_any(),
        sessions.namespace(),
        humantime::format_duration(Duration::from_secs(args.length.into()))
    ));
    let (ended, exit) = follow(
        &sessions,
        &session,
        &screen,
        remote.as_ref(),
        &mut interrupts,
    )
    .await?;

    let status = session::status(&ended);
    let failure = (status.cause.as_ref()).filter(|_| status.phase == Phase::Failed);
    let failure = failure.map_or(String::new(), |cause| output::finding(cause) + "\n");
    let report = format!(
        "\n{failure}{}",
        describe::pause_report(&status, Timestamp::now())
    );
    match remote {
        // Standard output is the command's.
        Some(_) => output::warn(&report),
        None => output::print(args.output, &session::for_output(&ended), || report)?,
    }
    Ok(answer(&status, remote.is_some(), exit.transpose()?))
}

/// `exit` is the command's code, if it ran to its end.
fn answer(status: &ProfilingSessionStatus, has_command: bool, exit: Option<u8>) -> Answer {
    match exit {
        Some(code) if code != 0 => Answer::Exit(code),
        None if has_command => Answer::Bad,
        _ => describe::answer(status),
    }
}

/// Returns the session as it ended, and how the command did, unless it never ran or was left running.
async fn follow(
    sessions: &Sessions,
    session: &Session,
    screen: &Screen,
    remote: Option<&Remote<'_>>,
    interrupts: &mut Interrupts,
) -> Result<(Session, Option<Result<u8>>)> {
    let is_interrupted = Cell::new(interrupts.came);
    let (lent_to, mut containers) = watch::channel(None);
    let tell = |session: &Session| {
        let lent = session
            .status
            .iter()
            .filter(|it| it.phase == Phase::Profiling);
        let member = lent.flat_map(|it| &it.members).next();
        lent_to.send_replace(member.map(|it| it.container.clone()));
    };
    let has_started = Cell::new(false);
    let command = async {
        let container = containers.wait_for(Option::is_some).await?.clone();
        let Some(remote) = remote.filter(|_| !is_interrupted.get()) else {
            return pending().await;
        };
        has_started.set(true);
        remote.run(&container.unwrap_or_default()).await
    };
    let steps = follow_and_tell(sessions, session.clone(), screen, Show::Steps, tell);
    let (mut command, mut steps) = (pin!(command.fuse()), pin!(steps.fuse()));
    let mut cancel = pin!(Fuse::terminated());
    let (mut ended, mut exit, mut is_cancelled) = (None, None, false);
    loop {
        let is_over = matches!(ended, Some(Ok(_)));
        if (is_interrupted.get() || exit.is_some()) && !is_cancelled && !is_over {
            screen.say("Giving the counters back, and waiting until monitoring is back.");
            cancel.set(sessions.cancel(session, screen).fuse());
            is_cancelled = true;
        }
        let still_runs = has_started.get() && exit.is_none();
        let waits = still_runs && !is_interrupted.get() || !is_over && !cancel.is_terminated();
        if let Some(ended) = ended.take_if(|_| !waits) {
            if still_runs {
                screen.say("The command may still be running in the pod, with no counters.");
            } else if remote.is_some() && exit.is_none() {
                screen.say("The command was not run.");
            }
            return Ok((ended?, exit));
        }
        tokio::select! {
            biased;
            result = &mut command => exit = Some(result),
            result = &mut cancel => result?,
            result = &mut steps => {
                if still_runs && !is_interrupted.get() {
                    screen.say(match result {
                        Ok(_) => "The hold is over, and the command runs on. Ctrl-C leaves it to itself.",
                        Err(_) => "The session can no longer be followed, and the command runs on.",
                    });
                }
                ended = Some(result);
            }
            () = interrupts.next() => if is_interrupted.replace(true) {
                let cancel = sessions.command(&format!("cancel {}", session.name_any()));
                bail!("monitoring comes back by itself, at the deadline if not sooner: `{cancel}` makes sure of it");
            },
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::from_value;

    use super::*;

    #[test]
    fn a_hold_is_for_one_pod_and_a_time_that_a_session_accepts() {
        for text in ["a", "pod/a", "Pods/a", "po/a"] {
            assert_eq!(pod_name(text).unwrap(), "a");
        }
        for text in ["", "deploy/a", "pod/", "pod/../a"] {
            assert!(pod_name(text).is_err(), "{text}");
        }
        assert_eq!(
            ["0", "25h", "5m"].map(|it| length(it).ok()),
            [None, None, Some(300)]
        );
    }

    #[test]
    fn a_commands_failure_is_passed_on_and_its_success_hides_no_failed_hold() {
        for (phase, has_command, exit, code) in [
            ("Succeeded", false, None, 0),
            ("Succeeded", true, Some(0), 0),
            ("Succeeded", true, Some(137), 137),
            ("Succeeded", true, None, 1),
            ("Failed", true, Some(0), 1),
            ("Failed", true, Some(9), 9),
            ("Cancelled", false, None, 1),
        ] {
            let released = json!({"type": "Released", "status": "True", "reason": "", "message": "", "lastTransitionTime": Timestamp::UNIX_EPOCH});
            let status = from_value(json!({"phase": phase, "conditions": [released]})).unwrap();
            assert_eq!(
                answer(&status, has_command, exit).exit_code(),
                code,
                "{phase} {exit:?}"
            );
        }
    }
}
