//! A day's work on the Landlock tier. `scripts/test-unprivileged` also runs this in a default container.

use std::net::TcpStream;

use crate::Place;
use crate::agents::{KEY, anthropic_model, path_with_agents};
use crate::http::{Server, free_port, of_type};
use crate::tmux::Tmux;

const PROJECT: &str = r#"
git init -q; echo env > .gitignore
cat > test_site.py <<'END'
import http.server, threading, unittest, urllib.request, greeting
class Site(unittest.TestCase):
    def test_it_is_served(self):
        server = http.server.HTTPServer(("localhost", 8000), http.server.SimpleHTTPRequestHandler)
        threading.Thread(target=server.serve_forever, daemon=True).start()
        self.assertEqual(urllib.request.urlopen("http://localhost:8000/.gitignore").read(), b"env\n")
END
git add -A; git commit -qm first
cd ..; mkdir greeting-1.dist-info; touch greeting.py greeting-1.dist-info/RECORD
printf 'Metadata-Version: 2.1\nName: greeting\nVersion: 1\n' > greeting-1.dist-info/METADATA
printf 'Wheel-Version: 1.0\nRoot-Is-Purelib: true\n' > greeting-1.dist-info/WHEEL
/usr/bin/python3 -m zipfile -c wheel greeting.py greeting-1.dist-info
"#;

const TASK: &str = "/usr/bin/python3 -m venv env && env/bin/pip -q install greeting && env/bin/python -m unittest 2>&1 | tail -n 1 > result; \
                    curl -s localhost:$PRIVATE; echo $? >> result; env > seen";

#[test]
fn an_agent_installs_a_package_and_tests_its_own_server_and_cannot_reach_the_hosts() {
    let Some(path) = path_with_agents() else { return };
    let place = Place::new(PROJECT);
    let wheel = std::fs::read(place.path("home/wheel")).unwrap();
    let index = Server::start(move |request| match request.head.contains(".whl") {
        true => of_type("application/zip", wheel.clone()),
        false => of_type("text/html", "<a href='/greeting-1-py3-none-any.whl'>1</a>"),
    });
    let private = Server::start(|_| of_type("text/plain", "private"));
    let model = anthropic_model(TASK);
    let variables = format!(
        "ANTHROPIC_API_KEY={KEY} ANTHROPIC_BASE_URL=http://127.0.0.1:{} PIP_INDEX_URL=http://127.0.0.1:{}/simple",
        model.port, index.port
    );
    let options = format!("--tier landlock --policy pypi -e PRIVATE={}", private.port);
    let agent = format!("cofferdam agent claude {options} -- -p go --dangerously-skip-permissions");
    place
        .sh(&format!("env -i HOME=$HOME PATH={path} {variables} {agent}"))
        .expect(0)
        .says("A result");

    place.sh("cofferdam apply >&2; cat result").prints("OK\n7\n");
    assert!(private.requests().is_empty());
    place.sh(&format!("curl -s localhost:{}", private.port)).prints("private");
    assert!(model.requests().iter().any(|request| request.head.contains(KEY)));
    place.sh(&format!("grep -rl {KEY} ~")).prints("");
    place.sh("ls ~/.local/state/cofferdam/homes/claude-work-*/data/.claude").shows("projects");
}

#[test]
fn a_named_sandbox_keeps_its_home_and_volume_has_the_users_git_identity_and_publishes_a_port() {
    let place =
        Place::new("git init -q; git config --global user.name Tester; echo page > index.html");
    let port = free_port();
    place
        .sh(&format!("cofferdam create dev --tier landlock --volume cache:/cache -p {port}:80"))
        .expect(0)
        .says("$COFFERDAM_VOLUMES/cache");
    place.sh("cofferdam exec dev -- sh -c 'git config user.name | tee ~/a $COFFERDAM_VOLUMES/cache/b'").prints("Tester\n");
    place
        .sh("cofferdam stop dev >&2; cofferdam start dev >&2; cofferdam exec dev -- sh -c 'cat ~/a $COFFERDAM_VOLUMES/cache/b'")
        .prints("Tester\nTester\n");
    place.sh("cofferdam exec dev --detach -- /usr/bin/python3 -m http.server 80").expect(0);
    place.wait_until(&format!("curl -fs localhost:{port} | grep page"));
    place.sh("cofferdam stop dev").expect(0);
    assert!(TcpStream::connect(("127.0.0.1", port)).is_err());
}

#[test]
fn the_tier_is_no_default_beside_a_secret_until_a_person_agrees() {
    // Where user namespaces are refused already, as in a default container, this cannot be set up.
    let place = Place::new("");
    if place.sh("unshare --user true").code != 0 {
        return;
    }
    // The limit is that of the test's own user namespace, and the processes are those of its own.
    let refusing = "unshare --user --map-user=1000 --map-group=1000 --keep-caps --pid --fork --mount-proc sh -c \
        'echo 0 > /proc/sys/user/max_user_namespaces; sh -c \"sleep 9; :\" \"$BESIDE\" & \
        setpriv --inh-caps=-all --ambient-caps=-all cofferdam run --discard -- echo ran \"in\"side'";
    std::fs::write(place.path("home/refusing"), refusing).unwrap();
    let beside_secret = "BESIDE=--password=made-up-123 sh ~/refusing";
    place.sh("BESIDE=harmless sh ~/refusing").expect(0).says("weaker Landlock tier");
    place.sh(beside_secret).expect(125).prints("").says("--tier landlock");
    let tmux = Tmux::start(&place);
    tmux.open("one").enters(beside_secret).shows("from now on").enters("y").shows("ran inside");
    place.sh(beside_secret).expect(0).says("weaker Landlock tier");
}
