//! Pulling from a real registry on loopback.

use std::net::TcpListener as StdListener;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use cofferdam::images::{ImageStore, Progress, Pull};
use cofferdam::{Error, ProcessBackend, Rules, SandboxBuilder};
use serde_json::json;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::{TcpListener, TcpStream};

use super::fixtures::{Built, INDEX, Registry, build, digest, gzip, index, layer, zstd};
use super::store::{content, on};
use crate::docker::host::busybox_root;
use crate::servers::{Daemon, certified_directory, free_port, programs};
use crate::support::{assert_has, eventually, on_host, run, run_again};

fn noise(length: usize) -> Vec<u8> {
    let step = |state: &u64| Some(state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1));
    std::iter::successors(Some(1), step).map(|state| (state >> 56) as u8).take(length).collect()
}

fn with_note(note: &[u8]) -> Built {
    let plain = layer(&[("etc/note", note)]);
    build(&[(&gzip(&plain), &plain)], &[])
}

async fn note_of(builder: SandboxBuilder) -> Vec<u8> {
    builder.create().await.unwrap().read("/etc/note").await.unwrap()
}

#[tokio::test(flavor = "multi_thread")]
async fn an_index_is_pulled_once_and_runs_with_its_variables() {
    let (Some(registry), Some(directory)) = (Registry::start(false), busybox_root("")) else {
        return;
    };
    let cache = directory.path().join("cache");
    let lower = std::fs::read(directory.path().join("root.tar")).unwrap();
    let upper = layer(&[("etc/note", b"own\n")]);
    let own = build(
        &[(&gzip(&lower), &lower), (&zstd(&upper), &upper)],
        &["PATH=/bin", "GREETING=hello", "HOME=/root"],
    );
    let foreign = with_note(b"foreign");
    registry.push("team/web", "own", &own).await;
    registry.push("team/web", "foreign", &foreign).await;
    let name = registry.push_manifest("team/web", "1", INDEX, &index(&foreign, &own)).await;

    let seen = Arc::new(Mutex::new(Vec::new()));
    let record = seen.clone();
    let backend =
        ProcessBackend::new().image(&name).cache_dir(&cache).on_progress(move |progress| {
            if let Progress::Pulling { done, total, .. } = progress {
                record.lock().unwrap().push((done.as_u64(), total.as_u64()));
            }
        });
    let never = SandboxBuilder::new(backend.clone().pull(Pull::Never));
    assert_has(&never.create().await.unwrap_err().to_string(), "no image named");
    let sandbox = SandboxBuilder::new(backend.clone()).create().await.unwrap();
    assert_eq!(
        run(&*sandbox, "cat /etc/note; echo $GREETING $PATH $HOME").await,
        "own\nhello /bin /home/sandbox\n"
    );
    let total = own.blobs.iter().map(|blob| blob.len() as u64).sum();
    assert_eq!(std::mem::take(&mut *seen.lock().unwrap()).last(), Some(&(total, total)));

    registry.push("team/web", "1", &with_note(b"newer")).await;
    assert_eq!(note_of(SandboxBuilder::new(backend.clone())).await, b"own\n");
    assert!(seen.lock().unwrap().is_empty());
    assert_eq!(note_of(SandboxBuilder::new(backend.pull(Pull::Always))).await, b"newer");
    let pinned = format!("{name}@{}", digest(&own.manifest));
    assert_eq!(note_of(on(&cache, pinned)).await, b"own\n");
    assert_has(
        &on(&cache, name + "0").create().await.unwrap_err().to_string(),
        "check the image's name",
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn a_policy_restricts_images_by_registry_name_and_digest() {
    let Some(registry) = Registry::start(false) else { return };
    let cache = registry.directory.path().join("cache");
    let image = with_note(b"note");
    let name = registry.push("team/web", "1", &image).await;
    let host = format!("127.0.0.1:{}", registry.port);
    let pinned = format!("{host}/team/web@{}", digest(&image.manifest));
    let attempt = async |rules: String, name: &str| {
        let rules = Rules::from_toml(&format!("[images]\n{rules}")).unwrap();
        match on(&cache, name)
            .ceiling(rules)
            .policy(|_: &_| cofferdam::Decision::allow("all"))
            .create()
            .await
        {
            Err(Error::Denied(denial)) => denial.rule,
            other => other.map(|_| "made".into()).unwrap(),
        }
    };
    let only = |rule: &str| format!("default = 'deny'\nallow = ['{rule}']");
    assert_eq!(attempt(only("r.test"), &name).await, "images.default");
    assert_eq!(attempt(only(&digest(&image.manifest)), &name).await, "images.default");
    assert_eq!(content(&cache), "");
    for rule in [host.clone(), format!("{host}/team/*"), format!("{host}/team/web"), name.clone()] {
        assert_eq!(attempt(only(&rule), &name).await, "made", "{rule}");
    }
    assert_eq!(attempt(only(&digest(&image.manifest)), &pinned).await, "made");
    assert_eq!(
        attempt(only(&name), &format!("{name}@{}", digest(&image.manifest))).await,
        "images.default"
    );
    assert_eq!(
        attempt(format!("deny = ['{}']", digest(&image.manifest)), &name).await,
        digest(&image.manifest)
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn a_blob_that_the_registry_has_changed_is_refused_and_leaves_nothing() {
    let Some(registry) = Registry::start(false) else { return };
    let cache = registry.directory.path().join("cache");
    let store = ImageStore::open(&cache).unwrap();
    let image = with_note(b"note");
    let name = registry.push("web", "1", &image).await;
    for blob in &image.blobs {
        let mut changed = blob.clone();
        changed[20] ^= 1;
        std::fs::write(registry.file_of(blob), changed).unwrap();
        assert_has(
            &store.pull(&name).await.unwrap_err().to_string(),
            &format!("should have the digest {}", digest(blob)),
        );
        assert_eq!(content(&cache), "");
        std::fs::write(registry.file_of(blob), blob).unwrap();
    }
    assert_eq!(store.pull(&name).await.unwrap().digest(), Some(&*digest(&image.manifest)));
}

/// Relays connections to a port. Each gets at most `most` bytes back, and is then cut or left hanging.
struct Relay {
    port: u16,
    most: Arc<AtomicU64>,
    relayed: Arc<AtomicU64>,
}

impl Relay {
    fn start(to: u16, hangs: bool) -> Self {
        let listener = StdListener::bind("127.0.0.1:0").unwrap();
        listener.set_nonblocking(true).unwrap();
        let relay = Self {
            port: listener.local_addr().unwrap().port(),
            most: Arc::new(AtomicU64::new(1 << 20)),
            relayed: Arc::default(),
        };
        let (most, relayed) = (relay.most.clone(), relay.relayed.clone());
        let listener = TcpListener::from_std(listener).unwrap();
        tokio::spawn(async move {
            while let Ok((client, _)) = listener.accept().await {
                let (most, relayed) = (most.load(Relaxed), relayed.clone());
                tokio::spawn(async move {
                    let (from_server, mut to_server) =
                        TcpStream::connect(("127.0.0.1", to)).await.unwrap().into_split();
                    let (mut from_client, mut to_client) = client.into_split();
                    let back = async {
                        let mut limited = from_server.take(most);
                        let mut buffer = vec![0; 64 << 10];
                        while let Ok(count @ 1..) = limited.read(&mut buffer).await {
                            relayed.fetch_add(count as u64, Relaxed);
                            to_client.write_all(&buffer[..count]).await.ok();
                        }
                        if hangs && limited.limit() == 0 {
                            std::future::pending().await
                        }
                    };
                    tokio::select! {
                        _ = tokio::io::copy(&mut from_client, &mut to_server) => {}
                        () = back => {}
                    }
                });
            }
        });
        relay
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_pull_that_is_cut_off_or_killed_goes_on_where_it_ended() {
    let Some(registry) = Registry::start(false) else { return };
    let note = noise(3 << 20);
    registry.push("web", "1", &with_note(&note)).await;

    let cutting = Relay::start(registry.port, false);
    let cache = registry.directory.path().join("cut");
    assert!(note_of(on(&cache, format!("127.0.0.1:{}/web:1", cutting.port))).await == note);
    assert!(cutting.relayed.load(Relaxed) < 7 << 19);

    for is_damaged in [false, true] {
        let hanging = Relay::start(registry.port, true);
        hanging.most.store(5 << 19, Relaxed);
        let cache = registry.directory.path().join(format!("killed-{is_damaged}"));
        let name = format!("127.0.0.1:{}/web:1", hanging.port);
        let mut puller = std::process::Command::new(std::env::current_exe().unwrap());
        puller
            .args(["--ignored", "--exact", "images::registry::pulling"])
            .env("IMAGE", &name)
            .env("CACHE", &cache);
        let mut puller = puller.stdout(std::process::Stdio::null()).spawn().unwrap();
        let large = "find . -path './killed*/partial/*' -type f -size +1024k";
        eventually("a part has arrived", || !on_host(registry.directory.path(), large).is_empty())
            .await;
        puller.kill().and_then(|()| puller.wait()).unwrap();
        if is_damaged {
            on_host(
                registry.directory.path(),
                &format!("printf torn | dd of=$({large}) conv=notrunc 2>/dev/null"),
            );
        }
        hanging.most.store(u64::MAX, Relaxed);
        hanging.relayed.store(0, Relaxed);
        assert!(note_of(on(&cache, name)).await == note);
        assert_eq!(hanging.relayed.load(Relaxed) > 3 << 20, is_damaged);
        assert_eq!(on_host(&cache, "ls images/partial"), "");
    }
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "the tests above and below run it, with its variables"]
async fn pulling() {
    let variable = |name| std::env::var(name).unwrap();
    let pulled = ImageStore::open(variable("CACHE")).unwrap().pull(&variable("IMAGE")).await;
    match std::env::var("REFUSAL") {
        Ok(words) => assert_has(&pulled.unwrap_err().to_string(), &words),
        Err(_) => assert_eq!(pulled.unwrap().name(), variable("IMAGE")),
    }
}

fn pull_with(variables: &[(&'static str, &str)]) {
    tokio::task::block_in_place(|| {
        run_again("images::registry::pulling", &[], variables.iter().copied())
    });
}

#[tokio::test(flavor = "multi_thread")]
async fn several_processes_pull_into_one_store_with_dockers_login() {
    let Some(registry) = Registry::start(true) else { return };
    let here = registry.directory.path();
    let name = registry.push("web", "1", &with_note(&noise(1 << 20))).await;
    let cache = here.join("cache");
    let variables = [
        ("IMAGE", &*name),
        ("CACHE", cache.to_str().unwrap()),
        ("DOCKER_CONFIG", here.to_str().unwrap()),
    ];
    pull_with(&[&variables[..], &[("REFUSAL", "docker login")]].concat());

    // This is "me:word", in a file that an editor on Windows has saved.
    let config =
        json!({ "auths": { format!("127.0.0.1:{}", registry.port): { "auth": "bWU6d29yZA==" } } });
    std::fs::write(here.join("config.json"), format!("\u{feff}{config}\r\n")).unwrap();
    std::thread::scope(|threads| {
        for _ in 0..4 {
            threads.spawn(|| run_again("images::registry::pulling", &[], variables));
        }
    });
    assert_eq!(
        on_host(&cache, "ls images/roots | wc -l; ls images/blobs | wc -l; ls images/partial"),
        "1\n2\n"
    );
}

/// The registry takes only tokens, over TLS, and its name means something only to the proxy.
#[tokio::test(flavor = "multi_thread")]
async fn a_token_is_fetched_with_a_helpers_login_and_a_proxy_is_used() {
    let (Some(filled), Some([program])) = (Registry::start(false), programs(["docker-registry"]))
    else {
        return;
    };
    filled.push("web", "1", &with_note(b"note")).await;
    let directory = certified_directory(false);
    let here = directory.path();
    let token = on_host(
        here,
        r#"openssl req -x509 -newkey rsa:2048 -nodes -days 2 -subj /CN=issuer -keyout issuer.key -out issuer.pem 2>/dev/null
        encode() { openssl base64 -A | tr -d = | tr +/ -_; }
        head=$(printf '{"typ":"JWT","alg":"RS256","x5c":["%s"]}' $(openssl x509 -in issuer.pem -outform der | openssl base64 -A) | encode)
        claims=$(printf '{"iss":"test","aud":"test","sub":"me","nbf":1,"exp":%s,"access":[{"type":"repository","name":"web","actions":["pull"]}]}' $(($(date +%s) + 900)) | encode)
        printf %s.%s.%s $head $claims $(printf %s.%s $head $claims | openssl dgst -sha256 -sign issuer.key | encode)
        printf '#!/bin/sh\ncat > /dev/null; echo %s\n' "'"'{"Username":"me","Secret":"word"}'"'" > docker-credential-test; chmod +x docker-credential-test"#,
    );
    let issuer = crate::mock::serve(move |request| {
        let is_me =
            request.headers.get("authorization").is_some_and(|login| login == "Basic bWU6d29yZA==");
        let answer = if is_me {
            ("200 OK".into(), json!({ "token": token }).to_string())
        } else {
            ("401 No".into(), "unauthorized: who?".into())
        };
        std::future::ready(answer)
    })
    .await;
    let port = free_port();
    let config = json!({
        "version": 0.1,
        "http": { "addr": format!("127.0.0.1:{port}"), "tls": { "certificate": "cert.pem", "key": "key.pem" } },
        "storage": { "filesystem": { "rootdirectory": filled.directory.path().join("data") } },
        "auth": { "token": { "realm": issuer, "service": "test", "issuer": "test", "rootcertbundle": "issuer.pem" } },
    });
    std::fs::write(here.join("registry.yml"), config.to_string()).unwrap();
    let _registry = Daemon::start(&program, "serve registry.yml", here, port);

    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let proxy = format!("http://{}", listener.local_addr().unwrap());
    tokio::spawn(async move {
        while let Ok((client, _)) = listener.accept().await {
            let mut client = BufReader::new(client);
            let mut head = String::new();
            while client.read_line(&mut head).await.unwrap() > 2 {}
            assert_has(&head, "CONNECT registry.site.test:443");
            client.write_all(b"HTTP/1.1 200 OK\r\n\r\n").await.unwrap();
            let mut server = TcpStream::connect(("127.0.0.1", port)).await.unwrap();
            tokio::spawn(
                async move { tokio::io::copy_bidirectional(&mut client, &mut server).await },
            );
        }
    });
    let place = here.to_str().unwrap();
    let (path, roots) = (format!("{place}:/usr/bin:/bin"), format!("{place}/cert.pem"));
    let variables = [
        ("IMAGE", "registry.site.test/web:1"),
        ("CACHE", place),
        ("DOCKER_CONFIG", place),
        ("PATH", &path),
        ("SSL_CERT_FILE", &roots),
        ("HTTPS_PROXY", &proxy),
        ("https_proxy", &proxy),
        ("NO_PROXY", "127.0.0.1"),
        ("no_proxy", "127.0.0.1"),
    ];
    pull_with(&[&variables[..], &[("REFUSAL", "who?")]].concat());
    std::fs::write(here.join("config.json"), r#"{"credHelpers": {"registry.site.test": "test"}}"#)
        .unwrap();
    pull_with(&variables);

    // Docker's own place for a registry's root will do as well as the machine's.
    on_host(
        here,
        "mkdir -p certs.d/registry.site.test; cp cert.pem certs.d/registry.site.test/ca.crt",
    );
    pull_with(&Vec::from_iter(variables.into_iter().filter(|(name, _)| *name != "SSL_CERT_FILE")));

    let beside_helper = r#"{"auths": {"registry.site.test": {"auth": ""}}, "credsStore": "test"}"#;
    std::fs::write(here.join("config.json"), beside_helper).unwrap();
    pull_with(&variables);
    on_host(
        here,
        "printf '#!/bin/sh\\ncat > /dev/null; echo the keyring is locked; exit 1' > docker-credential-test",
    );
    pull_with(&[&variables[..], &[("REFUSAL", "the keyring is locked")]].concat());
    let of_podman = here.join("auth.json");
    std::fs::write(&of_podman, r#"{"auths": {"registry.site.test": {"auth": "bWU6d29yZA=="}}}"#)
        .unwrap();
    pull_with(&[&variables[..], &[("REGISTRY_AUTH_FILE", of_podman.to_str().unwrap())]].concat());
}

#[tokio::test(flavor = "multi_thread")]
async fn dockers_mirror_serves_the_default_registry() {
    let Some(registry) = Registry::start(false) else { return };
    let here = registry.directory.path();
    let image = with_note(b"note");
    registry.push("library/web", "own", &image).await;
    registry.push_manifest("library/web", "1", INDEX, &index(&image, &image)).await;
    let settings = json!({ "registry-mirrors": [format!("http://127.0.0.1:{}", registry.port)] });
    on_host(here, &format!("mkdir docker; echo '{settings}' > docker/daemon.json"));
    let place = here.to_str().unwrap();
    // Were the mirror passed over, the request would end at this closed port.
    let closed = format!("http://127.0.0.1:{}", free_port());
    let proxies = [("HTTPS_PROXY", &*closed), ("https_proxy", &*closed)];
    pull_with(
        &[&[("IMAGE", "web:1"), ("CACHE", place), ("XDG_CONFIG_HOME", place)][..], &proxies]
            .concat(),
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn a_limit_on_pulls_and_a_failing_token_server_are_named() {
    let cache = tempfile::tempdir().unwrap();
    let answering = |status: String| {
        crate::mock::serve(move |_| std::future::ready((status.clone(), "later".into())))
    };
    let tokens = answering("503 Down".into()).await;
    let challenge = format!("401 No\r\nwww-authenticate: Bearer realm=\"{tokens}\"");
    let refusal = async |status| {
        let address = answering(status).await.replace("http://", "");
        ImageStore::open(cache.path())
            .unwrap()
            .pull(&format!("{address}/web:1"))
            .await
            .unwrap_err()
            .to_string()
    };
    let (throttled, down) = tokio::join!(refusal("429 Slow".into()), refusal(challenge));
    assert_has(&throttled, "limits how often you pull");
    assert_has(&down, "its token server has failed: later");
}
