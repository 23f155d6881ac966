//! Carries out a member's jobs.

use gpuprof_diagnosis::{Code, Finding};
use gpuprof_session::member::protocol::{Event, Job};
use gpuprof_session::secrets::SecretVariables;
use gpuprof_session::wire::{Request, SOCKET};
use k8s_openapi::api::core::v1::Pod;

use super::gate::Gate;
use super::pod::MemberPod;
use super::{armed, files, inspect, loan};

/// What one job leaves for the later ones.
#[derive(Default)]
pub struct Jobs {
    gate: Option<Gate>,
    inspected: Pod,
}

impl Jobs {
    pub async fn run(&mut self, pod: &MemberPod, job: Job) -> Result<Event, Finding> {
        match job {
            Job::AwaitStart => pod.await_start().await?,
            Job::Connect { retry } if pod.grant.attach.is_some() => {
                self.gate = Some(armed::attach(pod, retry).await?);
            }
            Job::AwaitBarrier => armed::await_barrier(pod).await,
            Job::Connect { retry } => self.gate = Some(Gate::connect(pod, SOCKET, retry).await?),
            Job::Listen => return self.gate()?.next().await.map(Event::Runner),
            Job::Ask(request) => {
                self.gate()?.send(&request).await?;
                return self.gate()?.next().await.map(Event::Runner);
            }
            Job::Inspect => {
                let allocation;
                (self.inspected, allocation) = inspect::inspect(pod).await?;
                return Ok(Event::Inspected(Box::new(allocation)));
            }
            Job::FindProgram => {
                let (image, prefix) = pod.program(&self.inspected).await?;
                let spec = serde_json::json!(self.inspected.spec);
                let secrets = SecretVariables::of(&spec, &pod.grant.container);
                return Ok(Event::FoundProgram {
                    prefix,
                    image,
                    secrets,
                });
            }
            Job::NoteClocks(gpus) => pod.node.clocks.note(&pod.uid, &gpus).await?,
            Job::InspectContainer => return loan::container(pod, &self.inspected).await,
            Job::Lend { gpus, limit } => loan::lend(pod, gpus, limit).await?,
            Job::RecallLoan => return loan::recall(pod),
            Job::EndLoan => loan::end_loan(pod).await?,
            Job::Fetch(file) => {
                self.gate()?
                    .send(&Request::Send { kind: file.kind })
                    .await?;
                let stored = files::store(pod, file.kind, file.bytes, self.gate()?.bytes()).await?;
                return Ok(Event::Stored(vec![stored]));
            }
            Job::Read(facts) => return Ok(Event::Read(files::read(pod, facts).await)),
            Job::Salvage => return Ok(Event::Stored(files::salvage(pod).await)),
            Job::AskWhyItEnded => {
                if pod.ran_out_of_memory().await {
                    return Ok(Event::OutOfMemory);
                }
            }
            Job::AwaitPublished => pod.await_published().await,
            Job::AwaitPodDeleted => pod.await_deleted().await,
            Job::Dismiss => self.gate()?.send(&Request::Dismiss).await?,
        }
        Ok(Event::Done)
    }

    fn gate(&mut self) -> Result<&mut Gate, Finding> {
        self.gate.as_mut().ok_or_else(|| Code::POD_LOST.into())
    }
}
