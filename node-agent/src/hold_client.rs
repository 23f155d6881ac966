//! How the other tasks ask the holds' task for the counters.

use gpuprof_diagnosis::Finding;
use gpuprof_pause::hold::Claim;
use gpuprof_session::claim::Answer;
use tokio::sync::{mpsc, watch};

pub enum Message {
    /// A running pod's new session does not inherit the pauses of its last.
    Begin(String),
    /// Asks for the counters. Only this claim's answers come on the channel. `tenant` is the namespace.
    Claim {
        claim: Claim,
        tenant: String,
        answers: watch::Sender<Answer>,
    },
    /// Announces a capture that the previous agent had admitted. The channel tells of its eviction.
    Resume {
        run: String,
        gpus: Vec<String>,
        answers: watch::Sender<Answer>,
    },
    /// Gives up a claim while the program lives on behind its lock. The channel tells if it is ended after all.
    Park {
        run: String,
        gpus: Vec<String>,
        answers: watch::Sender<Answer>,
    },
    /// Gives up a claim. `ended` says that the profiler was seen to end, or never started.
    Leave { run: String, ended: bool },
    /// After a start, ends the runs of an adopted hold that are not among these.
    KeepOnly(Vec<String>),
    /// Ends any hold, and refuses every later claim with this cause.
    Close(Finding),
}

#[derive(Clone)]
pub struct HoldClient(mpsc::UnboundedSender<Message>);

impl HoldClient {
    pub fn new() -> (Self, mpsc::UnboundedReceiver<Message>) {
        let (sender, inbox) = mpsc::unbounded_channel();
        (Self(sender), inbox)
    }

    /// Sends a message with a new channel for its answers.
    pub fn ask(
        &self,
        message: impl FnOnce(watch::Sender<Answer>) -> Message,
    ) -> watch::Receiver<Answer> {
        let (answers, receiver) = watch::channel(Answer::Looking);
        self.send(message(answers));
        receiver
    }

    pub fn send(&self, message: Message) {
        // The holds' task ends only with the process.
        self.0.send(message).ok();
    }
}
