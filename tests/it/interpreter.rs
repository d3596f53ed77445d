//! The Python session, through the library and as a tool.

use std::path::Path;
use std::time::Duration;

use cofferdam::approval::from_fn;
use cofferdam::audit::MemorySink;
use cofferdam::tools::{Cell, Interpreter, Toolbox};
use cofferdam::{Approval, ApprovalRequest, Ending, Limits, Rules, Sandbox, SandboxBuilder};
use serde_json::json;

use crate::support::{assert_has, builder};

const MINUTE: Duration = Duration::from_secs(60);

async fn session(builder: SandboxBuilder) -> Interpreter {
    Interpreter::new(builder.create().await.unwrap())
}

async fn run(python: &Interpreter, code: &str) -> Cell {
    python.run(code, MINUTE).await.unwrap()
}

async fn value(python: &Interpreter, code: &str) -> String {
    let cell = run(python, code).await;
    assert!(cell.success() && cell.earlier_crash.is_none(), "{cell:?}");
    cell.value.unwrap()
}

#[tokio::test]
async fn a_session_keeps_its_variables_and_returns_output_values_and_errors() {
    let sandbox = builder().create().await.unwrap();
    sandbox.write("json.py", "raise SystemExit('shadowed')").await.unwrap();
    sandbox.write("own.py", "answer = 42").await.unwrap();
    let python = Interpreter::new(sandbox);
    let code = "import os, own, sys\nprint('é', end=''); print('b', file=sys.stderr); os.system('echo c'); x = own.answer\nx + 1";
    let cell = run(&python, code).await;
    assert_eq!((cell.output.as_str(), cell.value.as_deref()), ("éb\nc\n", Some("43")));

    let error = run(&python, "def f():\n    return 1 / 0\nf()").await.error.unwrap();
    assert_eq!(
        (error.name.as_str(), error.message.as_str()),
        ("ZeroDivisionError", "division by zero")
    );
    assert!(error.traceback.contains("return 1 / 0") && !error.traceback.contains("<string>"));
    for (code, name) in [
        ("if", "SyntaxError"),
        ("sys.exit(3)", "SystemExit"),
        ("input()", "EOFError"),
        ("\0", "Error"),
    ] {
        assert_has(&run(&python, code).await.error.unwrap().name, name);
    }
    assert_eq!(value(&python, "import asyncio\nawait asyncio.sleep(0, x)").await, "42");
    assert_eq!(value(&python, "import pickle\npickle.loads(pickle.dumps(f)) is f").await, "True");
    assert_eq!(value(&python, "if os.fork(): os.wait()\nx").await, "42");
    assert_has(
        &run(&python, "raise ValueError('\\udc80')").await.error.unwrap().name,
        "ValueError",
    );
    assert_eq!(value(&python, &format!("len('{}')", "a".repeat(3 << 20))).await, "3145728");
    python.restart().await;
    assert_eq!(run(&python, "x").await.error.unwrap().name, "NameError");
}

#[tokio::test]
async fn an_interrupt_a_time_out_and_a_dropped_call_keep_the_session() {
    let python = session(builder()).await;
    run(&python, "import time; x = 1").await;
    let cell = python.run("x = 2; time.sleep(60)", Duration::from_millis(300)).await.unwrap();
    assert!(cell.timed_out && cell.error.unwrap().name == "KeyboardInterrupt");

    let interrupt = async {
        tokio::time::sleep(Duration::from_millis(300)).await;
        python.interrupt();
    };
    let (cell, ()) = tokio::join!(run(&python, "while True: pass"), interrupt);
    assert!(!cell.timed_out && cell.error.unwrap().name == "KeyboardInterrupt");

    let dropped = run(&python, "print('unseen'); time.sleep(60); x = 3");
    assert!(tokio::time::timeout(Duration::from_millis(300), dropped).await.is_err());
    let cell = run(&python, "x").await;
    assert_eq!((cell.output.as_str(), cell.value.as_deref()), ("", Some("2")));
}

#[tokio::test]
async fn a_crash_is_told_and_the_next_cell_has_a_new_session() {
    let python = session(builder()).await;
    let cell = run(&python, "import os; x = 1; print('last words'); os.abort()").await;
    assert_eq!(
        (cell.output.as_str(), cell.crash.as_deref()),
        ("last words\n", Some("killed by signal 6"))
    );
    assert_has(&cell.to_string(), "starts a new one");
    assert_eq!(value(&python, "'x' in dir()").await, "False");

    run(&python, "import os, threading; threading.Timer(0.05, os._exit, [7]).start()").await;
    let told = loop {
        let cell = run(&python, "1").await;
        if let Some(cause) = cell.earlier_crash.or(cell.crash) {
            break cause;
        }
        tokio::time::sleep(Duration::from_millis(300)).await;
    };
    assert_eq!(told, "exit code 7");

    let stubborn = "import signal, time; signal.signal(2, signal.SIG_IGN); time.sleep(60)";
    let cell = python.run(stubborn, Duration::from_millis(500)).await.unwrap();
    assert_has(&cell.crash.unwrap(), "ignored the interrupt");
    assert_eq!(value(&python, "1").await, "1");
}

