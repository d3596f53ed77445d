//! Rules on git remotes: `fetch REMOTE`, or `push`, `force-push`, `delete` or `tag` with `REMOTE [PATTERN]`.

use std::collections::BTreeSet;

use cofferdam_core::network::{GIT_HOST, HOST_REMOTE};
use cofferdam_core::{Decision, Push, Verdict};

use crate::rule::{RuleOutcome, Table, Written, winner, word_matches};
use crate::syntax::hint;

#[derive(Debug, Clone, Copy, PartialEq)]
enum Verb {
    Fetch,
    Push,
    ForcePush,
    Delete,
    Tag,
}

const VERBS: [(&str, Verb); 5] = [
    ("fetch", Verb::Fetch),
    ("push", Verb::Push),
    ("force-push", Verb::ForcePush),
    ("delete", Verb::Delete),
    ("tag", Verb::Tag),
];

#[derive(Debug)]
pub(crate) struct GitRule {
    verb: Verb,
    remote: String,
    pattern: Option<String>,
    verdict: Verdict,
    ruling: RuleOutcome,
}

impl GitRule {
    pub(crate) fn parse(written: &Written) -> Result<Self, String> {
        let (word, remote, pattern) = match written.text.split_whitespace().collect::<Vec<_>>()[..]
        {
            [word, remote] => (word, remote, None),
            [word, remote, pattern] => (word, remote, Some(pattern)),
            _ => return Err("write \"fetch REMOTE\" or \"push REMOTE [BRANCH]\"".into()),
        };
        let Some(&(_, verb)) = VERBS.iter().find(|(name, _)| name.eq_ignore_ascii_case(word))
        else {
            let hint = hint(word, VERBS.into_iter().map(|(name, _)| name));
            return Err(format!("\"{word}\" is nothing that is done with a remote{hint}"));
        };
        let is_plain = |byte: u8| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte);
        if !remote.bytes().all(is_plain) || remote.starts_with(['-', '.']) {
            return Err("name one remote, such as origin".into());
        }
        if verb == Verb::Fetch && pattern.is_some() {
            return Err("a fetch gets all branches, so its rule names none".into());
        }
        if verb != Verb::Fetch && remote == HOST_REMOTE && written.verdict != Verdict::Deny {
            return Err("work reaches your own repository by an apply, and not by a push".into());
        }
        // Such a pattern would match nothing, and so a denial would not hold.
        if pattern.is_some_and(|it| it.starts_with("refs/") || it.contains(['?', '[', ':'])) {
            return Err("write a name such as main or agent/*, with no refs/heads/".into());
        }
        let literal = pattern.map_or(0, |pattern| pattern.replace('*', "").len());
        Ok(Self {
            verb,
            remote: remote.into(),
            pattern: pattern.map(Into::into),
            verdict: written.verdict,
            ruling: written.ruling(2 * literal + usize::from(verb != Verb::Push)),
        })
    }

    /// A rule that allows covers only what it names. One that restricts a push restricts all that does more.
    fn covers(&self, push: &Push) -> bool {
        let restricts = self.verdict != Verdict::Allow;
        let is_deletion = push.after.is_none();
        let only_adds = !push.is_forced && !is_deletion;
        let is_branch = push.branch().is_some();
        let is_meant = match self.verb {
            Verb::Fetch => false,
            Verb::Push if is_branch => restricts || only_adds,
            Verb::Push => restricts && self.pattern.is_none(),
            Verb::ForcePush => is_branch && !is_deletion && (push.is_forced || !restricts),
            Verb::Delete => is_branch && is_deletion,
            Verb::Tag => !is_branch && (restricts || only_adds),
        };
        let name = push.branch().or(push.tag()).unwrap_or_default();
        let is_named = match &self.pattern {
            None => true,
            // Some servers ignore letter case.
            Some(pattern) if restricts => {
                word_matches(&pattern.to_lowercase(), &name.to_lowercase())
            }
            Some(pattern) => word_matches(pattern, name),
        };
        self.remote == push.remote && is_meant && is_named
    }
}

#[derive(Debug)]
pub(crate) struct GitRules(pub(crate) Vec<GitRule>);

impl GitRules {
    pub(crate) fn open_remotes(&self) -> BTreeSet<String> {
        let open = self.0.iter().filter(|rule| rule.verdict != Verdict::Deny);
        open.map(|rule| rule.remote.clone()).collect()
    }

    pub(crate) fn fetch(&self, remote: &str) -> Decision {
        let matching = self.0.iter().filter(|it| it.verb == Verb::Fetch && it.remote == remote);
        match winner(matching.map(|rule| &rule.ruling)) {
            Some(decision) => decision.clone(),
            None if remote == HOST_REMOTE => Decision::allow("git.default"),
            None => by_default(&format!("fetch {remote}")),
        }
    }

    pub(crate) fn push(&self, push: &Push) -> Decision {
        let matching = self.0.iter().filter(|rule| rule.covers(push));
        let decision = winner(matching.map(|rule| &rule.ruling));
        decision.cloned().unwrap_or_else(|| by_default(&narrowest_rule(push)))
    }

