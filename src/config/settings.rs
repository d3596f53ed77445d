//! The settings of a sandbox. Each is a flag and a key of a file, and its comment is its help.
#![allow(rustdoc::broken_intra_doc_links, reason = "brackets in the help are no links")]

use std::path::PathBuf;

use clap::Args;
use cofferdam_runtime::encoding;
use serde::{Deserialize, Serialize};

use super::values::{
    self, BackendKind, Mode, NamedVolume, PublishedPort, PullWhen, TierKind, Time, Variable,
};
use crate::{ByteSize, Restriction};

// A doc comment would replace the description of each subcommand that has these flags.
#[cfg_attr(doc, doc = "Describes a sandbox. The [module](super) says how to use it.")]
#[cfg_attr(not(doc), allow(missing_docs))]
#[derive(Debug, Clone, Default, PartialEq, Args, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "kebab-case")]
#[command(mut_args = common_options_first)]
#[non_exhaustive]
pub struct Config {
    /// The directory to work on, or a repository to clone, with an optional #REVISION
    /// [default: the current directory; for create and agent, its whole repository]
    #[arg(long, value_name = "DIR|GIT-URL")]
    #[serde(with = "encoding")]
    pub workspace: Option<PathBuf>,
    /// The rules: a file, or a preset such as coding, code-review, kubernetes-readonly or pypi. Several are combined
    #[arg(long, value_name = "FILE|PRESET")]
    #[serde(with = "encoding")]
    pub policy: Vec<PathBuf>,
    /// Let the sandbox reach this, as in "*.example.com" or "GET example.com:8443/docs/**"
    #[arg(long, value_name = "RULE")]
    pub allow: Vec<String>,
    /// Ask before the sandbox reaches this, as in "POST api.example.com/**"
    #[arg(long, value_name = "RULE", help_heading = "Rules")]
    pub ask: Vec<String>,
    /// Let git fetch from this remote with your own keys, which stay outside, and ask before each push
    #[arg(long, value_name = "NAME")]
    pub remote: Vec<String>,
    /// Lend a secret to these hosts, and put a placeholder in the variable NAME
    #[arg(long, value_name = "NAME=SOURCE@HOST")]
    pub credential: Vec<String>,
    /// Set a variable, or with no value pass on your own
    #[arg(short, long, value_name = "NAME[=VALUE]", value_parser = Variable::parser())]
    #[serde(with = "values::variables")]
    pub env: Vec<Variable>,
    /// Also show this host path, read-only. A directory in the workspace is then shown live, and not copied
    #[arg(long, value_name = "PATH")]
    #[serde(with = "encoding")]
    pub read: Vec<PathBuf>,
    /// Let this machine reach a port of the sandbox, on 127.0.0.1
    #[arg(short, long, value_name = "[HOST-PORT:]PORT")]
    pub publish: Vec<PublishedPort>,
    /// The image to use in place of this machine's programs
    #[arg(long, value_name = "REF|ARCHIVE|DIRECTORY")]
    pub image: Option<String>,
    /// When to stop a program, such as 90s [default: 15m for run, and otherwise none]
    #[arg(long, value_name = "TIME|none")]
    pub timeout: Option<Time>,
    /// Print only errors and warnings of our own, and ask nothing
    #[arg(short, long)]
    pub quiet: bool,
    /// How the directory is shown [default: cow]
    #[arg(long, ignore_case = true, help_heading = "Files")]
    pub mode: Option<Mode>,
    /// The only path that the workspace has inside [default: its own, and /workspace]
    #[arg(long, value_name = "PATH|host", help_heading = "Files")]
    #[serde(with = "encoding")]
    pub at: Option<PathBuf>,
    /// The directory to start in, from the top of the workspace
    #[arg(long, value_name = "DIR", help_heading = "Files")]
    #[serde(with = "encoding")]
    pub workdir: Option<PathBuf>,
    /// Also hide this in the workspace (.gitignore syntax)
    #[arg(long, value_name = "PATTERN", help_heading = "Files")]
    pub hide: Vec<String>,
    /// Show this, though it looks like a secret
    #[arg(long, value_name = "PATTERN", help_heading = "Files")]
    pub reveal: Vec<String>,
    /// The most to copy of the directory without asking [default: 5GiB]
    #[arg(long, value_name = "SIZE", overrides_with = "copy_limit", help_heading = "Files")]
    #[serde(with = "values::size")]
    pub copy_limit: Option<ByteSize>,
    /// The room for old versions of files in the history; 0B makes no steps [default: 1GiB]
    #[arg(long, value_name = "SIZE", overrides_with = "step_budget", help_heading = "Files")]
    #[serde(with = "values::size")]
    pub step_budget: Option<ByteSize>,
    /// Keep the home directory under this name, with its caches and settings
    #[arg(long, value_name = "NAME", help_heading = "Files")]
    pub home: Option<String>,
    /// Show a directory that is kept under this name. Several sandboxes can write a shared one at once
    #[arg(long, value_name = "NAME:PATH[:ro|:shared]", help_heading = "Files")]
    pub volume: Vec<NamedVolume>,
    /// Processor time [default: 2; for create and agent, all]
    #[arg(long, value_name = "N", allow_negative_numbers = true, help_heading = "Limits")]
    pub cpus: Option<f64>,
    /// Memory, such as 512MiB [default: 4GiB; for create and agent, half of the machine's]
    #[arg(long, value_name = "SIZE", help_heading = "Limits")]
    #[serde(with = "values::size")]
    pub memory: Option<ByteSize>,
    /// How much may be written [default: 10GiB]
    #[arg(long, value_name = "SIZE", help_heading = "Limits")]
    #[serde(with = "values::size")]
    pub disk: Option<ByteSize>,
    /// Live processes [default: 1024; for create and agent, 4096]
    #[arg(long, value_name = "N", allow_negative_numbers = true, help_heading = "Limits")]
    pub processes: Option<u32>,
    /// When to end the whole sandbox [default: 24h for mcp, and none for create and agent]
    #[arg(long, value_name = "TIME|none", help_heading = "Limits")]
    pub lifetime: Option<Time>,
    /// End the sandbox once it has been unused for this long
    #[arg(long, value_name = "TIME", help_heading = "Limits")]
    pub idle_timeout: Option<Time>,
    /// Run even if this restriction cannot be enforced
    #[arg(long, value_name = "RESTRICTION", help_heading = "Limits")]
    pub waive: Vec<Restriction>,
    /// Do not run if this restriction is only monitored
    #[arg(long, value_name = "RESTRICTION", help_heading = "Limits")]
    pub require_kernel: Vec<Restriction>,
    /// A policy that --policy and the limits can only narrow
    #[arg(long, value_name = "FILE|PRESET", help_heading = "Rules")]
    #[serde(with = "encoding")]
    pub ceiling: Option<PathBuf>,
    /// Allow root inside, with sudo or --user, as far as the ceiling does. It needs --image
    #[arg(long, help_heading = "Rules")]
    pub root: bool,
    /// Run the program as this user of the image, such as root, if the policy or --root grants that
    #[arg(long, value_name = "USER", help_heading = "Rules")]
    pub user: Option<String>,
    /// Append a record of every action to this log
    #[arg(long, value_name = "FILE", help_heading = "Rules")]
    #[serde(with = "encoding")]
    pub audit: Option<PathBuf>,
    /// The file that holds the log's key
    #[arg(long, value_name = "FILE", help_heading = "Rules")]
    #[serde(with = "encoding")]
    pub audit_key: Option<PathBuf>,
    /// Post each record to this collector as JSON Lines, with the token in COFFERDAM_COLLECTOR_TOKEN
    #[arg(long, value_name = "URL", help_heading = "Rules")]
    pub collector: Option<String>,
    /// The same, as OpenTelemetry's logs, to a receiver of OTLP over HTTP
    #[arg(long, value_name = "URL", help_heading = "Rules")]
    pub otlp: Option<String>,
    /// The agent's name, for approvals and the log
    #[arg(long, value_name = "NAME", help_heading = "Rules")]
    pub agent: Option<String>,
    /// The task's name, for approvals and the log
    #[arg(long, value_name = "NAME", help_heading = "Rules")]
    pub task: Option<String>,
    /// Ask in this Slack channel, with the tokens in SLACK_BOT_TOKEN and SLACK_APP_TOKEN
    #[arg(long, value_name = "CHANNEL", help_heading = "Approvals")]
    pub slack_channel: Option<String>,
    /// The id of a Slack member who may answer, such as U012AB3CD
    #[arg(long, value_name = "MEMBER", help_heading = "Approvals")]
    pub slack_approver: Vec<String>,
    /// Ask this service, signing with the secret in COFFERDAM_WEBHOOK_SECRET
    #[arg(long, value_name = "URL", help_heading = "Approvals")]
    pub webhook: Option<String>,
    /// How long to wait for an answer before taking it for no [default: 10m]
    #[arg(long, value_name = "TIME", help_heading = "Approvals")]
    pub approval_timeout: Option<Time>,
    /// What the sandbox is made of [default: process]
    #[arg(long, ignore_case = true, help_heading = "Backend")]
    pub backend: Option<BackendKind>,
    /// When to pull the image [default: missing]
    #[arg(long, value_name = "WHEN", ignore_case = true, help_heading = "Backend")]
    pub pull: Option<PullWhen>,
    /// Take the image, or build it, as the workspace's devcontainer.json says
    #[arg(long, help_heading = "Backend")]
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub devcontainer: bool,
    /// Add to the image with this script, run once, as root, with the policy's network
    #[arg(long, value_name = "SCRIPT", help_heading = "Backend")]
    pub set_up: Option<String>,
    /// What the process backend builds its isolation of [default: namespaces, or else landlock]
    #[arg(long, ignore_case = true, help_heading = "Backend")]
    pub tier: Option<TierKind>,
    /// One of the engine's runtimes, such as runsc
    #[arg(long, value_name = "NAME", help_heading = "Docker")]
    pub runtime: Option<String>,
    /// A seccomp profile in place of the engine's
    #[arg(long, value_name = "FILE", help_heading = "Docker")]
    pub seccomp_profile: Option<PathBuf>,
    /// An AppArmor profile in place of the engine's
    #[arg(long, value_name = "NAME", help_heading = "Docker")]
    pub apparmor_profile: Option<String>,
    /// The namespace for the pod [default: cofferdam]
    #[arg(long, value_name = "NAME", help_heading = "Kubernetes")]
    pub namespace: Option<String>,
    /// The kubeconfig's context [default: the current one]
    #[arg(long, value_name = "NAME", help_heading = "Kubernetes")]
    pub context: Option<String>,
    /// Where the image from `cofferdam kubernetes image` was pushed
    #[arg(long, value_name = "REF", help_heading = "Kubernetes")]
    pub guest_image: Option<String>,
    /// A RuntimeClass, such as gvisor
    #[arg(long, value_name = "NAME", help_heading = "Kubernetes")]
    pub runtime_class: Option<String>,
    /// Run only on nodes with this label; kubernetes.io/arch is this host's unless it is given
    #[arg(long, value_name = "LABEL=VALUE", help_heading = "Kubernetes")]
    pub node_selector: Vec<String>,
    /// Tolerate this taint
    #[arg(long, value_name = "KEY[=VALUE]", help_heading = "Kubernetes")]
    pub tolerate: Vec<String>,
    /// A secret to pull images with
    #[arg(long, value_name = "NAME", help_heading = "Kubernetes")]
    pub pull_secret: Vec<String>,
    /// An extended resource, such as nvidia.com/gpu=1
    #[arg(long, value_name = "NAME=COUNT", help_heading = "Kubernetes")]
    pub resource: Vec<String>,
    /// Mount a PersistentVolumeClaim
    #[arg(long, value_name = "NAME=PATH[:ro]", help_heading = "Kubernetes")]
    pub claim: Vec<String>,
    /// The kernel [default: the newest in /boot]
    #[arg(long, value_name = "FILE", help_heading = "Virtual machine")]
    pub kernel: Option<PathBuf>,
    /// The kernel's modules [default: those of its version]
    #[arg(long, value_name = "DIR", help_heading = "Virtual machine")]
    pub modules: Option<PathBuf>,
    /// The QEMU to run [default: qemu-system-x86_64]
    #[arg(long, value_name = "PROGRAM", help_heading = "Virtual machine")]
    pub qemu: Option<PathBuf>,
    /// Do without KVM, which is slow and weaker isolation
    #[arg(long, help_heading = "Virtual machine")]
    pub emulate: bool,
}

