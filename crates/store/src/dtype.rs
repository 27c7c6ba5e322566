//! Element types, plain and quantised.

use std::fmt;
use std::hash::{Hash, Hasher};
use std::str::FromStr;

use crate::{Error, Result};

/// The type of a tensor's elements.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum DType {
    /// One byte, 0 or 1.
    Bool,
    /// Unsigned 8-bit integer.
    U8,
    /// Signed 8-bit integer.
    I8,
    /// Unsigned 16-bit integer.
    U16,
    /// Signed 16-bit integer.
    I16,
    /// Unsigned 32-bit integer.
    U32,
    /// Signed 32-bit integer.
    I32,
    /// Unsigned 64-bit integer.
    U64,
    /// Signed 64-bit integer.
    I64,
    /// IEEE half precision.
    F16,
    /// bfloat16: the upper half of an `f32`.
    BF16,
    /// IEEE single precision.
    F32,
    /// IEEE double precision.
    F64,
    /// 8-bit float with 4 exponent bits and no infinities (torch's `float8_e4m3fn`).
    F8E4M3,
    /// 8-bit float with 5 exponent bits.
    F8E5M2,
    /// [`F8E4M3`](Self::F8E4M3) with a bias of 8, whose negative zero is NaN.
    F8E4M3Fnuz,
    /// [`F8E5M2`](Self::F8E5M2) with a bias of 16 and no infinities, whose negative zero is NaN.
    F8E5M2Fnuz,
    /// An 8-bit power of two, the scale of the microscaling formats.
    F8E8M0,
    /// 6-bit float with 2 exponent bits, four in three bytes. Copied, never decoded.
    F6E2M3,
    /// 6-bit float with 3 exponent bits, four in three bytes. Copied, never decoded.
    F6E3M2,
    /// 4-bit float (E2M1), two in a byte. Copied, never decoded.
    F4,
    /// Complex number of two `f16`.
    C32,
    /// Complex number of two `f32`.
    C64,
    /// Complex number of two `f64`.
    C128,
    /// A quantised type, stored in blocks along the last axis.
    Block(&'static BlockType),
}

struct Storage {
    name: &'static str,
    block_len: usize,
    block_bytes: usize,
}

impl DType {
    /// numpy's codes for the types that it has, without a byte order.
    #[doc(hidden)]
    pub const NUMPY_CODES: [(&str, Self); 14] = [
        ("b1", Self::Bool),
        ("u1", Self::U8),
        ("i1", Self::I8),
        ("u2", Self::U16),
        ("i2", Self::I16),
        ("u4", Self::U32),
        ("i4", Self::I32),
        ("u8", Self::U64),
        ("i8", Self::I64),
        ("f2", Self::F16),
        ("f4", Self::F32),
        ("f8", Self::F64),
        ("c8", Self::C64),
        ("c16", Self::C128),
    ];

    fn storage(self) -> Storage {
        let (name, block_len, block_bytes) = match self {
            Self::Bool => ("bool", 1, 1),
            Self::U8 => ("u8", 1, 1),
            Self::I8 => ("i8", 1, 1),
            Self::U16 => ("u16", 1, 2),
            Self::I16 => ("i16", 1, 2),
            Self::U32 => ("u32", 1, 4),
            Self::I32 => ("i32", 1, 4),
            Self::U64 => ("u64", 1, 8),
            Self::I64 => ("i64", 1, 8),
            Self::F16 => ("f16", 1, 2),
            Self::BF16 => ("bf16", 1, 2),
            Self::F32 => ("f32", 1, 4),
            Self::F64 => ("f64", 1, 8),
            Self::F8E4M3 => ("f8_e4m3", 1, 1),
            Self::F8E5M2 => ("f8_e5m2", 1, 1),
            Self::F8E4M3Fnuz => ("f8_e4m3fnuz", 1, 1),
            Self::F8E5M2Fnuz => ("f8_e5m2fnuz", 1, 1),
            Self::F8E8M0 => ("f8_e8m0", 1, 1),
            Self::F6E2M3 => ("f6_e2m3", 4, 3),
            Self::F6E3M2 => ("f6_e3m2", 4, 3),
            Self::F4 => ("f4", 2, 1),
            Self::C32 => ("c32", 1, 4),
            Self::C64 => ("c64", 1, 8),
            Self::C128 => ("c128", 1, 16),
            Self::Block(block) => (block.name, block.len, block.bytes),
        };
        Storage { name, block_len, block_bytes }
    }

