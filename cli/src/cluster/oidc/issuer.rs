//! Trades a refresh token for new tokens.

use std::time::Duration;

use anyhow::{Context, Result, bail};
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use http::{Request, StatusCode, header};
use kube::Config;
use kube::client::Body;
use kube::config::Cluster;
use serde_json::Value;
use url::form_urlencoded::{Serializer, byte_serialize};
use url::{Position, Url};

use super::kubeconfig::Settings;
use crate::cluster::{kubeconfig, transport};

/// Returns the settings that have changed.
pub async fn refresh(settings: &Settings) -> Result<Settings> {
    let given = |name: &str| settings.get(name).filter(|it| !it.is_empty()).cloned();
    let need = |name: &str| given(name).with_context(|| format!("the kubeconfig has no {name}"));
    let (issuer, token) = (need("idp-issuer-url")?, need("refresh-token")?);
    let (id, secret) = (need("client-id")?, given("client-secret"));
    let trusted = kubeconfig::authorities(&Cluster {
        certificate_authority: given("idp-certificate-authority"),
        certificate_authority_data: given("idp-certificate-authority-data"),
        ..Cluster::default()
    })?;

    let url = format!(
        "{}/.well-known/openid-configuration",
        issuer.trim_end_matches('/')
    );
    let (status, about) = ask(&url, &trusted, Request::new(Body::empty())).await?;
    let endpoint = about["token_endpoint"].as_str();
    let endpoint = endpoint.with_context(|| format!("{url} names no token_endpoint ({status})"))?;

    // Some issuers want the client in a header and some in the form, and none says which.
    let mut refusal = String::new();
    for in_header in [true, false] {
        let request = token_request(&token, &id, secret.as_deref(), in_header)?;
        let (status, answer) = ask(endpoint, &trusted, request).await?;
        let field = |name: &str| answer[name].as_str().filter(|it| !it.is_empty());
        if status.is_success() {
            let id_token =
                field("id_token").with_context(|| format!("{issuer} sent no id_token"))?;
            let next = field("refresh_token").unwrap_or(&token);
            let tokens = [("id-token", id_token), ("refresh-token", next)];
            return Ok(tokens.map(|(name, it)| (name.into(), it.into())).into());
        }
        let why = field("error_description").or(field("error"));
        refusal = why.map_or(status.to_string(), str::to_owned);
    }
    bail!("{issuer} refuses: {refusal}")
}

fn token_request(
    token: &str,
    id: &str,
    secret: Option<&str>,
    in_header: bool,
) -> Result<Request<Body>> {
    let mut form = Serializer::new(String::new());
    form.extend_pairs([("grant_type", "refresh_token"), ("refresh_token", token)]);
    let mut request =
        Request::post("/").header(header::CONTENT_TYPE, "application/x-www-form-urlencoded");
    if in_header {
        let escaped = |text: &str| byte_serialize(text.as_bytes()).collect::<String>();
        let client = [id, secret.unwrap_or_default()].map(escaped).join(":");
        let basic = format!("Basic {}", BASE64_STANDARD.encode(client));
        request = request.header(header::AUTHORIZATION, basic);
    } else {
        form.append_pair("client_id", id);
        form.extend_pairs(secret.map(|it| ("client_secret", it)));
    }
    Ok(request.body(form.finish().into_bytes().into())?)
}

/// The answer is null unless it is JSON.
async fn ask(
    url: &str,
    trusted: &Option<Vec<Vec<u8>>>,
    mut request: Request<Body>,
) -> Result<(StatusCode, Value)> {
    let url = Url::parse(url).with_context(|| format!("{url} is no URL"))?;
    let mut config = Config::new(url[..Position::BeforePath].parse()?);
    config.root_cert.clone_from(trusted);
    config.read_timeout = Some(Duration::from_secs(30));
    *request.uri_mut() = url[Position::BeforePath..Position::AfterQuery].parse()?;
    let answer = transport::client(config, None)?.send(request).await;
    let (head, body) = (answer.with_context(|| format!("cannot reach {url}"))?).into_parts();
    let answer = serde_json::from_slice(&body.collect_bytes().await?);
    Ok((head.status, answer.unwrap_or_default()))
}
