//! Providers that cannot run here: AWS as an emulator that checks signatures, and mocks of GitHub's
//! and OAuth2's published protocols.

use std::sync::{Arc, Mutex};
use std::time::UNIX_EPOCH;

use base64::Engine;
use base64::engine::general_purpose::{STANDARD, URL_SAFE_NO_PAD};
use cofferdam::credentials::{AwsBroker, GitHubAppBroker};
use cofferdam::{Rules, Sandbox};
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::mock;
use crate::servers::{Daemon, SECRET, Site, free_port, programs};
use crate::support::{assert_has, builder, fail, on_host, run};

const SET_UP_AWS: &str = r#"
import boto3, json, sys, urllib.request
url = sys.argv[1]
session = boto3.Session("any", "any", region_name="us-east-1")
iam, s3 = (session.client(name, endpoint_url=url) for name in ["iam", "s3"])
everything = json.dumps({"Version": "2012-10-17", "Statement": [{"Effect": "Allow", "Action": "*", "Resource": "*"}]})
iam.create_user(UserName="host"); iam.put_user_policy(UserName="host", PolicyName="all", PolicyDocument=everything)
trust = {"Version": "2012-10-17", "Statement": [{"Effect": "Allow", "Principal": {"AWS": "*"}, "Action": "sts:AssumeRole"}]}
iam.create_role(RoleName="agent", AssumeRolePolicyDocument=json.dumps(trust)); iam.put_role_policy(RoleName="agent", PolicyName="all", PolicyDocument=everything)
s3.create_bucket(Bucket="bills"); s3.put_object(Bucket="bills", Key="2026/may.csv", Body=b"total,7")
key = iam.create_access_key(UserName="host")["AccessKey"]
urllib.request.urlopen(urllib.request.Request(url + "/moto-api/reset-auth", b"0", {"Content-Type": "text/plain"}))
print(key["AccessKeyId"], key["SecretAccessKey"])
"#;

