//! Knows which requests are downloads from a package index, and of which package.

mod ahead;
mod cache;
mod layout;
mod links;
mod locate;

use std::collections::{BTreeMap, HashMap};
use std::hash::{BuildHasher, RandomState};
use std::sync::{Arc, OnceLock};

pub(crate) use ahead::{learn_file, learn_hosts};
use cofferdam_runtime::backend::Spec;
use cofferdam_runtime::network::{Ecosystem, Endpoint, Host, HostPattern, HttpRequest, Network};
use cofferdam_runtime::{Attach, Credential, Error, Lease, Result};
pub(crate) use layout::Download;
use locate::Ask;
use parking_lot::Mutex;
use percent_encoding::percent_decode_str;
use tokio::sync::{OnceCell, Semaphore};
use url::Url;

use crate::Setup;
use crate::meter::Breach;
use crate::setup::needs_a_start;

/// Past this, all links are forgotten, and an index must be read again.
const MOST_LINKS: usize = 1_000_000;
const MOST_HOSTS: usize = 256;

pub(crate) struct Registries {
    /// Each is set when a policy first opens its ecosystem.
    opened: BTreeMap<Ecosystem, OnceLock<Vec<Index>>>,
    /// The ecosystems that the image's clients must be asked about, once it runs.
    left_to_image: Vec<Ecosystem>,
    /// The image's APT sources, if a later policy may open them. By then, the sandbox could have changed them.
    apt_in_reserve: Option<OnceLock<locate::Found>>,
    learned: Mutex<KnownLinks>,
    hasher: RandomState,
    hosts_learned: Mutex<Arc<OnceCell<()>>>,
    /// Each listing is read whole, so only a few are at once.
    pub(crate) listings: Semaphore,
}

struct Index {
    ecosystem: Ecosystem,
    url: Url,
    place: CanonicalUrl,
    role: locate::Role,
}

/// A URL in one spelling.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
struct CanonicalUrl {
    host: Host,
    port: u16,
    is_secure: bool,
    path: String,
    query: Option<String>,
}

#[derive(Default)]
struct KnownLinks {
    /// The downloads that listings have named, by the hash of their URL.
    links: HashMap<u64, Arc<Download>>,
    hosts: HashMap<(Host, u16), Ecosystem>,
    /// Where Cargo's indexes keep their files.
    templates: Vec<CanonicalUrl>,
}

fn decode(text: &str) -> String {
    percent_decode_str(text).decode_utf8_lossy().into()
}

impl CanonicalUrl {
    fn of_url(url: &Url) -> Option<Self> {
        let host = url.host_str()?.parse().ok()?;
        let port = url.port_or_known_default()?;
        Some(Self {
            host,
            port,
            is_secure: url.scheme() == "https",
            path: decode(url.path()),
            query: url.query().map(decode),
        })
    }

    fn of_request(request: &HttpRequest) -> Self {
        let HttpRequest { endpoint, is_secure, path, query, .. } = request;
        Self {
            host: endpoint.host.clone(),
            port: endpoint.port,
            is_secure: *is_secure,
            path: decode(path),
            query: query.as_deref().map(decode),
        }
    }

    fn is_at(&self, endpoint: &Endpoint) -> bool {
        (&self.host, self.port) == (&endpoint.host, endpoint.port)
    }

    fn shares_server(&self, other: &Self) -> bool {
        (&self.host, self.port, self.is_secure) == (&other.host, other.port, other.is_secure)
    }
}

impl Index {
    fn all(ecosystem: Ecosystem, found: Vec<(String, locate::Role)>) -> Result<Vec<Self>> {
        let read = |(address, role): (String, locate::Role)| {
            let url = Url::parse(address.trim_start_matches("sparse+")).ok()?;
            let mut place = CanonicalUrl::of_url(&url)?;
            place.path = format!("{}/", place.path.trim_end_matches('/'));
            Some(Self { ecosystem, url, place, role })
        };
        let all: Option<_> = found.into_iter().map(read).collect();
        all.ok_or_else(|| {
            Error::invalid("index", format!("the address of one for {ecosystem} is no URL"))
        })
    }
}

fn open(place: &OnceLock<Vec<Index>>, indexes: Vec<Index>) {
    place.get_or_init(|| indexes);
}

