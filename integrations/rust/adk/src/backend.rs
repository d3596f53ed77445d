//! Runs each snippet in a sandbox of its own.

use adk_sandbox::{
    BackendCapabilities, EnforcedLimits, ExecRequest, ExecResult, Language, SandboxBackend,
    SandboxError,
};
use cofferdam::{ByteSize, Command, Level, Restriction, Sandbox, SandboxBuilder, async_trait};

use crate::{convert, status_of, stderr_of};

/// Each language with its program, the file for its code, and how to run that file, which is `$0`.
const LANGUAGES: [(Language, &str, &str, &str); 4] = [
    (Language::Command, "sh", "main.sh", r#"exec sh "$0""#),
    (Language::Python, "python3", "main.py", r#"exec python3 "$0""#),
    (Language::JavaScript, "node", "main.js", r#"exec node "$0""#),
    (
        Language::Rust,
        "rustc",
        "main.rs",
        r#"rustc --edition 2021 -o "$0.out" "$0" && exec "$0.out""#,
    ),
];

/// A `SandboxBackend` that creates a sandbox for each request, and destroys it afterwards.
#[derive(Debug, Clone)]
pub struct CofferdamBackend {
    builder: SandboxBuilder,
    limits: cofferdam::Limits,
    capabilities: BackendCapabilities,
}

impl CofferdamBackend {
    /// Tries one sandbox, to learn which languages it has and what is enforced.
    pub async fn new(builder: SandboxBuilder) -> cofferdam::Result<Self> {
        let sandbox = builder.create().await?;
        let mut supported_languages = Vec::new();
        for (language, program, ..) in LANGUAGES {
            if sandbox.exec(Command::shell(format!("command -v {program}"))).await?.success() {
                supported_languages.push(language);
            }
        }
        let holds = |restriction| sandbox.enforcement().level(restriction) != Level::Absent;
        let enforced_limits = EnforcedLimits {
            timeout: holds(Restriction::Time),
            memory: holds(Restriction::Memory),
            network_isolation: holds(Restriction::Network),
            filesystem_write_isolation: holds(Restriction::Filesystem),
            filesystem_read_isolation: holds(Restriction::Filesystem),
            environment_isolation: true,
        };
        let isolation_class = sandbox.backend().to_owned();
        let capabilities =
            BackendCapabilities { supported_languages, isolation_class, enforced_limits };
        sandbox.destroy().await?;
        Ok(Self { builder, limits: *sandbox.limits(), capabilities })
    }
}

#[async_trait]
impl SandboxBackend for CofferdamBackend {
    fn name(&self) -> &str {
        "cofferdam"
    }

    fn capabilities(&self) -> BackendCapabilities {
        self.capabilities.clone()
    }

    async fn execute(&self, request: ExecRequest) -> Result<ExecResult, SandboxError> {
        let is_supported = self.capabilities.supported_languages.contains(&request.language);
        let found = LANGUAGES.iter().find(|(language, ..)| *language == request.language);
        let Some((_, _, file, script)) = found.filter(|_| is_supported) else {
            let cause = format!("the sandbox cannot run {}", request.language);
            return Err(SandboxError::InvalidRequest(cause));
        };
        // A request can lower the builder's limit, and never raise it.
        let asked = request.memory_limit_mb.map(|megabytes| ByteSize::mib(megabytes.into()));
        let memory = asked.map_or(self.limits.memory(), |asked| asked.min(self.limits.memory()));
        let builder = self.builder.clone().limits(self.limits.with_memory(memory));
        let sandbox = builder.create().await.map_err(convert)?;
        let output = run(&*sandbox, file, script, &request).await;
        sandbox.destroy().await.map_err(convert)?;

        let output = output.map_err(convert)?;
        if output.timed_out() {
            return Err(SandboxError::Timeout { timeout: request.timeout });
        }
        if output.out_of_memory() {
            let limit_mb = u32::try_from(memory.as_u64() >> 20).unwrap_or(u32::MAX);
            return Err(SandboxError::MemoryExceeded { limit_mb });
        }
        Ok(ExecResult {
            stdout: output.stdout().to_string(),
            stderr: stderr_of(&output),
            exit_code: status_of(&output),
            duration: output.usage().duration,
        })
    }
}

async fn run(
    sandbox: &dyn Sandbox,
    file: &str,
    script: &str,
    request: &ExecRequest,
) -> cofferdam::Result<cofferdam::Output> {
    // The code stays out of the workspace, where it would count as work.
    let path = sandbox.real_path(format!("/home/sandbox/{file}")).await?;
    sandbox.write(&path, &request.code).await?;
    let mut command = Command::shell(script).arg(path).timeout(request.timeout);
    for (name, value) in &request.env {
        command = command.env(name, value);
    }
    let input = request.stdin.clone().unwrap_or_default();
    sandbox.exec(command.stdin(input).capture_limit(ByteSize::mib(1))).await
}
