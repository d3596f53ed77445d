//! Cells of Python, for the SDK of the code interpreter. Each context is one of the library's interpreters.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use axum::body::Body;
use axum::extract::{Extension, Path};
use axum::http::header;
use axum::response::{IntoResponse, Response};
use axum::routing::{delete, post};
use axum::{Json, Router};
use cofferdam::tools::{Cell, Interpreter, Printed, Table};
use cofferdam::{FileType, Sandbox};
use futures_util::{FutureExt, StreamExt, stream};
use parking_lot::Mutex;
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::sync::mpsc;

use super::user::User;
use super::{HOME, Live, Variables, check_variables};
use crate::keys::random_word;
use crate::refusal::{Answer, Refusal, read_json};

const DEFAULT: &str = "default";
const MOST_CONTEXTS: usize = 64;
/// A client has a time-out of its own, and interrupts the cell by leaving.
const LONGEST_CELL: Duration = Duration::from_secs(30 * 24 * 3600);

pub(super) struct Contexts(Mutex<BTreeMap<String, Arc<Context>>>);

struct Context {
    interpreter: Interpreter,
    directory: PathBuf,
    cells: AtomicU64,
}

impl Context {
    fn new(sandbox: &Arc<dyn Sandbox>, directory: PathBuf, env: &Variables) -> Arc<Self> {
        let interpreter = Interpreter::in_directory(sandbox.clone(), &directory, env.clone());
        Arc::new(Self { interpreter, directory, cells: AtomicU64::new(0) })
    }

    fn describe(&self, id: &str) -> Value {
        json!({ "id": id, "language": "python", "cwd": self.directory.to_string_lossy() })
    }
}

impl Contexts {
    /// No Python runs until a context gets its first cell.
    pub(super) fn new(sandbox: &Arc<dyn Sandbox>, env: &Variables) -> Self {
        Self(Mutex::new([(DEFAULT.into(), Context::new(sandbox, HOME.into(), env))].into()))
    }

    fn find(&self, id: &str) -> Answer<Arc<Context>> {
        self.0
            .lock()
            .get(id)
            .cloned()
            .ok_or_else(|| Refusal::missing("there is no such context; none outlives a pause"))
    }
}

#[derive(Deserialize)]
struct Call {
    #[serde(default)]
    code: String,
    context_id: Option<String>,
    language: Option<String>,
    env_vars: Option<Variables>,
    cwd: Option<String>,
}

impl Call {
    async fn read(body: Body) -> Answer<Self> {
        let call: Self = read_json(body).await?;
        match call.language.as_deref() {
            Some(language) if !language.eq_ignore_ascii_case("python") => {
                Err(Refusal::unsupported(format!("cells in {language:.40}; run it as a command")))
            }
            _ => Ok(call),
        }
    }
}

pub(crate) fn router() -> Router {
    Router::new()
        .route("/execute", post(execute))
        .route("/contexts", post(create).get(list))
        .route("/contexts/{id}", delete(remove))
        .route("/contexts/{id}/restart", post(restart))
}

async fn create(Extension(live): Extension<Arc<Live>>, body: Body) -> Answer<Json<Value>> {
    let call = Call::read(body).await?;
    let directory = User::named(None).locate(call.cwd.as_deref().unwrap_or_default());
    if live.sandbox.stat_target(&directory).await?.file_type != FileType::Directory {
        return Err(Refusal::invalid(format!("{} is no directory", directory.display())));
    }
    let mut contexts = live.contexts.0.lock();
    if contexts.len() == MOST_CONTEXTS {
        return Err(Refusal::too_many("a sandbox has at most 64 contexts"));
    }
    let id = random_word()?;
    let context = Context::new(&live.sandbox, directory, &live.env);
    contexts.insert(id.clone(), context.clone());
    Ok(Json(context.describe(&id)))
}

async fn list(Extension(live): Extension<Arc<Live>>) -> Json<Value> {
    Json(live.contexts.0.lock().iter().map(|(id, context)| context.describe(id)).collect())
}

async fn restart(Extension(live): Extension<Arc<Live>>, Path(id): Path<String>) -> Answer<()> {
    let context = live.contexts.find(&id)?;
    context.interpreter.interrupt();
    context.interpreter.restart().await;
    context.cells.store(0, Relaxed);
    Ok(())
}

