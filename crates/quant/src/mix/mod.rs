//! llama-quantize's file types.

mod names;
mod plan;
mod rules;

use std::fmt;
use std::str::FromStr;

use tensorferry_store::{DType, DTypeChoice, Error, Result, TensorStore};

use crate::{Q2_K, Q3_K, Q4_0, Q4_1, Q4_K, Q5_0, Q5_1, Q5_K, Q6_K, Q8_0};

/// One of llama-quantize's file types, such as `q4_k_m`: a base type, and more bits where they matter most.
///
/// It is parsed from its name in either case. `q3_k`, `q4_k` and `q5_k` stand for the `_m` mixes.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Mix(Kind);

macro_rules! mixes {
    ($($kind:ident $name:literal $base:ident $file_type:literal,)*) => {
        #[derive(Clone, Copy, PartialEq, Eq, Hash)]
        enum Kind {
            $($kind,)*
        }

        impl Mix {
            /// Every mix.
            pub const ALL: &[Self] = &[$(Self(Kind::$kind)),*];

            fn facts(self) -> (&'static str, DType, u32) {
                match self.0 {
                    $(Kind::$kind => ($name, $base, $file_type),)*
                }
            }
        }
    };
}

mixes! {
    Q80 "q8_0" Q8_0 7,
    Q40 "q4_0" Q4_0 2,
    Q41 "q4_1" Q4_1 3,
    Q50 "q5_0" Q5_0 8,
    Q51 "q5_1" Q5_1 9,
    Q2 "q2_k" Q2_K 10,
    Q3Small "q3_k_s" Q3_K 11,
    Q3Medium "q3_k_m" Q3_K 12,
    Q3Large "q3_k_l" Q3_K 13,
    Q4Small "q4_k_s" Q4_K 14,
    Q4Medium "q4_k_m" Q4_K 15,
    Q5Small "q5_k_s" Q5_K 16,
    Q5Medium "q5_k_m" Q5_K 17,
    Q6 "q6_k" Q6_K 18,
}

impl Mix {
    /// The lower-case name.
    pub fn name(self) -> &'static str {
        self.facts().0
    }

    /// The type that most tensors get.
    pub fn base(self) -> DType {
        self.facts().1
    }

    /// The value of `general.file_type`.
    pub fn file_type(self) -> u32 {
        self.facts().2
    }

    /// The type that llama-quantize would give each tensor of a store with GGUF's names and metadata. Does
    /// no I/O.
    ///
    /// A tensor whose rows are not whole blocks of its type gets one with smaller blocks, or else `f16`. The
    /// notices tell of that, and of tensors that would be quantised a second time.
    pub fn choose(self, store: &dyn TensorStore) -> Result<DTypeChoice> {
        plan::choose(self, store)
    }
}

impl FromStr for Mix {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let name = text.to_ascii_lowercase();
        let is_named =
            |mix: &&Self| mix.name() == name || mix.name().strip_suffix("_m") == Some(&name);
        Self::ALL.iter().find(is_named).copied().ok_or_else(|| {
            let names: Vec<_> = Self::ALL.iter().map(|mix| mix.name()).collect();
            Error::invalid(format!("`{text}` is not a quantisation that can be written"))
                .with_help(format!("use one of {}", names.join(", ")))
        })
    }
}

impl fmt::Display for Mix {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

impl fmt::Debug for Mix {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Mix({self})")
    }
}
