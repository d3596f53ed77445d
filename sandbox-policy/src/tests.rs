use std::time::Duration;

use cofferdam_core::Verdict::{Allow, Ask, Deny};
use cofferdam_core::{Access, Action, ByteSize, Invocation, Limits, Narrowed, Policy, Verdict};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::RngSeed;

use crate::{Rules, RulesBuilder};

fn run(line: &str) -> Action {
    let words = shlex::split(line).unwrap();
    Action::run(&words[0], &words[1..])
}

#[track_caller]
fn check(policy: &str, table: &[(Verdict, &[&str])]) {
    let rules = Rules::from_toml(policy).unwrap();
    for (verdict, line) in
        table.iter().flat_map(|(verdict, lines)| lines.iter().map(move |line| (verdict, line)))
    {
        assert_eq!(rules.decide(&run(line)).verdict(), *verdict, "{line}");
    }
}

#[test]
fn subcommands_are_found_behind_flags_and_doubt_takes_the_stricter_reading() {
    let policy =
        "[commands]\nask = ['kubectl', 'terraform apply']\nallow = ['kubectl get', 'kubectl logs']";
    let allowed = [
        "kubectl get pods",
        "kubectl -n staging get pods",
        "kubectl -nstaging get pods",
        "kubectl logs delete",
        "kubectl get --new x",
        "terraform plan",
        "echo terraform apply",
        "git commit -m 'terraform apply'",
    ];
    let asked = [
        "kubectl --context prod delete svc web",
        "kubectl -n get delete svc web",
        "kubectl --new get delete",
        "kubectl",
        "terraform -chdir=infra apply",
        "/usr/local/bin/terraform apply",
        "terraform -new plan apply",
        "terraform -- apply",
    ];
    check(policy, &[(Allow, &allowed), (Ask, &asked)]);
    check(policy, &[(Ask, &[&format!("kubectl {} get", "--new ".repeat(30_000))])]);
}

#[test]
fn a_link_is_judged_by_every_name_that_has_rules() {
    let rules = Rules::from_toml(
        "[commands]\ndefault = 'deny'\nallow = ['sh', 'ls']\nask = ['terraform apply']",
    )
    .unwrap();
    for (program, target, verdict) in [
        ("sh", "dash", Allow),
        ("tf", "terraform", Ask),
        ("ls", "terraform", Ask),
        ("a", "b", Deny),
    ] {
        let mut invocation = Invocation::new(program, ["apply"]);
        invocation.aliases.push(target.into());
        assert_eq!(rules.decide(&Action::Run(invocation)).verdict(), verdict, "{program}");
    }
}

#[test]
fn a_flag_allows_only_if_it_is_certain_and_restricts_if_it_is_possible() {
    let policy = "[commands]\nask = ['kubectl']\nallow = ['kubectl delete pod --context staging']\ndeny = ['git push --force', 'rm -rf', 'kubectl -n kube-*']";
    let allowed = [
        "kubectl --context staging delete pod a",
        "kubectl delete pod a --force --context=staging",
        "git push",
        "rm -r a",
    ];
    let asked = [
        "kubectl delete pod a",
        "kubectl --context prod delete pod a",
        "kubectl --context staging delete pod a --context prod",
        "kubectl delete pod a -l --context=staging",
        "kubectl delete pod a --new --context=staging",
        "kubectl delete pod a -- --context staging",
        "kubectl --context staging delete svc a",
    ];
    let denied = [
        "git push origin --force",
        "git -C a push -uf",
        "rm -f -r a",
        "rm -vfr a",
        "kubectl --context staging delete pod a --namespace=kube-system",
    ];
    check(policy, &[(Allow, &allowed), (Ask, &asked), (Deny, &denied)]);
}

#[test]
fn deny_wins_then_the_more_specific_rule_and_a_tie_asks() {
    let policy =
        "[commands]\nallow = ['a', 'b x', 'c x y', 'd-*']\nask = ['a', 'b', 'd-one']\ndeny = ['c']";
    check(policy, &[(Ask, &["a", "b y", "d-one"]), (Allow, &["b x", "d-two"]), (Deny, &["c x y"])]);
}