/// The default context only starts afresh, since a cell that names none needs it.
async fn remove(Extension(live): Extension<Arc<Live>>, Path(id): Path<String>) -> Answer<()> {
    restart(Extension(live.clone()), Path(id.clone())).await?;
    if id != DEFAULT {
        live.contexts.0.lock().remove(&id);
    }
    Ok(())
}

async fn execute(Extension(live): Extension<Arc<Live>>, body: Body) -> Answer<Response> {
    let call = Call::read(body).await?;
    let context = live.contexts.find(call.context_id.as_deref().unwrap_or(DEFAULT))?;
    let env = call.env_vars.unwrap_or_default();
    check_variables(&env)?;

    let (printed, mut lines) = mpsc::unbounded_channel();
    let running = async move {
        let cell = context.interpreter.run_streaming(&call.code, LONGEST_CELL, env, printed).await;
        let count = context.cells.fetch_add(1, Relaxed) + 1;
        let mut messages =
            vec![json!({ "type": "number_of_executions", "execution_count": count })];
        match cell {
            Ok(cell) => messages.extend(describe(&cell)),
            Err(error) => messages.push(error_of("SandboxError", &error.to_string(), "")),
        }
        messages
    };
    // The cell runs while its lines are passed on, and its results follow the last of them. Dropping the body of the
    // response interrupts it.
    let running = running.boxed().shared();
    let driving = running.clone().into_stream().filter_map(async |_| None);
    let lines = stream::poll_fn(move |context| lines.poll_recv(context)).map(describe_line);
    let messages = stream::select(lines, driving).chain(running.map(stream::iter).flatten_stream());
    let body =
        Body::from_stream(messages.map(|message| Ok::<_, Infallible>(format!("{message}\n"))));
    Ok(([(header::CONTENT_TYPE, "application/x-ndjson")], body).into_response())
}

fn describe_line(printed: Printed) -> Value {
    let (kind, text) = match printed {
        Printed::Stdout(text) => ("stdout", text),
        Printed::Stderr(text) => ("stderr", text),
    };
    let now = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default();
    json!({ "type": kind, "text": text, "timestamp": now.as_nanos() as u64 })
}

fn error_of(name: &str, value: &str, traceback: &str) -> Value {
    json!({ "type": "error", "name": name, "value": value, "traceback": traceback })
}

fn describe(cell: &Cell) -> Vec<Value> {
    let mut messages = Vec::new();
    if let Some(cause) = &cell.earlier_crash {
        messages.push(describe_line(Printed::Stderr(format!(
            "[Python had ended ({cause}), and has started afresh.]\n"
        ))));
    }
    for (index, table) in cell.tables.iter().enumerate() {
        let is_main = cell.value.is_none() && index + 1 == cell.tables.len();
        let text = table.to_string();
        messages.push(json!({ "type": "result", "text": text, "markdown": text, "data": columns_of(table), "is_main_result": is_main }));
    }
    for image in &cell.images {
        let format = image.mime_type.trim_start_matches("image/");
        messages.push(
            json!({ "type": "result", "text": format!("<{image:?}>"), format: image.base64() }),
        );
    }
    if let Some(value) = &cell.value {
        messages.push(json!({ "type": "result", "text": value, "is_main_result": true }));
    }
    if let Some(error) = &cell.error {
        messages.push(error_of(&error.name, &error.message, &error.traceback));
    }
    if let Some(cause) = &cell.crash {
        messages.push(error_of("SandboxError", &format!("Python has ended: {cause}"), ""));
    }
    messages
}

/// Returns `None` for a table that is only a part, which as data would pass for the whole.
fn columns_of(table: &Table) -> Option<Value> {
    if (table.rows.len() as u64, table.columns.len() as u64)
        != (table.row_count, table.column_count)
    {
        return None;
    }
    let column = |index| table.rows.iter().map(|row| row.get(index).cloned()).collect::<Value>();
    Some(
        table
            .columns
            .iter()
            .enumerate()
            .map(|(index, name)| (name.clone(), column(index)))
            .collect(),
    )
}
