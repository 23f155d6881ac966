//! The flags that `run` and `rerun` have in common.

use super::dry_run::DryRun;
use super::hot::HotFlags;
use crate::cluster::ClusterFlags;
use crate::download::Destination;
use crate::flags::SpecFlags;
use crate::output::OutputFormat;

// clap would take a doc comment for their description.
#[derive(clap::Args)]
pub struct Options {
    /// Create the session, print its name, and return
    #[arg(long)]
    pub detach: bool,
    /// Start nothing: print the session, where it could run, and what it would pause
    #[arg(long, value_enum, value_name = "MODE")]
    #[arg(num_args = 0..=1, require_equals = true, default_missing_value = "server")]
    pub dry_run: Option<DryRun>,
    #[command(flatten)]
    pub destination: Destination,
    /// Output format; json and yaml print the session
    #[arg(long, short, value_enum, default_value_t)]
    pub output: OutputFormat,
    #[command(flatten)]
    pub spec: SpecFlags,
    #[command(flatten)]
    pub hot: HotFlags,
    #[command(flatten)]
    pub connection: ClusterFlags,
}
