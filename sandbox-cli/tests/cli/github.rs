//! The real `gh`, against a mock of GitHub's GraphQL API under its real name.

use serde_json::json;

use crate::http::{Request, Server, of_type};
use crate::{Place, REPOSITORY, from_debian};

const TOKEN: &str = "made-up-token-of-the-user";

fn github(request: &Request) -> (String, Vec<u8>) {
    let owner = json!({ "login": "acme" });
    let data = if request.body.contains("createPullRequest") {
        json!({ "createPullRequest": { "pullRequest": { "id": "P", "url": "https://github.com/acme/app/pull/1" } } })
    } else if request.body.contains("pullRequests(") {
        json!({ "repository": { "pullRequests": { "nodes": [] }, "defaultBranchRef": { "name": "main" } } })
    } else if request.body.contains("pullRequest(") {
        json!({ "repository": { "pullRequest": { "id": "P", "number": 1, "state": "OPEN", "mergeStateStatus": "CLEAN", "headRepositoryOwner": owner } } })
    } else if !request.body.contains("repository(") {
        json!({})
    } else {
        let repository = json!({ "id": "R", "name": "app", "owner": owner, "viewerPermission": "WRITE", "defaultBranchRef": { "name": "main" } });
        json!({ "repository": repository, "repo_000": repository, "viewer": owner })
    };
    of_type("application/json", json!({ "data": data }).to_string())
}

#[test]
fn gh_opens_a_pull_request_under_the_users_login_and_a_merge_asks() {
    let Some(tools) = from_debian("bin/gh") else { return };
    let place = Place::new(&format!(
        "{REPOSITORY}; git switch -qc fix; git remote add origin git@github.com:acme/app.git; mkdir -p ~/.config/gh
        printf 'github.com:\\n  oauth_token: {TOKEN}\\n  user: acme\\n' > ~/.config/gh/hosts.yml"
    ));
    let (server, variables) = Server::hosted(&place, &["api.github.com"], github);
    let run = |command: &str| {
        let options = "--policy coding --policy gh --remote origin -e GH_NO_UPDATE_NOTIFIER=1";
        place.sh(&format!("{tools}; PATH=$PATH:$USR/bin {variables} setsid -w cofferdam run {options} -- {command}"))
    };
    run("gh pr create --head fix --title Fix --body Text")
        .expect(0)
        .prints("https://github.com/acme/app/pull/1\n");
    assert!(server.requests().iter().all(|request| request.head.contains(TOKEN)));
    assert!(!run("env").stdout.contains(TOKEN));

    run("gh pr merge 1 --merge").expect(1).says("mergePullRequest").says("needs approval");
    let post = |query: &str| {
        run(&format!(
            "curl -s --json '{}' https://api.github.com/graphql",
            json!({ "query": query })
        ))
    };
    post("mutation { createPullRequest: updateRef { id } }").shows("denied");
    post("mutation { createPullRequest { id } createCommitOnBranch { id } }").shows("denied");
    run("curl -s -X PUT https://api.github.com/repos/acme/app/contents/a").shows("denied");
    assert_eq!(
        server.requests().iter().filter(|request| request.body.contains("mutation")).count(),
        1
    );
}
