//! Checks all that can fail before anything is paused.

use std::ffi::OsString;

use gpuprof_diagnosis::{Code, Finding};
use gpuprof_session::outcome::gate_failed;
use gpuprof_session::plan::Plan;
use gpuprof_session::remote::Guard;
use gpuprof_session::rendezvous;

use crate::tool::{Checked, Tool};
use crate::workspace::Workspace;
use crate::{gpu, mounted, program};

pub fn check(
    tool: &mut dyn Tool,
    plan: &Plan,
    workspace: &Workspace,
    command: &[OsString],
    gpus: &[String],
) -> Result<Checked, Finding> {
    check_alone(plan, |name| std::env::var(name).ok())?;
    plan.remote_guard.iter().try_for_each(check_remote)?;
    let command = program::without_static_init(command);
    let name = command.first().ok_or(Code::COMMAND_REQUIRED)?;
    let command = &program::with_arguments(command, &plan.append_args)?;
    let target = program::check(command)?;
    plan.load.iter().try_for_each(program::check_load)?;
    workspace.make_tmp().map_err(gate_failed)?;
    let mut checked = tool.check(target, gpus.len())?;
    // Last, since a musl image cannot load libcuda either, and naming musl helps more.
    // ncu looks for libcuda before its program begins, and nsys before it takes GPU metrics.
    let needs_libcuda = plan.profiler.needs(&plan.capture).counters;
    gpu::check(&mut checked.command, name, gpus, needs_libcuda)?;
    Ok(checked)
}

/// The value stays out of the cause, since it may be a Secret's.
fn check_alone(plan: &Plan, variable: impl Fn(&str) -> Option<String>) -> Result<(), Finding> {
    let leads_out = |name: &&String| variable(name).is_some_and(|it| !rendezvous::is_own(&it));
    let Some(name) = plan.own_addresses.iter().find(leads_out) else {
        return Ok(());
    };
    Err(Finding::from(Code::ONE_RANK_OF_MANY)
        .with_evidence(format!("envFrom or the image sets {name} to another host"))
        .with_fix(format!(
            "Add --alone (copyOf.alone). If {name} comes from a Secret or the image, also add -e {name}=127.0.0.1 (env in copyOf.overrides)."
        )))
}

pub fn check_remote(guard: &Guard) -> Result<(), Finding> {
    let variables = std::env::vars_os();
    let variables =
        variables.map(|(name, value)| (name.display().to_string(), value.display().to_string()));
    let files = mounted::files(mounted::is_secret_or_config_map).into_iter();
    let files = files.map(|(path, bytes)| {
        let text = String::from_utf8_lossy(&bytes).into();
        (path.display().to_string(), text)
    });
    guard.check(variables, files)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_copy_is_refused_if_its_real_environment_leads_to_another_pod() {
        let copy = Plan {
            own_addresses: vec!["MASTER_ADDR".into(), "RAY_ADDRESS".into()],
            ..Plan::default()
        };
        for (name, value, is_refused) in [
            ("MASTER_ADDR", "trainer-0.trainer", true),
            ("RAY_ADDRESS", "ray://head:10001", true),
            ("MASTER_ADDR", "localhost", false),
            ("RAY_ADDRESS", "auto", false),
            ("DATABASE", "db:5432", false),
        ] {
            let variable = |it: &str| (it == name).then(|| value.to_owned());
            assert_eq!(check_alone(&Plan::default(), variable), Ok(()));
            let cause = check_alone(&copy, variable).err();
            assert_eq!(cause.is_some(), is_refused, "{name}={value}");
            assert!(
                cause.is_none_or(|it| it.evidence.contains(name) && !it.evidence.contains(value))
            );
        }
    }
}
