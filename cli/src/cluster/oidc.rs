//! A kubeconfig's `auth-provider: oidc`.
//!
//! kube's own refresh does not save what it gets. Where a refresh token works only once, that logs
//! the user out of kubectl too. It also knows no proxy, private authority or client without a secret.

mod issuer;
mod kubeconfig;

use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, Result};
use base64::Engine;
use base64::prelude::BASE64_URL_SAFE_NO_PAD;
use http::{HeaderValue, Request, header};
use jiff::Timestamp;
use kube::Client;
use kube::client::{AuthError, Body};
use serde_json::Value;
use tokio::sync::Mutex;

use crate::output;
use kubeconfig::{LockedKubeconfig, Settings};

/// For the request's way, and for clocks that differ.
const MARGIN_SECONDS: f64 = 10.0;

struct Login {
    settings: Settings,
    user: String,
    /// None once it has turned out that the tokens cannot be saved there.
    file: Option<PathBuf>,
}

/// A client like `inner`, whose requests carry a current ID token.
pub fn client(inner: Client, settings: Settings, user: String, file: PathBuf) -> Client {
    let (namespace, file) = (inner.default_namespace().to_owned(), Some(file));
    let login = Arc::new(Mutex::new(Login {
        settings,
        user,
        file,
    }));
    let send = move |mut request: Request<Body>| {
        let (inner, login) = (inner.clone(), Arc::clone(&login));
        async move {
            // A task, so that a request which is given up does not lose the new tokens.
            let bearer = tokio::spawn(async move { login.lock().await.bearer().await });
            let bearer = bearer.await.unwrap_or_else(|error| Err(error.into()));
            let refusal = |error: anyhow::Error| AuthError::AuthExec(format!("{error:#}"));
            let bearer = bearer.map_err(refusal).map_err(kube::Error::Auth)?;
            request.headers_mut().insert(header::AUTHORIZATION, bearer);
            inner.send(request).await
        }
    };
    Client::new(tower::service_fn(send), namespace)
}

impl Login {
    async fn bearer(&mut self) -> Result<HeaderValue> {
        if !is_current(&self.settings) {
            let refreshed = self.refresh().await;
            refreshed.context("cannot refresh the OIDC token")?;
        }
        let token = self.settings.get("id-token").cloned().unwrap_or_default();
        let mut bearer = HeaderValue::try_from(format!("Bearer {token}"))?;
        bearer.set_sensitive(true);
        Ok(bearer)
    }

    async fn refresh(&mut self) -> Result<()> {
        let kubeconfig = match &self.file {
            Some(file) => Some(LockedKubeconfig::lock(file, &self.user).await),
            None => None,
        };
        // kubectl or another gpuprof may have used our refresh token up meanwhile.
        if let Some(Ok(kubeconfig)) = &kubeconfig {
            self.settings = kubeconfig.settings.clone();
            if is_current(&self.settings) {
                return Ok(());
            }
        }
        let tokens = issuer::refresh(&self.settings).await?;
        self.settings.extend(tokens);
        if let Some(Err(error)) = kubeconfig.map(|kubeconfig| kubeconfig?.save(&self.settings)) {
            let file = self.file.take().unwrap_or_default();
            output::warn(&format!(
                "The new OIDC tokens cannot be saved in {} ({error:#}), so you may have to log in again.",
                file.display()
            ));
        }
        Ok(())
    }
}

fn is_current(settings: &Settings) -> bool {
    let expiry = || {
        let claims = settings.get("id-token")?.split('.').nth(1)?;
        let claims = BASE64_URL_SAFE_NO_PAD.decode(claims).ok()?;
        serde_json::from_slice::<Value>(&claims).ok()?["exp"].as_f64()
    };
    expiry().is_some_and(|expiry| expiry - MARGIN_SECONDS > Timestamp::now().as_second() as f64)
}
