//! What is hidden cannot be read in any way, and what is harmless is not hidden.

use crate::{Place, REPOSITORY};

/// Each secret has the word HUSH, and these are put together so that this file has none.
const VALUES: &str = r#"token=ghp_$(printf HUSH%.0s 1 2 3 4 5 6 7 8 9); dashes=-----
key="${dashes}BEGIN PRIVATE KEY$dashes
HUSH
${dashes}END PRIVATE KEY$dashes""#;

fn project(setup: &str) -> Place {
    Place::new(&format!("{REPOSITORY}; {VALUES}; {setup}"))
}

#[test]
fn untracked_settings_and_backups_are_judged_by_their_content_at_each_start() {
    let place = project(
        r#"mkdir .tool; echo "{\"env\": {\"GH\": \"$token\"}}" > .tool/local.json; echo "password: HUSH-12345" > app.yaml
        printf 'token:\302\240HUSH-12345' > pasted.yaml; iconv -t UTF-16 app.yaml > windows.yaml
        echo A=HUSH | tee .env.bak '#.env#' > .env~; echo "$key" > deploy.pem.old; echo 'theme: dark' > plain.yaml"#,
    );
    let search = "cofferdam run -- sh -c 'grep -rl HUSH .; cat windows.yaml plain.yaml'";
    place.sh(search).prints("theme: dark\n").says("secrets hidden");
    place.sh(search).prints("theme: dark\n");
    place.sh(&format!("echo 'api_key: HUSH-12345' >> plain.yaml; {search}")).prints("");
    place.sh("cofferdam run --reveal app.yaml -- cat app.yaml").prints("password: HUSH-12345\n");
}

#[test]
fn fixtures_templates_and_what_dependencies_ship_are_shown() {
    let place = project(
        r#"mkdir -p tests node_modules/tls; echo "$key" | tee tests/server.key > node_modules/tls/server.key
        openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=localhost -keyout web.key -out web.crt
        echo DEBUG=1 > .env; git add tests .env web.*; git commit -qm second"#,
    );
    place
        .sh("cofferdam run -- cat tests/server.key node_modules/tls/server.key .env web.key")
        .expect(0)
        .never_says("hidden");
}

#[test]
fn hiding_a_file_that_git_has_leaves_git_out() {
    let place = project("echo customers > list; git add list; git commit -qm list");
    for mode in ["cow", "rw"] {
        place
            .sh(&format!("cofferdam run --mode {mode} --hide list -- sh -c 'cat a.txt list; git show HEAD:list'"))
            .prints("one\n")
            .says("git is left out, since it could show list");
    }
    place
        .sh("cofferdam create dev --hide list; cofferdam stop dev; cofferdam start dev; echo two > a.txt; cofferdam sync dev; cofferdam exec dev -- sh -c 'cat a.txt; ls -A; echo b > b'")
        .prints("two\na.txt\n");
    place.sh("cofferdam apply dev; git status -s; cat list").prints(" M a.txt\n?? b\ncustomers\n");
    place
        .sh("cofferdam run --hide list --reveal .git/objects -- git show HEAD:list")
        .prints("customers\n");
}

#[test]
fn a_start_is_refused_while_git_could_show_a_hidden_secret() {
    let place = project("echo TOKEN=$token > .env");
    place.sh("cofferdam run -- true").expect(0);
    place
        .sh("git add .env; git commit -qm oops; git rm -q --cached .env; git commit -qm undo")
        .expect(0);
    place
        .sh("cofferdam run -- git log -p")
        .expect(125)
        .prints("")
        .says("git could show the secrets in .env");
    place
        .sh("cofferdam run --reveal .git/objects -- sh -c 'git log -p; test ! -e .env'")
        .expect(0)
        .shows("HUSH");
    place.sh("cofferdam run --hide .git -- ls -A").prints("a.txt\n");
    place.sh("echo TOKEN=replaced-1234 > .env; cofferdam run -- true").expect(0);
}

#[test]
fn gits_logs_and_keys_give_nothing_away_in_any_mode() {
    let place = project(
        "git commit -q --allow-empty -m second; git update-ref -m 'pull https://me:HUSH@git.test/a' HEAD HEAD~
        mkdir -p .git/git-crypt/keys; echo HUSH > .git/git-crypt/keys/default",
    );
    for mode in ["cow", "rw"] {
        let script = "grep -rls HUSH .git; git -c user.name=a commit -q --allow-empty -m inside && git reflog | grep -c git.test";
        place.sh(&format!("cofferdam run --mode {mode} -- sh -c '{script}'")).prints("1\n");
    }
}

#[test]
fn terraform_refuses_to_plan_without_its_hidden_state() {
    let tools = std::env::var("COFFERDAM_TOOLS").unwrap_or_default();
    if !crate::is_installed(&format!("{tools}/conda/bin/terraform")) {
        return;
    }
    let place = project(
        r#"touch main.tf; echo '{"version": 4, "terraform_version": "1.0.0", "serial": 1}' > terraform.tfstate"#,
    );
    let plan = |options| {
        format!("PATH={tools}/conda/bin:$PATH cofferdam run {options} -- terraform plan -no-color")
    };
    place.sh(&plan("")).expect(1).says("--reveal");
    place.sh(&plan("--reveal terraform.tfstate")).expect(0);
}

#[test]
fn no_secret_of_a_command_line_is_stored_or_listed() {
    let place = project("");
    let script = r#"export API_TOKEN=HUSH-token
        cofferdam run -q -e API_TOKEN --audit ../log -- sh -c "touch new # $API_TOKEN"
        export URL=postgres://app:HUSH-word@db.test/app
        if cofferdam create other -e URL=$URL; then exit 1; fi
        cofferdam create dev -e URL --audit ../log
        cofferdam exec dev -- sh -c '/bin/echo "$URL"'"#;
    place.sh(script).prints("postgres://app:HUSH-word@db.test/app\n");
    place
        .sh("{ cofferdam ls; cofferdam ls --json; } | grep HUSH || grep -rlD skip HUSH ~")
        .prints("");
    place.sh("cofferdam ls").shows("touch new");
}

#[test]
fn an_agents_home_stays_with_its_repository_and_not_with_its_path() {
    let place = project(
        r#"mkdir -p ~/.config/cofferdam/agents; printf 'version = 1\nprogram = "/bin/sh"\n' > ~/.config/cofferdam/agents/own.toml"#,
    );
    place.sh("cofferdam agent own -- -c 'echo first > ~/notes'").expect(0);
    let read = "cofferdam agent own -- -c 'cat ~/notes'";
    place.sh(&format!("git commit -q --allow-empty -m later; {read}")).prints("first\n");
    place
        .sh(&format!("rm -rf .git; git init -q; git commit -q --allow-empty -m other; {read}"))
        .expect(1)
        .prints("");
}
