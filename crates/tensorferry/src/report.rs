//! How the core's types appear in the JSON of reports.

use serde::Serializer;
use serde_json::{Value as Json, json};
use tensorferry_store::{Callable, Outline};

use crate::{DType, Metadata, Notice, NoticeKind, Value};

pub(crate) fn dtype<S: Serializer>(dtype: &DType, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.serialize_str(dtype.name())
}

pub(crate) fn notices<S: Serializer>(notices: &[Notice], serializer: S) -> Result<S::Ok, S::Error> {
    let kind = |notice: &Notice| if notice.kind == NoticeKind::Note { "note" } else { "warning" };
    serializer.collect_seq(notices.iter().map(
        |notice| json!({"kind": kind(notice), "code": notice.code(), "message": notice.message}),
    ))
}

pub(crate) fn outline<S: Serializer>(keys: &[Outline], serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_seq(
        keys.iter()
            .map(|key| json!({"path": key.path, "summary": key.summary, "tensors": key.tensors})),
    )
}

pub(crate) fn callables<S: Serializer>(
    callables: &[Callable],
    serializer: S,
) -> Result<S::Ok, S::Error> {
    serializer.collect_seq(
        callables
            .iter()
            .map(|callable| json!({"name": callable.name, "ordinary": callable.ordinary})),
    )
}

pub(crate) fn metadata<S: Serializer>(
    metadata: &Metadata,
    serializer: S,
) -> Result<S::Ok, S::Error> {
    serializer.collect_map(
        metadata
            .iter()
            .map(|(key, value)| (key, json!({"type": value.type_name(), "value": to_json(value)}))),
    )
}

pub(crate) fn values<S: Serializer>(
    values: &Option<crate::Array>,
    serializer: S,
) -> Result<S::Ok, S::Error> {
    match values {
        Some(values) => serializer.collect_seq(values.iter().map(|value| to_json(&value))),
        None => serializer.serialize_none(),
    }
}

fn to_json(value: &Value) -> Json {
    match value {
        Value::Bool(flag) => (*flag).into(),
        Value::U64(number) => (*number).into(),
        Value::Array(items) => items.iter().map(|item| to_json(&item)).collect(),
        _ => (value.as_integer::<i64>().map(Json::from).or(value.as_f64().map(Json::from)))
            .unwrap_or_else(|| value.to_string().into()),
    }
}
