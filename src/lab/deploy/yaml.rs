//! YAML from JSON values, so that text stays text.

use serde_json::Value;
use yaml_rust2::{Yaml, YamlEmitter};

/// One document, without the mark that starts it. A `null` field is left out.
pub(super) fn document(value: &Value) -> String {
    let mut text = String::new();
    let mut emitter = YamlEmitter::new(&mut text);
    // In a block, blanks at the end of a line would be lost below, or by an editor.
    emitter.multiline_strings(!has_trailing_blanks(value));
    emitter.dump(&convert(value)).expect("a String has room, and every key is text");
    text.trim_start_matches("---\n").lines().map(|line| format!("{}\n", line.trim_end())).collect()
}

fn has_trailing_blanks(value: &Value) -> bool {
    match value {
        Value::String(text) => text.split('\n').any(|line| line.trim_end() != line),
        Value::Array(items) => items.iter().any(has_trailing_blanks),
        Value::Object(fields) => fields.values().any(has_trailing_blanks),
        _ => false,
    }
}

fn convert(value: &Value) -> Yaml {
    match value {
        Value::Null => Yaml::Null,
        Value::Bool(flag) => Yaml::Boolean(*flag),
        Value::Number(number) => number.as_i64().map_or(Yaml::Null, Yaml::Integer),
        Value::String(text) => Yaml::String(text.clone()),
        Value::Array(items) => {
            Yaml::Array(items.iter().filter(|item| !item.is_null()).map(convert).collect())
        }
        Value::Object(fields) => {
            let fields = fields.iter().filter(|(_, value)| !value.is_null());
            Yaml::Hash(
                fields.map(|(key, value)| (Yaml::String(key.clone()), convert(value))).collect(),
            )
        }
    }
}
