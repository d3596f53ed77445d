use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use std::os::unix::fs::FileExt;

use base64::Engine;
use cofferdam::{Command, Event, JsonlSink, SandboxBuilder};

use crate::servers::{SECRET, Site, programs};
use crate::support::{assert_has, builder, fail, run, shell};

fn with_token(site: &Site) -> SandboxBuilder {
    site.prepare(&format!("echo {SECRET} > token"));
    let token = site.directory.path().join("token");
    let credential =
        format!("source = 'file:{}'\nenv = 'TOKEN'\nhosts = ['www.site.test']", token.display());
    let policy = site
        .policy(&format!("network.allow = ['*.site.test:PORT']\n[credentials.site]\n{credential}"));
    builder().policy(policy).env("SITE", site.fill("https://www.site.test:PORT"))
}

#[tokio::test(flavor = "multi_thread")]
async fn every_client_trusts_an_inspected_host_and_one_that_is_passed_through() {
    let Some(site) = Site::start() else {
        return;
    };
    let Some(_) = programs(["curl", "wget", "python3", "node", "java"]) else {
        return;
    };
    site.prepare("printf public > www/page");
    let sandbox = with_token(&site).env("JAVA_TOOL_OPTIONS", "-Xmx200m").create().await.unwrap();
    let java = "class Get { public static void main(String[] urls) throws Exception { for (var url : urls) System.out.print(
        java.net.http.HttpClient.newHttpClient().send(java.net.http.HttpRequest.newBuilder(java.net.URI.create(url)).build(),
        java.net.http.HttpResponse.BodyHandlers.ofString()).body()); } }";
    sandbox.write("Get.java", java).await.unwrap();
    for client in [
        "curl -fsS",
        "wget -qO-",
        "python3 -c 'import sys, urllib.request as r; [print(r.urlopen(url).read().decode(), end=\"\") for url in sys.argv[1:]]'",
        "node -e '(async () => { for (const url of process.argv.slice(1)) process.stdout.write(await (await fetch(url)).text()) })()'",
        "java Get.java",
    ] {
        let script = site.fill(&format!("{client} $SITE/api https://files.site.test:PORT/page"));
        assert_eq!(run(&*sandbox, &script).await, "welcomepublic", "{client}");
    }
    assert_has(&site.log(), "GET /api HTTP/2.0 200");
    assert_has(
        &fail(&*sandbox, &site.fill("curl -f https://files.site.test:PORT/api")).await,
        "401",
    );
    let only_ipv4 = "python3 -c 'from socket import *; getaddrinfo(\"www.site.test\", 443, AF_INET, flags=AI_ADDRCONFIG)'";
    run(&*sandbox, only_ipv4).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn ssh_reaches_its_port_even_where_requests_have_rules() {
    let Some(_) = programs(["ssh"]) else { return };
    let server = TcpListener::bind("127.0.0.1:0").unwrap();
    let port = server.local_addr().unwrap().port();
    let greeting = std::thread::spawn(move || {
        let mut client = server.accept().unwrap().0;
        client.write_all(b"SSH-2.0-greeter\r\n").unwrap();
        BufReader::new(client).lines().next().unwrap().unwrap()
    });
    let policy = format!(
        "[network]\nallow = ['git.test:{port}']\nask = ['DELETE git.test/**']\nhosts.'git.test' = '127.0.0.1'"
    );
    let sandbox =
        builder().policy(cofferdam::Rules::from_toml(&policy).unwrap()).create().await.unwrap();
    assert_has(
        &fail(&*sandbox, &format!("ssh -v -p {port} git.test")).await,
        "remote software version greeter",
    );
    assert_has(&greeting.join().unwrap(), "SSH-2.0-OpenSSH");
}

/// The writable memory of a process, if we may read it.
fn memory_of(pid: &str) -> Option<Vec<u8>> {
    let memory = std::fs::File::open(format!("/proc/{pid}/mem")).ok()?;
    let mut all = Vec::new();
    for line in std::fs::read_to_string(format!("/proc/{pid}/maps"))
        .ok()?
        .lines()
        .filter(|line| line.contains(" rw"))
    {
        let (start, end) = line.split(' ').next()?.split_once('-')?;
        let [start, end] = [start, end].map(|address| u64::from_str_radix(address, 16).unwrap());
        let mut part = vec![0; (end - start) as usize];
        all.extend(memory.read_exact_at(&mut part, start).map(|()| part).unwrap_or_default());
    }
    Some(all)
}

