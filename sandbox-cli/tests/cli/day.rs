//! One day's work in a named sandbox, in a real terminal.

use std::process::Child;

use crate::agents::{KEY, anthropic_model, path_with_agents};
use crate::http::{Server, free_port, of_type};
use crate::named::REPOSITORY;
use crate::tmux::Tmux;
use crate::{Place, is_installed};

const WHEEL: &str = "greeting-1-py3-none-any.whl";
const MAKE_WHEEL: &str = r#"mkdir -p ~/package/greeting-1.dist-info; cd ~/package; echo 'TEXT = "a page from inside"' > greeting.py
    printf 'Metadata-Version: 2.1\nName: greeting\nVersion: 1\n' > greeting-1.dist-info/METADATA
    printf 'Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n' > greeting-1.dist-info/WHEEL
    touch greeting-1.dist-info/RECORD; python3 -m zipfile -c ../wheel *"#;

struct GitDaemon(Child);

impl Drop for GitDaemon {
    fn drop(&mut self) {
        self.0.kill().unwrap();
        self.0.wait().unwrap();
    }
}

#[test]
fn a_whole_day_passes() {
    let Some(path) = path_with_agents().filter(|_| is_installed("tmux")) else { return };
    let git_port = free_port();
    let page_port = free_port();
    let place = Place::new(&format!(
        "{REPOSITORY}; echo .venv >> .git/info/exclude; git worktree add -q ../feature; git init -q --bare ../remote
        git remote add origin git://localhost:{git_port}/remote; git config --global user.name Someone; git config --global user.email s@example.test
        {MAKE_WHEEL}"
    ));
    let daemon = format!(
        "exec $(git --exec-path)/git-daemon --listen=127.0.0.1 --port={git_port} --base-path=$HOME --export-all --enable=receive-pack"
    );
    let _daemon = GitDaemon(place.shell(&daemon).spawn().unwrap());
    let wheel = std::fs::read(place.path("home/wheel")).unwrap();
    let index = Server::start(move |request| match request.head.contains(WHEEL) {
        true => of_type("application/zip", wheel.clone()),
        false => of_type("text/html", format!("<a href=\"{WHEEL}\">{WHEEL}</a>")),
    });
    let model = anthropic_model(
        "echo by the agent > other; git commit -qam 'Edit the other file'; echo draft > notes; echo keep > wanted",
    );
    std::fs::write(
        place.path("home/variables"),
        format!(
            "cd ~/feature; export PATH={path} ANTHROPIC_API_KEY={KEY} ANTHROPIC_BASE_URL=http://127.0.0.1:{} PIP_INDEX_URL=http://localhost:{}/simple",
            model.port, index.port
        ),
    ).unwrap();
    let tmux = Tmux::start(&place);

    let morning = tmux.open("morning");
    morning.enters(&format!(". ~/variables; cofferdam create dev --profile claude --policy pypi --allow localhost:{git_port} -p {page_port}:8000"));
    morning
        .shows("dev is running")
        .enters("cofferdam exec dev -- env PS1=inner: bash --norc")
        .shows("^inner:");
    morning.enters("python3 -m venv .venv && .venv/bin/pip install -q greeting && .venv/bin/python -c 'import greeting; print(greeting.TEXT)' > /tmp/index.html; echo installed $?");
    morning.shows("^installed 0").enters("KEPT=across; clear");

    let second = tmux.open("second");
    second.enters(". ~/variables; cofferdam exec dev --detach -- .venv/bin/python -m http.server -d /tmp 8000");
    place
        .wait_until(&format!("curl -fsS http://127.0.0.1:{page_port} | grep 'a page from inside'"));
    second
        .enters("cofferdam exec dev -- claude -p go --dangerously-skip-permissions < /dev/null")
        .shows("all done");

    morning
        .enters(
            "until test -e /tmp/go; do sleep 0.1; done; git push -q origin feature; echo pushed $?",
        )
        .shows("pushed");
    morning.close();
    second
        .enters("clear; cofferdam exec dev -- touch /tmp/go < /dev/null; echo touched")
        .shows("^touched");
    place.wait_until("cofferdam ls | grep '1 waiting'");
    second.enters("cofferdam approve").shows("git push").shows("Allow it").enters("y");
    place.wait_until(
        "git -C ~/remote log -1 --format='%an %s' feature | grep 'Someone Edit the other file'",
    );

    let noon = tmux.open("noon");
    noon.enters("cofferdam attach dev").shows("pushed 0");
    // Keys are taken only once the terminal has answered what was replayed.
    std::thread::sleep(std::time::Duration::from_secs(1));
    noon.enters("echo $KEPT").shows("^across").presses("C-\\").shows("detached");

    second.enters("clear; cofferdam stop dev && cofferdam start dev").shows("dev is running");
    second
        .enters("cofferdam exec dev -- .venv/bin/python -c 'import greeting; print(1 + 1)'")
        .shows("^2");
    second.enters("cofferdam apply dev -- other wanted").shows("applied to");
    place
        .sh("cd ~/feature; git log -1 --format=%s; git status -s")
        .prints("Edit the other file\n?? wanted\n");
    place.sh("cofferdam diff dev --stat").prints("A notes  +1 -0\n1 change, +1 -0\n");
}
