//! kubectl's flags for reaching a cluster.

mod kubeconfig;
mod oidc;
mod proxy;
mod transport;

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use kube::client::{AuthError, Body};
use kube::config::KubeConfigOptions;
use kube::core::Status;
use kube::{Client, Config};

use crate::values;
use kubeconfig::Chosen;

#[derive(Clone, clap::Args)]
#[command(next_help_heading = "Cluster")]
pub struct ClusterFlags {
    /// The kubeconfig file, in place of KUBECONFIG and ~/.kube/config
    #[arg(long, value_name = "FILE")]
    kubeconfig: Option<PathBuf>,
    /// The kubeconfig context
    #[arg(long, value_name = "NAME")]
    context: Option<String>,
    /// The namespace, in place of the context's
    #[arg(long, short, value_name = "NAME", value_parser = values::object_name)]
    namespace: Option<String>,
    /// A user to impersonate
    #[arg(long = "as", value_name = "USER")]
    impersonate: Option<String>,
    /// A group to impersonate; can be repeated
    #[arg(long, value_name = "GROUP", requires = "impersonate")]
    #[arg(hide_short_help = true)]
    as_group: Vec<String>,
    /// The kubeconfig cluster, in place of the context's
    #[arg(long, value_name = "NAME", hide_short_help = true)]
    cluster: Option<String>,
    /// The kubeconfig user, in place of the context's
    #[arg(long, value_name = "NAME", hide_short_help = true)]
    user: Option<String>,
    /// The API server's URL, in place of the kubeconfig's
    #[arg(long, short, value_name = "URL", hide_short_help = true)]
    server: Option<http::Uri>,
    /// A bearer token, in place of the kubeconfig's credentials
    #[arg(long, hide_short_help = true)]
    token: Option<String>,
    /// Accept any certificate from the API server
    #[arg(long, hide_short_help = true)]
    insecure_skip_tls_verify: bool,
    /// How long a connection may stay silent before it counts as lost; 0 for no limit
    #[arg(long, value_name = "DURATION", default_value = "1m")]
    #[arg(value_parser = values::seconds, hide_short_help = true)]
    request_timeout: u32,
}

impl ClusterFlags {
    pub async fn client(&self) -> Result<Client> {
        let Chosen {
            mut config,
            proxy_url,
            user,
        } = self.load()?;
        if let Some(namespace) = &self.namespace {
            config.default_namespace.clone_from(namespace);
        }
        if let Some(server) = &self.server {
            config.cluster_url = server.clone();
        }
        config.cluster_url = whole_url(&config.cluster_url)?;
        config.accept_invalid_certs |= self.insecure_skip_tls_verify;
        if let Some(token) = &self.token {
            config.auth_info = Default::default();
            config.auth_info.token = Some(token.trim().into());
        }
        // kube panics on a token that cannot go into a header.
        let credentials = serde_json::to_value(&config.auth_info)?;
        let token = credentials["token"].as_str().unwrap_or_default();
        if http::HeaderValue::from_str(token).is_err() {
            bail!("the token holds a line break or another control character");
        }
        if self.impersonate.is_some() {
            config.auth_info.impersonate.clone_from(&self.impersonate);
        }
        if !self.as_group.is_empty() {
            config.auth_info.impersonate_groups = Some(self.as_group.clone());
        }
        config.read_timeout =
            Some(Duration::from_secs(self.request_timeout.into())).filter(|limit| !limit.is_zero());
        let provider = config
            .auth_info
            .auth_provider
            .take_if(|it| it.name == "oidc");
        let client = transport::client(config, proxy_url.as_deref())
            .context("cannot set up the connection")?;
        Ok(match provider.zip(user) {
            Some((provider, (user, file))) => oidc::client(client, provider.config, user, file),
            None => client,
        })
    }

    fn load(&self) -> Result<Chosen> {
        let options = KubeConfigOptions {
            context: self.context.clone(),
            cluster: self.cluster.clone(),
            user: self.user.clone(),
        };
        let chooses = self.context.is_some() || self.cluster.is_some() || self.user.is_some();
        match kubeconfig::load(self.kubeconfig.as_deref(), &options) {
            Err(error) if !chooses && self.kubeconfig.is_none() => {
                match (Config::incluster(), &self.server) {
                    (Ok(config), _) => Ok(config.into()),
                    (Err(_), Some(server)) => Ok(Config::new(server.clone()).into()),
                    (Err(_), None) => bail!(
                        "no cluster is configured, so set KUBECONFIG or use --kubeconfig: {error}"
                    ),
                }
            }
            loaded => loaded,
        }
    }

