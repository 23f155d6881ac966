//! Runs the README's install steps as they are written, against a real registry.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result};
use gpuprof_testbed::{Cluster, Registry, Run, build};

/// `home` stands for the user's, and gets the CLI in `.cargo/bin`.
pub fn install(cluster: &Cluster, registry: &Registry, home: &Path) -> Result<()> {
    let steps = steps(&fs::read_to_string(build::root().join("README.md"))?)
        .context("the README has no install steps")?
        .replace("registry.example.com", &registry.address)
        .replace("gpu-7", "node1");
    let trusted = home
        .join(".config/containers/certs.d")
        .join(&registry.address);
    fs::create_dir_all(&trusted)?;
    fs::copy(&registry.authority, trusted.join("ca.crt"))?;

    let mut shell = cluster.command("bash");
    let own_home = std::env::home_dir().context("set HOME")?;
    for (name, usual) in [("CARGO_HOME", ".cargo"), ("RUSTUP_HOME", ".rustup")] {
        if std::env::var_os(name).is_none() {
            shell.env(name, own_home.join(usual));
        }
    }
    shell
        .env("HOME", home)
        .env("CARGO_INSTALL_ROOT", home.join(".cargo"));
    shell.args(["-exc", &steps]).show()
}

fn steps(readme: &str) -> Option<String> {
    let mut blocks = readme.split("```").filter_map(|it| it.strip_prefix("sh\n"));
    blocks
        .find(|it| it.contains("helm install"))
        .map(Into::into)
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_readme_has_the_steps_and_the_names_that_are_replaced() {
        let steps = super::steps(include_str!("../../../README.md")).unwrap();
        assert!(steps.contains("registry.example.com") && steps.contains("gpu-7"));
    }
}