impl Registries {
    /// An image installs from its own APT sources. For other packages it follows the host, which may have a mirror.
    pub(crate) fn locate(network: &Network, spec: &Spec, has_image: bool) -> Result<Self> {
        let opened: BTreeMap<_, _> = Ecosystem::all().map(|it| (it, OnceLock::new())).collect();
        let mut left_to_image = Vec::new();
        for (&ecosystem, named) in &network.registries {
            if has_image && ecosystem == Ecosystem::Debian && named.is_empty() {
                left_to_image.push(ecosystem);
                continue;
            }
            match locate::indexes(ecosystem, named, spec.cache()) {
                Err(_) if has_image => left_to_image.push(ecosystem),
                found => open(&opened[&ecosystem], Index::all(ecosystem, found?)?),
            }
        }
        let may_install = has_image && network.may_gain_addresses && spec.allows_root();
        let may_open_apt = may_install && !network.registries.contains_key(&Ecosystem::Debian);
        Ok(Self {
            opened,
            left_to_image,
            apt_in_reserve: may_open_apt.then(OnceLock::new),
            learned: Mutex::default(),
            hasher: RandomState::new(),
            hosts_learned: Mutex::default(),
            listings: Semaphore::new(4),
        })
    }

    pub(crate) fn needs_to_ask_image(&self) -> bool {
        !self.left_to_image.is_empty() || self.apt_in_reserve.is_some()
    }

    pub(crate) fn locate_in_image(&self, ask: Ask<'_>) -> Result<()> {
        for &ecosystem in &self.left_to_image {
            open(
                &self.opened[&ecosystem],
                Index::all(ecosystem, locate::in_image(ecosystem, ask)?)?,
            );
        }
        // An image need not have APT.
        if let Some(reserve) = &self.apt_in_reserve
            && let Ok(found) = locate::in_image(Ecosystem::Debian, ask)
        {
            reserve.get_or_init(|| found);
        }
        Ok(())
    }

    /// Finds the indexes of the ecosystems that a later policy opens. Returns those ecosystems.
    pub(crate) fn add(
        &self,
        network: &Network,
        cache: Option<&std::path::Path>,
    ) -> Result<Vec<Ecosystem>> {
        let mut added = Vec::new();
        for (&ecosystem, named) in &network.registries {
            let place = &self.opened[&ecosystem];
            if place.get().is_some() {
                continue;
            }
            let found = match self.apt_in_reserve.as_ref().and_then(OnceLock::get) {
                Some(found) if ecosystem == Ecosystem::Debian && named.is_empty() => found.clone(),
                _ => locate::indexes(ecosystem, named, cache)?,
            };
            let indexes = Index::all(ecosystem, found)?;
            if indexes.iter().any(|index| index.url.authority().contains('@')) {
                return Err(needs_a_start(&format!("get the login of the index for {ecosystem}")));
            }
            open(place, indexes);
            added.push(ecosystem);
            *self.hosts_learned.lock() = Arc::default();
        }
        Ok(added)
    }

    fn indexes(&self) -> impl Iterator<Item = &Index> {
        self.opened.values().filter_map(OnceLock::get).flatten()
    }

    /// The logins in the indexes' addresses, which stay on the host like any credential.
    pub(crate) fn logins(&self) -> Vec<(Credential, Lease)> {
        let login = |index: &Index| {
            let user = decode(index.url.username());
            let password = index.url.password().map(decode);
            let mut credential = Credential::new(format!("packages.{}", index.ecosystem), "index");
            credential.hosts = vec![
                index
                    .place
                    .host
                    .to_string()
                    .parse::<HostPattern>()
                    .ok()?
                    .with_port(index.place.port),
            ];
            credential.attach = Attach::Basic;
            let mut lease = Lease::new(password.unwrap_or_default());
            lease.user = Some(user).filter(|user| !user.is_empty());
            index.url.authority().contains('@').then_some((credential, lease))
        };
        self.indexes().filter_map(login).collect()
    }

    pub(crate) fn describe(&self, setup: &mut Setup) {
        for ecosystem in Ecosystem::all() {
            let own = self.indexes().filter(|index| {
                index.ecosystem == ecosystem && index.role == locate::Role::Configured
            });
            let public = |index: &Index| {
                format!("{}{}", index.url.origin().ascii_serialization(), index.url.path())
            };
            locate::configure(ecosystem, &own.map(public).collect::<Vec<_>>(), setup);
        }
        for Index { place, .. } in self.indexes() {
            if let Host::Address(address) = place.host {
                setup.addresses.push((address..=address, place.port));
            }
        }
    }

    pub(crate) fn is_index(&self, endpoint: &Endpoint) -> bool {
        self.indexes().any(|index| index.place.is_at(endpoint))
    }

    pub(crate) fn ecosystem_at(&self, endpoint: &Endpoint) -> Option<Ecosystem> {
        let index = self.indexes().find(|index| index.place.is_at(endpoint));
        index.map(|index| index.ecosystem).or_else(|| {
            self.learned.lock().hosts.get(&(endpoint.host.clone(), endpoint.port)).copied()
        })
    }