#[test]
fn the_presets_let_an_operator_look_and_make_production_wait() {
    let policy = "extends = ['kubernetes-readonly', 'terraform-plan']\n[commands]\nallow = ['kubectl delete pod --context staging', 'kubectl rollout restart --context staging']";
    let allowed = [
        "kubectl --context production logs web",
        "kubectl --context staging delete pod web-1",
        "kubectl rollout restart deployment/web --context staging",
        "terraform plan",
    ];
    let asked = [
        "kubectl --context production delete service web",
        "terraform apply",
        "aws secretsmanager rotate-secret --secret-id production/db",
        "vault write -f database/rotate-root/production",
        "kubectl get secrets",
        "kubectl get pods,secrets",
    ];
    check(policy, &[(Allow, &allowed), (Ask, &asked)]);
    check(
        "extends = ['coding']",
        &[
            (Allow, &["cargo test", "git commit -m push"]),
            (Ask, &["git -C a push", "cargo +nightly publish"]),
        ],
    );
    check(
        "extends = ['docs']",
        &[(Allow, &["curl a", "git add a"]), (Ask, &["git push"]), (Deny, &["python3"])],
    );
    check(
        "extends = ['security-scan']",
        &[(Allow, &["semgrep .", "git log"]), (Deny, &["make", "cargo build", "git push"])],
    );
}

#[test]
fn files_tools_and_changes_have_rules_of_their_own() {
    let policy = "[files]\ndeny = ['write .github', '*.key', '/tmp/private']\nask = ['docs/**']\nallow = ['read docs/public/**']
        [tools]\ndefault = 'deny'\nask = ['send_*']\nallow = ['send_log']\n[apply]\nask = ['Makefile']";
    let rules = Rules::from_toml(policy).unwrap();
    let file = |access, path| Action::file(access, path, "/w");
    for (action, verdict) in [
        (file(Access::Write, "/w/.github/workflows/a"), Deny),
        (file(Access::Read, "/w/.github/workflows/a"), Allow),
        (file(Access::Read, "/w/a/b.key"), Deny),
        (file(Access::Read, "/tmp/private/a"), Deny),
        (file(Access::Read, "/w/tmp/private/a"), Allow),
        (file(Access::Read, "/w/docs/public/a"), Allow),
        (file(Access::Write, "/w/docs/public/a"), Ask),
        (Action::tool("send_log"), Allow),
        (Action::tool("send_mail"), Ask),
        (Action::tool("other"), Deny),
        (Action::apply("/h", ["a", "b"]), Allow),
        (Action::apply("/h", ["a", "b/Makefile"]), Ask),
    ] {
        assert_eq!(rules.decide(&action).verdict(), verdict, "{action}");
    }
}

#[test]
fn a_file_as_people_save_it_equals_the_builder() {
    let limits = Limits::new()
        .with_memory(ByteSize::gib(4))
        .with_lifetime(Duration::from_secs(900))
        .with_cpus(1.0);
    let built = Rules::builder()
        .extend(&Rules::preset("docs").unwrap())
        .limits(limits)
        .hide("a/**")
        .other_commands(Allow)
        .command(Deny, "rm")
        .because("why");
    let text = "\u{feff}extends = ['Docs']\r\n[limits]\r\nmemory = '4 GB'\r\ntimeout = '15 min'\r\ncpus = '1'\r\n[filesystem]\r\nhide = ['a/**']\r\n[commands]\r\ndefault = 'Allow'\r\ndeny = [{ rule = ' rm ', reason = 'why' }]";
    let directory = tempfile::tempdir().unwrap();
    let built = built.build().unwrap();
    for bytes in [text.into(), text.encode_utf16().flat_map(u16::to_le_bytes).collect::<Vec<u8>>()]
    {
        std::fs::write(directory.path().join("p"), bytes).unwrap();
        let read = Rules::from_file(directory.path().join("p")).unwrap();
        let mut expected = built.source().clone();
        expected.files.push(directory.path().join("p"));
        assert_eq!((read.source(), read.fingerprint()), (&expected, built.fingerprint()));
    }
    assert_ne!(built.fingerprint(), Rules::preset("docs").unwrap().fingerprint());
}

