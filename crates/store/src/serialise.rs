//! How the core's types appear in the JSON of reports.

use serde::{Serialize, Serializer};
use serde_json::{Value as Json, json};

use crate::{Array, Callable, DType, Metadata, Notice, NoticeKind, Outline, Value};

impl Serialize for DType {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(self.name())
    }
}

impl Serialize for Notice {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let kind = if self.kind == NoticeKind::Note { "note" } else { "warning" };
        json!({"kind": kind, "code": self.code(), "message": self.message}).serialize(serializer)
    }
}

impl Serialize for Outline {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let Self { path, summary, tensors } = self;
        json!({"path": path, "summary": summary, "tensors": tensors}).serialize(serializer)
    }
}

impl Serialize for Callable {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        json!({"name": self.name, "ordinary": self.ordinary}).serialize(serializer)
    }
}

/// Each key has its value's `type` and the `value`.
impl Serialize for Metadata {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let typed = |value: &Value| json!({"type": value.type_name(), "value": to_json(value)});
        serializer.collect_map(self.iter().map(|(key, value)| (key, typed(value))))
    }
}

impl Serialize for Array {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_seq(self.iter().map(|value| to_json(&value)))
    }
}

fn to_json(value: &Value) -> Json {
    match value {
        Value::Bool(flag) => (*flag).into(),
        Value::U64(number) => (*number).into(),
        Value::Array(items) => items.iter().map(|item| to_json(&item)).collect(),
        _ if let Some(integer) = value.as_integer::<i64>() => integer.into(),
        _ if let Some(number) = value.as_f64() => number.into(),
        _ => value.to_string().into(),
    }
}
