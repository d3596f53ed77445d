//! Reads an index's pages for a client that goes straight to the files.
//!
//! Cargo keeps an index's `config.json` in its home, and the lock files of uv and Poetry name each file.

use std::sync::Arc;

use cofferdam_runtime::network::{Ecosystem, Host, HttpRequest, Package};
use cofferdam_runtime::{Action, Verdict, async_trait};
use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use tokio::io::{self, AsyncWriteExt};
use tokio::time::timeout;

use super::Index;
use super::layout::python_project_of;
use crate::Client;
use crate::dial::DIAL_TIMEOUT;
use crate::http::{self, Service, Upstream};
use crate::link::Link;
use crate::preface::Hello;
use crate::state::GatewayState;

/// Every Python index that mirrors the public one has this project, whose page shows where the files are.
const USUAL_PROJECT: &str = "pip";

/// Learns the hosts that the indexes keep their files on, once.
///
/// The future is boxed because serving a request can lead back here.
pub(crate) fn learn_hosts(state: &Arc<GatewayState>) -> BoxFuture<'_, ()> {
    let registries = &state.registries;
    let read_all = async || {
        if registries.learned.lock().templates.is_empty() {
            read_page(state, Ecosystem::Crates, "config.json").await;
        }
        let is_known =
            registries.learned.lock().hosts.values().any(|known| *known == Ecosystem::Pypi);
        if !is_known && allows_usual_project(state) {
            read_page(state, Ecosystem::Pypi, &format!("{USUAL_PROJECT}/")).await;
        }
    };
    let learned = registries.hosts_learned.lock().clone();
    async move { *learned.get_or_init(read_all).await }.boxed()
}

/// Reads the page that would have named the file that this request is for.
pub(crate) fn learn_file<'a>(
    state: &'a Arc<GatewayState>,
    request: &'a HttpRequest,
) -> BoxFuture<'a, ()> {
    let name = request.path.rsplit('/').next().unwrap_or_default();
    match (state.registries.ecosystem_at(&request.endpoint), python_project_of(name)) {
        (Some(Ecosystem::Crates), _) => learn_hosts(state),
        (Some(Ecosystem::Pypi), Some(project)) => async move {
            read_page(state, Ecosystem::Pypi, &format!("{}/", project.as_str())).await
        }
        .boxed(),
        _ => async {}.boxed(),
    }
}

/// Nobody is to be asked about a package that no command wants.
fn allows_usual_project(state: &GatewayState) -> bool {
    state.registries.indexes().filter(|index| index.ecosystem == Ecosystem::Pypi).all(|index| {
        let endpoint = state.endpoint(index.place.host.clone(), index.place.port);
        let mut request =
            HttpRequest::new("GET", endpoint, &format!("{}{USUAL_PROJECT}/", index.place.path));
        request.package = Some(Package::new(Ecosystem::Pypi, USUAL_PROJECT));
        state.traffic.gate().decide(&Action::Request(request)).verdict() == Verdict::Allow
    })
}

async fn read_page(state: &Arc<GatewayState>, ecosystem: Ecosystem, page: &str) {
    let own =
        Vec::from_iter(state.registries.indexes().filter(|index| index.ecosystem == ecosystem));
    for index in own {
        // If this fails, the download that needed it is refused, and names its rule.
        timeout(DIAL_TIMEOUT, request_page(state, index, page)).await.ok();
    }
}

/// The request takes the way of any other, so it is decided, gets the index's login, and is recorded.
async fn request_page(state: &Arc<GatewayState>, index: &Index, page: &str) {
    let endpoint = state.endpoint(index.place.host.clone(), index.place.port);
    let request = format!(
        "GET {}/{page} HTTP/1.1\r\nHost: {endpoint}\r\nConnection: close\r\n\r\n",
        index.url.path().trim_end_matches('/')
    );
    let link = Link::new(state.clone(), endpoint, Box::new(Ourselves));
    let _end = link.stop.clone().drop_guard();
    let upstream = match &index.place.host {
        _ if !index.place.is_secure => Upstream::plain(link.clone(), None, false),
        host => {
            let name = matches!(host, Host::Name(_)).then(|| host.to_string());
            let hello = Hello { name, protocols: vec![b"http/1.1".into()] };
            Upstream::secure(link.clone(), None, &hello).await
        }
    };
    let (mut client, server) = io::duplex(16 << 10);
    let ask = async {
        client.write_all(request.as_bytes()).await?;
        io::copy(&mut client, &mut io::sink()).await
    };
    // Serving the request is what learns from the answer, so nothing here needs either result.
    let _ = tokio::join!(ask, http::serve(Service::new(link, Ok(upstream), None), server, false));
}

struct Ourselves;

#[async_trait]
impl Client for Ourselves {
    fn set_waiting(&self, _is_waiting: bool) {}

    async fn gone(&self) {
        std::future::pending().await
    }

    async fn close(&self) {}
}