    /// The same, for a connection that may stay silent for any time.
    pub fn patient(&self) -> Self {
        Self {
            request_timeout: 0,
            ..self.clone()
        }
    }

    /// The same, in the namespace that a manifest names.
    pub fn within(&self, namespace: &str) -> Result<Self> {
        if let Some(given) = self.namespace.as_ref().filter(|given| *given != namespace) {
            bail!("the manifest is for namespace {namespace}, and -n says {given}");
        }
        let namespace = values::object_name(namespace).map_err(|why| anyhow!(why));
        Ok(Self {
            namespace: Some(namespace.context("the manifest's namespace")?),
            ..self.clone()
        })
    }

    /// The flags that a suggested command needs to find the same session.
    pub fn repeated(&self) -> String {
        let kubeconfig = self.kubeconfig.as_ref();
        let kubeconfig = kubeconfig.map(|path| path.display().to_string());
        let flags = [
            ("-n", &self.namespace),
            ("--context", &self.context),
            ("--kubeconfig", &kubeconfig),
        ];
        let given = flags.into_iter().filter_map(|(flag, value)| {
            Some(format!(
                " {flag} {}",
                shlex::try_quote(value.as_ref()?).ok()?
            ))
        });
        given.collect()
    }
}

/// kubectl takes `HOST:PORT` for a URL too.
fn whole_url(server: &http::Uri) -> Result<http::Uri> {
    match (server.scheme_str(), server.authority()) {
        (Some("http" | "https"), Some(_)) => Ok(server.clone()),
        (None, Some(authority)) => Ok(format!("https://{authority}").parse()?),
        _ => bail!("the server {server} is no URL such as https://HOST:6443"),
    }
}

pub fn block_on<T>(work: impl Future<Output = Result<T>>) -> Result<T> {
    tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()?
        .block_on(work)
}

/// For a request whose response headers are needed. A failure has the server's status or text.
pub async fn send(
    client: &Client,
    request: http::request::Builder,
) -> kube::Result<(http::response::Parts, Body)> {
    let request = request
        .body(Body::empty())
        .map_err(kube::Error::HttpError)?;
    let (head, body) = client.send(request).await?.into_parts();
    if head.status.is_success() {
        return Ok((head, body));
    }
    let text = body.collect_bytes().await?;
    let status = serde_json::from_slice::<Status>(&text)
        .unwrap_or_else(|_| Status::failure(&String::from_utf8_lossy(&text), ""));
    Err(kube::Error::Api(
        status.with_code(head.status.as_u16()).boxed(),
    ))
}

/// Whether the object is missing, as opposed to its whole resource.
pub fn is_gone(error: &kube::Error) -> bool {
    matches!(error, kube::Error::Api(status) if status.code == 404
        && status.details.as_ref().is_some_and(|details| !details.name.is_empty()))
}

pub fn reason(error: kube::Error) -> String {
    match error {
        kube::Error::Api(status) => status.message,
        other => anyhow!(other).root_cause().to_string(),
    }
}

/// An API error in the server's words, with what to do about it.
pub fn explain(error: kube::Error) -> anyhow::Error {
    let gone = is_gone(&error);
    match error {
        kube::Error::Api(status) => match (status.code, &status.message) {
            (404, _) if !gone => {
                anyhow!("this cluster has no gpuprof resources: install the gpuprof chart")
            }
            (401, message) => {
                anyhow!("the cluster does not accept your credentials ({message}): log in again")
            }
            (403, message) if message.contains("resource \"profilingsessions\"") => anyhow!(
                "{message}\nChoose your own namespace with -n, or ask an admin for the role edit or gpuprof-user in this one."
            ),
            (_, message) => anyhow!("{message}"),
        },
        kube::Error::BuildRequest(error) => anyhow!(error),
        kube::Error::Auth(AuthError::AuthExec(why)) => {
            anyhow!("cannot get your credentials, so log in again: {why}")
        }
        kube::Error::Auth(error) => {
            anyhow!("cannot get your credentials, so log in again: {error}")
        }
        kube::Error::SerdeError(error) => {
            anyhow!("cannot read the cluster's answer, which may need a later gpuprof: {error}")
        }
        other => {
            let error = anyhow!(other);
            let suspects = match transport::is_from_proxy(&error) {
                true => {
                    "the proxy, which comes from the kubeconfig's proxy-url or from HTTPS_PROXY and NO_PROXY"
                }
                false => "your network and the kubeconfig's context",
            };
            anyhow!(
                "cannot reach the cluster ({}): check {suspects}",
                error.root_cause()
            )
        }
    }
}
