//! Your own `Policy`, `CredentialBroker`, `AuditSink` and `Backend`.

mod support;

use std::sync::mpsc;

use cofferdam::backend::Spec;
use cofferdam::{
    Action, AuditRecord, AuditSink, Backend, Command, CredentialBroker, Decision, Error, Lease,
    LeaseRequest, Policy, ProcessBackend, Rules, Sandbox, SandboxBuilder, async_trait,
};
use support::{Result, mock};

/// Adds a rule of its own to ordinary ones.
struct Freeze(Rules);

impl Policy for Freeze {
    fn decide(&self, action: &Action) -> Decision {
        match action {
            Action::Run(run) if run.args.iter().any(|word| word == "deploy") => {
                Decision::deny("freeze").because("nothing is deployed this week")
            }
            _ => self.0.decide(action),
        }
    }

    fn base(&self) -> Option<&dyn Policy> {
        Some(&self.0)
    }
}

/// Issues a token for each task.
struct Tokens;

#[async_trait]
impl CredentialBroker for Tokens {
    async fn issue(&self, request: &LeaseRequest) -> Result<Lease> {
        Ok(Lease::new(format!("token-for-{}", request.identity.task())))
    }
}

/// Hands records to the application. If it fails, the action is refused.
struct Feed(mpsc::Sender<AuditRecord>);

#[async_trait]
impl AuditSink for Feed {
    async fn record(&self, record: &AuditRecord) -> Result {
        Ok(self.0.send(record.clone())?)
    }
}

/// Checks the request, and leaves the isolation to another backend. `examples/bubblewrap` shows a backend
/// with isolation of its own.
struct Modest(ProcessBackend);

#[async_trait]
impl Backend for Modest {
    fn name(&self) -> &str {
        "modest"
    }

    async fn create(&self, spec: &Spec) -> cofferdam::Result<Box<dyn Sandbox>> {
        match spec.readable() {
            [] => self.0.create(spec).await,
            _ => Err(Error::invalid("request", "this backend shows no host paths")),
        }
    }
}

fn builder(api_host: &str, feed: Feed) -> Result<SandboxBuilder> {
    let rules = Rules::from_toml(&format!(
        "network.allow = ['{api_host}']
         credentials.api = {{ source = 'tokens:api', hosts = ['{api_host}'] }}"
    ))?;
    Ok(SandboxBuilder::new(Modest(ProcessBackend::new()))
        .task("demo")
        .policy(Freeze(rules))
        .broker("tokens", Tokens)
        .audit(feed))
}

#[tokio::main]
async fn main() -> Result {
    let api = mock::serve(|_| mock::json("ok".into()))?;
    let (feed, records) = mpsc::channel();
    let builder = builder(&api.address.to_string(), Feed(feed))?;
    assert!(builder.clone().readable("/usr").create().await.is_err());

    let sandbox = builder.create().await?;
    let script = format!("curl -fsS http://{}; env deploy", api.address);
    let output = sandbox.exec(Command::shell(script)).await?;
    sandbox.destroy().await?;
    print!("{}", output.stderr());
    assert_eq!(api.requests.try_recv()?.header("authorization"), "Bearer token-for-demo");
    assert!(records.try_iter().any(|record| record.rule.as_deref() == Some("freeze")));
    Ok(())
}
