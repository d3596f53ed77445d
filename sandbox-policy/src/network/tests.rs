use cofferdam_core::Verdict::{Allow, Ask, Deny};
use cofferdam_core::network::{Ecosystem, Endpoint, HttpRequest, Package};
use cofferdam_core::{Action, Narrowed, Policy, Verdict};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::RngSeed;

use crate::Rules;

/// `name`, `host:port`, or `METHOD host[:port]/path[ Operation]`.
fn action(text: &str) -> Action {
    let endpoint = |place: &str| {
        let (host, port) = place.rsplit_once(':').unwrap_or((place, "443"));
        Endpoint::new(host.parse().unwrap(), port.parse().unwrap())
    };
    match text.split(' ').collect::<Vec<_>>()[..] {
        [place] if place.contains(':') => Action::Connect(endpoint(place)),
        [name] => Action::Resolve(name.into()),
        [method, url, ref operation @ ..] => {
            let (place, path) = url.split_at(url.find('/').unwrap());
            let mut request = HttpRequest::new(method, endpoint(place), path);
            request.operation = operation.first().map(|name| (*name).into());
            Action::Request(request)
        }
        [] => unreachable!(),
    }
}

#[track_caller]
fn check(policy: &str, allowed: &[&str], asking: &[&str], denied: &[&str]) {
    let rules = Rules::from_toml(policy).unwrap();
    for (verdict, texts) in [(Allow, allowed), (Ask, asking), (Deny, denied)] {
        for text in texts {
            assert_eq!(rules.decide(&action(text)).verdict(), verdict, "{text}");
        }
    }
}

#[test]
fn hosts_ports_and_ranges_are_read_as_people_write_them() {
    check(
        "[network]\nallow = ['GitHub.com', 'https://a.test/', '*.b.test', 'db.test:5432', '10.0.0.0/8:22', 'localhost:81']\n\
         ask = ['x.b.test']\ndeny = ['no.b.test', '10.9.0.0/16']",
        &[
            "github.com",
            "github.com:80",
            "a.test:443",
            "GET a.test/any",
            "c.b.test:443",
            "x.b.test",
            "db.test:5432",
            "10.1.1.1:22",
            "127.0.0.1:81",
        ],
        &["x.b.test:443"],
        &[
            "github.com:22",
            "a.test:80",
            "b.test",
            "no.b.test",
            "x.b.test:22",
            "db.test:443",
            "10.9.1.1:22",
            "10.1.1.1:80",
            "other.test",
        ],
    );
}

#[test]
fn a_rule_that_asks_yields_only_to_one_that_is_narrower_in_every_respect() {
    check(
        "[network]\nallow = ['a.test', 'a.test:8443', 'DELETE a.test/tmp/**', 'a.test/open/**', 'get b.test/docs/**']\n\
         ask = ['DELETE, PUT *.test/**', 'b.test']",
        &["GET a.test/x", "DELETE a.test/tmp/x", "HEAD b.test/docs", "b.test:443"],
        &["DELETE a.test/x", "delete a.test/open/x", "PUT a.test:8443/x", "GET b.test/other"],
        &["DELETE c.test:8443/x"],
    );
}

#[test]
fn no_spelling_of_a_path_leaves_what_is_allowed_or_slips_past_what_is_denied() {
    check(
        "[network]\nallow = ['GET a.test/public/**', 'a.test/@scope%2fpackage', 'b.test']\ndeny = ['b.test/admin/**']",
        &[
            "GET a.test/public",
            "GET a.test/public/x/../y?a=/../..",
            "GET a.test/%70ublic/x",
            "GET a.test/@scope%2Fpackage",
            "GET b.test/administrator",
        ],
        &[],
        &[
            "GET a.test/public/../admin",
            "GET a.test/public/%2e%2e/admin",
            "GET a.test/public/..%2fadmin",
            "GET a.test/public/%252e%252e/admin",
            "GET a.test/public/..;/admin",
            "GET a.test/public//../admin",
            r"GET a.test/public/..\admin",
            "GET a.test/admin/../public/x",
            "GET a.test/publicity",
            "POST a.test/public/x",
            "GET b.test//admin",
            "GET b.test/%61dmin/x",
            "GET b.test/ADMIN/",
            "GET b.test/x/../admin",
            "GET b.test/admin;x/y",
        ],
    );
}

