//! The `aws-readonly` preset, against a request for every operation in AWS's service models.

use std::collections::BTreeMap;
use std::path::Path;

use cofferdam::network::{Endpoint, HttpRequest};
use cofferdam::{Action, Policy, Rules, Verdict};
use serde_json::Value;

fn verdict(rules: &Rules, sent: &Value) -> Verdict {
    let text = |key: &str| sent[key].as_str().map(String::from);
    let endpoint = Endpoint::new("any.us-east-1.amazonaws.com".parse().unwrap(), 443);
    let mut request =
        HttpRequest::new(&text("method").unwrap(), endpoint, &text("target").unwrap());
    request.operation = text("operation");
    request.aws_service = text("service");
    rules.decide(&Action::Request(request)).verdict()
}

#[test]
fn no_write_and_no_secret_is_allowed_and_nearly_every_other_read_is() {
    let requests =
        Path::new(&std::env::var_os("COFFERDAM_TOOLS").unwrap_or_default()).join("aws-requests");
    if !requests.exists() {
        return crate::servers::lacks("botocore");
    }
    let rules = Rules::preset("aws-readonly").unwrap();
    let mut verdicts = BTreeMap::new();
    let mut reads = 0;
    let mut held_up = Vec::new();
    for line in std::fs::read_to_string(requests).unwrap().lines() {
        let sent: Value = serde_json::from_str(line).unwrap();
        let verdict = verdict(&rules, &sent);
        let name = sent["name"].as_str().unwrap().to_owned();
        if sent["class"] == "r" {
            reads += 1;
            held_up.extend((verdict != Verdict::Allow).then(|| name.clone()));
        } else {
            assert_ne!(verdict, Verdict::Allow, "{sent}");
        }
        verdicts.insert(name, verdict);
    }
    // A read is held up only where another operation, or a rule on names, also fits its request.
    assert!(
        reads > 8000 && held_up.len() * 100 < reads,
        "{} of {reads}: {held_up:?}",
        held_up.len()
    );
    println!("{} operations; {} of {reads} reads are held up", verdicts.len(), held_up.len());

    let secrets = "lightsail:GetInstanceAccessDetails codepipeline:GetJobDetails cognito-idp:DescribeUserPoolClient \
                   ec2:DescribeVpnConnections s3:CreateSession datazone:GetEnvironmentCredentials datazone:GetConnection \
                   ssm:GetParameter ecr:GetAuthorizationToken apigateway:GetApiKey deadline:AssumeQueueRoleForUser";
    let plain = "s3:GetObject ec2:DescribeInstances rds:DescribeDBInstances ce:GetCostAndUsage sts:GetCallerIdentity \
                 cloudwatch:GetMetricData logs:FilterLogEvents batch:DescribeJobs dynamodb:Query eks:ListClusters";
    let writes = "s3:PutObject ec2:RunInstances lambda:Invoke cloudwatch:PutMetricData iot:ConfirmTopicRuleDestination";
    for (names, expected) in
        [(secrets, Verdict::Ask), (plain, Verdict::Allow), (writes, Verdict::Deny)]
    {
        for name in names.split_whitespace() {
            assert_eq!(verdicts[name], expected, "{name}");
        }
    }
}

#[test]
fn what_is_unknown_asks_and_an_odd_spelling_hides_no_secret() {
    let rules = Rules::preset("aws-readonly").unwrap();
    for (service, target, operation) in [
        ("ec2", "/", Some("DescribeSomethingNew")),
        ("new-service", "/things", None),
        ("lambda", "/2099-01-01/things", None),
        ("s3express", "/?%73ession", None),
        ("s3", "/bucket/../v20180820/accessgrantsinstance/dataaccess", None),
        ("apigateway", "/restapis/..%2fapikeys", None),
    ] {
        let sent = serde_json::json!({ "method": "GET", "service": service, "target": target, "operation": operation });
        assert_eq!(verdict(&rules, &sent), Verdict::Ask, "{sent}");
    }
    let misspelt = Rules::from_toml("network.allow = ['GET a.test :aws-raed']").unwrap_err();
    assert!(misspelt.to_string().contains("did you mean \":aws-read\"?"), "{misspelt}");
}
