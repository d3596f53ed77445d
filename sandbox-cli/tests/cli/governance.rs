//! `policy`, `audit`, and `run` under both.

use std::io::Write;

use crate::Place;

const POLICY: &str = r#"printf '[commands]\nask = ["mkdir"]\ndeny = ["rmdir"]\n[limits]\ntimeout = "1 s"' > ../p.toml"#;

/// With no terminal, so that nobody is asked.
const RUN: &str = "setsid --wait cofferdam run";

/// The caller's own `PATH`, if it leads to this program.
pub(crate) fn path_to(program: &str) -> Option<String> {
    let path = std::env::var("PATH").unwrap();
    let is_there = std::env::split_paths(&path).any(|directory| directory.join(program).exists());
    assert!(is_there || std::env::var_os("CI").is_none(), "{program} is not on PATH");
    if !is_there {
        writeln!(
            std::io::stderr(),
            "NOT RUN: {} needs {program}",
            std::thread::current().name().unwrap()
        )
        .ok();
    }
    is_there.then(|| format!("PATH=$PATH:'{path}'"))
}

#[test]
fn check_and_explain_answer_in_their_first_word() {
    let place = Place::new(&format!(
        "{POLICY}; printf '[limits]\nmemory = 4' > bad.toml; ln -s /usr/bin/rmdir alias; echo planted > coding"
    ));
    for (command, verdict) in
        [("ls -l", "allow"), ("/usr/bin/mkdir a", "ask"), ("./alias a", "deny")]
    {
        place
            .sh(&format!("cofferdam policy explain --policy ../p.toml -- {command} | head -1"))
            .prints(&format!("{verdict}\n"));
    }
    place
        .sh("cofferdam policy explain --policy coding --ceiling code-review -- make | head -1")
        .prints("deny\n");
    place.sh("cofferdam policy check ../p.toml | cut -c1-10").prints("ok sha256:\n");
    place.sh("cofferdam policy check bad.toml").expect(1).says("bad.toml:2: invalid size");
    place
        .sh("cofferdam run --policy codng -- echo ran")
        .expect(125)
        .prints("")
        .says("did you mean \"coding\"");
    let schema: serde_json::Value =
        serde_json::from_str(&place.sh("cofferdam policy schema").stdout).unwrap();
    assert_eq!(
        (&schema["additionalProperties"], &schema["properties"]["extends"]["type"]),
        (&false.into(), &"array".into())
    );
}

#[test]
fn run_obeys_the_policy_and_with_nobody_to_ask_says_no() {
    let place = Place::new(POLICY);
    let run = format!("{RUN} --policy ../p.toml");
    place.sh(&format!("{run} -- rmdir a")).expect(126).says("rule: rmdir");
    place
        .sh(&format!("echo y | {run} -- sh -c 'mkdir a'"))
        .expect(126)
        .says("no terminal to ask on")
        .says("1 program denied");
    place.sh(&format!("{run} --audit ../log -- sleep 60")).expect(124);
    place.sh("grep -c $(cofferdam policy check ../p.toml | cut -c4-) ../log").prints("1\n");
    place.sh(&format!("{run} --timeout 1m -- sleep 1.5")).expect(0);
    place.sh(&format!("{RUN} --ceiling ../p.toml --timeout 1m -- sleep 60")).expect(124);
    place.sh(&format!("{run} --audit /dev/full -- echo ran")).expect(125).prints("").says("audit");
    place
        .sh(&format!("{run} --mode rw --audit log -- echo ran"))
        .expect(125)
        .prints("")
        .says("could write log; keep it outside");
}

#[test]
fn many_processes_share_one_log_that_verify_and_show_read() {
    let place = Place::new("echo 'sixteen bytes or more' > ../key");
    let run = "cofferdam run --audit ../log --audit-key ../key -e API_TOKEN=HUSH";
    place.sh(&format!("for n in 1 2 3 4; do {run} --task $n -- sh -c 'for i in $(seq 50); do /bin/true $API_TOKEN; done' & done; wait")).expect(0);
    place
        .sh("cofferdam audit verify --key ../key ../log | cut -d, -f1; grep -c HUSH ../log")
        .prints("ok: 224 records\n0\n");
    place.sh("cofferdam audit show ../log --task 2 --event exec --result started --since 2020-01-01 | wc -l").prints("51\n");
    place.sh("cofferdam audit verify ../log").expect(125).says("keyed");
    for (edit, status) in [("7d", 1), ("0,/started/s//success/", 1), ("$d", 2)] {
        place
            .sh(&format!(
                "sed '{edit}' ../log > ../edited; cofferdam audit verify --key ../key ../edited"
            ))
            .expect(status);
    }
    place.sh("cofferdam audit verify --key ../key --head 00 ../log").expect(1);
    place.sh("cofferdam audit show ../key").expect(125).says("line 1 is no audit record");
}

