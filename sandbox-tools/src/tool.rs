//! What a tool is: a type whose fields are its arguments.

use std::pin::Pin;

use cofferdam_runtime::Action;
use schemars::JsonSchema;
use schemars::generate::SchemaSettings;
use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::reply::{Answer, Failure};
use crate::schema::{self, SchemaDialect};
use crate::toolbox::Context;

pub(crate) trait Tool: DeserializeOwned + JsonSchema + Send + 'static {
    const NAME: &'static str;
    const DESCRIPTION: &'static str;
    const IS_READ_ONLY: bool = false;

    /// What an approver and the audit trail would otherwise never see.
    fn input(&self) -> Option<&str> {
        None
    }

    fn run(self, context: Context<'_>) -> impl Future<Output = Answer> + Send;
}

type ToolFuture<'a> = Pin<Box<dyn Future<Output = Answer> + Send + 'a>>;

/// A call whose arguments are right. Nothing happens until `work` is awaited.
pub(crate) struct PreparedCall<'a> {
    pub(crate) action: Action,
    pub(crate) work: ToolFuture<'a>,
}

/// A tool, as a model is offered it.
#[derive(Debug, Clone)]
pub struct Definition {
    name: &'static str,
    description: &'static str,
    schema: Value,
    is_read_only: bool,
    /// Checks the arguments.
    pub(crate) prepare: for<'a> fn(Value, &Value, Context<'a>) -> Result<PreparedCall<'a>, Failure>,
}

impl Definition {
    pub(crate) fn of<T: Tool>() -> Self {
        let generator = SchemaSettings::draft2020_12().into_generator();
        let mut schema = generator.into_root_schema_for::<T>();
        // Several models' APIs refuse keywords that they do not know.
        schema.remove("$schema");
        schema.remove("title");
        let properties = schema.get_mut("properties").and_then(Value::as_object_mut);
        for property in properties.into_iter().flat_map(|all| all.values_mut()) {
            property.as_object_mut().map(|property| property.remove("format"));
        }
        Self {
            name: T::NAME,
            description: T::DESCRIPTION,
            schema: schema.to_value(),
            is_read_only: T::IS_READ_ONLY,
            prepare: |arguments, schema, context| {
                let tool = parse::<T>(arguments, schema)?;
                let action = match tool.input() {
                    Some(input) => Action::tool(T::NAME).with_input(input),
                    None => Action::tool(T::NAME),
                };
                Ok(PreparedCall { action, work: Box::pin(tool.run(context)) })
            },
        }
    }

    /// The tool's name, which is also what a policy's `[tools]` rules match.
    pub fn name(&self) -> &str {
        self.name
    }

    /// What it does, for the model.
    pub fn description(&self) -> &str {
        self.description
    }

    /// The JSON Schema of its arguments.
    pub fn schema(&self) -> &Value {
        &self.schema
    }

    /// The same schema, for an API that would refuse some of its keywords.
    pub fn schema_for(&self, dialect: SchemaDialect) -> Value {
        schema::translate(&self.schema, dialect)
    }

    /// Whether it leaves the sandbox as it is.
    pub fn is_read_only(&self) -> bool {
        self.is_read_only
    }
}

fn parse<T: Tool>(arguments: Value, schema: &Value) -> Result<T, Failure> {
    let wrong = |cause: String| Failure(format!("Wrong arguments for {}: {cause}", T::NAME));
    // Some APIs deliver the arguments as text, and some models write null for "left out".
    let arguments = match arguments {
        Value::String(text) if text.trim().is_empty() => Value::Null,
        Value::String(text) => serde_json::from_str(&text)
            .map_err(|error| wrong(format!("they are not JSON: {error}")))?,
        other => other,
    };
    let mut fields = match arguments {
        Value::Object(fields) => fields,
        Value::Null => serde_json::Map::new(),
        _ => return Err(wrong("they must be a JSON object".into())),
    };
    fields.retain(|_, value| !value.is_null());
    // Some models quote numbers and booleans too.
    for (name, value) in &mut fields {
        let is_text = schema::type_of(&schema["properties"][name]) == "string";
        let unquoted = value.as_str().filter(|_| !is_text).map(serde_json::from_str);
        if let Some(Ok(plain @ (Value::Number(_) | Value::Bool(_)))) = unquoted {
            *value = plain;
        }
    }
    serde_path_to_error::deserialize(Value::Object(fields))
        .map_err(|error| wrong(error.to_string()))
}
