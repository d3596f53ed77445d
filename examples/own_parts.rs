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

/// Checks the request, and leaves the wall to another backend. For a wall of your own, implement
/// `Sandbox` too, and run the `conformance` suite on it.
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

#[tokio::main]
async fn main() -> Result {
    let (api, (feed, records)) = (mock::serve(|_| mock::json("ok".into()))?, mpsc::channel());
    let host = api.address;
    let rules = format!(
        "network.allow = ['{host}']\ncredentials.api = {{ source = 'tokens:api', hosts = ['{host}'] }}"
    );
    let builder = SandboxBuilder::new(Modest(ProcessBackend::new()))
        .task("demo")
        .policy(Freeze(Rules::from_toml(&rules)?))
        .broker("tokens", Tokens)
        .audit(Feed(feed));
    assert!(builder.clone().readable("/usr").create().await.is_err());

    let sandbox = builder.create().await?;
    let output =
        sandbox.exec(Command::shell(format!("curl -fsS http://{host}; env deploy"))).await?;
    sandbox.destroy().await?;
    print!("{}", output.stderr());
    assert_eq!(api.requests.try_recv()?.header("authorization"), "Bearer token-for-demo");
    assert!(records.try_iter().any(|record| record.rule.as_deref() == Some("freeze")));
    Ok(())
}