#[test]
fn the_kubernetes_rules_hold_whether_or_not_the_service_is_named() {
    for network in ["services.kubernetes = 'https://k.test:6443'", "allow = ['k.test:6443']"] {
        check(
            &format!("extends = ['kubernetes-readonly']\n[network]\n{network}"),
            &[
                "GET k.test:6443/api/v1/namespaces/a/pods/b/log",
                "GET k.test:6443/apis/apps/v1/deployments",
            ],
            &[
                "DELETE k.test:6443/api/v1/namespaces/a/pods/b",
                "PATCH k.test:6443/apis/apps/v1/x",
                "GET k.test:6443/api/v1/secrets",
                "GET k.test:6443/api/v1/watch/namespaces/a/secrets/b",
                "GET k.test:6443/api/v1/namespaces/a/pods/b/exec?command=sh",
                "GET k.test:6443/api/v1/namespaces/a/pods/b/attach",
                "GET k.test:6443/api/v1/nodes/n/proxy/exec/a/b/c",
            ],
            &["other.test", "DELETE other.test/api/v1/pods"],
        );
    }
    assert_eq!(Rules::preset("kubernetes-readonly").unwrap().network(), None);
}

#[test]
fn the_api_presets_read_freely_and_write_no_more_than_they_say() {
    check(
        "extends = ['github-read', 'slack', 'jira', 'pagerduty', 'prometheus', 'aws-readonly']\n\
         network.services = { jira = 'j.test', prometheus = 'http://p.test:9090/prom/' }",
        &[
            "GET github.com/a/b.git/info/refs?service=git-upload-pack",
            "POST github.com/a/b.git/git-upload-pack",
            "GET api.github.com/repos/a/b",
            "POST slack.com/api/chat.postMessage",
            "GET j.test/rest/api/3/issue/A-1",
            "POST j.test/rest/api/3/issue/A-1/comment",
            "POST j.test/rest/api/3/search/approximate-count",
            "POST j.test/rest/api/3/issue/bulkfetch",
            "GET productionresultssa7.blob.core.windows.net/actions-results/log",
            "GET api.pagerduty.com/incidents",
            "POST p.test:9090/prom/api/v1/query_range",
            "GET b.s3.amazonaws.com/key",
            "POST ec2.eu-west-1.amazonaws.com/ DescribeInstances",
        ],
        &[
            "PUT api.pagerduty.com/incidents/1",
            "PUT j.test/rest/api/3/issue/A-1",
            "POST j.test/rest/api/3/issue/bulk",
            "POST secretsmanager.eu-west-1.amazonaws.com/ GetSecretValue",
        ],
        &[
            "POST github.com/a/b.git/git-receive-pack",
            "POST api.github.com/graphql",
            "POST github.com/a/b.git/info/lfs/objects/batch",
            "GET own.blob.core.windows.net/a",
            "PUT productionresultssa7.blob.core.windows.net/a",
            "GET slack.com/api/chat.delete",
            "DELETE j.test/rest/api/3/issue/A-1",
            "POST p.test:9090/prom/api/v1/admin/tsdb/delete_series",
            "GET p.test:9090/api/v1/query",
            "PUT b.s3.amazonaws.com/key",
            "GET iam.amazonaws.com/ DeleteUser",
            "POST lambda.eu-west-1.amazonaws.com/2015-03-31/functions/f/invocations ListFunctions",
        ],
    );
}

#[test]
fn packages_are_decided_by_name_in_any_spelling_even_on_an_allowed_host() {
    let policy = "extends = ['pypi']\nnetwork.allow = ['i.test']\n[packages.PyPI]\ndeny = ['Bad.Name', 'evil-*']";
    let rules = Rules::from_toml(policy).unwrap();
    for (ecosystem, host, name, verdict) in [
        (Ecosystem::Pypi, "m.test", "good", Allow),
        (Ecosystem::Pypi, "i.test", "bad__name", Deny),
        (Ecosystem::Pypi, "m.test", "Evil_twin", Deny),
        (Ecosystem::Npm, "m.test", "good", Deny),
    ] {
        let Action::Request(mut request) = action(&format!("GET {host}/x")) else { unreachable!() };
        request.endpoint.registry = Some(ecosystem);
        request.package = Some(Package::new(ecosystem, name));
        assert_eq!(rules.decide(&Action::Request(request)).verdict(), verdict, "{name}");
    }
}

#[test]
fn a_task_cannot_bring_its_own_pin_root_index_or_credential_past_a_ceiling() {
    let shared = "[credentials.same]\nsource = 'env:A'\nhosts = ['a.test']\n";
    let ceiling = format!(
        "network.allow = ['*.test']\npackages.pypi.index = 'https://mirror.test/simple'\n{shared}\
                           [credentials.moved]\nsource = 'env:B'\nhosts = ['a.test']"
    );
    let task = format!(
        "network = {{ allow = ['a.test'], hosts = {{ 'a.test' = '127.0.0.1' }}, ca = ['/own.pem'] }}\n\
                        packages.pypi.index = 'https://own.test/simple'\n{shared}\
                        [credentials.moved]\nsource = 'env:B'\nhosts = ['own.test']"
    );
    let [ceiling, task] = [ceiling, task].map(|text| Rules::from_toml(&text).unwrap());
    assert!(task.network().unwrap().routes[0].may_be_private);
    let network = Narrowed::new(ceiling, task).network().unwrap();
    assert!(network.pins.is_empty() && network.roots.is_empty());
    assert!(network.routes.iter().all(|route| !route.may_be_private));
    assert_eq!(network.registries[&Ecosystem::Pypi], ["https://mirror.test/simple"]);
    assert_eq!(network.credentials.iter().map(|it| &it.name).collect::<Vec<_>>(), ["same"]);
}