    /// The lower-case name, such as `bf16` or `q4_k`.
    pub fn name(self) -> &'static str {
        self.storage().name
    }

    /// Elements in the smallest group that fills whole bytes: 1 for a plain type.
    pub fn block_len(self) -> usize {
        self.storage().block_len
    }

    /// Bytes of [`block_len`](Self::block_len) elements.
    pub fn block_bytes(self) -> usize {
        self.storage().block_bytes
    }

    /// Whether this is a real floating type of 8 bits or more.
    pub fn is_float(self) -> bool {
        use DType::*;
        matches!(self, F16 | BF16 | F32 | F64 | F8E4M3 | F8E5M2 | F8E4M3Fnuz | F8E5M2Fnuz | F8E8M0)
    }

    /// Whether this is a floating type of 16 bits or more, and so one that models compute in.
    pub fn is_plain_float(self) -> bool {
        matches!(self, Self::F16 | Self::BF16 | Self::F32 | Self::F64)
    }

    /// Whether it holds real numbers: it is floating or quantised.
    pub fn is_real(self) -> bool {
        self.is_float() || self.is_quantised()
    }

    /// Whether this is an integer type or `bool`.
    pub fn is_integer(self) -> bool {
        use DType::*;
        matches!(self, Bool | U8 | I8 | U16 | I16 | U32 | I32 | U64 | I64)
    }

    /// Whether this is a [`Block`](Self::Block) type.
    pub fn is_quantised(self) -> bool {
        matches!(self, Self::Block(_))
    }

    /// The type of each half of a complex type.
    pub fn complex_part(self) -> Option<Self> {
        match self {
            Self::C32 => Some(Self::F16),
            Self::C64 => Some(Self::F32),
            Self::C128 => Some(Self::F64),
            _ => None,
        }
    }
}

impl fmt::Display for DType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

/// The [`name`](DType::name) of any type but a [`Block`](DType::Block).
impl FromStr for DType {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        use DType::*;
        const PLAIN: [DType; 24] = [
            Bool, U8, I8, U16, I16, U32, I32, U64, I64, F16, BF16, F32, F64, F8E4M3, F8E5M2,
            F8E4M3Fnuz, F8E5M2Fnuz, F8E8M0, F6E2M3, F6E3M2, F4, C32, C64, C128,
        ];
        PLAIN.into_iter().find(|dtype| dtype.name() == name).ok_or_else(|| {
            Error::invalid(format!("`{name}` is not a dtype"))
                .with_help(format!("choose from {}", PLAIN.map(Self::name).join(", ")))
        })
    }
}

type Decode = fn(&[u8], &mut [f32]);
type Encode = fn(&[f32], &mut [u8]) -> bool;

/// A quantised type and its codec. Two are equal when their names are.
pub struct BlockType {
    name: &'static str,
    len: usize,
    bytes: usize,
    pub(crate) decode: Option<Decode>,
    pub(crate) encode: Option<Encode>,
}

impl BlockType {
    /// A type that stores `len` elements in `bytes` bytes. Without a codec it can only be copied.
    ///
    /// # Panics
    /// If `len` or `bytes` is zero.
    pub const fn new(name: &'static str, len: usize, bytes: usize) -> Self {
        assert!(len > 0 && bytes > 0, "a block cannot be empty");
        Self { name, len, bytes, decode: None, encode: None }
    }

    /// Adds a function that decodes any number of whole blocks.
    #[must_use]
    pub const fn with_decoder(mut self, decode: fn(&[u8], &mut [f32])) -> Self {
        self.decode = Some(decode);
        self
    }

    /// Adds a function that encodes any number of whole blocks of finite values. It sets every output
    /// byte, and returns `false` if the values are too large for the type's scales.
    #[must_use]
    pub const fn with_encoder(mut self, encode: fn(&[f32], &mut [u8]) -> bool) -> Self {
        self.encode = Some(encode);
        self
    }
}

impl fmt::Debug for BlockType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name)
    }
}

impl PartialEq for BlockType {
    fn eq(&self, other: &Self) -> bool {
        self.name == other.name
    }
}

impl Eq for BlockType {}

impl Hash for BlockType {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.name.hash(state);
    }
}
