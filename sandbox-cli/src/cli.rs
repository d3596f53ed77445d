//! The subcommands.

use std::ffi::OsString;

use clap::Parser;

use crate::audit::AuditCommand;
use crate::backends::{Backends, KubernetesCommand};
use crate::mcp::McpOptions;
use crate::options::RunOptions;
use crate::policy::PolicyCommand;
use crate::work::{ApplyCommand, DiffCommand};

/// A disposable, confined place to run a command.
#[derive(Parser)]
#[command(name = "cofferdam", version)]
pub(crate) struct Cli {
    #[command(subcommand)]
    pub(crate) subcommand: Subcommand,
}

#[derive(clap::Subcommand)]
pub(crate) enum Subcommand {
    /// Run a program in a sandbox, list what it changed, and save that work
    #[command(
        after_help = "Exit status: the program's own; 124 time-out; 125 the sandbox failed or the usage was wrong; \
                            126 denied or not executable; 127 not found; 128+n signal n."
    )]
    Run {
        /// The program and its arguments
        #[arg(value_name = "PROGRAM", required = true, trailing_var_arg = true)]
        command: Vec<OsString>,
        #[command(flatten)]
        options: Box<RunOptions>,
    },
    /// Serve a sandbox as MCP tools on standard input and output, and save the work
    Mcp(Box<McpOptions>),
    /// List the saved work
    Ls {
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// Show the changes in saved work
    Diff(DiffCommand),
    /// Apply saved work to its directory, merging edits that do not overlap
    Apply(ApplyCommand),
    /// Remove saved work
    Rm {
        /// An id, or the start of one
        #[arg(required = true)]
        work: Vec<String>,
    },
    /// Check, explain and suggest policies
    #[command(subcommand)]
    Policy(PolicyCommand),
    /// Verify and read audit logs
    #[command(subcommand)]
    Audit(AuditCommand),
    /// Show what this host can enforce, and how to fix the rest
    Doctor {
        /// Print JSON
        #[arg(long)]
        json: bool,
        #[command(flatten)]
        backends: Box<Backends>,
    },
    /// Remove what processes that have died left behind here, or in the cluster that --backend names
    Gc(Box<Backends>),
    /// Print completions for a shell
    Completions { shell: clap_complete::Shell },
    /// Prepare a cluster
    #[command(subcommand)]
    Kubernetes(KubernetesCommand),
}
