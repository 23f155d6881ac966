//! Rights for an undo after gpuprof's service account or role has been deleted.
//!
//! The kubelet's rights outlive any removal, and reach no further than this node: it may change its own
//! Node's labels, and delete its own pods.

use std::fs::{self, File};
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result};
use k8s_openapi::api::core::v1::Node;
use kube::config::{KubeConfigOptions, Kubeconfig};
use kube::{Api, Client};
use rustix::thread::{LinkNameSpaceType, UnshareFlags, move_into_link_name_space, unshare_unsafe};
use tokio::net::UnixStream;
use tokio::time::timeout;

use crate::config::Config;

const READ_LIMIT: Duration = Duration::from_secs(3);
/// A cloud's credential plugin takes a second or two.
const LOGIN_LIMIT: Duration = Duration::from_secs(10);
/// k3s has the kubelet built in, so no flag names this.
const K3S_KUBECONFIG: &str = "/var/lib/rancher/k3s/agent/kubelet.kubeconfig";

/// Makes a call with the agent's own rights, or with the kubelet's once those are gone.
pub async fn or_the_kubelets<T>(
    client: &Client,
    config: &Config,
    call: impl AsyncFn(&Client) -> Result<T>,
) -> Result<T> {
    match call(client).await {
        Err(_) if is_locked_out(client, &config.node).await => {
            tracing::warn!("the agent's rights are gone; using the kubelet's");
            let login = timeout(LOGIN_LIMIT, kubelets_client(config)).await;
            let client = login.context("no answer in time").flatten();
            call(&client.context("the agent's rights are gone, and the kubelet's cannot be had")?)
                .await
        }
        other => other,
    }
}

/// Tries a read, since an admission rule could refuse a write to an agent that still has its rights.
async fn is_locked_out(client: &Client, node: &str) -> bool {
    let nodes: Api<Node> = Api::all(client.clone());
    let read = timeout(READ_LIMIT, nodes.get_metadata(node)).await;
    matches!(read, Ok(Err(error)) if gpuprof_cluster::is_locked_out(&error))
}

async fn kubelets_client(config: &Config) -> Result<Client> {
    // Any pod can call a process "kubelet". Only the real one listens here.
    let socket = config.kubelet_dir.join("pod-resources/kubelet.sock");
    let stream = UnixStream::connect(config.on_host(&socket)).await;
    let stream = stream.with_context(|| format!("cannot connect to {}", socket.display()))?;
    let pid = stream
        .peer_cred()?
        .pid()
        .context("the kubelet has no PID")?;
    let process = config.on_host(format!("/proc/{pid}"));

    // Keep our own address of the API server: the kubelet's may be a proxy on the node's loopback.
    let mut config = kube::Config::incluster()?;
    config.root_cert_file = None;
    let runtime = tokio::runtime::Handle::current();
    let (sender, client) = tokio::sync::oneshot::channel();
    // The thread ends with the call, so its namespaces leak nowhere.
    std::thread::Builder::new().spawn(move || {
        sender.send(runtime.block_on(log_in(&process, config))).ok();
    })?;
    client.await?
}

/// Moves this thread to the kubelet's files and network, where its keys and credential plugin work.
async fn log_in(kubelet: &Path, mut config: kube::Config) -> Result<Client> {
    let words = |name: &str| fs::read_to_string(kubelet.join(name));
    let (command, environment) = (words("cmdline")?, words("environ")?);
    let path = fs::read_link(kubelet.join("cwd"))?.join(kubeconfig_path(&command));
    let network = File::open(kubelet.join("ns/net"))?;
    let mounts = File::open(kubelet.join("ns/mnt"))?;
    // SAFETY: only FILES is unsafe to unshare. FS gives this thread a root directory of its own.
    #[allow(unsafe_code)]
    unsafe { unshare_unsafe(UnshareFlags::FS) }?;
    move_into_link_name_space(network.as_fd(), Some(LinkNameSpaceType::Network))?;
    move_into_link_name_space(mounts.as_fd(), Some(LinkNameSpaceType::Mount))?;

    let file = Kubeconfig::read_from(&path)?;
    let theirs = kube::Config::from_custom_kubeconfig(file, &KubeConfigOptions::default()).await?;
    config.auth_info = theirs.auth_info;
    if let Some(plugin) = &mut config.auth_info.exec {
        let variables = environment.split('\0').filter_map(|it| it.split_once('='));
        let inherited = variables.map(|(name, value)| {
            [("name", name), ("value", value)]
                .map(|(key, text)| (key.to_owned(), text.to_owned()))
                .into()
        });
        plugin.env = Some((inherited.chain(plugin.env.take().into_iter().flatten())).collect());
    }
    Ok(Client::try_from(config)?)
}

/// `command` is the kubelet's /proc/PID/cmdline. The last flag wins, as it does for the kubelet.
fn kubeconfig_path(command: &str) -> PathBuf {
    let (mut words, mut path) = (command.split('\0'), None);
    while let Some(word) = words.next() {
        path = match word {
            "--kubeconfig" => words.next(),
            _ => word.strip_prefix("--kubeconfig=").or(path),
        };
    }
    path.unwrap_or(K3S_KUBECONFIG).into()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_kubeconfig_is_the_one_that_the_kubelet_uses() {
        for (command, path) in [
            ("kubelet --kubeconfig=/a --bootstrap-kubeconfig=/b", "/a"),
            (
                "kubelet --bootstrap-kubeconfig /b --kubeconfig /a -v 2",
                "/a",
            ),
            ("kubelet --kubeconfig /b --kubeconfig=/a", "/a"),
            ("k3s agent", K3S_KUBECONFIG),
        ] {
            let found = kubeconfig_path(&command.replace(' ', "\0"));
            assert_eq!(found, Path::new(path), "{command}");
        }
    }
}