/// `-h` shows only the common options, which are those under no heading.
fn common_options_first(argument: clap::Arg) -> clap::Arg {
    let has_heading = argument.get_help_heading().is_some();
    argument.hide_short_help(has_heading)
}

impl Config {
    /// These settings on top of others. Their lists are joined, with these last.
    #[must_use]
    pub fn over(self, beneath: Self) -> Self {
        macro_rules! join {
            ($($field:ident)*) => { Self { $($field: self.$field.over(beneath.$field)),* } };
        }
        join!(
            workspace policy allow ask remote credential env read publish image timeout quiet mode at workdir hide
            reveal copy_limit step_budget home volume cpus memory disk processes lifetime idle_timeout waive
            require_kernel ceiling root user audit audit_key collector otlp agent task slack_channel slack_approver
            webhook approval_timeout backend pull devcontainer set_up tier runtime seccomp_profile
            apparmor_profile namespace context guest_image runtime_class node_selector tolerate
            pull_secret resource claim kernel modules qemu emulate
        )
    }
}

trait Setting {
    fn over(self, beneath: Self) -> Self;
}

impl Setting for bool {
    fn over(self, beneath: Self) -> Self {
        self || beneath
    }
}

impl<T> Setting for Option<T> {
    fn over(self, beneath: Self) -> Self {
        self.or(beneath)
    }
}

impl<T> Setting for Vec<T> {
    fn over(self, mut beneath: Self) -> Self {
        beneath.extend(self);
        beneath
    }
}
