//! A named sandbox that is held by a program, beneath a machine's file that changes.

use std::path::PathBuf;
use std::sync::Mutex;
use std::time::Duration;

use cofferdam::config::{Config, Machine, Plan};
use cofferdam::named::{Amendment, NamedSandbox, Report};
use cofferdam::storage::Store;
use cofferdam::{Command, Sandbox, WorkProgress};

use crate::Place;
use crate::http::{Server, of_type};

struct OwnMachine {
    file: PathBuf,
    notes: Mutex<Vec<String>>,
}

impl Report for OwnMachine {
    fn begin(&self, plan: &mut Plan) -> WorkProgress {
        plan.machine = Machine::from_file(&self.file).unwrap();
        WorkProgress::new()
    }

    fn note(&self, sentence: String) {
        self.notes.lock().unwrap().push(sentence);
    }
}

#[tokio::test]
async fn a_running_sandbox_follows_a_tightened_ceiling_or_is_stopped() {
    let server = Server::start(|_| of_type("text/plain", "hello"));
    let host = format!("localhost:{}", server.port);
    let place = Place::new(&format!(
        "echo 'ceiling = \"ceiling.toml\"' > ../machine.toml; echo 'network.allow = [\"{host}\"]' > ../ceiling.toml"
    ));
    let machine = OwnMachine { file: place.path("home/machine.toml"), notes: Mutex::default() };
    let mut config = Config::default();
    config.workspace = Some(place.path("home/work"));
    config.allow.push(host.clone());
    let store = Store::open(place.path("store")).unwrap();
    let named = NamedSandbox::create(&store, "dev", config, None).unwrap();

    let client = async {
        while !named.is_running() {
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
        let sandbox = named.connect().await.unwrap();
        let fetch = Command::shell(format!("touch made; curl -fs http://{host}/"));
        let is_open = async || sandbox.exec(fetch.clone()).await.unwrap().success();
        assert!(is_open().await);

        place.sh("echo 'network.allow = [\"other.example.test\"]' > ../ceiling.toml").expect(0);
        while is_open().await {
            tokio::time::sleep(Duration::from_millis(100)).await;
        }
        let refusal = named.amend(Amendment::Allow(host.clone())).await.unwrap_err();
        assert!(refusal.to_string().contains("the ceiling does not allow"), "{refusal}");
        place.sh("echo 'limits.processes = 50' >> ../ceiling.toml").expect(0);
    };
    let both = async { tokio::join!(named.serve(&machine, std::future::pending()), client) };
    let (served, ()) = tokio::time::timeout(Duration::from_secs(90), both).await.unwrap();
    served.unwrap();
    assert_eq!(named.work().await.unwrap().unwrap().file_count(), 1);
    assert!(machine.notes.lock().unwrap().concat().contains("ceiling has changed"));
}