#[tokio::test]
async fn a_session_outlives_the_time_out_for_commands_and_lets_its_sandbox_go_idle() {
    let second = Duration::from_secs(1);
    let limits = Limits::new().with_command_timeout(second).with_idle_timeout(second * 3);
    let sandbox: std::sync::Arc<dyn Sandbox> =
        builder().limits(limits).create().await.unwrap().into();
    let python = Interpreter::new(sandbox.clone());
    assert!(run(&python, "import time; x = 1; time.sleep(60)").await.timed_out);
    assert_eq!(value(&python, "x").await, "1");
    assert_eq!(tokio::time::timeout(MINUTE, sandbox.ended()).await.unwrap(), Ending::Idle);
}

#[tokio::test]
async fn tables_and_plots_come_back_from_the_tool() {
    let Some(tools) = std::env::var_os("COFFERDAM_TOOLS") else {
        assert!(std::env::var_os("CI").is_none());
        return std::io::Write::write_all(
            &mut std::io::stderr(),
            b"NOT RUN: plots need scripts/test\n",
        )
        .unwrap();
    };
    let packages = Path::new(&tools).join("plotting");
    let sandbox =
        builder().readable(&packages).env("PYTHONPATH", &packages).create().await.unwrap();
    let toolbox = Toolbox::new(sandbox);
    let code = "import pandas\ncosts = pandas.DataFrame({'service': ['a|b', 'c', 'c'], 'cost': [1.5, 2, 3]})\n\
                display(pandas.DataFrame({'n': range(500)}))\ncosts.groupby('service').sum()";
    let reply = toolbox.call("run_python", json!({ "code": code })).await;
    assert_has(reply.text(), "| 99 |\n[part of 500 rows and 1 columns]");
    assert!(
        reply.text().ends_with("| service | cost |\n| --- | --- |\n| a\\|b | 1.5 |\n| c | 5.0 |"),
        "{reply:?}"
    );

    let code = "import matplotlib.pyplot as plt\ncosts.plot.bar()\nplt.show()";
    let reply = toolbox.call("run_python", json!({ "code": code })).await;
    assert!(!reply.is_error() && !reply.text().contains("Warning"), "{reply:?}");
    assert!(matches!(reply.images(), [image] if image.data.starts_with(b"\x89PNG")), "{reply:?}");
    let reply = toolbox.call("run_python", json!({ "code": "pass" })).await;
    assert_eq!((reply.text(), reply.images()), ("[no output]", &[][..]));
}

#[tokio::test]
async fn a_rule_on_run_command_covers_python_unless_that_is_named() {
    for (rules, is_allowed) in [
        ("deny = ['write_file']", true),
        ("deny = ['run_command']", false),
        ("allow = ['run_*']\ndeny = ['run_command']", false),
        ("allow = ['run_python']\ndeny = ['run_command']", true),
    ] {
        let policy = Rules::from_toml(&format!("[tools]\n{rules}")).unwrap();
        let toolbox = Toolbox::new(builder().policy(policy).create().await.unwrap());
        let is_offered = toolbox.definitions().iter().any(|tool| tool.name() == "run_python");
        let reply = toolbox.call("run_python", json!({ "code": "6 * 7" })).await;
        assert_eq!(
            (is_offered, reply.text() == "42"),
            (is_allowed, is_allowed),
            "{rules}: {reply:?}"
        );
    }
}

#[tokio::test]
async fn the_approver_and_the_trail_see_the_code() {
    let approver = from_fn(async |request: ApprovalRequest| {
        let is_known = request.facts().contains(&("input", "6 * 7".into()));
        Ok(if is_known { Approval::for_sandbox("test") } else { Approval::refused("test") })
    });
    let log = MemorySink::new();
    let policy = Rules::from_toml("tools.ask = ['run_python']").unwrap();
    let python = session(builder().policy(policy).approver(approver).audit(log.clone())).await;
    assert_eq!(value(&python, "6 * 7").await, "42");
    assert!(python.run("6 * 8", MINUTE).await.is_err());
    let inputs = log.records().into_iter().filter(|record| record.event == "tool");
    let inputs: Vec<_> = inputs.filter_map(|record| record.details.get("input").cloned()).collect();
    assert_eq!(inputs, ["6 * 7", "6 * 8"]);
}
