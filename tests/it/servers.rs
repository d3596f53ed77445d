//! Starts the servers that `scripts/test` has fetched.

use std::io::Write;
use std::net::TcpStream;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::atomic::{AtomicU16, Ordering::Relaxed};
use std::time::Duration;

use cofferdam::Rules;
use rustix::process::{Pid, Signal, kill_process};
use tempfile::TempDir;

use crate::support::on_host;

pub(crate) const SECRET: &str = "s3cr3t-0f-the-t3st";

/// Absent, after a note, if one is missing. In CI that fails the test.
pub(crate) fn programs<const N: usize>(names: [&str; N]) -> Option<[PathBuf; N]> {
    let fetched =
        |part| std::env::var_os("COFFERDAM_TOOLS").map(|tools| Path::new(&tools).join(part));
    let unpacked = fetched("debian");
    let mut places: Vec<_> = fetched("conda/bin").into_iter().collect();
    for root in unpacked.into_iter().chain(["/".into()]) {
        let postgres =
            std::fs::read_dir(root.join("usr/lib/postgresql")).into_iter().flatten().flatten();
        places.extend(
            postgres
                .map(|version| version.path().join("bin"))
                .chain(["usr/sbin", "usr/bin", "bin"].map(|it| root.join(it))),
        );
    }
    places.extend(std::env::split_paths(&std::env::var_os("PATH").unwrap()));
    let found =
        names.map(|name| places.iter().map(|place| place.join(name)).find(|path| path.is_file()));
    let Some((name, _)) = names.iter().zip(&found).find(|(_, path)| path.is_none()) else {
        return Some(found.map(Option::unwrap));
    };
    lacks(name);
    None
}

/// Says that the test is not run. In CI, it fails instead.
pub(crate) fn lacks(name: &str) {
    assert!(std::env::var_os("CI").is_none(), "{name} is missing");
    writeln!(std::io::stderr(), "NOT RUN: {} needs {name}", std::thread::current().name().unwrap())
        .ok();
}

/// Below the range that the kernel hands out, so that no client takes it meanwhile.
pub(crate) fn free_port() -> u16 {
    static TAKEN: AtomicU16 = AtomicU16::new(0);
    let candidates = std::iter::repeat_with(|| {
        12_000 + (std::process::id() % 100) as u16 * 190 + TAKEN.fetch_add(1, Relaxed)
    });
    // A `TcpListener` would take a port that an earlier test has just closed, which not every server can.
    let can_be_bound = |port: &u16| {
        let socket = tokio::net::TcpSocket::new_v4().unwrap();
        socket.bind(([127, 0, 0, 1], *port).into()).is_ok()
    };
    candidates.into_iter().find(can_be_bound).unwrap()
}

pub(crate) struct Daemon(Child, Signal);

impl Daemon {
    /// Waits until it listens. Each `DIR` in its arguments is the directory that it runs in.
    pub(crate) fn start(program: &Path, arguments: &str, directory: &Path, port: u16) -> Self {
        let arguments = arguments
            .split_whitespace()
            .map(|word| word.replace("DIR", directory.to_str().unwrap()));
        Self::of(Command::new(program).args(arguments), directory, port)
    }

    /// For one that must clean up after itself.
    pub(crate) fn ending_by(mut self, signal: Signal) -> Self {
        self.1 = signal;
        self
    }

    /// Its output goes to `NAME.log`.
    pub(crate) fn spawn(command: &mut Command, directory: &Path, name: &str) -> Self {
        let file = std::fs::File::create(directory.join(format!("{name}.log"))).unwrap();
        if let Some(tools) = std::env::var_os("COFFERDAM_TOOLS") {
            command.env(
                "LD_LIBRARY_PATH",
                Path::new(&tools)
                    .join(format!("debian/usr/lib/{}-linux-gnu", std::env::consts::ARCH)),
            );
        }
        command
            .current_dir(directory)
            .env("HOME", directory)
            .stdin(Stdio::null())
            .stdout(file.try_clone().unwrap())
            .stderr(file);
        Self(command.spawn().unwrap(), Signal::KILL)
    }

    pub(crate) fn of(command: &mut Command, directory: &Path, port: u16) -> Self {
        let mut daemon = Self::spawn(command, directory, &port.to_string());
        let log = directory.join(format!("{port}.log"));
        for _ in 0..6000 {
            if TcpStream::connect(("127.0.0.1", port)).is_ok() {
                return daemon;
            } else if daemon.0.try_wait().unwrap().is_some() {
                break;
            }
            std::thread::sleep(Duration::from_millis(20));
        }
        panic!("{command:?} does not listen: {}", std::fs::read_to_string(log).unwrap());
    }
}

impl Drop for Daemon {
    fn drop(&mut self) {
        if let Ok(None) = self.0.try_wait() {
            kill_process(Pid::from_child(&self.0), self.1).ok();
            self.0.wait().ok();
        }
    }
}

