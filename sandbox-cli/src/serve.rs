//! `cofferdam serve`.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::Arc;

use clap::Args;
use cofferdam::config::{Config, Machine, Plan};
use cofferdam::storage::Store;
use cofferdam::{Error, Result};
use cofferdam_server::{Server, ServerOptions};

use crate::output::say;
use crate::progress::{clear_progress, reporter};
use crate::signals::Signals;

#[derive(Args)]
pub(crate) struct ServeCommand {
    /// Where to listen. Any address but loopback needs TLS
    #[arg(long, value_name = "ADDRESS", default_value = "127.0.0.1:8700")]
    listen: SocketAddr,
    /// The clients' keys, with KEY or NAME KEY on each line
    #[arg(long, value_name = "FILE")]
    api_key_file: PathBuf,
    /// An image that clients can name as a template, beside those of "cofferdam image ls"
    #[arg(long, value_name = "NAME=IMAGE")]
    template: Vec<String>,
    /// The certificate chain, in PEM
    #[arg(long, value_name = "FILE", requires = "tls_key", help_heading = "Server")]
    tls_certificate: Option<PathBuf>,
    /// The certificate's key, in PEM
    #[arg(long, value_name = "FILE", requires = "tls_certificate", help_heading = "Server")]
    tls_key: Option<PathBuf>,
    /// Do without TLS on any address, as behind a proxy that has it
    #[arg(long, conflicts_with = "tls_key", help_heading = "Server")]
    waive_tls: bool,
    /// The most sandboxes that run at once [default: 256]
    #[arg(long, value_name = "N", help_heading = "Server")]
    max_sandboxes: Option<usize>,
    /// How many sandboxes of the default template to keep ready
    #[arg(long, value_name = "N", default_value_t = 0, help_heading = "Server")]
    warm: usize,
    /// Where to keep paused sandboxes and snapshots [default: with your saved work]
    #[arg(long, value_name = "DIR", help_heading = "Server")]
    state: Option<PathBuf>,
    #[command(flatten)]
    config: Config,
}

/// The user's own file is not read, since its grants are not meant for the server's clients.
pub(crate) async fn run(command: ServeCommand) -> Result<u8> {
    let store = Store::of_user()?;
    let state = command.state.unwrap_or_else(|| store.path().join("served"));
    let mut options = ServerOptions::new(command.listen, command.api_key_file, state);
    options.tls = command.tls_certificate.zip(command.tls_key);
    options.waives_tls = command.waive_tls;
    options.most_sandboxes = command.max_sandboxes.unwrap_or(options.most_sandboxes);
    options.warm = command.warm;
    for text in &command.template {
        let wrong = || Error::invalid("usage", format!("--template {text} has no \"=\""));
        let (name, image) = text.split_once('=').ok_or_else(wrong)?;
        options.templates.insert(name.into(), image.into());
    }

    let mut plan = Plan::new(command.config);
    plan.machine = Machine::read()?;
    plan.store = Some(store);
    if !plan.config.quiet {
        plan.observer = Arc::new(reporter());
    }
    let server = Server::start(plan, options, say).await?;
    let mut signals = Signals::catch()?;
    clear_progress();
    say(format_args!("serving at {}; set E2B_API_URL and E2B_SANDBOX_URL to that", server.url()));
    say("a pause, a snapshot and a fork keep files, and no memory or process");
    server.serve_until(async { _ = signals.interruption().await }).await.map(|()| 0)
}
