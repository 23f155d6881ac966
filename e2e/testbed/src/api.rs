//! Cheap calls of the API, through the control plane's `kubectl proxy`.

use std::fs::File;
use std::io::{Read, Write};
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixStream;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};

use crate::{Cluster, Node, wait_until};

pub const GPUPROF: &str = "/apis/gpuprof.dev/v1alpha1";

impl Cluster {
    /// The API's answer at a path, such as `/api/v1/nodes`.
    pub fn read(&self, path: &str) -> Result<Value> {
        self.call("GET", path, &Value::Null)
    }

    /// A PATCH is a merge patch.
    pub fn call(&self, method: &str, path: &str, body: &Value) -> Result<Value> {
        Ok(serde_json::from_str(&self.send(method, path, body)?)?)
    }

    /// Returns once it has its default service account, without which a pod is refused.
    pub fn create_namespace(&self, name: &str) -> Result<()> {
        let object = json!({"metadata": {"name": name}});
        self.call("POST", "/api/v1/namespaces", &object)?;
        let account = format!("/api/v1/namespaces/{name}/serviceaccounts/default");
        wait_until("it has its account", 120, || self.read(&account)).map(drop)
    }

    /// The output of a pod's container `main`.
    pub fn log(&self, namespace: &str, pod: &str) -> Result<String> {
        let path = format!("/api/v1/namespaces/{namespace}/pods/{pod}/log?container=main");
        self.send("GET", &path, &Value::Null)
    }

    fn send(&self, method: &str, path: &str, body: &Value) -> Result<String> {
        // The folder's own path may be too long for a socket's address.
        let folder = File::open(self.state.join("cp"))?;
        let address = format!("/proc/self/fd/{}/api.socket", folder.as_raw_fd());
        let mut proxy = UnixStream::connect(address).context("cannot reach the API's proxy")?;
        proxy.set_read_timeout(Some(Duration::from_secs(30)))?;
        // An answer in HTTP/1.0 comes whole, and ends with the connection.
        let body = if body.is_null() {
            String::new()
        } else {
            body.to_string()
        };
        let kind = if method == "PATCH" {
            "merge-patch+json"
        } else {
            "json"
        };
        let headers = format!(
            "Host: localhost\r\nContent-Type: application/{kind}\r\nContent-Length: {}",
            body.len()
        );
        proxy
            .write_all(format!("{method} {path} HTTP/1.0\r\n{headers}\r\n\r\n{body}").as_bytes())?;
        let mut answer = String::new();
        proxy.read_to_string(&mut answer)?;
        let (head, body) = answer.split_once("\r\n\r\n").unwrap_or((&answer, ""));
        let status = head.split(' ').nth(1).unwrap_or_default();
        ensure!(
            status.starts_with('2'),
            "{method} {path} gave {status}: {body}"
        );
        Ok(body.to_owned())
    }

    /// Deletes all of the list at a path, and waits until they are gone.
    pub fn delete_all(&self, path: &str) -> Result<()> {
        self.call("DELETE", path, &Value::Null)?;
        wait_until(&format!("{path} is empty"), 90, || {
            let left = self.list(path)?;
            ensure!(left.is_empty(), "it has {}", json!(left));
            Ok(())
        })
    }

    /// The items of the list at a path.
    pub fn list(&self, path: &str) -> Result<Vec<Value>> {
        match self.read(path)?["items"].take() {
            Value::Array(items) => Ok(items),
            _ => anyhow::bail!("{path} is no list"),
        }
    }

    pub fn session(&self, namespace: &str, name: &str) -> Result<Value> {
        self.read(&format!(
            "{GPUPROF}/namespaces/{namespace}/profilingsessions/{name}"
        ))
    }

    pub fn sessions(&self, namespace: &str) -> Result<Vec<Value>> {
        self.list(&format!(
            "{GPUPROF}/namespaces/{namespace}/profilingsessions"
        ))
    }
}

impl Node<'_> {
    /// Its `Node`.
    pub fn object(&self) -> Result<Value> {
        self.cluster.read(&format!("/api/v1/nodes/{}", self.name))
    }

    pub fn profiling_node(&self) -> Result<Value> {
        self.cluster
            .read(&format!("{GPUPROF}/profilingnodes/{}", self.name))
    }
}
