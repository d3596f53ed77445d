//! The subcommands.

use std::ffi::OsString;
use std::path::PathBuf;

use clap::{Arg, Args, Parser};
use cofferdam::config::{Config, PublishedPort};

use crate::audit::AuditCommand;
use crate::image::ImageCommand;
use crate::named::{ApproveCommand, CreateCommand, ExecCommand, ForkCommand, SyncCommand};
use crate::policy::PolicyCommand;
use crate::run::{AgentCommand, RunOptions};
use crate::work::{ApplyCommand, DiffCommand, HistoryCommand, RemoveCommand, StepCommand};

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
        #[arg(required_unless_present = "all", value_name = "NAME")]
        names: Vec<String>,
        /// Stop every one that is running
        #[arg(long, conflicts_with = "names")]
        all: bool,
    },
    /// Start a stopped sandbox again, with its work
    Start {
        /// The sandbox
        name: String,
    },
    /// Bring your newer files and commits into a named sandbox
    Sync(SyncCommand),
    /// Let a named sandbox reach a host, with no restart
    Allow {
        /// The sandbox
        name: String,
        /// A rule such as "*.example.com" or "GET example.com/docs/**", or a preset such as pypi
        #[arg(value_name = "RULE|PRESET")]
        rule: String,
    },
    /// Keep a named sandbox from a host, and cut its connections there
    Deny {
        /// The sandbox
        name: String,
        /// A rule such as "*.example.com", or a preset that "allow" has added
        rule: String,
    },
    /// End a named sandbox's use of a credential, for good
    Revoke {
        /// The sandbox
        name: String,
        /// The credential's name
        credential: String,
    },
    /// Let this machine reach a port of a named sandbox, on 127.0.0.1
    Publish {
        /// The sandbox
        name: String,
        /// The sandbox's port, after the host's if that is another. With 0 there, a free one is picked
        #[arg(value_name = "[HOST-PORT:]PORT")]
        port: PublishedPort,
    },
    /// Show what a named sandbox may reach and use
    Inspect {
        /// The sandbox
        name: String,
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// Copy a file or a directory into or out of a named sandbox
    Cp {
        /// What to copy. A sandbox's path starts from its workspace
        #[arg(value_name = "[NAME:]PATH")]
        source: PathBuf,
        /// Where the copy goes
        #[arg(value_name = "[NAME:]PATH")]
        target: PathBuf,
    },
    /// Answer the requests that wait in named sandboxes
    Approve(ApproveCommand),
    /// Hold a named sandbox. "create" and "start" run this
    #[command(hide = true)]
    Supervise { name: String, store: PathBuf },
    /// Serve a sandbox as MCP tools on standard input and output, and save the work
    #[cfg(feature = "mcp")]
    Mcp(Box<crate::mcp::McpOptions>),
    /// Serve sandboxes over HTTP, to programs that use E2B's SDKs
    #[cfg(feature = "serve")]
    Serve(Box<crate::serve::ServeCommand>),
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
    /// List the steps of that work: which command has changed what
    History(HistoryCommand),
    /// Put its files back as they were at a step. The later steps stay
    Rewind(StepCommand),
    /// Take one step out of it, and keep the later changes
    Revert(StepCommand),
    /// Make a new named sandbox from any step of it
    Fork(Box<ForkCommand>),
    /// Remove saved work, a named sandbox, a home or a volume. A sandbox's work stays saved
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
        /// As root, install the profile that lets this program make user namespaces, as Ubuntu requires
        #[arg(long, conflicts_with = "json")]
        install_apparmor_profile: bool,
        #[command(flatten)]
        backends: Box<Backends>,
    },
    /// Remove long-unused images and disks, and what dead processes left here or in the cluster that --backend names
    Gc(Box<Backends>),
    /// Print completions for a shell
    Completions { shell: clap_complete::Shell },
    /// Prepare a cluster
    #[cfg(feature = "kubernetes")]
    #[command(subcommand)]
    Kubernetes(crate::kubernetes::KubernetesCommand),
}

// The settings, for a subcommand that heeds only those of the backend.
#[derive(Args)]
#[command(mut_args = show_only_the_backends)]
pub(crate) struct Backends {
    #[command(flatten)]
    pub(crate) config: Config,
}

fn show_only_the_backends(argument: Arg) -> Arg {
    match argument.get_help_heading() {
        Some("Backend" | "Docker" | "Kubernetes" | "Virtual machine") => {
            argument.hide_short_help(false)
        }
        None if ["image", "json"].contains(&argument.get_id().as_str()) => argument,
        _ => argument.hide(true),
    }
}
