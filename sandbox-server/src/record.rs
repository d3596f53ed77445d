//! What the server knows of a sandbox or a snapshot, apart from its files.

use std::collections::BTreeMap;
use std::time::SystemTime;

use serde::{Deserialize, Serialize};

pub(crate) const VERSION: u64 = 1;

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct Record {
    pub(crate) version: u64,
    pub(crate) id: String,
    /// The name of the key that has made it.
    pub(crate) owner: String,
    pub(crate) token: String,
    /// The template that its image comes from, even if it was made from a snapshot.
    pub(crate) template: String,
    /// The template or the snapshot, as the client has named it.
    pub(crate) asked_as: String,
    pub(crate) started: SystemTime,
    pub(crate) metadata: BTreeMap<String, String>,
    pub(crate) env: BTreeMap<String, String>,
    pub(crate) size: Size,
    /// The only hosts that it may reach among the server's, if the client has said so.
    pub(crate) hosts: Option<Vec<String>>,
    pub(crate) pauses_at_timeout: bool,
    pub(crate) resumes_on_use: bool,
    /// A creation that is sent again with this key gets the same sandbox.
    pub(crate) idempotency_key: Option<String>,
    /// The name of a snapshot.
    pub(crate) name: Option<String>,
    /// The sandbox that a snapshot was taken of.
    pub(crate) taken_of: Option<String>,
}

/// What a client leaves out is the server's limit.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Size {
    #[serde(rename = "cpuCount")]
    pub(crate) cpus: Option<u32>,
    #[serde(rename = "memoryMB")]
    pub(crate) memory_mib: Option<u32>,
}
