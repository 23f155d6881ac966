//! Whether gpuprof's operator runs. Without one, every status is only the last that was written.
//!
//! The chart lets anyone read the operator's Lease and its number of replicas. Those rights go with
//! the chart, so a refusal is an answer too.

use std::cmp::Reverse;
use std::convert::Infallible;
use std::time::{Duration, Instant};

use anyhow::{Error, Result, anyhow};
use jiff::Timestamp;
use k8s_openapi::api::apps::v1::Deployment;
use k8s_openapi::api::coordination::v1::Lease;
use kube::core::ObjectList;
use kube::{Api, Client, Resource, ResourceExt};

use crate::screen::Screen;
use crate::{cluster, output};

/// Of its Deployment and its Lease.
const NAME: &str = "gpuprof-operator";
const LEASE_SECONDS: i64 = 15;
/// A standby, or a pod that is started again, leads within this long.
const HANDOVER: Duration = Duration::from_secs(20);
/// Longer while a session is followed, since giving up then costs the user its result.
const HANDOVER_WHILE_FOLLOWING: Duration = Duration::from_secs(30);
/// How long a refusal must last to count: an API server that has just started refuses everyone.
const CONFIRMATION: Duration = Duration::from_secs(5);
const POLL: Duration = Duration::from_secs(2);
const WAITING: &str =
    "gpuprof's operator has no leader just now. Waiting for a replica to take over.";

#[derive(Debug, PartialEq)]
enum Presence {
    Leads,
    /// One should run, and none has led for this long.
    Lapsed(Duration),
    /// None is coming, for this reason.
    Gone(String),
}

/// Fails unless an operator runs.
pub async fn require(client: &Client) -> Result<()> {
    absence(client).await?.map_or(Ok(()), Err)
}

/// Runs `work`, which is told whether an operator runs. If none does, fails afterwards.
pub async fn even_if_absent<T>(
    client: &Client,
    work: impl AsyncFnOnce(bool) -> Result<T>,
) -> Result<T> {
    let absence = absence(client).await?;
    let result = work(absence.is_none()).await;
    absence.map_or(result, Err)
}

/// Runs `work`, unless the operator goes and stays away.
pub async fn while_present<T>(
    client: &Client,
    screen: &Screen,
    work: impl Future<Output = Result<T>>,
) -> Result<T> {
    let error = tokio::select! {
        biased;
        result = work => match result {
            Ok(done) => return Ok(done),
            Err(error) => error,
        },
        Err(absence) = watch(client, screen) => return Err(absence),
    };
    Err(match LeaseReader::default().presence(client).await {
        Ok(Presence::Gone(why)) => not_running(&why),
        _ => error,
    })
}

async fn absence(client: &Client) -> Result<Option<Error>> {
    let (mut reader, since) = (LeaseReader::default(), Instant::now());
    let mut notice = Some(WAITING);
    loop {
        match reader.presence(client).await.map_err(cluster::explain)? {
            Presence::Leads => return Ok(None),
            Presence::Gone(why) => return Ok(Some(not_running(&why))),
            Presence::Lapsed(time) if time.max(since.elapsed()) >= HANDOVER => {
                return Ok(Some(not_running(&reader.does_not_lead())));
            }
            Presence::Lapsed(_) => notice.take().into_iter().for_each(output::warn),
        }
        tokio::time::sleep(POLL / 4).await;
    }
}

async fn watch(client: &Client, screen: &Screen) -> Result<Infallible> {
    let (mut reader, mut missed) = (LeaseReader::default(), None);
    loop {
        tokio::time::sleep(POLL).await;
        let (why, timeout) = match reader.presence(client).await {
            Ok(Presence::Gone(why)) => (why, CONFIRMATION),
            Ok(Presence::Lapsed(_)) => (reader.does_not_lead(), HANDOVER_WHILE_FOLLOWING),
            // The work itself reports a lost connection, during which no operator can lead.
            Ok(Presence::Leads) | Err(_) => {
                missed = None;
                continue;
            }
        };
        let since: &Instant = missed.get_or_insert_with(|| {
            screen.say(WAITING);
            Instant::now()
        });
        if since.elapsed() >= timeout {
            return Err(not_running(&why));
        }
    }
}

fn not_running(why: &str) -> Error {
    anyhow!(
        "gpuprof is not running: {why}. Without its operator no session starts, no status is current and no file is served. Tell an admin"
    )
}

#[derive(Default)]
struct LeaseReader {
    /// The operator's namespace, once its Lease has been seen.
    namespace: Option<String>,
}