#[test]
fn an_error_has_the_file_the_line_and_a_way_out() {
    let directory = tempfile::tempdir().unwrap();
    std::fs::write(directory.path().join("other.toml"), "\nextends = ['p.toml']").unwrap();
    for (text, expected) in [
        ("\n[comands]", "p.toml:2: unknown key \"comands\"; did you mean \"commands\"?"),
        ("[limits]\n\nMemory = '4g'", "p.toml:3: unknown key \"Memory\"; did you mean \"memory\"?"),
        ("[limits]\nmemory = 4", "p.toml:2: invalid size: \"4\" has no unit; write \"4GiB\""),
        ("[limits]\nprocesses = 0", "p.toml:2: invalid process limit"),
        (
            "[commands]\ndefault = 'alow'",
            "p.toml:2: \"alow\" is no verdict; did you mean \"allow\"?",
        ),
        ("[commands]\nask = 'git'", "p.toml:2: this must be a list"),
        ("[commands]\nask = [\n'a',\n'a | b']", "p.toml:4: the rule \"a | b\" is wrong"),
        (
            "extends = ['codng']",
            "p.toml:1: \"codng\" is no preset or file; did you mean \"coding\"?",
        ),
        ("extends = ['other.toml']", "other.toml:2: extending \"p.toml\" makes a cycle"),
        ("version = 2", "p.toml:1: this release reads version 1"),
        (&"#".repeat(2 << 20), "1 MiB"),
    ] {
        std::fs::write(directory.path().join("p.toml"), text).unwrap();
        let message = Rules::from_file(directory.path().join("p.toml")).unwrap_err().to_string();
        assert!(message.contains(expected), "{message}");
    }
}

#[test]
fn a_ceiling_bounds_limits_and_paths_too() {
    let ceiling =
        Rules::from_toml("[limits]\nmemory = '1g'\n[filesystem]\nread = ['/a']\nhide = ['x']")
            .unwrap();
    let task = Rules::from_toml(
        "[limits]\nmemory = '8g'\ncpus = 1\n[filesystem]\nread = ['/a', '/b']\nhide = ['!x']",
    )
    .unwrap();
    let both = Narrowed::new(ceiling, task);
    assert_eq!((both.limits().memory(), both.limits().cpus()), (ByteSize::gib(1), 1.0));
    assert_eq!(
        (both.readable(), both.hidden()),
        (vec!["/a".into()], vec!["!x".into(), "x".into()])
    );
}

#[test]
fn a_policy_that_wraps_another_keeps_its_limits_paths_and_network_but_not_its_hash() {
    struct Strict(Rules);
    impl Policy for Strict {
        fn decide(&self, _: &Action) -> cofferdam_core::Decision {
            cofferdam_core::Decision::deny("strict")
        }
        fn base(&self) -> Option<&dyn Policy> {
            Some(&self.0)
        }
    }
    let text =
        "limits.cpus = 1\nnetwork.allow = ['a.test']\n[filesystem]\nread = ['/a']\nhide = ['x']";
    let base = Rules::from_toml(text).unwrap();
    let strict = Strict(base.clone());
    assert_eq!((strict.limits().cpus(), strict.hidden()), (1.0, vec!["x".into()]));
    assert_eq!((strict.readable(), strict.network()), (base.readable(), base.network()));
    assert!(strict.network().is_some() && strict.fingerprint().is_none());
}

fn line(words: &'static [&'static str]) -> impl Strategy<Value = String> {
    (select(&["git", "kubectl", "x"][..]), vec(select(words), 0..5))
        .prop_map(|(program, words)| format!("{program} {}", words.join(" ")))
}

fn rule() -> impl Strategy<Value = String> {
    line(&["a", "b", "a*", "-n", "--force", "--new=a"])
}

fn command() -> impl Strategy<Value = Action> {
    line(&["a", "b", "ab", "-n", "-f", "--new", "--new=a", "--"]).prop_map(|line| run(&line))
}

