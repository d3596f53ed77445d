//! Addresses beyond loopback, in a network namespace that has nothing but this test's own servers.

use std::net::IpAddr;

use cofferdam::network::Resolver;
use cofferdam::{Rules, SandboxBuilder, async_trait};

use crate::servers::{Daemon, SECRET, Site, programs};
use crate::support::{assert_has, builder, fail, run, run_again, runs_as};

fn in_a_namespace(test: &str, variables: &[(&'static str, &str)]) {
    if runs_as(true) && programs(["ip", "nginx", "fcgiwrap", "tinyproxy"]).is_some() {
        let set_up = "ip link set lo up; ip address add 10.9.9.9/32 dev lo; exec \"$@\"";
        run_again(
            &format!("network::namespace::{test}"),
            &["unshare", "--net", "sh", "-ec", set_up, "sh"],
            variables.iter().copied(),
        );
    }
}

struct Private;

#[async_trait]
impl Resolver for Private {
    async fn resolve(&self, _name: &str) -> std::io::Result<Vec<IpAddr>> {
        Ok(vec!["::ffff:10.9.9.9".parse().unwrap()])
    }
}

fn site() -> Site {
    assert!(
        !std::fs::read_to_string("/proc/net/route").unwrap().contains("00000000\t"),
        "this is no namespace of our own"
    );
    let site = Site::start_on("0.0.0.0").unwrap();
    site.prepare("printf public > www/page");
    site
}

fn reaching(site: &Site, policy: &str) -> SandboxBuilder {
    let policy = site.fill(policy).replace("PLAIN", &site.http.to_string());
    let rules = Rules::builder()
        .extend(&Rules::from_toml(&policy).unwrap())
        .ca(site.directory.path().join("cert.pem"));
    builder()
        .policy(rules.build().unwrap())
        .resolver(Private)
        .env("TLS", site.https.to_string())
        .env("PLAIN", site.http.to_string())
}

#[test]
fn private_addresses_and_ranges_follow_their_rules() {
    in_a_namespace("private_addresses", &[("NO_PROXY", "*")]);
}

#[tokio::test]
#[ignore = "the test above runs it"]
async fn private_addresses() {
    let site = site();
    let by_name = "curl -fsS https://www.site.test:$TLS/page";
    for (rules, is_reached) in [
        ("allow = ['www.site.test:PORT']", true),
        ("allow = ['*.site.test:PORT']", false),
        ("allow = ['*.site.test:PORT', '10.0.0.0/8:PORT']", true),
        ("allow = ['www.site.test:PORT']\ndeny = ['10.9.0.0/16']", false),
    ] {
        let sandbox = reaching(&site, &format!("[network]\n{rules}")).create().await.unwrap();
        if is_reached {
            assert_eq!(run(&*sandbox, by_name).await, "public")
        } else {
            assert_has(&fail(&*sandbox, by_name).await, "it leads to 10.9.9.9")
        }
    }

    let sandbox = reaching(&site, "network.allow = ['10.9.9.0/24:PORT']").create().await.unwrap();
    assert_eq!(run(&*sandbox, "curl -fsS https://10.9.9.9:$TLS/page").await, "public");
    let from_a_thread = "python3 -c 'import os, socket, threading
address = (\"::ffff:10.9.9.9\", int(os.environ[\"TLS\"])); sock = socket.socket(socket.AF_INET6)
thread = threading.Thread(target=sock.connect, args=[address]); thread.start(); thread.join()
sock.sendall(b\"GET / HTTP/1.0\\r\\n\\r\\n\"); print(sock.makefile().read())'";
    assert_has(&run(&*sandbox, from_a_thread).await, "nginx");
    assert_has(
        &fail(&*sandbox, "curl -f http://10.9.9.9:$PLAIN/page").await,
        &format!("add \"10.9.9.9:{}\" to network.allow", site.http),
    );

    for (choice, answer) in [("", "401"), ("plain_http = true", "welcome")] {
        let credential = format!(
            "[credentials.site]\nsource = 'command:echo {SECRET}'\nhosts = ['www.site.test']\n{choice}"
        );
        let sandbox =
            reaching(&site, &format!("network.allow = ['www.site.test:PLAIN']\n{credential}"))
                .create()
                .await
                .unwrap();
        assert_has(&run(&*sandbox, "curl -sS http://www.site.test:$PLAIN/api").await, answer);
        assert_eq!(site.log().contains(SECRET), !choice.is_empty());
    }
}

#[test]
fn the_hosts_own_proxy_is_used_unless_no_proxy_says_otherwise() {
    let proxy = "http://user:word@127.0.0.1:3128";
    in_a_namespace(
        "behind_a_proxy",
        &[("HTTPS_PROXY", proxy), ("HTTP_PROXY", proxy), ("NO_PROXY", "www.site.test")],
    );
}

#[tokio::test]
#[ignore = "the test above runs it"]
async fn behind_a_proxy() {
    let site = site();
    let [tinyproxy] = programs(["tinyproxy"]).unwrap();
    site.prepare(r"printf 'Port 3128\nListen 127.0.0.1\nBasicAuth user word\nLogLevel Connect\n' > proxy.conf");
    let proxy = Daemon::start(&tinyproxy, "-d -c proxy.conf", site.directory.path(), 3128);
    let policy = "network.allow = ['GET 10.9.9.9:PORT/page', '10.9.9.9:PLAIN', '10.9.9.9', 'www.site.test:PORT']";
    let sandbox = reaching(&site, policy).create().await.unwrap();
    let all = "curl -fsS https://10.9.9.9:$TLS/page http://10.9.9.9:$PLAIN/page https://www.site.test:$TLS/page";
    assert_eq!(run(&*sandbox, all).await, "publicpublicpublic");
    // Nothing listens there, so the answer is the proxy's own.
    assert_has(&run(&*sandbox, "curl -sS http://10.9.9.9/page").await, "tinyproxy");
    assert!(!run(&*sandbox, "env").await.contains("word"));
    let seen = site.prepare("cat 3128.log");
    assert!(
        seen.contains(&site.fill("CONNECT 10.9.9.9:PORT"))
            && seen.contains("GET http://10.9.9.9/page")
            && !seen.contains("site.test"),
        "{seen}"
    );
    drop(proxy);
    assert_has(
        &run(&*sandbox, "curl -sS https://10.9.9.9:$TLS/page").await,
        "the host's proxy is unreachable",
    );
}
