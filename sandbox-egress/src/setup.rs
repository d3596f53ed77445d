//! What a sandbox is given, so that its clients use the gateway unconfigured.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::ops::RangeInclusive;
use std::path::Path;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use cofferdam_runtime::Error;
use cofferdam_runtime::network::{Host, Network};
use serde_json::json;
use url::Url;

use crate::tls::{Authority, Trust};

/// Every backend with mounts can write here, at the cost of no further mount.
pub(crate) const DIRECTORY: &str = "/dev/shm/.cofferdam";

const BUNDLE_VARIABLES: [&str; 14] = [
    "AWS_CA_BUNDLE",
    "CARGO_HTTP_CAINFO",
    "CLOUDSDK_CORE_CUSTOM_CA_CERTS_FILE",
    "CONDA_SSL_VERIFY",
    "CURL_CA_BUNDLE",
    "DENO_CERT",
    "GIT_SSL_CAINFO",
    "GRPC_DEFAULT_SSL_ROOTS_FILE_PATH",
    "HTTPLIB2_CA_CERTS",
    "NODE_EXTRA_CA_CERTS",
    "PIP_CERT",
    "REQUESTS_CA_BUNDLE",
    "SSL_CERT_FILE",
    "npm_config_cafile",
];

/// What to put into a sandbox before its first command. None of it is secret.
#[derive(Debug, Default)]
pub struct Setup {
    /// Variables.
    pub env: BTreeMap<String, String>,
    /// Files, by absolute path.
    pub files: Vec<(String, Vec<u8>)>,
    /// The content of `config.toml` in Cargo's home.
    pub cargo_config: Option<String>,
    /// Bytes that only a copy of the gateway's certificate or of a placeholder has. What is kept of a
    /// sandbox must have none of them.
    pub marks: Vec<Vec<u8>>,
    /// The addresses and ports that rules name.
    pub addresses: Vec<(RangeInclusive<IpAddr>, u16)>,
}

impl Setup {
    fn file(&mut self, directory: &Path, name: &str, content: impl Into<Vec<u8>>) -> String {
        let path = directory.join(name).to_string_lossy().into_owned();
        self.files.push((path.clone(), content.into()));
        path
    }

    pub(crate) fn add_addresses_of(&mut self, network: &Network) {
        for route in &network.routes {
            let Some(range) = route.to.addresses() else { continue };
            let ports = route.open_ports().into_iter();
            self.addresses.extend(ports.map(|port| (range.clone(), port)));
        }
    }

    /// Makes package clients look for the files of [`add_files_for_variables`](Self::add_files_for_variables).
    pub(crate) fn lead_to_later_files(&mut self, directory: &Path, has_image: bool) {
        self.set("XDG_CONFIG_DIRS", format!("{}:/etc/xdg", directory.display()));
        // npm has only one such file, and an image may have its own.
        if !has_image {
            self.set("npm_config_globalconfig", directory.join("npmrc").to_string_lossy());
        }
    }

    /// A program that runs already, such as an agent, hands its old variables to the clients that it starts.
    /// So what the variables say about indexes is also written where pip, uv and npm read it.
    pub(crate) fn add_files_for_variables(&mut self, directory: &Path) {
        let settings = |prefix: &str, name_of: fn(&str) -> String| -> String {
            let own = self
                .env
                .iter()
                .filter_map(|(name, value)| Some((name.strip_prefix(prefix)?, value)));
            own.map(|(name, value)| format!("{} = {value}\n", name_of(name).replace('_', "-")))
                .collect()
        };
        let pip = settings("PIP_", str::to_lowercase);
        let npm = settings("npm_config_", str::to_owned);
        self.file(directory, "pip/pip.conf", format!("[global]\n{pip}"));
        self.file(directory, "npmrc", npm);
        if let Some(index) = self.env.get("UV_DEFAULT_INDEX").cloned() {
            self.file(
                directory,
                "uv/uv.toml",
                format!("index-url = {}\n", toml::Value::from(index)),
            );
        }
    }

    pub(crate) fn set(&mut self, name: &str, value: impl Into<String>) {
        self.env.insert(name.into(), value.into());
    }
}

pub(crate) fn needs_a_start(action: &str) -> Error {
    Error::Unavailable {
        reason: format!("a sandbox that is running cannot {action}"),
        fix: "stop it, allow that, and start it again".into(),
    }
}

/// Whether a client may be let through to an address that it has not looked up.
pub fn names_addresses(network: &Network) -> bool {
    let is_address = |index: &String| {
        let url = Url::parse(index.trim_start_matches("sparse+"));
        url.is_ok_and(|url| matches!(url.host_str().map(str::parse), Some(Ok(Host::Address(_)))))
    };
    network.may_gain_addresses
        || network.routes.iter().any(|route| route.is_open && route.to.addresses().is_some())
        || network
            .registries
            .values()
            .any(|indexes| indexes.is_empty() || indexes.iter().any(is_address))
}

pub(crate) fn describe(
    directory: &Path,
    network: &Network,
    trust: &Trust,
    authority: &Authority,
) -> Setup {
    let mut setup = Setup::default();
    let bundle = setup.file(directory, "ca.pem", trust.bundle(authority.certificate()));
    for name in BUNDLE_VARIABLES.iter() {
        setup.set(name, &bundle);
    }
    let store = setup.file(directory, "ca.jks", trust.java_store(authority.certificate()));
    setup.set(
        "JAVA_TOOL_OPTIONS",
        format!("-Djavax.net.ssl.trustStore={store} -Djavax.net.ssl.trustStoreType=JKS"),
    );
    // Chromium ignores all those variables, but trusts the roots in a managed policy.
    let root = STANDARD.encode(authority.certificate());
    // A certificate ends in its signature, and PEM breaks its text after every 64 characters.
    setup.marks.extend(authority.certificate().rchunks_exact(32).next().map(Vec::from));
    setup.marks.extend(root.as_bytes().chunks_exact(64).next_back().map(Vec::from));
    setup.file(directory, "chromium.json", json!({ "CACertificates": [root] }).to_string());
    let wget = setup.file(directory, "wgetrc", format!("ca_certificate = {bundle}\n"));
    // As another user, APT's downloader would be out of the guest's sight.
    let apt = setup.file(
        directory,
        "apt.conf",
        format!("Acquire::https::CAInfo \"{bundle}\";\nAPT::Sandbox::User root;\n"),
    );
    setup.env.extend([("SYSTEM_WGETRC".into(), wget), ("APT_CONFIG".into(), apt)]);
    if let Some(server) = network.services.get("kubernetes") {
        let config = setup.file(directory, "kubeconfig", kubeconfig(server));
        setup.set("KUBECONFIG", config);
    }
    setup.add_addresses_of(network);
    setup
}

/// With no token, kubectl would ask for a password. The gateway replaces this one.
fn kubeconfig(server: &str) -> String {
    let server = if server.contains("://") { server.into() } else { format!("https://{server}") };
    let named = |key: &str, value| json!([{ "name": "sandbox", key: value }]);
    json!({
        "apiVersion": "v1",
        "kind": "Config",
        "clusters": named("cluster", json!({ "server": server })),
        "users": named("user", json!({ "token": "placeholder" })),
        "contexts": named("context", json!({ "cluster": "sandbox", "user": "sandbox" })),
        "current-context": "sandbox",
    })
    .to_string()
}
