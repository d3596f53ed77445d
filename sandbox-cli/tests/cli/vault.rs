//! A Vault that leases out a value, and what becomes of its leases when their holder is killed.

use std::io::Write;
use std::net::TcpListener;
use std::process::{Child, Command, Stdio};

use serde_json::Value;
use tempfile::TempDir;

use crate::Place;

pub(crate) const POLICY: &str =
    "credentials.db = { source = 'vault:secret/db', attach = 'expose', env = 'PASSWORD' }";

pub(crate) struct Vault {
    server: Child,
    address: String,
    /// For receipts, so that no other test's `gc` meets them.
    runtime: TempDir,
}

impl Vault {
    /// Absent, after a note, if it is not installed.
    pub(crate) fn start() -> Option<Self> {
        let address = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap();
        let server = Command::new("vault")
            .args(
                "server -dev -dev-leased-kv -dev-no-store-token -dev-root-token-id=root".split(' '),
            )
            .arg(format!("-dev-listen-address={address}"))
            .stdout(Stdio::null())
            .stderr(Stdio::null())
            .spawn();
        let Ok(server) = server else {
            assert!(std::env::var_os("CI").is_none(), "there is no vault");
            let test = std::thread::current();
            writeln!(std::io::stderr(), "NOT RUN: the leases of {} need vault", test.name()?).ok();
            return None;
        };
        let runtime = TempDir::new_in("/dev/shm").unwrap();
        let vault = Self { server, address: format!("http://{address}"), runtime };
        let is_ready = (0..600).any(|_| {
            std::thread::sleep(std::time::Duration::from_millis(100));
            vault.call("PUT", "secret/db", r#"{"password": "HUSH-HUSH", "ttl": "10m"}"#);
            vault.call("LIST", "secret", "")["data"]["keys"][0] == "db"
        });
        assert!(is_ready);
        Some(vault)
    }

    /// The start of a script that uses it.
    pub(crate) fn settings(&self) -> String {
        let address = &self.address;
        let runtime = self.runtime.path().display();
        format!("export VAULT_ADDR={address} VAULT_TOKEN=root XDG_RUNTIME_DIR={runtime}; ")
    }

    fn call(&self, method: &str, path: &str, body: &str) -> Value {
        let mut curl = Command::new("curl");
        curl.args(["-s", "--noproxy", "*", "-H", "x-vault-token: root", "-X", method, "-d", body]);
        let output = curl.arg(format!("{}/v1/{path}", self.address)).output().unwrap();
        serde_json::from_slice(&output.stdout).unwrap_or_default()
    }

    pub(crate) fn leases(&self) -> usize {
        let answer = self.call("LIST", "sys/leases/lookup/secret/db", "");
        assert!(answer.is_object(), "Vault did not answer");
        answer["data"]["keys"].as_array().map_or(0, Vec::len)
    }

    pub(crate) fn revoke_all(&self) {
        self.call("PUT", "sys/leases/revoke-prefix/secret/db", r#"{"sync": true}"#);
    }
}

impl Drop for Vault {
    fn drop(&mut self) {
        self.server.kill().and(self.server.wait()).unwrap();
    }
}

#[test]
fn gc_revokes_a_killed_owners_lease_at_its_own_provider_and_never_a_live_ones() {
    let Some(vault) = Vault::start() else { return };
    let place = Place::new(&format!("echo \"{POLICY}\" > ../policy.toml"));
    let run = "cofferdam run -q --policy ../policy.toml -- sh -c 'echo up; sleep 200' > ../up";
    let sh = |script: &str| {
        place.sh(&format!("{} export DOCKER_HOST=unix:///none; {script}", vault.settings()))
    };
    let mut owner = place.shell(&format!("{} exec {run}", vault.settings())).spawn().unwrap();
    sh("timeout 60 sh -c 'until test -s ../up; do sleep 0.1; done'; cofferdam gc").expect(0);
    sh("cd $XDG_RUNTIME_DIR; stat -c %a *; ! grep -r HUSH .").expect(0).prints("700\n");
    sh("cofferdam run --workspace $XDG_RUNTIME_DIR -- true").expect(125).says("runtime directory");
    owner.kill().and(owner.wait()).unwrap();

    sh("VAULT_ADDR=$VAULT_ADDR/other cofferdam gc").expect(125).says("set the vault broker up");
    sh("VAULT_TOKEN=wrong cofferdam gc").expect(125).says("Vault answered 403");
    assert_eq!(vault.leases(), 1);
    assert!(sh("cofferdam gc").expect(0).stdout.contains("removed lease of db"));
    assert_eq!(vault.leases(), 0);
    sh("cofferdam run -q --policy ../policy.toml -- true; ls -A $XDG_RUNTIME_DIR")
        .expect(0)
        .prints("");
    assert_eq!(vault.leases(), 0);
}
