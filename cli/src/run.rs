//! `gpuprof run`: from one command to a summary.

mod again;
mod attend;
pub mod dry_run;
mod files;
mod hot;
pub mod interrupts;
pub mod manifest;
mod options;
pub mod plan;
mod printer;

use anyhow::{Result, bail, ensure};
use gpuprof_results::terminal;
use kube::ResourceExt;
use serde_json::{Value, json};

use crate::answer::Answer;
use crate::flags::SubjectFlags;
use crate::output::{self, OutputFormat};
use crate::session::{self, Sessions};
use crate::source::SourceFlags;
use crate::{completion, values};
use attend::create_and_follow;
use dry_run::DryRun;
use interrupts::Interrupts;
use options::Options;
use plan::{NewSession, check_downloadable, connect, plan};
use printer::Printer;

#[derive(clap::Args)]
#[command(
    after_help = "Ctrl-C cancels the session and waits until monitoring is back. Exits 0 if the profile worked and
monitoring is back, 1 if not, and 2 if that is unknown.

Examples:
  gpuprof run --image my/app -- python train.py
  gpuprof run --image my/app --file k.py -k regex:gemm -- python k.py
  gpuprof run deploy/vllm --load 'python bench.py' --launch-skip 1000
  gpuprof run deploy/vllm --dry-run
  gpuprof run job/train --hot 5
  gpuprof run job/train --nsys --duration 10s
  gpuprof run job/train --env LR=0.1 -l sweep=lr,lr=0.1 --detach"
)]
pub struct Args {
    #[command(flatten)]
    subject: SubjectFlags,
    #[command(flatten)]
    options: Options,
}

#[derive(clap::Args)]
#[command(
    after_help = "The new session has the earlier one's spec and labels. A copy is made of the workload as it is now.
Ctrl-C and the exit codes are as for `run`.

Examples:
  gpuprof rerun matmul --preset full -k regex:gemm
  gpuprof rerun matmul --file k.py
  gpuprof rerun matmul --image my/app:v2 --name after"
)]
pub struct AgainArgs {
    /// The ProfilingSession
    #[arg(value_parser = values::session_name, add = completion::sessions())]
    session: String,
    /// Profile the program in this image instead
    #[arg(long, value_parser = clap::builder::NonEmptyStringValueParser::new())]
    image: Option<String>,
    #[command(flatten)]
    options: Options,
}

pub async fn run(Args { subject, options }: &Args) -> Result<Answer> {
    let bases = manifest::bases(subject, &options.spec)?;
    let files = files::read(&options.spec.program.file)?;
    let from_flags = subject.filename.is_none();
    start(plan(bases, &files, from_flags, options).await?, options).await
}

pub async fn again(
    AgainArgs {
        session,
        image,
        options,
    }: &AgainArgs,
) -> Result<Answer> {
    ensure!(
        options.spec.program.overrides.is_none(),
        "--overrides would replace the session's whole pod template: edit what `--dry-run=client` prints, and give that to `run -f`"
    );
    let files = files::read(&options.spec.program.file)?;
    let earlier = Sessions::unchecked(&options.connection)
        .await?
        .get(session)
        .await?;
    let bases = vec![again::base(&earlier, image.as_deref())?];
    let files = again::files(&earlier, files)?;
    start(plan(bases, &files, true, options).await?, options).await
}

async fn start(plans: Vec<NewSession>, args: &Options) -> Result<Answer> {
    let mut printer = Printer::new(args.output, plans.len() > 1 || args.hot.hot.is_some());
    let answer = match (args.hot.hot, &plans[..]) {
        (None, _) => carry_out(plans, args, &mut printer).await,
        (Some(count), [given]) => hot_kernels(given, count as usize, args, &mut printer).await,
        _ => bail!(
            "--hot takes one session, and the file holds {}",
            plans.len()
        ),
    };
    printer.finish()?;
    answer
}

/// Runs a session that another verb has made of its flags.
pub async fn one(plan: &NewSession, format: OutputFormat, detaches: bool) -> Result<Answer> {
    let printer = &mut Printer::new(format, false);
    if !detaches {
        check_downloadable(plan)?;
    }
    let sessions = connect(plan).await?;
    match detaches {
        true => detach(&sessions, &plan.manifest, printer).await,
        false => create_and_follow(&sessions, plan, &mut Interrupts::catch()?, printer).await,
    }
}

