//! The Rust types that tensors are made from and read as.

use half::{bf16, f16};

use crate::DType;

/// A Rust number that a tensor can be made from and read as. Sealed.
///
/// These are the integers up to 64 bits, `f32`, `f64`, [`half::f16`] and [`half::bf16`].
pub trait Element: sealed::Sealed {
    /// The matching dtype.
    const DTYPE: DType;
}

/// An [`Element`] or `bool`. Sealed.
///
/// Not every byte is a `bool`, so a tensor of them can be copied into a vector but not borrowed.
pub trait Scalar: sealed::Storable {}

impl<T: sealed::Storable> Scalar for T {}

pub(crate) mod sealed {
    use crate::{DType, Element};

    pub trait Sealed: bytemuck::Pod + Send + Sync {
        /// Converts between native and little-endian byte order.
        fn little_endian(self) -> Self;
    }

    pub trait Storable: Sized {
        /// The number that stands for it in a tensor.
        type Stored: Element;
        const STORED_AS: DType;

        fn store(values: Vec<Self>) -> Vec<Self::Stored>;
        fn load(values: Vec<Self::Stored>) -> Vec<Self>;
    }

    impl<T: Element> Storable for T {
        type Stored = T;
        const STORED_AS: DType = T::DTYPE;

        fn store(values: Vec<T>) -> Vec<T> {
            values
        }

        fn load(values: Vec<T>) -> Vec<T> {
            values
        }
    }

    impl Storable for bool {
        type Stored = u8;
        const STORED_AS: DType = DType::Bool;

        fn store(values: Vec<bool>) -> Vec<u8> {
            values.into_iter().map(u8::from).collect()
        }

        fn load(values: Vec<u8>) -> Vec<bool> {
            values.into_iter().map(|byte| byte != 0).collect()
        }
    }
}

macro_rules! elements {
    ($($rust:ty => $dtype:ident),* $(,)?) => {$(
        impl Element for $rust {
            const DTYPE: DType = DType::$dtype;
        }

        impl sealed::Sealed for $rust {
            fn little_endian(self) -> Self {
                Self::from_ne_bytes(self.to_le_bytes())
            }
        }
    )*};
}

elements! {
    u8 => U8, i8 => I8, u16 => U16, i16 => I16, u32 => U32, i32 => I32, u64 => U64, i64 => I64,
    f16 => F16, bf16 => BF16, f32 => F32, f64 => F64,
}

/// Converts between a tensor's byte order and the processor's.
pub(crate) fn swap_if_big_endian<T: Element>(values: &mut [T]) {
    if cfg!(target_endian = "big") {
        for value in values {
            *value = value.little_endian();
        }
    }
}
