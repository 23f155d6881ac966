//! A real S3 server, SeaweedFS, in the control plane's network, which pods can reach.

use std::fs::{self, File};
use std::io::{Read, Write};
use std::net::TcpStream;
use std::process::Child;

use anyhow::{Result, ensure};
use gpuprof_testbed::{Cluster, Run, wait_until};
use serde_json::json;
use tempfile::TempDir;

use crate::bed::Bed;

const FILER_PORT: u16 = 8888;

pub struct S3 {
    address: String,
    cluster: Cluster,
    folder: TempDir,
    server: Option<Child>,
}

impl S3 {
    /// Not started yet.
    pub fn new(bed: &Bed) -> Self {
        let folder = tempfile::tempdir_in(bed.cluster.folder()).unwrap();
        let keys = json!([{"accessKey": "operator", "secretKey": "secret"}]);
        let user =
            json!({"name": "operator", "credentials": keys, "actions": ["Read", "Write", "List"]});
        let identities = json!({"identities": [user]}).to_string();
        fs::write(folder.path().join("s3.json"), identities).unwrap();
        Self {
            address: bed.cluster.control_plane_address().unwrap(),
            cluster: bed.cluster.clone(),
            folder,
            server: None,
        }
    }

    /// Installs the chart with this store.
    pub fn install_chart(&self, bed: &Bed, more: &[&str]) {
        let secret = json!({"apiVersion": "v1", "kind": "Secret", "metadata": {"name": "store"}, "stringData": {
            "AWS_ENDPOINT": format!("http://{}:8333", self.address), "AWS_ALLOW_HTTP": "true",
            "AWS_ACCESS_KEY_ID": "operator", "AWS_SECRET_ACCESS_KEY": "secret",
        }});
        bed.cluster.apply("gpuprof", &secret.to_string()).unwrap();
        let store = ["--set=storage.url=s3://reports/team,storage.secretName=store"];
        bed.install_chart(&[&store, more].concat());
    }

    pub fn start(&mut self) {
        let log = File::create(self.folder.path().join("log")).unwrap();
        let weed = gpuprof_tools::helper("weed").unwrap();
        let mut server = self.cluster.beside_control_plane(weed).unwrap();
        let server = server
            .args([
                "server",
                "-dir=.",
                "-s3",
                "-s3.config=s3.json",
                "-s3.port.iceberg=0",
            ])
            .args(["-filer.localSocket=filer.sock", "-s3.localSocket=s3.sock"])
            .args([
                "-master.telemetry=false",
                "-master.volumeSizeLimitMB=1024",
                "-volume.max=64",
            ])
            .args(["-ip", &self.address, "-ip.bind", &self.address])
            .current_dir(self.folder.path())
            .stdout(log.try_clone().unwrap())
            .stderr(log)
            .spawn();
        self.server = Some(server.unwrap());
        wait_until("the S3 server takes files", 120, || {
            TcpStream::connect((&*self.address, 8333))?;
            self.put("/buckets/reports/made")
        })
        .unwrap();
    }

    pub fn stop(&mut self) {
        if let Some(mut server) = self.server.take() {
            server.kill().unwrap();
            server.wait().unwrap();
        }
    }

    /// The folder of the cluster's sessions, as the server's filer names it.
    pub fn sessions(bed: &Bed) -> String {
        let uid = [
            "get",
            "namespace",
            "kube-system",
            "-ojsonpath={.metadata.uid}",
        ];
        let uid = bed.cluster.kubectl(&uid).text().unwrap();
        format!("/buckets/reports/team/{uid}/sessions")
    }

    pub fn put(&self, path: &str) -> Result<()> {
        let status = self.ask("PUT", path, "x")?;
        ensure!(status == "201", "it answered {status}");
        Ok(())
    }

    pub fn has(&self, path: &str) -> bool {
        self.ask("HEAD", path, "").unwrap() == "200"
    }

    /// The filer shows the same files as S3 does, and asks for no signature.
    fn ask(&self, method: &str, path: &str, body: &str) -> Result<String> {
        let mut filer = TcpStream::connect((&*self.address, FILER_PORT))?;
        let request = format!(
            "{method} {path} HTTP/1.0\r\nContent-Length: {}\r\n\r\n{body}",
            body.len()
        );
        filer.write_all(request.as_bytes())?;
        let mut answer = String::new();
        filer.read_to_string(&mut answer)?;
        Ok(answer.split(' ').nth(1).unwrap_or_default().to_owned())
    }
}

impl Drop for S3 {
    fn drop(&mut self) {
        self.stop();
    }
}
