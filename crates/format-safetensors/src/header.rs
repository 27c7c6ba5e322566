//! The JSON header.
//!
//! The `safetensors` package's own reader keeps the last of two tensors with one name and refuses a
//! whole file for one dtype that it does not know, so the map is walked here.

use std::fmt;

use safetensors::Dtype;
use serde::Deserialize;
use serde::de::value::{Error as NameError, StrDeserializer};
use serde::de::{Deserializer, Error as _, MapAccess, Visitor};

use crate::{DType, Error, Result};

pub(crate) const METADATA_KEY: &str = "__metadata__";

const DTYPES: [(Dtype, DType); 22] = [
    (Dtype::BOOL, DType::Bool),
    (Dtype::U8, DType::U8),
    (Dtype::I8, DType::I8),
    (Dtype::U16, DType::U16),
    (Dtype::I16, DType::I16),
    (Dtype::U32, DType::U32),
    (Dtype::I32, DType::I32),
    (Dtype::U64, DType::U64),
    (Dtype::I64, DType::I64),
    (Dtype::F16, DType::F16),
    (Dtype::BF16, DType::BF16),
    (Dtype::F32, DType::F32),
    (Dtype::F64, DType::F64),
    (Dtype::F8_E4M3, DType::F8E4M3),
    (Dtype::F8_E5M2, DType::F8E5M2),
    (Dtype::F8_E4M3FNUZ, DType::F8E4M3Fnuz),
    (Dtype::F8_E5M2FNUZ, DType::F8E5M2Fnuz),
    (Dtype::F8_E8M0, DType::F8E8M0),
    (Dtype::F6_E2M3, DType::F6E2M3),
    (Dtype::F6_E3M2, DType::F6E3M2),
    (Dtype::F4, DType::F4),
    (Dtype::C64, DType::C64),
];

pub(crate) fn from_dtype(theirs: Dtype) -> Option<DType> {
    DTYPES.iter().find(|(known, _)| *known == theirs).map(|&(_, ours)| ours)
}

pub(crate) fn to_dtype(ours: DType) -> Result<Dtype> {
    if let Some(&(theirs, _)) = DTYPES.iter().find(|(_, known)| *known == ours) {
        return Ok(theirs);
    }
    let help = if ours.is_quantised() {
        "dequantise it with `options.dtype = f16`, `options.dtype = bf16` or `options.dtype = f32`"
    } else {
        "leave the tensor out with `options.filter.exclude`, or write torch"
    };
    Err(Error::unsupported(format!("safetensors has no {ours}")).with_help(help))
}

/// Like the package's `TensorInfo`, but of any dtype, and of any size on a 32-bit machine.
#[derive(Deserialize)]
pub(crate) struct Entry {
    pub(crate) dtype: String,
    pub(crate) shape: Vec<usize>,
    pub(crate) data_offsets: (u64, u64),
}

impl Entry {
    pub(crate) fn known_dtype(&self) -> Option<DType> {
        from_dtype(Dtype::deserialize(StrDeserializer::<NameError>::new(&self.dtype)).ok()?)
    }
}

#[derive(Default)]
pub(crate) struct Header {
    pub(crate) metadata: Option<serde_json::Map<String, serde_json::Value>>,
    pub(crate) entries: Vec<(String, Entry)>,
}

impl<'de> Deserialize<'de> for Header {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_map(Self::default())
    }
}

impl<'de> Visitor<'de> for Header {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a map of tensors")
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut map: A) -> Result<Self, A::Error> {
        while let Some(name) = map.next_key::<String>()? {
            if name != METADATA_KEY {
                self.entries.push((name, map.next_value()?));
            } else if std::mem::replace(&mut self.metadata, map.next_value()?).is_some() {
                return Err(A::Error::duplicate_field(METADATA_KEY));
            }
        }
        Ok(self)
    }
}