#[tokio::test(flavor = "multi_thread")]
async fn boto3_is_signed_for_with_an_assumed_role_and_may_only_read() {
    let Some([moto]) = programs(["moto_server"]) else { return };
    let directory = TempDir::new().unwrap();
    let port = free_port();
    let python = moto.with_file_name("python");
    let _emulator =
        Daemon::start(&moto, &format!("-H 127.0.0.1 -p {port}"), directory.path(), port);
    let url = format!("http://127.0.0.1:{port}");
    std::fs::write(directory.path().join("set_up.py"), SET_UP_AWS).unwrap();
    let key = on_host(directory.path(), &format!("{} set_up.py {url}", python.display()));
    let (key_id, secret) = key.trim().split_once(' ').unwrap();

    let create = async |policy: &str, secret: &str| {
        let policy = Rules::from_toml(&format!(
            "extends = ['aws-readonly']\nnetwork.services.aws = '{url}'\n{policy}"
        ))
        .unwrap();
        let broker =
            AwsBroker::new("us-east-1", key_id, secret).unwrap().with_endpoint(&url).unwrap();
        let sandbox = builder()
            .policy(policy)
            .broker("aws", broker)
            .env("AWS_ENDPOINT_URL", &url)
            .env("AWS_MAX_ATTEMPTS", "1");
        sandbox.env("AWS_DEFAULT_REGION", "us-east-1").create().await.unwrap()
    };
    let boto = |code: &str| format!("{} -c 'from boto3 import client; {code}'", python.display());
    let role = "[credentials.aws]\nsource = 'aws:arn:aws:iam::123456789012:role/agent'\nhosts = ['127.0.0.1']
        scope.policy = { Version = '2012-10-17', Statement = [{ Effect = 'Allow', Action = '*', Resource = '*' }] }\n";
    let sandbox = create(role, secret).await;
    let read = r#"print(client("sts").get_caller_identity()["Arn"], client("s3").get_object(Bucket="bills", Key="2026/may.csv")["Body"].read(), client("dynamodb").list_tables()["TableNames"])"#;
    assert_has(
        &run(&*sandbox, &boto(read)).await,
        &format!("assumed-role/agent/{}-unnamed b'total,7' []", sandbox.id()),
    );
    let put = boto(r#"client("s3").put_object(Bucket="bills", Key="new", Body=b"x" * 99999)"#);
    assert_has(
        &fail(&*sandbox, &put).await,
        "(GatewayRefused) when calling the PutObject operation: cofferdam: denied: PUT",
    );
    assert_has(
        &fail(&*sandbox, &boto(r#"client("iam").delete_role(RoleName="agent")"#)).await,
        "/ DeleteRole (rule: network.default)",
    );
    run(&*create(&format!("network.allow = ['PUT {{aws}}/bills/**']\n{role}"), secret).await, &put)
        .await;

    // The emulator does check: the placeholder is worthless, and so is a wrong key of the host's.
    let tables = boto(r#"client("dynamodb").list_tables()"#);
    let placeholder = run(&*sandbox, "env | grep ^AWS_.*KEY | tr '\\n' ' '").await;
    assert_has(&fail(&*create("", secret).await, &format!("{placeholder} {tables}")).await, "403");
    assert_has(
        &fail(&*create(role, "wrong").await, &tables).await,
        "STS answered 403 Forbidden: SignatureDoesNotMatch",
    );
}

async fn call_site(site: &Site, sandbox: &dyn Sandbox) -> String {
    run(sandbox, &site.fill("curl -sS https://www.site.test:PORT/api")).await
}

fn lending(site: &Site, settings: &str) -> Rules {
    site.policy(&format!("network.allow = ['www.site.test:PORT']\n[credentials.site]\nhosts = ['www.site.test']\n{settings}"))
}

/// As GitHub does: RS256 by the app's key, issued in the past, and for ten minutes at most.
fn is_the_apps(directory: &std::path::Path, authorization: &str) -> bool {
    let Some((signed, signature)) =
        authorization.strip_prefix("Bearer ").and_then(|token| token.rsplit_once('.'))
    else {
        return false;
    };
    std::fs::write(directory.join("signature"), URL_SAFE_NO_PAD.decode(signature).unwrap())
        .unwrap();
    let verify = format!(
        "printf %s {signed} | openssl dgst -sha256 -verify app.pub -signature signature 2>&1 || true"
    );
    let [header, claims]: [Value; 2] = [0, 1].map(|part| {
        serde_json::from_slice(
            &URL_SAFE_NO_PAD.decode(signed.split('.').nth(part).unwrap()).unwrap(),
        )
        .unwrap()
    });
    let now = UNIX_EPOCH.elapsed().unwrap().as_secs();
    on_host(directory, &verify).contains("Verified OK")
        && (&header["alg"], &claims["iss"]) == (&json!("RS256"), &json!("4821"))
        && claims["iat"].as_u64().unwrap() <= now
        && (now..=now + 600).contains(&claims["exp"].as_u64().unwrap())
}

#[tokio::test(flavor = "multi_thread")]
async fn a_github_token_is_narrowed_and_revoked() {
    let Some(site) = Site::start() else { return };
    let key = site.prepare("exec 2>/dev/null; openssl genrsa -traditional 2048 | tee app.key; openssl rsa -in app.key -pubout -out app.pub");
    let calls = Arc::new(Mutex::new(Vec::new()));
    let directory = site.directory.path().to_owned();
    let seen = calls.clone();
    let api = mock::serve(move |request| {
        let authorization = &request.headers["authorization"];
        let (status, body) = match &*request.path {
            _ if !request.headers.contains_key("user-agent") => ("403 Forbidden", json!({})),
            "/installation/token" if *authorization == format!("Bearer {SECRET}") => {
                ("204 No Content", Value::Null)
            }
            _ if !is_the_apps(&directory, authorization) => {
                ("401 Unauthorized", json!({ "message": "A JSON web token could not be decoded" }))
            }
            "/repos/acme/web/installation" => ("200 OK", json!({ "id": 7 })),
            "/app/installations/7/access_tokens" => {
                ("201 Created", json!({ "token": SECRET, "expires_at": "2099-07-11T22:14:10Z" }))
            }
            _ => ("404 Not Found", json!({ "message": "Not Found" })),
        };
        seen.lock().unwrap().push(format!("{} {}", request.path, request.body));
        std::future::ready((
            status.into(),
            if body.is_null() { String::new() } else { body.to_string() },
        ))
    })
    .await;
    let create = async |key: &str, scope: &str| {
        let broker = GitHubAppBroker::new("4821", key).unwrap().with_api_url(&api).unwrap();
        builder()
            .policy(lending(&site, &format!("source = 'github-app:acme'\n{scope}")))
            .broker("github-app", broker)
            .create()
            .await
            .unwrap()
    };
    let scope = "scope = { repositories = ['web'], permissions.contents = 'read' }";
    let sandbox = create(&key, scope).await;
    assert_eq!(call_site(&site, &*sandbox).await, "welcome");
    sandbox.destroy().await.unwrap();
    let narrowed = r#"/app/installations/7/access_tokens {"permissions":{"contents":"read"},"repositories":["web"]}"#;
    assert_eq!(calls.lock().unwrap()[1..], [narrowed, "/installation/token "]);

    assert_has(
        &call_site(&site, &*create(&key, "").await).await,
        "must have a list of repositories",
    );
    let other = site.prepare("openssl genrsa 2048 2>/dev/null");
    assert_has(&call_site(&site, &*create(&other, scope).await).await, "GitHub answered 401");
}

#[tokio::test(flavor = "multi_thread")]
async fn an_oauth2_token_is_fetched_past_a_busy_server_and_revoked() {
    let Some(site) = Site::start() else { return };
    let calls = Arc::new(Mutex::new(Vec::new()));
    let secret: String =
        url::form_urlencoded::byte_serialize(std::env::var("PATH").unwrap().as_bytes()).collect();
    let seen = calls.clone();
    let login = format!("Basic {}", STANDARD.encode(format!("my+app:{secret}")));
    let server = mock::serve(move |request| {
        let mut seen = seen.lock().unwrap();
        seen.push(format!("{} {}", request.path, request.body));
        let (status, body) = match () {
            () if seen.len() == 1 => ("429 Too Many Requests\r\nretry-after: 0", json!({})),
            () if request.headers["authorization"] != login => {
                ("401 Unauthorized", json!({ "error": "invalid_client" }))
            }
            () => (
                "200 OK",
                json!({ "access_token": SECRET, "token_type": "Bearer", "expires_in": 3600 }),
            ),
        };
        std::future::ready((status.into(), body.to_string()))
    })
    .await;
    // Any variable that is set will do for the client's secret.
    let create = async |client: &str| {
        let scope = format!(
            "client_id = '{client}', client_secret_env = 'PATH', scope = 'a b', revocation_url = '{server}/revoke'"
        );
        builder()
            .policy(lending(
                &site,
                &format!("source = 'oauth2:{server}/token'\nscope = {{ {scope} }}"),
            ))
            .create()
            .await
            .unwrap()
    };
    let sandbox = create("my app").await;
    assert_eq!(call_site(&site, &*sandbox).await, "welcome");
    sandbox.destroy().await.unwrap();
    let revoked = format!("/revoke token={SECRET}&token_type_hint=access_token");
    assert_eq!(
        calls.lock().unwrap()[1..],
        ["/token grant_type=client_credentials&scope=a+b", &revoked]
    );
    assert_has(
        &call_site(&site, &*create("other").await).await,
        "401 Unauthorized: invalid_client",
    );
}
