//! torch's names for element types.

use tensorferry_store::DType;

/// The name in the `torch` module, and the storage class of the types that are old enough to have one.
const DTYPES: [(DType, &str, Option<&str>); 22] = [
    (DType::F32, "float32", Some("FloatStorage")),
    (DType::BF16, "bfloat16", Some("BFloat16Storage")),
    (DType::F16, "float16", Some("HalfStorage")),
    (DType::F64, "float64", Some("DoubleStorage")),
    (DType::I64, "int64", Some("LongStorage")),
    (DType::I32, "int32", Some("IntStorage")),
    (DType::I16, "int16", Some("ShortStorage")),
    (DType::I8, "int8", Some("CharStorage")),
    (DType::U8, "uint8", Some("ByteStorage")),
    (DType::Bool, "bool", Some("BoolStorage")),
    (DType::C64, "complex64", Some("ComplexFloatStorage")),
    (DType::C128, "complex128", Some("ComplexDoubleStorage")),
    (DType::C32, "complex32", None),
    (DType::U16, "uint16", None),
    (DType::U32, "uint32", None),
    (DType::U64, "uint64", None),
    (DType::F8E4M3, "float8_e4m3fn", None),
    (DType::F8E5M2, "float8_e5m2", None),
    (DType::F8E4M3Fnuz, "float8_e4m3fnuz", None),
    (DType::F8E5M2Fnuz, "float8_e5m2fnuz", None),
    (DType::F8E8M0, "float8_e8m0fnu", None),
    // torch counts a pair as one element.
    (DType::F4, "float4_e2m1fn_x2", None),
];

/// Storages that are read as integers of the same size.
const OTHER_STORAGES: [(DType, &str); 7] = [
    (DType::U8, "UntypedStorage"),
    (DType::U8, "_UntypedStorage"),
    (DType::I8, "QInt8Storage"),
    (DType::I32, "QInt32Storage"),
    (DType::U8, "QUInt8Storage"),
    (DType::U8, "QUInt4x2Storage"),
    (DType::U8, "QUInt2x4Storage"),
];

/// The type that a global such as `torch.float32` names.
pub(crate) fn from_global(global: &str) -> Option<DType> {
    let name = global.strip_prefix("torch.")?;
    DTYPES.iter().find(|row| row.1 == name).map(|row| row.0)
}

/// The type of the elements of a class such as `torch.FloatStorage`.
pub(crate) fn from_storage_class(global: &str) -> Option<DType> {
    let ("torch" | "torch.cuda" | "torch.storage", class) = global.rsplit_once('.')? else {
        return None;
    };
    let typed = DTYPES.iter().find(|row| row.2 == Some(class)).map(|row| row.0);
    typed.or_else(|| OTHER_STORAGES.iter().find(|row| row.1 == class).map(|row| row.0))
}

/// torch's name for `dtype`, and its storage class if it has one.
pub(crate) fn names(dtype: DType) -> Option<(&'static str, Option<&'static str>)> {
    DTYPES.iter().find(|row| row.0 == dtype).map(|row| (row.1, row.2))
}
