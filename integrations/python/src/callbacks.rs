//! An approver or an audit sink in Python, as a queue that a Python thread reads.

use cofferdam::{
    Approval, ApprovalRequest, Approver, AuditRecord, AuditSink, BoxError, async_trait,
};
use parking_lot::Mutex;
use pyo3::prelude::*;
use serde_json::json;
use tokio::sync::mpsc;

use crate::call::Call;
use crate::runtime::Owned;

/// An answer in JSON, or what the callback raised.
type Answer = Result<String, String>;

#[pyclass(frozen)]
pub(crate) struct Inbox {
    /// The options take this. When the last sandbox has dropped it, the queue ends.
    sender: Mutex<Option<mpsc::UnboundedSender<Question>>>,
    receiver: Owned<tokio::sync::Mutex<mpsc::UnboundedReceiver<Question>>>,
}

#[pymethods]
impl Inbox {
    #[new]
    fn new() -> Self {
        let (sender, receiver) = mpsc::unbounded_channel();
        Self { sender: Mutex::new(Some(sender)), receiver: Owned::new(receiver.into()) }
    }

    fn next(&self) -> PyResult<Call> {
        self.receiver.call(|receiver| async move { Ok(receiver.lock().await.recv().await) })
    }
}

impl Inbox {
    pub(crate) fn callback(&self) -> Option<Callback> {
        self.sender.lock().take().map(Callback)
    }
}

#[pyclass(frozen)]
pub(crate) struct Question {
    #[pyo3(get)]
    json: String,
    answers: Owned<mpsc::Sender<Answer>>,
}

#[pymethods]
impl Question {
    fn answer(&self, json: String) -> PyResult<()> {
        self.send(Ok(json))
    }

    fn fail(&self, cause: String) -> PyResult<()> {
        self.send(Err(cause))
    }

    /// Returns when the question has been answered or withdrawn.
    fn closed(&self) -> PyResult<Call> {
        self.answers.call(|answers| async move {
            answers.closed().await;
            Ok(())
        })
    }
}

impl Question {
    fn send(&self, answer: Answer) -> PyResult<()> {
        // An answer to a question that was withdrawn is of no use.
        self.answers.get()?.try_send(answer).ok();
        Ok(())
    }
}

pub(crate) struct Callback(mpsc::UnboundedSender<Question>);

impl Callback {
    async fn ask(&self, json: String) -> Result<String, BoxError> {
        const GONE: &str = "the Python callback has not answered";
        let (answers, mut answer) = mpsc::channel(1);
        self.0.send(Question { json, answers: Owned::new(answers) }).map_err(|_| GONE)?;
        Ok(answer.recv().await.ok_or(GONE)??)
    }
}

#[async_trait]
impl Approver for Callback {
    async fn review(&self, request: &ApprovalRequest) -> Result<Approval, BoxError> {
        let text = request.action.to_string();
        let question = json!({ "request": request, "text": text, "facts": request.facts() });
        Ok(serde_json::from_str(&self.ask(question.to_string()).await?)?)
    }
}

#[async_trait]
impl AuditSink for Callback {
    async fn record(&self, record: &AuditRecord) -> Result<(), BoxError> {
        self.ask(serde_json::to_string(record)?).await.map(drop)
    }
}
