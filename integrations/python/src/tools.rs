//! The tools for a model, and the Python session.

use cofferdam::tools::{self, SchemaDialect};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use serde_json::{Value, json};

use crate::call::{Call, json};
use crate::errors::raise;
use crate::options::seconds;
use crate::runtime::Owned;
use crate::sandbox::Sandbox;

#[pyclass(frozen)]
pub(crate) struct Toolbox(Owned<tools::Toolbox>);

#[pymethods]
impl Toolbox {
    #[new]
    fn new(sandbox: &Sandbox) -> PyResult<Self> {
        Ok(Self(Owned::new(tools::Toolbox::new(sandbox.0.get()?.clone()))))
    }

    fn instructions(&self) -> PyResult<String> {
        Ok(self.0.get()?.instructions())
    }

    fn definitions(&self, dialect: Option<&str>) -> PyResult<String> {
        let dialect = match dialect {
            None => None,
            Some("gemini") => Some(SchemaDialect::Gemini),
            Some("strict") => Some(SchemaDialect::Strict),
            Some(_) => {
                return Err(PyValueError::new_err(r#"dialect must be "gemini" or "strict""#));
            }
        };
        let describe = |tool: &tools::Definition| {
            let schema = dialect.map_or_else(|| tool.schema().clone(), |to| tool.schema_for(to));
            json!({ "name": tool.name(), "description": tool.description(), "parameters": schema })
        };
        Ok(self.0.get()?.definitions().iter().map(describe).collect::<Value>().to_string())
    }

    fn call(&self, name: String, arguments: String) -> PyResult<Call> {
        self.0.call(|toolbox| async move {
            let reply = toolbox.call(&name, arguments.into()).await;
            json((reply.text(), reply.is_error(), reply.images()))
        })
    }
}

#[pyclass(frozen)]
pub(crate) struct Interpreter(Owned<tools::Interpreter>);

#[pymethods]
impl Interpreter {
    #[new]
    fn new(sandbox: &Sandbox) -> PyResult<Self> {
        Ok(Self(Owned::new(tools::Interpreter::new(sandbox.0.get()?.clone()))))
    }

    fn run(&self, code: String, timeout: f64) -> PyResult<Call> {
        let timeout = seconds("timeout", timeout).map_err(raise)?;
        self.0.call(|python| async move {
            let cell = python.run(&code, timeout).await?;
            json((&cell, cell.to_string()))
        })
    }

    fn interrupt(&self) -> PyResult<()> {
        self.0.get()?.interrupt();
        Ok(())
    }

    fn restart(&self) -> PyResult<Call> {
        self.0.call(|python| async move {
            python.restart().await;
            Ok(())
        })
    }
}