    pub(crate) fn ports_at(&self, host: &Host) -> Vec<u16> {
        let learned = self.learned.lock();
        let known = self.indexes().map(|index| (&index.place.host, index.place.port));
        let all = known.chain(learned.hosts.keys().map(|(host, port)| (host, *port)));
        all.filter(|(other, _)| *other == host).map(|(_, port)| port).collect()
    }

    /// Marks a request that is a download, for the policy to decide on by its package.
    pub(crate) fn recognise(&self, request: &mut HttpRequest) -> Result<Option<Download>, Breach> {
        if !["GET", "HEAD"].contains(&&*request.method)
            || self.ecosystem_at(&request.endpoint).is_none()
        {
            return Ok(None);
        }
        let mut place = CanonicalUrl::of_request(request);
        if self.ecosystem_at(&request.endpoint) == Some(Ecosystem::Debian) {
            // APT puts the "./" of a flat repository into its paths, and every server drops that.
            place.path =
                place.path.split('/').filter(|name| *name != ".").collect::<Vec<_>>().join("/");
        }
        let learned = self.learned.lock();
        let file =
            CanonicalUrl { path: place.path.trim_end_matches(".metadata").into(), ..place.clone() };
        let linked = [&place, &file]
            .iter()
            .find_map(|place| learned.links.get(&self.hasher.hash_one(place)))
            .map(|it| (**it).clone());
        let beneath = |index: &Index| {
            place.path.strip_prefix(&index.place.path).filter(|_| index.place.shares_server(&place))
        };
        let is_odd = place.path.contains(['%', '\\', ';', '\0'])
            || place.path.contains("//")
            || place.path.split('/').any(|name| [".", ".."].contains(&name));
        if is_odd && linked.is_none() {
            return if self.is_index(&request.endpoint) {
                Err((
                    "gateway.protocol",
                    "a package index could read its path in more than one way".into(),
                ))
            } else {
                Ok(None)
            };
        }
        let in_json_api = |index: &Index| {
            let top = index
                .place
                .path
                .strip_suffix("simple/")
                .filter(|_| index.ecosystem == Ecosystem::Pypi)?;
            layout::read_python_api(
                place.path.strip_prefix(top).filter(|_| index.place.shares_server(&place))?,
            )
        };
        let in_index = |index: &Index| layout::read(index.ecosystem, beneath(index)?);
        let by_layout =
            || self.indexes().find_map(|index| in_index(index).or_else(|| in_json_api(index)));
        let by_template = || {
            let mut templates =
                learned.templates.iter().filter(|template| template.shares_server(&place));
            templates.find_map(|template| layout::read_crate_file(&template.path, &place.path))
        };
        // A listing must not be able to relabel a denied package as one of its own files.
        let download = by_layout()
            .or_else(by_template)
            .filter(|it| !is_odd && it.package.is_some() && place.query.is_none());
        let download =
            download.or(linked).or_else(|| by_layout().filter(|_| place.query.is_none()));
        if let Some(download) = &download {
            request.endpoint.registry = Some(download.ecosystem);
            request.package = download.package.clone();
        }
        Ok(download)
    }

    pub(crate) fn learn(&self, download: impl Into<Arc<Download>>, url: &Url) {
        let Some(place) = CanonicalUrl::of_url(url) else { return };
        let download = download.into();
        let mut learned = self.learned.lock();
        if learned.links.len() >= MOST_LINKS {
            learned.links.clear();
        }
        learned.note_host(&place, download.ecosystem);
        learned.links.insert(self.hasher.hash_one(&place), download);
    }

    pub(crate) fn learn_from(&self, listing: &Download, url: &Url, page: &[u8]) {
        let file = Arc::new(Download { is_listing: false, ..listing.clone() });
        for target in
            links::find(listing.ecosystem, page).iter().filter_map(|link| url.join(link).ok())
        {
            match CanonicalUrl::of_url(&target).filter(|_| listing.ecosystem == Ecosystem::Crates) {
                Some(template) => {
                    let mut learned = self.learned.lock();
                    learned.note_host(&template, Ecosystem::Crates);
                    if !learned.templates.contains(&template)
                        && learned.templates.len() < MOST_HOSTS
                    {
                        learned.templates.push(template);
                    }
                }
                None => self.learn(file.clone(), &target),
            }
        }
    }
}

impl KnownLinks {
    fn note_host(&mut self, place: &CanonicalUrl, ecosystem: Ecosystem) {
        if self.hosts.len() < MOST_HOSTS {
            self.hosts.insert((place.host.clone(), place.port), ecosystem);
        }
    }
}