/// Traces the program, unless there is a trace, and then profiles its longest kernels.
async fn hot_kernels(
    given: &NewSession,
    count: usize,
    args: &Options,
    printer: &mut Printer,
) -> Result<Answer> {
    let is_dry = args.dry_run.is_some_and(|mode| mode != DryRun::None);
    printer.keeps_summaries = true;
    let trace = if let Some(from) = &args.hot.from {
        let run = SourceFlags::on(given.connection.clone()).read(from).await?;
        run.summary
    } else {
        if !is_dry {
            let later = given.part(hot::without_kernels(&given.manifest));
            check_downloadable(&later)?;
            connect(&later).await?.create(&later.manifest, true).await?;
        }
        let trace = hot::trace(&given.manifest)?;
        let answer = carry_out(vec![given.part(trace.clone())], args, printer).await?;
        match printer.summaries.pop() {
            Some(summary) if answer == Answer::Fine => {
                if let Err(refusal) = hot::check_past_start_up(&trace, &summary) {
                    output::warn(&refusal.to_string());
                    return Ok(Answer::Bad);
                }
                summary
            }
            _ if is_dry => return Ok(answer),
            _ => {
                output::warn("The trace did not succeed, so no kernel was profiled.");
                return Ok(answer.max(Answer::Bad));
            }
        }
    };
    let profiles = hot::profiles(&given.manifest, &trace, count)?;
    let plans = profiles.into_iter().map(|it| given.part(it)).collect();
    let answer = carry_out(plans, args, printer).await?;
    if is_dry {
        return Ok(answer);
    }
    let (profiles, wide) = (&printer.summaries, args.output == OutputFormat::Wide);
    if args.output.is_for_people() {
        output::print(args.output, &(), || {
            format!("\n{}", terminal::of_hot(&trace, count, profiles, wide))
        })?;
    }
    let chosen = gpuprof_results::hot::choose(&trace, count);
    let is_missing = |it: &&_| gpuprof_results::hot::find(it, profiles).is_none();
    Ok(answer.max(Answer::bad_if(chosen.iter().any(is_missing))))
}

/// Sessions run one after another, so that none spends its start timeout waiting for the others.
async fn carry_out(
    plans: Vec<NewSession>,
    args: &Options,
    printer: &mut Printer,
) -> Result<Answer> {
    let mode = args.dry_run.unwrap_or(DryRun::None);
    if mode == DryRun::Client {
        for plan in plans {
            let yaml = printer.document(&plan.manifest)?;
            printer.add(plan.manifest, || yaml)?;
        }
        return Ok(Answer::Fine);
    }
    let follows = mode == DryRun::None && !args.detach;
    let mut checked = Vec::new();
    for plan in plans {
        if follows {
            check_downloadable(&plan)?;
        }
        let sessions = connect(&plan).await?;
        // The API server checks them all before the first one runs.
        if printer.are_several {
            sessions.create(&plan.manifest, true).await?;
        }
        checked.push((plan, sessions));
    }
    // Caught before the first session exists, so that Ctrl-C cannot leave one running unnoticed.
    let mut interrupts = follows.then(Interrupts::catch).transpose()?;
    let (mut left, mut worst) = (checked.iter(), Answer::Fine);
    let outcome = loop {
        let Some((plan, sessions)) = left.next() else {
            break Ok(worst);
        };
        let answer = match &mut interrupts {
            Some(interrupts) => create_and_follow(sessions, plan, interrupts, printer).await,
            None if mode == DryRun::None => detach(sessions, &plan.manifest, printer).await,
            None => dry_run::on_server(sessions, plan.manifest.clone(), printer).await,
        };
        match answer {
            Ok(answer) => worst = worst.max(answer),
            Err(error) => break Err(error),
        }
        if left.len() > 0 && interrupts.as_ref().is_some_and(|it| it.came) {
            break Ok(worst.max(Answer::Bad));
        }
    };
    for (plan, _) in left {
        output::warn(&format!("{} was not started.", plan.name()));
    }
    outcome
}

async fn detach(sessions: &Sessions, manifest: &Value, printer: &mut Printer) -> Result<Answer> {
    let session = sessions.create(manifest, false).await?;
    let name = session.name_any();
    printer.add(json!(session::for_output(&session)), || name.clone())?;
    let follow = sessions.command(&format!("status {name} --watch"));
    output::warn(&format!("Follow it with `{follow}`."));
    Ok(Answer::Fine)
}