fn policy() -> impl Strategy<Value = RulesBuilder> {
    let verdict = || select(&[Allow, Ask, Deny][..]);
    (verdict(), vec((verdict(), rule()), 0..8)).prop_map(|(default, rules)| {
        rules.iter().fold(Rules::builder().other_commands(default), |builder, (verdict, rule)| {
            builder.command(*verdict, rule)
        })
    })
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 1000, rng_seed: RngSeed::Fixed(7), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn adding_a_deny_never_allows_more(policy in policy(), denied in rule(), actions in vec(command(), 10)) {
        let before = policy.clone().build().unwrap();
        let after = policy.command(Deny, &denied).build().unwrap();
        for action in &actions {
            prop_assert!(after.decide(action).verdict() >= before.decide(action).verdict(), "{action}");
        }
    }

    #[test]
    fn a_ceiling_is_never_exceeded(ceiling in policy(), task in policy(), action in command()) {
        let ceiling = ceiling.build().unwrap();
        let task = task.build().unwrap();
        let strictest = ceiling.decide(&action).verdict().max(task.decide(&action).verdict());
        prop_assert_eq!(Narrowed::new(ceiling, task).decide(&action).verdict(), strictest);
    }

    #[test]
    fn a_wildcard_matches_as_a_glob_would(pattern in "[ab*]{0,6}", word in "[ab]{0,6}") {
        let glob = globset::Glob::new(&format!("x{pattern}x")).unwrap().compile_matcher();
        prop_assert_eq!(crate::rule::word_matches(&pattern, &word), glob.is_match(format!("x{word}x")));
    }

    #[test]
    fn any_rule_is_taken_or_quoted_in_the_error(text in r#"[a*\[{/'" =é!.-]{1,9}"#) {
        let built = Rules::builder().command(Ask, &text).file(Ask, &text).change(Ask, &text).build();
        prop_assert!(built.err().is_none_or(|error| error.to_string().contains(text.trim())));
    }
}

/// In the workspace's tests, rig makes serde_json keep keys in their written order.
#[test]
fn the_hash_does_not_depend_on_the_applications_other_crates() {
    let text = "network.allow = ['a.test']
                credentials.c = { source = 'x:y', hosts = ['a.test'], scope = { b = 1, a = 2 } }";
    let hash = "sha256:f1de953d3aeb4b30118ccdcb2a29b1e40322aadc112e074645c9759ad8c1f9ff";
    assert_eq!(Rules::from_toml(text).unwrap().fingerprint().as_deref(), Some(hash));
}

#[test]
fn presets_ask_about_what_their_names_rule_out() {
    use cofferdam_core::{Action, Invocation, Policy, Verdict};

    let verdict =
        |preset: &str, action: Action| Rules::load(preset).unwrap().decide(&action).verdict();
    let run = |preset, line: &str| {
        let mut words = line.split(' ');
        verdict(preset, Action::Run(Invocation::new(words.next().unwrap(), words)))
    };
    for line in [
        "docker image push a",
        "docker buildx build --push .",
        "poetry publish",
        "terraform state rm a",
        "gh repo delete a",
        "gh api -X PUT a",
    ] {
        assert_eq!(run("coding", line), Verdict::Ask, "{line}");
    }
    for line in ["docker build .", "poetry install", "terraform plan", "gh pr view 1"] {
        assert_eq!(run("coding", line), Verdict::Allow, "{line}");
    }
    assert_eq!(run("terraform-plan", "terraform init -migrate-state"), Verdict::Ask);
    assert_eq!(run("terraform-plan", "terraform init -upgrade"), Verdict::Allow);
    for (path, expected) in [
        ("docs/a/b.png", Verdict::Allow),
        ("README.md", Verdict::Allow),
        ("docs/conf.py", Verdict::Ask),
        ("docs/requirements.txt", Verdict::Ask),
        ("CLAUDE.md", Verdict::Ask),
    ] {
        assert_eq!(verdict("docs", Action::apply("/project", [path])), expected, "{path}");
    }
}