    /// The rules on commands that stand for this one. Where the host decides on pushes, a question about
    /// `git push` would be the first of two, so it is put off until git sends commits somewhere else.
    pub(crate) fn in_place_of(&self, command: &Written) -> Vec<Written> {
        let opens_pushes =
            |rule: &GitRule| rule.verb != Verb::Fetch && rule.verdict != Verdict::Deny;
        let asks_about_pushes = command.verdict == Verdict::Ask && command.text == "git push";
        if !asks_about_pushes || !self.0.iter().any(opens_pushes) {
            return vec![command.clone()];
        }
        let rule = |verdict, text: &str| Written {
            table: Table::Commands,
            verdict,
            text: text.into(),
            reason: command.reason.clone(),
        };
        vec![
            rule(Verdict::Allow, "git push"),
            rule(Verdict::Allow, &format!("git send-pack http://{GIT_HOST}/*")),
            rule(Verdict::Ask, "git send-pack"),
            rule(Verdict::Ask, "ssh git-receive-pack*"),
        ]
    }
}

pub(crate) fn narrowest_rule(push: &Push) -> String {
    let verb = match push.branch() {
        None => "tag",
        Some(_) if push.after.is_none() => "delete",
        Some(_) if push.is_forced => "force-push",
        Some(_) => "push",
    };
    format!("{verb} {} {}", push.remote, push.branch().or(push.tag()).unwrap_or_default())
}

fn by_default(rule: &str) -> Decision {
    Decision::deny("git.default")
        .because(format!("no rule allows it; add \"{rule}\" to git.ask or git.allow"))
}

#[cfg(test)]
mod tests {
    use cofferdam_core::{Action, Policy};
    use proptest::prelude::*;

    use super::*;
    use crate::Rules;

    fn push(verb: &str, name: &str) -> Action {
        let mut push = Push::default();
        push.remote = "origin".into();
        push.reference = format!("refs/{}/{name}", if verb == "tag" { "tags" } else { "heads" });
        push.after = (verb != "delete").then(|| "1".repeat(40));
        push.is_forced = verb == "force-push";
        push.paths = vec![format!("{name}.txt").into()];
        Action::Push(push)
    }

    #[test]
    fn what_does_more_than_add_commits_is_allowed_only_by_name() {
        let rules = Rules::from_toml(
            r#"apply.deny = ["kept.txt"]
            [git]
            allow = ["fetch origin", "push origin agent/*", "force-push origin own", "tag origin v0.*"]
            ask = ["push origin"]
            deny = ["push origin main"]"#,
        )
        .unwrap();
        for (verb, name, expected) in [
            ("push", "agent/a/b", Verdict::Allow),
            ("push", "Agent/a", Verdict::Ask),
            ("push", "agent/kept", Verdict::Deny),
            ("force-push", "agent/a", Verdict::Ask),
            ("delete", "agent/a", Verdict::Ask),
            ("tag", "agent/a", Verdict::Ask),
            ("push", "own", Verdict::Allow),
            ("force-push", "own", Verdict::Allow),
            ("delete", "own", Verdict::Ask),
            ("tag", "v0.1", Verdict::Allow),
            ("push", "MAIN", Verdict::Deny),
            ("force-push", "main", Verdict::Deny),
            ("delete", "main", Verdict::Deny),
        ] {
            assert_eq!(rules.decide(&push(verb, name)).verdict(), expected, "{verb} {name}");
        }
        let fetch = |remote: &str| rules.decide(&Action::Fetch(remote.into())).verdict();
        assert_eq!(
            ["origin", "host", "other"].map(fetch),
            [Verdict::Allow, Verdict::Allow, Verdict::Deny]
        );
    }

    #[test]
    fn a_rule_that_could_not_hold_is_refused() {
        for (rule, cause) in [
            ("push origin refs/heads/main", "no refs/heads/"),
            ("psuh origin", "did you mean"),
            ("push *", "name one remote"),
            ("fetch origin main", "names none"),
            ("push host", "by an apply"),
            ("push", "write"),
        ] {
            let error = Rules::builder().git(Verdict::Ask, rule).build().unwrap_err().to_string();
            assert!(error.contains(cause), "{error}");
        }
    }

    #[test]
    fn a_push_through_the_host_is_not_asked_about_as_a_command_too() {
        let coding = Rules::preset("coding").unwrap();
        let rules = Rules::builder().extend(&coding).remote("origin").build().unwrap();
        let verdict = |rules: &Rules, line: &str| {
            rules.decide(&Action::run("git", line.split(' '))).verdict()
        };
        let to_the_host =
            format!("send-pack --stateless-rpc --thin http://{GIT_HOST}/origin/ --stdin");
        assert_eq!(verdict(&coding, "push"), Verdict::Ask);
        assert_eq!(verdict(&rules, "push"), Verdict::Allow);
        assert_eq!(verdict(&rules, &to_the_host), Verdict::Allow);
        assert_eq!(
            verdict(&rules, "send-pack --stateless-rpc https://other.test/a --stdin"),
            Verdict::Ask
        );
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: prop::test_runner::RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn the_rule_that_a_denial_suggests_allows_just_that(
            verb in "push|force-push|delete|tag",
            name in "[a-c]{1,3}(/[a-c]{1,3})?",
        ) {
            let action = push(&verb, &name);
            let Action::Push(moved) = &action else { unreachable!() };
            let rules = Rules::builder().git(Verdict::Allow, &narrowest_rule(moved)).build().unwrap();
            prop_assert_eq!(rules.decide(&action).verdict(), Verdict::Allow);
            prop_assert_eq!(rules.decide(&push(&verb, &format!("{name}x"))).verdict(), Verdict::Deny);
        }
    }
}
