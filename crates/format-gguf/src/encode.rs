//! Strings and metadata values as little-endian header bytes.

use tensorferry_store::{Array, Error, Result, Value};

use crate::spec::tag;

/// More than the usual key, or a tensor's name and shape, takes.
pub(crate) const ENTRY_BYTES: usize = 128;

pub(crate) fn string(out: &mut Vec<u8>, bytes: &[u8]) {
    out.extend((bytes.len() as u64).to_le_bytes());
    out.extend_from_slice(bytes);
}

/// Appends a value's type, and then the value.
pub(crate) fn value(out: &mut Vec<u8>, value: &Value) -> Result<()> {
    let mut tagged = |tag: u32, bytes: &[u8]| {
        out.extend(tag.to_le_bytes());
        if tag == tag::STRING { string(out, bytes) } else { out.extend_from_slice(bytes) }
    };
    match value {
        Value::U8(n) => tagged(tag::U8, &n.to_le_bytes()),
        Value::I8(n) => tagged(tag::I8, &n.to_le_bytes()),
        Value::U16(n) => tagged(tag::U16, &n.to_le_bytes()),
        Value::I16(n) => tagged(tag::I16, &n.to_le_bytes()),
        Value::U32(n) => tagged(tag::U32, &n.to_le_bytes()),
        Value::I32(n) => tagged(tag::I32, &n.to_le_bytes()),
        Value::U64(n) => tagged(tag::U64, &n.to_le_bytes()),
        Value::I64(n) => tagged(tag::I64, &n.to_le_bytes()),
        Value::F32(x) => tagged(tag::F32, &x.to_le_bytes()),
        Value::F64(x) => tagged(tag::F64, &x.to_le_bytes()),
        Value::Bool(flag) => tagged(tag::BOOL, &[u8::from(*flag)]),
        Value::String(text) => tagged(tag::STRING, text.as_bytes()),
        Value::Bytes(bytes) => tagged(tag::STRING, bytes),
        Value::Array(items) => {
            tagged(tag::ARRAY, &[]);
            array(out, items)?;
        }
        _ => return Err(no_such_type(value)),
    }
    Ok(())
}

/// About how many bytes a value and its key take.
pub(crate) fn estimate(value: &Value) -> usize {
    let content = match value {
        Value::String(text) => text.len(),
        Value::Array(Array::String(items)) => items.iter().map(|item| 8 + item.len()).sum(),
        Value::Array(items) => 4 * items.len(),
        _ => 0,
    };
    ENTRY_BYTES + content
}

fn array(out: &mut Vec<u8>, array: &Array) -> Result<()> {
    match array {
        Array::U8(items) => numbers(out, tag::U8, items, u8::to_le_bytes),
        Array::I8(items) => numbers(out, tag::I8, items, i8::to_le_bytes),
        Array::U16(items) => numbers(out, tag::U16, items, u16::to_le_bytes),
        Array::I16(items) => numbers(out, tag::I16, items, i16::to_le_bytes),
        Array::U32(items) => numbers(out, tag::U32, items, u32::to_le_bytes),
        Array::I32(items) => numbers(out, tag::I32, items, i32::to_le_bytes),
        Array::U64(items) => numbers(out, tag::U64, items, u64::to_le_bytes),
        Array::I64(items) => numbers(out, tag::I64, items, i64::to_le_bytes),
        Array::F32(items) => numbers(out, tag::F32, items, f32::to_le_bytes),
        Array::F64(items) => numbers(out, tag::F64, items, f64::to_le_bytes),
        Array::Bool(items) => numbers(out, tag::BOOL, items, |flag| [u8::from(flag)]),
        Array::String(items) => strings(out, items),
        Array::Bytes(items) => strings(out, items),
        Array::Array(items) => {
            begin_array(out, tag::ARRAY, items.len());
            items.iter().try_for_each(|item| self::array(out, item))?;
        }
        _ => return Err(no_such_type(&array.clone().into())),
    }
    Ok(())
}

fn begin_array(out: &mut Vec<u8>, tag: u32, len: usize) {
    out.extend(tag.to_le_bytes());
    out.extend((len as u64).to_le_bytes());
}

fn numbers<T: Copy, const N: usize>(
    out: &mut Vec<u8>,
    tag: u32,
    items: &[T],
    bytes: impl Fn(T) -> [u8; N],
) {
    begin_array(out, tag, items.len());
    out.extend(items.iter().copied().flat_map(bytes));
}

fn strings(out: &mut Vec<u8>, items: &[impl AsRef<[u8]>]) {
    begin_array(out, tag::STRING, items.len());
    items.iter().for_each(|item| string(out, item.as_ref()));
}

fn no_such_type(value: &Value) -> Error {
    Error::unsupported(format!("GGUF has no metadata of type {}", value.type_name()))
}