#[tokio::test(flavor = "multi_thread")]
async fn after_a_clone_and_a_push_no_trace_of_the_secret_is_inside() {
    let Some(site) = Site::start() else { return };
    // Many branches make git compress its request.
    site.prepare(
        "git init -q --bare -b main repo.git; git init -q -b main seed; cd seed
        for n in $(seq 40); do git -c user.name=test -c user.email=test@example.test commit -q --allow-empty -m $n; git branch b$n; done
        git push -q --all ../repo.git",
    );
    let log = site.directory.path().join("audit.jsonl");
    let sandbox = with_token(&site).audit(JsonlSink::open(&log).unwrap()).create().await.unwrap();
    // The hook keeps git and its HTTP helper alive, with all that they have seen.
    let work = "set -e; export GIT_TRACE_CURL=/tmp/trace GIT_TRACE_CURL_NO_DATA=1 GIT_TRACE_REDACT=0
        git -c http.version=HTTP/1.1 clone -q $SITE/git/repo.git; cd repo
        head -c 3000000 /dev/urandom > big; git add big; git commit -qm big
        printf '#!/bin/sh\\necho pushed >&2; read x </tmp/fifo' > .git/hooks/reference-transaction; chmod +x .git/hooks/*; mkfifo /tmp/fifo
        git -c http.version=HTTP/1.1 push -q origin main";
    let mut child = sandbox.spawn(Command::shell(work)).await.unwrap();
    let mut output = Vec::new();
    while !output.ends_with(b"pushed\n") {
        let Event::Stderr(data) = child.next_event().await.unwrap() else {
            panic!("{}", output.escape_ascii())
        };
        output.extend(data);
    }
    assert_eq!(site.prepare("git -C repo.git log -1 --format=%s"), "big\n");
    assert!(site.log().contains(" chunked ") && site.log().contains(" gzip"), "{}", site.log());

    let placeholder = run(&*sandbox, "printf %s $TOKEN").await;
    let namespace = run(&*sandbox, "readlink /proc/self/ns/pid").await;
    let pids = std::fs::read_dir("/proc")
        .unwrap()
        .flatten()
        .filter_map(|entry| entry.file_name().into_string().ok());
    let inside = pids.filter(|pid| {
        std::fs::read_link(format!("/proc/{pid}/ns/pid"))
            .is_ok_and(|it| it.to_str() == Some(namespace.trim()))
    });
    let memories: Vec<_> = inside.filter_map(|pid| memory_of(&pid)).collect();
    let files = "find /workspace /tmp /home /dev/shm /run -type f ! -name big ! -path '*/objects/*' ! -path '*/.cargo/*' ! -path '*/.rustup/*' -exec cat {} +; cat /proc/[0-9]*/environ; env";
    let files = shell(&*sandbox, files).await.stdout().bytes().to_vec();
    sandbox.destroy().await.unwrap();

    let holds = |bytes: &[u8], text: &str| String::from_utf8_lossy(bytes).contains(text);
    assert!(
        memories.len() >= 4
            && memories.iter().any(|memory| holds(memory, "unpack ok"))
            && holds(&files, &placeholder)
    );
    let login =
        base64::engine::general_purpose::STANDARD.encode(format!("x-access-token:{SECRET}"));
    assert_has(&site.log(), &login);
    for bytes in memories.iter().chain([&files, &output, &std::fs::read(log).unwrap()]) {
        assert!(!holds(bytes, SECRET) && !holds(bytes, &login));
    }
}

#[test]
fn a_thousand_connections_work_at_once_and_leave_no_descriptor() {
    if programs(["nginx", "fcgiwrap", "python3"]).is_some() {
        crate::support::run_again("network::clients::a_thousand_connections", &[], [("", ""); 0]);
    }
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "the test above runs it, alone"]
async fn a_thousand_connections() {
    super::crowd::raise_descriptor_limit();
    assert_eq!(super::crowd::crowd(&Site::start().unwrap()).await, (1000, 0));
}
