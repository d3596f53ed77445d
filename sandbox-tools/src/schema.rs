//! A tool's schema, in the part of JSON Schema that one model API takes.

use serde_json::{Value, json};

/// An API that refuses some of JSON Schema's keywords.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum SchemaDialect {
    /// The `parameters` of a Gemini function declaration, which know no `additionalProperties`.
    Gemini,
    /// The strict modes of OpenAI and Anthropic. Every property is required, one that can be left out
    /// may be null, and bounds and defaults are told in its description.
    Strict,
}

pub(crate) fn translate(schema: &Value, dialect: SchemaDialect) -> Value {
    let required = schema["required"].as_array().cloned().unwrap_or_default();
    let mut properties = schema["properties"].as_object().cloned().unwrap_or_default();
    for (name, property) in &mut properties {
        let is_optional = !required.contains(&json!(name));
        *property = translate_property(property, is_optional && dialect == SchemaDialect::Strict);
    }
    match dialect {
        SchemaDialect::Gemini => {
            json!({ "type": "object", "properties": properties, "required": required })
        }
        SchemaDialect::Strict => {
            let all: Vec<&String> = properties.keys().collect();
            json!({ "type": "object", "required": all, "properties": properties, "additionalProperties": false })
        }
    }
}

/// Every argument of ours is a string, a whole number or a boolean.
fn translate_property(property: &Value, may_be_null: bool) -> Value {
    let mut description = property["description"].as_str().unwrap_or_default().to_owned();
    for (keyword, words) in
        [("minimum", "At least"), ("maximum", "At most"), ("default", "By default")]
    {
        if !property[keyword].is_null() {
            description += &format!(" {words} {}.", property[keyword]);
        }
    }
    let kind = type_of(property);
    let kind = if may_be_null { json!([kind, "null"]) } else { json!(kind) };
    json!({ "type": kind, "description": description.trim() })
}

/// A property's type, apart from null.
pub(crate) fn type_of(property: &Value) -> &str {
    let kind = &property["type"];
    kind.as_str().or(kind[0].as_str()).unwrap_or_default()
}