#[test]
fn a_suggested_policy_allows_the_same_run_and_no_more() {
    let place = Place::new("git init -q");
    let script = "--apply -- sh -c 'git status --short; ls; date > made'";
    place
        .sh(&format!(
            "{RUN} --audit ../log {script}; cofferdam policy suggest ../log > ../p.toml; rm made"
        ))
        .expect(0);
    assert!(
        !place
            .sh(&format!("{RUN} --policy ../p.toml {script}; ls made"))
            .expect(0)
            .stderr
            .contains("denied")
    );
    for other in ["-- git push", "-- cat made", "--apply -- sh -c ': > other'"] {
        place.sh(&format!("{RUN} --policy ../p.toml {other}")).expect(126);
    }
}

pub(crate) const BROWSER: &str = "chromium --headless --no-sandbox --disable-background-networking --host-resolver-rules='MAP * ~NOTFOUND' --dump-dom";

#[test]
fn hostile_text_stays_text_on_a_terminal_and_in_a_browser() {
    let place = Place::new(POLICY);
    let script = r#"sh -c 'rmdir "$1"; : > "$2"' sh $'</td><script>document.title="owned"</script>\e[2J' '<img src=x onerror=alert(1)>'"#;
    place.sh(&format!("{RUN} --policy ../p.toml --task '<b>' --audit ../log -- {script}; cofferdam audit report ../log > ../page.html")).expect(0);
    let timeline = place.sh("cofferdam audit show ../log").stdout;
    assert!(timeline.contains(r"</script>\x1b[2J") && !timeline.contains('\x1b'));

    let Some(path) = path_to("chromium") else { return };
    let page = place.sh(&format!("{path}; {BROWSER} ../page.html")).expect(0).stdout;
    assert!(["<script", "<img", "<b>"].iter().all(|tag| !page.contains(tag)), "{page}");
    for part in [
        "<title>Audit report<",
        "Denials",
        "Approvals",
        "Changed files",
        "Resource use",
        "Timeline",
        "└─ /usr/bin/rmdir",
        "<td>&lt;img src=x",
    ] {
        assert!(page.contains(part), "{part}: {page}");
    }
}

#[test]
fn the_git_presets_work_with_git() {
    let place = Place::new(
        "git init -q; echo a > a; git add a; git -c user.name=test -c user.email=test@example.test commit -qm first",
    );
    let reading = "git clone -q file:///workspace /tmp/c && cd /tmp/c && git fetch -q && git log --format=%s | awk 1 && git blame -s a | cut -d\\) -f2";
    for preset in
        ["coding", "code-review", "docs", "kubernetes-readonly", "terraform-plan", "security-scan"]
    {
        assert_eq!(
            place
                .sh(&format!("{RUN} --policy {preset} -- sh -c '{reading}'"))
                .prints("first\n a\n")
                .stderr,
            "",
            "{preset}"
        );
        place.sh(&format!("{RUN} --policy {preset} -- sh -c 'git push /tmp/none'")).expect(126);
    }
}

#[test]
fn the_infrastructure_presets_work_with_terraform_and_kubectl() {
    let Some((path, _)) = path_to("terraform").zip(path_to("kubectl")) else { return };
    let place = Place::new(r#"echo 'resource "terraform_data" "a" {}' > main.tf"#);
    let run = |preset, script| {
        place.sh(&format!(
            "{path}; {RUN} -q -e CHECKPOINT_DISABLE=1 --policy {preset} -- sh -c '{script}'"
        ))
    };
    let planned = run(
        "terraform-plan",
        "terraform init && terraform validate && terraform -chdir=. plan -no-color",
    )
    .expect(0);
    assert!(planned.stdout.contains("1 to add") && planned.stderr.is_empty(), "{}", planned.stderr);
    run("terraform-plan", "terraform apply -auto-approve").expect(126).says("needs approval");
    // The sandbox has no network, so all that can be seen is that kubectl itself ran.
    run("kubernetes-readonly", "kubectl -n web logs a").expect(1).says("refused");
    run("kubernetes-readonly", "kubectl -n web delete service a")
        .expect(126)
        .says("needs approval");
}

#[test]
fn the_report_opens_with_a_summary_and_folds_ignored_files_and_repeated_denials() {
    let place = Place::new(
        "git init -q; echo build > .gitignore; echo 'commands.deny = [\"id\"]' > ../p.toml",
    );
    let script =
        "mkdir build; touch kept build/one build/two; for n in 1 2 3; do /usr/bin/id; done";
    place
        .sh(&format!("cofferdam run --policy ../p.toml --audit ../log -- sh -c '{script}'"))
        .expect(126);
    let page = place.sh("cofferdam audit report ../log").stdout;
    let sections: Vec<&str> = page.split("<h3>").collect();
    assert!(
        sections[1].starts_with("Summary") && sections[1].contains("<td>1, and 2 ignored</td>"),
        "{page}"
    );
    assert!(
        sections[2].starts_with("Denials") && sections[2].contains("id</td><td>3</td>"),
        "{page}"
    );
    assert!(
        page.contains("<td>build/</td><td>2 that git ignores") && !page.contains("<td>build/one"),
        "{page}"
    );
}
