//! A real SSH server, as a git remote and as an editor's way into a sandbox.

use std::process::Child;

use crate::http::free_port;
use crate::{Place, REPOSITORY, from_debian};

const LIBRARIES: &str = "LD_LIBRARY_PATH=$USR/lib/$(uname -m)-linux-gnu";

/// Serves the user's files on loopback, to the key in the user's home.
pub(crate) struct SshServer(Child);

impl SshServer {
    /// Makes `~/remote` a copy of the workspace's repository, and that repository's `origin` over SSH.
    pub(crate) fn as_origin(place: &Place) -> Option<Self> {
        // SSH serves nobody who has no account.
        let tools = from_debian("sbin/sshd").filter(|_| place.sh("id -un").code == 0)?;
        let port = free_port();
        let setup = format!(
            r#"mkdir -m700 ~/.ssh; for key in id host; do ssh-keygen -qN '' -t ed25519 -f ~/.ssh/$key; done
            printf '%s\n' 'ListenAddress 127.0.0.1:{port}' "HostKey $HOME/.ssh/host" "AuthorizedKeysFile $HOME/.ssh/id.pub" \
                'StrictModes no' 'PidFile none' 'PasswordAuthentication no' > ~/.ssh/server
            echo "[127.0.0.1]:{port} $(cat ~/.ssh/host.pub)" > ~/.ssh/known
            git config core.sshCommand "ssh -F none -i $HOME/.ssh/id -o UserKnownHostsFile=$HOME/.ssh/known"
            git clone -q --bare . ~/remote; git remote add origin ssh://$(id -un)@127.0.0.1:{port}$HOME/remote"#
        );
        place.sh(&setup).expect(0);
        // As root, it insists on a directory and an account of the machine's. In a namespace, it can have its own.
        let serve = format!("{LIBRARIES} exec $USR/sbin/sshd -D -f ~/.ssh/server");
        let as_root = format!(
            "mount -t tmpfs run /run; mkdir /run/sshd; (cat /etc/passwd; echo sshd:x:65533:65533::/:) > /run/passwd
            mount --bind /run/passwd /etc/passwd; {serve}"
        );
        let script = format!(
            "{tools}; test $UID = 0 || {{ {serve}; }}; exec unshare --mount bash -ec '{as_root}'"
        );
        let server = Self(place.shell(&script).spawn().unwrap());
        place.wait_until("git fetch -q origin");
        Some(server)
    }
}

impl Drop for SshServer {
    fn drop(&mut self) {
        self.0.kill().unwrap();
        self.0.wait().unwrap();
    }
}

#[test]
fn git_fetches_and_pushes_over_ssh_with_the_key_outside() {
    let place = Place::new(&format!(
        "{REPOSITORY}; echo 'git.allow = [\"fetch origin\", \"push origin\"]' > ../policy.toml"
    ));
    let Some(_server) = SshServer::as_origin(&place) else { return };
    place.sh("git -C ~/remote branch newer $(git -C ~/remote commit-tree -m newer -p main main^{tree})").expect(0);
    let script = "git fetch -q; git log -1 --format=%s origin/newer; git push -q origin origin/newer:main; grep -rs PRIVATE ~ /dev/shm /tmp || :";
    place
        .sh(&format!("cofferdam run --policy ../policy.toml -- sh -ec '{script}'"))
        .expect(0)
        .prints("newer\n");
    place.sh("git -C ~/remote log -1 --format=%s main").prints("newer\n");
    place.sh("cofferdam run -- git fetch").expect(128);

    place
        .sh("rm ~/.ssh/id; cofferdam run --remote origin -- git fetch")
        .expect(128)
        .says("Permission denied");
}

/// Runs the manual's own recipe.
#[test]
fn an_editor_gets_a_shell_files_and_a_port_over_ssh() {
    let Some(tools) = from_debian("sbin/sshd") else { return };
    let place = Place::new(REPOSITORY);
    // The client does not run for a user who has no account.
    if place.sh("id -un").code != 0 {
        return;
    }
    let manual = include_str!("../../../docs/editors.md");
    let blocks: Vec<&str> = manual
        .split("```")
        .skip(1)
        .step_by(2)
        .map(|block| block.split_once('\n').unwrap().1)
        .collect();
    let port = free_port();
    place
        .sh(&format!("{tools}; mkdir ~/.ssh; cofferdam create dev --read $USR -e {LIBRARIES}"))
        .expect(0);
    place.sh(blocks[0]).expect(0);
    let sshd = place.sh(&format!("{tools}; echo -n $USR/sbin/sshd")).stdout;
    // The client finds its user's home by the account, and not by the variable.
    let settings = blocks[1]
        .replace("/usr/sbin/sshd", &sshd)
        .replace("~/.ssh", &place.path("home/.ssh").to_string_lossy());
    std::fs::write(place.path("home/.ssh/config"), settings).unwrap();

    let options = "-F ~/.ssh/config";
    place
        .sh(&format!(
            "ssh {options} dev 'cd /workspace; git log --format=%s; echo $COFFERDAM_NAME'"
        ))
        .prints("first\ndev\n");
    place
        .sh(&format!(
            "echo sent > ~/new; echo 'put ../new /workspace/new' | sftp -qb - {options} dev"
        ))
        .expect(0);
    place.sh("cofferdam diff dev --stat").shows("A new");
    place.sh("cofferdam exec dev --detach -- python3 -m http.server -b 127.0.0.1 8000").expect(0);
    let mut tunnel =
        place.started(&format!("exec ssh {options} -L {port}:127.0.0.1:8000 dev 'echo; cat'"));
    place.wait_until(&format!("curl -fs http://127.0.0.1:{port}/new | grep sent"));
    drop(tunnel.stdin.take());
    tunnel.wait().unwrap();
}