impl LeaseReader {
    fn does_not_lead(&self) -> String {
        let namespace = self.namespace.as_deref().unwrap_or_default();
        format!("its operator does not come up (see `kubectl -n {namespace} logs deploy/{NAME}`)")
    }

    async fn presence(&mut self, client: &Client) -> kube::Result<Presence> {
        let gone = |why: &str| Ok(Presence::Gone(why.into()));
        let (mut leases, now) = match self.leases(client).await {
            Err(error) if is_refusal(&error) => {
                return gone("its chart is not installed, or is older than this command");
            }
            other => other?,
        };
        if leases.is_empty() {
            return gone("its operator has never started, or its namespace was deleted");
        }
        leases.sort_by_key(|lease| Reverse(last_written(lease)));
        for lease in &leases {
            let namespace = lease.namespace().unwrap_or_default();
            let deployments = Api::<Deployment>::namespaced(client.clone(), &namespace);
            // Any tenant can make a Lease of this name, but the chart lets users read only its own Deployment.
            let replicas = match deployments.get_scale(NAME).await {
                Err(error) if is_refusal(&error) => continue,
                scale => scale?.spec.and_then(|spec| spec.replicas),
            };
            let namespace = self.namespace.insert(namespace);
            return match (judge(lease, now), replicas) {
                (presence @ Presence::Leads, _) | (presence, Some(1..)) => Ok(presence),
                _ => gone(&format!(
                    "its operator in namespace {namespace} is scaled to zero"
                )),
            };
        }
        gone("it was uninstalled")
    }

    /// With the API server's time, since this machine's clock may be wrong.
    async fn leases(&self, client: &Client) -> kube::Result<(Vec<Lease>, Timestamp)> {
        let path = Lease::url_path(&(), self.namespace.as_deref());
        let request = http::Request::get(format!("{path}?fieldSelector=metadata.name%3D{NAME}"));
        let (head, body) = cluster::send(client, request).await?;
        let body = body.collect_bytes().await?;
        let date = head.headers.get(http::header::DATE).and_then(|date| {
            let parser = jiff::fmt::rfc2822::DateTimeParser::new();
            parser.parse_timestamp(date.as_bytes()).ok()
        });
        let list: ObjectList<Lease> =
            serde_json::from_slice(&body).map_err(kube::Error::SerdeError)?;
        Ok((list.items, date.unwrap_or_else(Timestamp::now)))
    }
}

/// A refusal of a user who has not logged in does not count: it says nothing about gpuprof.
fn is_refusal(error: &kube::Error) -> bool {
    matches!(error, kube::Error::Api(status) if [403, 404].contains(&status.code)
        && !status.message.contains("system:anonymous"))
}

/// By the API server's clock where that is recorded, and else by the operator's.
fn last_written(lease: &Lease) -> Option<Timestamp> {
    let writes = lease.managed_fields().iter();
    let by_server = writes
        .filter_map(|write| Some(write.time.as_ref()?.0))
        .max();
    by_server.or_else(|| Some(lease.spec.as_ref()?.renew_time.as_ref()?.0))
}

fn judge(lease: &Lease, now: Timestamp) -> Presence {
    let holder = lease
        .spec
        .as_ref()
        .and_then(|it| it.holder_identity.as_ref());
    let age = last_written(lease).map_or(0, |time| now.as_second() - time.as_second());
    match age - LEASE_SECONDS {
        ..=0 if holder.is_some() => Presence::Leads,
        overdue => Presence::Lapsed(Duration::from_secs(overdue.max(0).unsigned_abs())),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{from_value, json};

    use super::*;

    #[test]
    fn an_operator_leads_while_it_holds_a_lease_that_the_server_saw_renewed() {
        let at = |second| Timestamp::from_second(second).unwrap();
        let lapsed = |seconds| Presence::Lapsed(Duration::from_secs(seconds));
        for (holder, by_server, by_operator, expected) in [
            (Some("a"), Some(990), Some(990), Presence::Leads),
            (Some("a"), Some(990), Some(100), Presence::Leads),
            (Some("a"), None, Some(990), Presence::Leads),
            (Some("a"), Some(980), Some(2000), lapsed(5)),
            (None, Some(999), None, lapsed(0)),
            (None, Some(900), None, lapsed(85)),
            (None, None, None, lapsed(0)),
        ] {
            let lease = json!({
                "metadata": {"managedFields": [{"time": by_server.map(at)}]},
                "spec": {"holderIdentity": holder, "renewTime": by_operator.map(at)},
            });
            assert_eq!(judge(&from_value(lease).unwrap(), at(1000)), expected);
        }
    }
}
