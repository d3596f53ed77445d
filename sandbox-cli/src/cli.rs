//! The subcommands.

use std::ffi::OsString;

use clap::Parser;

use crate::agent::AgentCommand;
use crate::audit::AuditCommand;
use crate::backends::{Backends, KubernetesCommand};
use crate::image::ImageCommand;
use crate::mcp::McpOptions;
use crate::named::{ApproveCommand, CreateCommand, ExecCommand};
use crate::options::RunOptions;
use crate::policy::PolicyCommand;
use crate::work::{ApplyCommand, DiffCommand, RemoveCommand};

/// A disposable, confined place to run a command.
#[derive(Parser)]
#[command(name = "cofferdam", version)]
pub(crate) struct Cli {
    #[command(subcommand)]
    pub(crate) subcommand: Subcommand,
}

// Describing the arguments of every subcommand would add a millisecond to each start.
#[derive(clap::Subcommand)]
#[command(defer = true)]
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
    /// Run a coding agent on this project, with its key kept outside, and review its work
    Agent(Box<AgentCommand>),
    /// Make a sandbox that keeps running, under a name
    Create(Box<CreateCommand>),
    /// Run a program in a named sandbox. On a terminal, Ctrl-\ leaves it running
    Exec(ExecCommand),
    /// Go back to a program that was left running in a named sandbox
    Attach {
        /// The sandbox
        name: String,
        /// The process [default: the newest on a terminal, or else the newest]
        id: Option<u64>,
    },
    /// Print the recent output of a named sandbox's sessions and background processes
    Logs {
        /// The sandbox
        name: String,
        /// Only this process
        id: Option<u64>,
    },
    /// End a named sandbox's processes, and keep its work and its home
    Stop {
        /// The sandboxes
        #[arg(required = true, value_name = "NAME")]
        names: Vec<String>,
    },
    /// Start a stopped sandbox again, with its work
    Start {
        /// The sandbox
        name: String,
    },
    /// Answer the requests that wait in named sandboxes
    Approve(ApproveCommand),
    /// Hold a named sandbox. "create" and "start" run this
    #[command(hide = true)]
    Supervise { name: String },
    /// Serve a sandbox as MCP tools on standard input and output, and save the work
    Mcp(Box<McpOptions>),
    /// List the named sandboxes, saved work, homes and volumes
    Ls {
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// Show the changes in saved work or a named sandbox
    Diff(DiffCommand),
    /// Apply that work to its directory, merging edits that do not overlap
    Apply(ApplyCommand),
    /// Remove saved work, a named sandbox with its work, a home or a volume
    Rm(RemoveCommand),
    /// Pull, import, list, remove, commit and export images, with no engine
    #[command(subcommand)]
    Image(ImageCommand),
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
    /// Remove long-unused images and disks, and what dead processes left here or in the cluster that --backend names
    Gc(Box<Backends>),
    /// Print completions for a shell
    Completions { shell: clap_complete::Shell },
    /// Prepare a cluster
    #[command(subcommand)]
    Kubernetes(KubernetesCommand),
}
