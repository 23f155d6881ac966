//! `gpuprof arm` and `gpuprof disarm`.

pub mod change;
mod check;
mod files;
mod flags;
mod images;
mod live;
mod rollout;
mod shapes;
mod target;

use anyhow::Result;

use crate::answer::Answer;
use flags::{How, Subject};

#[derive(clap::Args)]
#[command(after_help = "Examples:
  gpuprof arm deploy/vllm
  gpuprof arm sts/vllm --yes -- vllm serve    # for a container with no command
  gpuprof arm -f jobset.yaml | kubectl apply -f -

An armed template stays as it is, unless flags say how to arm it anew. It keeps the flags that you leave out.")]
pub struct ArmArgs {
    #[command(flatten)]
    how: How,
    #[command(flatten)]
    subject: Subject,
}

#[derive(clap::Args)]
#[command(after_help = "Examples:
  gpuprof disarm deploy/vllm
  gpuprof disarm -f armed.yaml")]
pub struct DisarmArgs {
    #[command(flatten)]
    subject: Subject,
}

pub async fn arm(ArmArgs { how, subject }: &ArmArgs) -> Result<Answer> {
    match (&subject.workload, &subject.filename) {
        (Some(target), _) => live::arm(target, subject, how).await,
        (None, file) => files::arm(file.as_deref(), how, &subject.connection).await,
    }
}

pub async fn disarm(DisarmArgs { subject }: &DisarmArgs) -> Result<Answer> {
    match (&subject.workload, &subject.filename) {
        (Some(target), _) => live::disarm(target, subject).await,
        (None, file) => files::disarm(file.as_deref()),
    }
}
