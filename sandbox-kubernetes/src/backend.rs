//! The backend, and what can be chosen about it.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use cofferdam_image::{ARCHITECTURE, Guest, oci};
use cofferdam_runtime::backend::Spec;
use cofferdam_runtime::{Access, Backend, ByteSize, Result, Sandbox, async_trait};
use tokio::sync::OnceCell;

use crate::api::Api;
use crate::{Check, checks, create, garbage};

const ARCHITECTURE_LABEL: &str = "kubernetes.io/arch";

/// One pod for each sandbox, of any Linux image, under the `restricted` Pod Security Standard.
///
/// The namespace needs what [`manifests`](crate::manifests) gives, and the nodes need the image that
/// [`write_guest_image`](crate::write_guest_image) writes.
#[derive(Debug, Clone)]
#[must_use]
pub struct KubernetesBackend {
    pub(crate) image: String,
    pub(crate) guest_image: Option<String>,
    pub(crate) namespace: String,
    pub(crate) kubeconfig: Option<PathBuf>,
    pub(crate) context: Option<String>,
    pub(crate) runtime_class: Option<String>,
    pub(crate) node_selector: BTreeMap<String, String>,
    pub(crate) tolerations: Vec<(String, Option<String>)>,
    pub(crate) pull_secrets: Vec<String>,
    pub(crate) resources: BTreeMap<String, u32>,
    pub(crate) requests: Option<(f64, ByteSize)>,
    pub(crate) claims: Vec<(String, PathBuf, Access)>,
    pub(crate) start_timeout: Duration,
    pub(crate) headroom: Duration,
    api: Arc<OnceCell<Api>>,
}

impl KubernetesBackend {
    /// A backend for this image, in the namespace `cofferdam` of the cluster that `kubectl` would
    /// use, or that this process runs in.
    pub fn new(image: impl Into<String>) -> Self {
        Self {
            image: image.into(),
            guest_image: None,
            namespace: "cofferdam".into(),
            kubeconfig: None,
            context: None,
            runtime_class: None,
            node_selector: BTreeMap::new(),
            tolerations: Vec::new(),
            pull_secrets: Vec::new(),
            resources: BTreeMap::new(),
            requests: None,
            claims: Vec::new(),
            start_timeout: Duration::from_secs(300),
            headroom: Duration::from_secs(3600),
            api: Arc::default(),
        }
    }

    /// Where the guest's image has been pushed. By default, nodes must have it as
    /// [`guest_image_name`](crate::guest_image_name).
    pub fn guest_image(self, reference: impl Into<String>) -> Self {
        Self { guest_image: Some(reference.into()), ..self }
    }

    /// The namespace for the pods.
    pub fn namespace(self, name: impl Into<String>) -> Self {
        Self { namespace: name.into(), api: Arc::default(), ..self }
    }

    /// Reads this file, in place of `KUBECONFIG` and `~/.kube/config`.
    pub fn kubeconfig(self, file: impl AsRef<Path>) -> Self {
        Self { kubeconfig: Some(file.as_ref().into()), api: Arc::default(), ..self }
    }

    /// Uses this context, in place of the current one.
    pub fn context(self, name: impl Into<String>) -> Self {
        Self { context: Some(name.into()), api: Arc::default(), ..self }
    }

    /// A RuntimeClass, such as one for gVisor or Kata.
    pub fn runtime_class(self, name: impl Into<String>) -> Self {
        Self { runtime_class: Some(name.into()), ..self }
    }

    /// Runs only on nodes that have this label. `kubernetes.io/arch` also chooses the guest, and is this
    /// host's architecture unless it is set here.
    pub fn node_selector(mut self, label: impl Into<String>, value: impl Into<String>) -> Self {
        self.node_selector.insert(label.into(), value.into());
        self
    }

    /// Tolerates a taint with this key, and with this value or any.
    pub fn tolerate(mut self, key: impl Into<String>, value: Option<&str>) -> Self {
        self.tolerations.push((key.into(), value.map(Into::into)));
        self
    }

    /// A secret of the namespace to pull images with.
    pub fn pull_secret(mut self, name: impl Into<String>) -> Self {
        self.pull_secrets.push(name.into());
        self
    }

    /// An extended resource, such as `nvidia.com/gpu`.
    pub fn resource(mut self, name: impl Into<String>, count: u32) -> Self {
        self.resources.insert(name.into(), count);
        self
    }

    /// What the scheduler sets aside, up to the limits. By default, a tenth of the CPUs and a quarter
    /// of the memory.
    pub fn requests(self, cpus: f64, memory: ByteSize) -> Self {
        Self { requests: Some((cpus, memory)), ..self }
    }

    /// Mounts a PersistentVolumeClaim of the namespace. Its size is its own limit, and the cluster's
    /// rules decide who may use it.
    pub fn claim(
        mut self,
        name: impl Into<String>,
        path: impl AsRef<Path>,
        access: Access,
    ) -> Self {
        self.claims.push((name.into(), path.as_ref().into(), access));
        self
    }

    /// How long to wait for a node and for the images. Five minutes by default.
    pub fn start_timeout(self, timeout: Duration) -> Self {
        Self { start_timeout: timeout, ..self }
    }

    /// How far a lifetime can be extended, since a pod's own deadline cannot. An hour by default.
    pub fn headroom(self, headroom: Duration) -> Self {
        Self { headroom, ..self }
    }

    /// Checks our permissions and the namespace's guards. It creates nothing.
    pub async fn check(&self) -> Result<Vec<Check>> {
        checks::run(self.api().await?).await
    }

    pub(crate) fn guest_reference(&self) -> Result<String> {
        match &self.guest_image {
            Some(reference) => Ok(reference.clone()),
            None => Ok(oci::guest_image_name(Guest::for_architecture(self.architecture())?)),
        }
    }

    /// The labels that a node must have.
    pub(crate) fn node_labels(&self) -> BTreeMap<String, String> {
        let mut labels = self.node_selector.clone();
        labels.insert("kubernetes.io/os".into(), "linux".into());
        labels.insert(ARCHITECTURE_LABEL.into(), self.architecture().into());
        labels
    }

    fn architecture(&self) -> &str {
        self.node_selector.get(ARCHITECTURE_LABEL).map_or(ARCHITECTURE, String::as_str)
    }

    pub(crate) async fn api(&self) -> Result<&Api> {
        self.api.get_or_try_init(|| Api::connect(self)).await
    }
}

#[async_trait]
impl Backend for KubernetesBackend {
    fn name(&self) -> &str {
        "kubernetes"
    }

    async fn create(&self, spec: &Spec) -> Result<Box<dyn Sandbox>> {
        create::create(self, spec).await
    }

    async fn collect_garbage(&self) -> Result<Vec<String>> {
        garbage::collect(self.api().await?).await
    }
}
