//! llama-quantize's file types.

mod choice;
mod names;
mod plan;
mod rules;

use std::fmt;
use std::str::FromStr;

use tensorferry_store::{DType, Error, Result, TensorStore};

pub use self::choice::DTypeChoice;
pub use self::plan::{fitting_type, is_quantisable, requantised};
use crate::types::*;

/// One of llama-quantize's file types, such as `q4_k_m`: a base type, and more bits where they
/// matter most.
///
/// It is parsed from its name in either case. `q3_k`, `q4_k` and `q5_k` stand for the `_m` mixes,
/// and `mxfp4` for `mxfp4_moe`.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Mix(Kind);

/// A line of the table of mixes.
struct Row {
    name: &'static str,
    base: DType,
    file_type: u32,
}

macro_rules! mixes {
    ($($kind:ident $name:literal $base:ident $file_type:literal,)*) => {
        #[derive(Clone, Copy, PartialEq, Eq, Hash)]
        enum Kind {
            $($kind,)*
        }

        impl Mix {
            /// Every mix.
            pub const ALL: &[Self] = &[$(Self(Kind::$kind)),*];

            fn row(self) -> Row {
                match self.0 {
                    $(Kind::$kind => Row { name: $name, base: $base, file_type: $file_type },)*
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
    Q2Small "q2_k_s" Q2_K 21,
    Iq1Small "iq1_s" IQ1_S 24,
    Iq1Medium "iq1_m" IQ1_M 31,
    Iq2Xxs "iq2_xxs" IQ2_XXS 19,
    Iq2Xs "iq2_xs" IQ2_XS 20,
    Iq2Small "iq2_s" IQ2_XS 28,
    Iq2Medium "iq2_m" IQ2_S 29,
    Iq3Xxs "iq3_xxs" IQ3_XXS 23,
    Iq3Xs "iq3_xs" IQ3_S 22,
    Iq3Small "iq3_s" IQ3_S 26,
    Iq3Medium "iq3_m" IQ3_S 27,
    Iq4Xs "iq4_xs" IQ4_XS 30,
    Iq4Nl "iq4_nl" IQ4_NL 25,
    Tq1 "tq1_0" TQ1_0 36,
    Tq2 "tq2_0" TQ2_0 37,
    Mxfp4Moe "mxfp4_moe" MXFP4 38,
}

impl Mix {
    /// The lower-case name.
    pub fn name(self) -> &'static str {
        self.row().name
    }

    /// The type that most tensors get.
    pub fn base(self) -> DType {
        self.row().base
    }

    /// The value of `general.file_type`.
    pub fn file_type(self) -> u32 {
        self.row().file_type
    }

    /// Whether the mix has so few bits that it is only ever made with an importance matrix.
    pub fn needs_imatrix(self) -> bool {
        needs_imatrix(self.base()) || matches!(self.0, Kind::Q2Small | Kind::Iq3Xs)
    }

    /// The type that llama-quantize would give each tensor of a store with GGUF's names and
    /// metadata. Does no I/O. Without an importance matrix, a mix that [needs
    /// one](Self::needs_imatrix) is an error.
    ///
    /// A tensor whose rows are not whole blocks of its type gets one with smaller blocks, or else
    /// `f16`. The notices tell of that, and of tensors that would be quantised a second time.
    pub fn choose(self, store: &dyn TensorStore, has_imatrix: bool) -> Result<DTypeChoice> {
        if self.needs_imatrix() && !has_imatrix {
            return Err(Error::invalid(format!("{self} needs an importance matrix")).with_help(
                "make one with llama-imatrix and pass it with `options.imatrix = FILE`, or choose q2_k, \
                 iq3_s or a larger type",
            ));
        }
        plan::choose(self, store, has_imatrix)
    }
}

impl FromStr for Mix {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let lower = text.to_ascii_lowercase();
        let name = match lower.as_str() {
            "q3_k" => "q3_k_m",
            "q4_k" => "q4_k_m",
            "q5_k" => "q5_k_m",
            "mxfp4" => "mxfp4_moe",
            name => name,
        };
        if let Some(&mix) = Self::ALL.iter().find(|mix| mix.name() == name) {
            return Ok(mix);
        }
        let names: Vec<_> = Self::ALL.iter().map(|mix| mix.name()).collect();
        Err(Error::invalid(format!("`{text}` is not a quantisation that can be written"))
            .with_help(format!("use one of {}", names.join(", "))))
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