#[test]
fn a_mistake_is_named_with_its_line() {
    let credential = "[credentials.a]\nsource = 'env:A'\n";
    for (policy, message) in [
        (
            "[network]\nallow = ['DELTE a.test']".into(),
            ":2: the rule \"DELTE a.test\" is wrong: \"DELTE\" is no HTTP method; did you mean DELETE?",
        ),
        ("network.allow = ['*a.test']".into(), "write one like *.example.com"),
        ("network.allow = ['a.test:99999']".into(), "from 1 to 65535"),
        ("network.deny = ['10.0.0.0/33']".into(), "is no range"),
        ("network.allow = ['ssh://a.test']".into(), "host:port"),
        ("network.hosts = { 'a.test' = 'b.test' }".into(), "\"b.test\" is no IP address"),
        ("network.sent = 4".into(), ":1: invalid size"),
        ("network.connections = 0".into(), "from 1"),
        ("[packages.pip]".into(), "\"pip\" is no ecosystem"),
        ("packages.npm.index = 'a.test'".into(), "must start with https://"),
        (credential.to_owned(), ":1: the credential \"a\" is wrong: it needs hosts"),
        (format!("{credential}hosts = ['*']"), "every host"),
        (format!("{credential}hosts = ['a.test/x']"), "no path"),
        (format!("{credential}attach = 'expose'"), "needs env"),
        (
            format!("{credential}hosts = ['a.test']\nattach = 'baerer'"),
            ":4: \"baerer\" is no way to attach; did you mean \"bearer\"?",
        ),
    ] {
        let error = Rules::from_toml(&policy).unwrap_err().to_string();
        assert!(error.contains(message), "{policy}: {error}");
    }
}

fn rule() -> impl Strategy<Value = (Verdict, String)> {
    let text =
        r"(GET |DELETE |PUT,GET )?(a\.test|b\.a\.test|\*\.test|\*|\{x\})(/(p|q|\*|\*\*)){0,2}";
    (select(&[Allow, Ask, Deny][..]), text)
}

fn request() -> impl Strategy<Value = Action> {
    r"(GET|DELETE) (a|b\.a|c)\.test(:80|:81)?(/(p|q|P|\.\.|%2e%2e|p%2fq|)){1,3}"
        .prop_map(|text| action(&text))
}

fn build(rules: &[(Verdict, String)]) -> Rules {
    rules
        .iter()
        .fold(Rules::builder(), |all, (verdict, text)| all.network(*verdict, text))
        .build()
        .unwrap()
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, cases: 600, ..ProptestConfig::default() })]

    #[test]
    fn adding_a_deny_never_allows_more(rules in vec(rule(), 0..6), (_, denied) in rule(), request in request()) {
        let more = [rules.clone(), vec![(Deny, denied)]].concat();
        prop_assert!(build(&more).decide(&request).verdict() >= build(&rules).decide(&request).verdict());
    }

    #[test]
    fn an_uninspected_connection_is_no_more_lenient_than_any_request_on_it(rules in vec(rule(), 0..6), request in request()) {
        let rules = build(&rules);
        let Action::Request(HttpRequest { endpoint, .. }) = &request else { unreachable!() };
        let routes = rules.network().unwrap_or_default().routes;
        if !routes.iter().any(|route| route.is_inspected && route.to.matches(&endpoint.host, endpoint.port)) {
            prop_assert_eq!(rules.decide(&Action::Connect(endpoint.clone())).verdict(), rules.decide(&request).verdict());
        }
    }

    #[test]
    fn any_network_rule_is_taken_or_refused(text in r"(GET|[ ,/:*{}\[\]%.é]|a|10|::|https://){0,12}") {
        if let Err(error) = Rules::builder().network(Allow, &text).build() {
            prop_assert!(error.to_string().contains("is wrong"));
        }
    }
}

#[test]
fn aws_readonly_reaches_no_host_that_a_customer_runs() {
    let allowed = ["GET bucket.s3.amazonaws.com/a", "GET compute.s3.eu-west-1.amazonaws.com/a"];
    let hosts = [
        "ec2-192-0-2-1.compute-1",
        "a.execute-api.us-east-1",
        "s3.us-east-1.elb",
        "a.us-east-1.es",
        "a.s3-website.eu-west-1",
    ];
    let denied = hosts.map(|host| format!("GET {host}.amazonaws.com/a"));
    check("extends = ['aws-readonly']", &allowed, &[], &denied.each_ref().map(String::as_str));
}
