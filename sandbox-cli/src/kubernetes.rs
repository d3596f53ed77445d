//! `cofferdam kubernetes`.

use std::path::PathBuf;

use clap::Subcommand;
use cofferdam::Result;
use cofferdam::kubernetes::{manifests, server_manifests, write_guest_image};

#[derive(Subcommand)]
pub(crate) enum KubernetesCommand {
    /// Print the YAML of a namespace for sandboxes, for `kubectl apply -f -`
    Manifests {
        /// Its name
        #[arg(long, value_name = "NAME", default_value = "cofferdam")]
        namespace: String,
        /// Add "cofferdam serve" in the cluster, from this image that has the command
        #[arg(long, value_name = "IMAGE", requires = "options")]
        server: Option<String>,
        /// The server's options, such as --image, --guest-image and --warm
        #[arg(last = true, requires = "server")]
        options: Vec<String>,
    },
    /// Write the image that brings the guest into a pod, as an OCI archive, and print its name
    Image {
        /// Where to
        file: PathBuf,
        /// The nodes' architecture, amd64 or arm64
        #[arg(long, value_name = "NAME", default_value = std::env::consts::ARCH)]
        architecture: String,
    },
}

impl KubernetesCommand {
    pub(crate) fn run(&self) -> Result<u8> {
        let text = match self {
            Self::Manifests { namespace, server: None, .. } => manifests(namespace)?,
            Self::Manifests { namespace, server: Some(image), options } => {
                format!(
                    "{}---\n{}",
                    manifests(namespace)?,
                    server_manifests(namespace, image, options)?
                )
            }
            Self::Image { file, architecture } => write_guest_image(architecture, file)? + "\n",
        };
        crate::output::print(text).map(|()| 0)
    }
}
