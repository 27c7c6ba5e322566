//! What a GGUF file may hold but the programs that read it will not load.

use tensorferry_store::{Array, DType, Metadata, Notice, Tensor, Value, text};

use crate::spec;

/// `GGML_MAX_NAME`, less the terminating zero.
const MAX_NAME: usize = 63;
/// `GGML_MAX_DIMS`.
const MAX_RANK: usize = 4;

pub(crate) fn find(metadata: &Metadata, entries: &[(&str, Tensor)], alignment: u32) -> Vec<Notice> {
    let tensors = |test: fn(&str, &Tensor) -> bool| -> Vec<&str> {
        entries.iter().filter(|(name, tensor)| test(name, tensor)).map(|entry| entry.0).collect()
    };
    let keys = |test: fn(&str, &Value) -> bool| -> Vec<&str> {
        metadata.iter().filter(|(key, value)| test(key, value)).map(|entry| entry.0).collect()
    };
    let culprits = [
        ("ggml loads no tensor name of over 63 bytes", tensors(|name, _| name.len() > MAX_NAME)),
        ("ggml cuts a tensor name at a zero byte", tensors(|name, _| name.contains('\0'))),
        (
            "ggml loads no tensor of over 4 axes",
            tensors(|_, tensor| tensor.shape().len() > MAX_RANK),
        ),
        (
            "some versions of ggml load no empty tensor",
            tensors(|_, tensor| tensor.element_count() == 0),
        ),
        (
            "the `gguf` Python package loads no bf16 tensor without axes",
            tensors(|_, tensor| tensor.shape().is_empty() && tensor.dtype() == DType::BF16),
        ),
        (
            "only recent versions of ggml load f8_e4m3, which `options.dtype` would widen",
            tensors(|_, tensor| tensor.dtype() == DType::F8E4M3),
        ),
        (
            "ggml loads no nested array",
            keys(|_, value| matches!(value, Value::Array(Array::Array(_)))),
        ),
    ];
    let mut warnings: Vec<String> = culprits
        .into_iter()
        .filter(|(_, names)| !names.is_empty())
        .map(|(rule, names)| format!("{rule}: {}", text::list(names)))
        .collect();
    if metadata.get("").is_some() {
        warnings.push("ggml loads no metadata with an empty key".to_owned());
    }
    if !alignment.is_power_of_two() {
        warnings.push(format!(
            "ggml needs an alignment that is a power of two, which {alignment} is not"
        ));
    }
    if metadata.get(spec::ARCHITECTURE).and_then(Value::as_str).is_none() {
        let key = spec::ARCHITECTURE;
        warnings.push(format!(
            "there is no {key}, so llama.cpp cannot run this file; a recipe sets it"
        ));
    }
    warnings.into_iter().map(|text| Notice::warning(text).with_code("ggml-cannot-load")).collect()
}