/// A directory with a self-signed `cert.pem` for `*.site.test`, and its `key.pem`.
pub(crate) fn certified_directory(is_authority: bool) -> TempDir {
    let directory = TempDir::new().unwrap();
    let names = "subjectAltName=DNS:*.site.test,IP:127.0.0.1,IP:10.9.9.9";
    let request = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2 -subj /CN=site";
    let request = format!("{request} -addext basicConstraints=critical,CA:{is_authority}");
    on_host(
        directory.path(),
        &format!("{request} -addext '{names}' -keyout key.pem -out cert.pem 2>/dev/null"),
    );
    directory
}

/// nginx, serving `www`. `/api` wants the secret as a bearer token, `/git` and `/private` as a password.
pub(crate) struct Site {
    pub(crate) https: u16,
    pub(crate) http: u16,
    _daemons: [Daemon; 2],
    pub(crate) directory: TempDir,
}

impl Site {
    pub(crate) fn start() -> Option<Self> {
        Self::start_on("127.0.0.1")
    }

    pub(crate) fn start_on(address: &str) -> Option<Self> {
        let [nginx, fcgiwrap, git, _] = programs(["nginx", "fcgiwrap", "git", "openssl"])?;
        let directory = certified_directory(true);
        let [https, http, cgi] = [(); 3].map(|()| free_port());
        let root = directory.path();
        let backend = on_host(
            root,
            &format!(
                "mkdir www; echo 'x-access-token:{{PLAIN}}{SECRET}' > users; {} --exec-path",
                git.display()
            ),
        );
        let backend = backend.trim();
        let here = root.display();
        let passed =
            ["QUERY_STRING", "REQUEST_METHOD", "CONTENT_TYPE", "CONTENT_LENGTH", "REMOTE_USER"];
        let passed =
            passed.map(|name| format!("fastcgi_param {name} ${};", name.to_lowercase())).concat();
        let temporary = ["client_body", "fastcgi", "proxy", "scgi", "uwsgi"]
            .map(|kind| format!("{kind}_temp_path {here};"))
            .concat();
        let config = format!(
            "daemon off; master_process off; pid pid; events {{ worker_connections 4096; }}
            http {{
                {temporary} client_max_body_size 0; keepalive_requests 100000;
                gzip on; gzip_types *; gzip_min_length 1;
                log_format plain '$request $status $http_authorization $http_transfer_encoding $http_content_encoding';
                access_log access.log plain;
                server {{
                    listen {address}:{https} ssl http2 backlog=4096; listen {address}:{http};
                    ssl_certificate cert.pem; ssl_certificate_key key.pem; ssl_protocols TLSv1.2 TLSv1.3;
                    root www; default_type text/html; auth_basic_user_file users;
                    location /api {{ if ($http_authorization != 'Bearer {SECRET}') {{ return 401; }} return 200 'welcome'; }}
                    location /private {{ auth_basic closed; }}
                    location ~ ^/moved(/.*) {{ return 302 https://files.site.test:{https}$1; }}
                    location ~ ^/git(/.*) {{
                        auth_basic closed; fastcgi_pass 127.0.0.1:{cgi}; {passed} fastcgi_param PATH_INFO $1;
                        fastcgi_param SCRIPT_FILENAME {backend}/git-http-backend;
                        fastcgi_param GIT_PROJECT_ROOT {here}; fastcgi_param GIT_HTTP_EXPORT_ALL 1;
                    }}
                }}
            }}"
        );
        std::fs::write(root.join("nginx.conf"), config).unwrap();
        let cgi = Daemon::start(&fcgiwrap, &format!("-s tcp:127.0.0.1:{cgi}"), root, cgi);
        let web = Daemon::start(&nginx, "-p DIR -c nginx.conf -e stderr", root, http);
        Some(Self { https, http, _daemons: [web, cgi], directory })
    }

    /// `PORT` stands for the port with TLS.
    pub(crate) fn fill(&self, text: &str) -> String {
        text.replace("PORT", &self.https.to_string())
    }

    pub(crate) fn prepare(&self, script: &str) -> String {
        on_host(self.directory.path(), &self.fill(script))
    }

    pub(crate) fn policy(&self, text: &str) -> Rules {
        let pins = ["www", "index", "files"]
            .map(|name| format!("'{name}.site.test' = '127.0.0.1'"))
            .join(", ");
        let ca = self.directory.path().join("cert.pem");
        Rules::from_toml(&format!(
            "network.hosts = {{ {pins} }}\nnetwork.ca = [{ca:?}]\n{}",
            self.fill(text)
        ))
        .unwrap()
    }

    pub(crate) fn log(&self) -> String {
        self.prepare("cat access.log")
    }
}
