//! Conversion between dtypes, on little-endian bytes.
//!
//! Values pass through a small `f32` buffer, which holds every narrower type exactly. An `f64` on its way
//! to a narrower type is first rounded to odd, so that the result is rounded only once.

mod float;
#[cfg(target_arch = "x86_64")]
mod x86;

use crate::{DType, Error, ErrorKind, Result};

/// Elements in the buffer: small enough for the first-level cache, and a multiple of every ggml block.
const CHUNK: usize = 2048;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Cast {
    pub(crate) from: DType,
    pub(crate) to: DType,
    pub(crate) allow_overflow: bool,
}

impl Cast {
    pub(crate) fn new(from: DType, to: DType, allow_overflow: bool) -> Result<Self> {
        let readable = match from {
            DType::Block(block) => block.decode.is_some(),
            _ => from.is_float() || from.is_integer(),
        };
        let writable = match to {
            DType::Block(block) => block.encode.is_some(),
            _ => matches!(to, DType::F16 | DType::BF16 | DType::F32 | DType::F64),
        };
        let fits = |dtype: DType| CHUNK.is_multiple_of(dtype.block_len());
        if readable && writable && fits(from) && fits(to) {
            return Ok(Self { from, to, allow_overflow });
        }
        Err(Error::unsupported(format!("{from} cannot be converted to {to}")))
    }

    pub(crate) fn run(&self, input: &[u8], output: &mut [u8]) -> Result<()> {
        let is_wide = self.from == DType::F64 || self.from.is_integer();
        // Where one side is `f32` already, the values need not pass through the buffer.
        if cfg!(target_endian = "little") && !is_wide {
            if let (DType::F32, Ok(values)) = (self.to, bytemuck::try_cast_slice_mut(output)) {
                widen(self.from, input, values);
                return Ok(());
            }
            if let (DType::F32, Ok(values)) = (self.from, bytemuck::try_cast_slice(input)) {
                return self.narrow(values, output);
            }
        }

        let (mut narrow, mut wide) = ([0f32; CHUNK], [0f64; CHUNK]);
        let inputs = input.chunks(chunk_bytes(self.from));
        for (input, output) in inputs.zip(output.chunks_mut(chunk_bytes(self.to))) {
            let len = input.len() / self.from.block_bytes() * self.from.block_len();
            let (narrow, wide) = (&mut narrow[..len], &mut wide[..len]);
            if is_wide {
                widen_to_f64(self.from, input, wide);
                match self.to {
                    DType::F64 => {
                        store(wide, output, f64::to_le_bytes);
                        continue;
                    }
                    DType::F16 | DType::BF16 => float::convert(wide, narrow, float::f64_to_f32_odd),
                    _ => float::convert(wide, narrow, |x| x as f32),
                }
                if let Some((&x, _)) =
                    wide.iter().zip(&*narrow).find(|(x, y)| x.is_finite() && y.is_infinite())
                {
                    self.overflow(x)?;
                }
            } else {
                widen(self.from, input, narrow);
            }
            self.narrow(narrow, output)?;
        }
        Ok(())
    }

    /// Like [`run`](Self::run), for an output that is all of `bytes` and an input that is its part
    /// from `start` on. Going forwards, the output never overtakes the input that is still to read.
    pub(crate) fn run_in_place(&self, bytes: &mut [u8], start: usize) -> Result<()> {
        let (input_step, output_step) = (chunk_bytes(self.from), chunk_bytes(self.to));
        let len = bytes.len();
        let mut input = Vec::with_capacity(input_step);
        for (from, to) in (start..len).step_by(input_step).zip((0..len).step_by(output_step)) {
            bytes[from..len.min(from + input_step)].clone_into(&mut input);
            self.run(&input, &mut bytes[to..len.min(to + output_step)])?;
        }
        Ok(())
    }

    fn narrow(&self, values: &[f32], output: &mut [u8]) -> Result<()> {
        // The smallest magnitude that rounds to infinity.
        let too_large = match self.to {
            DType::F16 => {
                float::f32_to_f16_slice(values, output.as_chunks_mut().0);
                65520.0
            }
            DType::BF16 => {
                store(values, output, |x| half::bf16::from_f32(x).to_le_bytes());
                f32::from_bits(0x7f7f_8000)
            }
            DType::Block(block) => {
                return match block.encode {
                    _ if float::any_between(values, f32::INFINITY.to_bits(), u32::MAX) => Err(Error::new(
                        ErrorKind::OutOfRange,
                        format!("it holds NaN or Inf, which {} cannot store", self.to),
                    )
                    .with_help("the checkpoint is probably damaged; inspecting its statistics counts such values")),
                    Some(encode) if encode(values, output) => Ok(()),
                    _ => Err(Error::new(
                        ErrorKind::OutOfRange,
                        format!("its values are too large for {}", self.to),
                    )
                    .with_help("use bf16, which has the range of f32")),
                };
            }
            DType::F64 => {
                store(values, output, |x| f64::from(x).to_le_bytes());
                return Ok(());
            }
            _ => {
                store(values, output, f32::to_le_bytes);
                return Ok(());
            }
        };
        if float::any_between(values, too_large.to_bits(), f32::INFINITY.to_bits()) {
            let first = values.iter().find(|x| x.is_finite() && x.abs() >= too_large);
            self.overflow(first.copied().unwrap_or(too_large).into())?;
        }
        Ok(())
    }

    fn overflow(&self, value: f64) -> Result<()> {
        if self.allow_overflow {
            return Ok(());
        }
        let wider = if self.to == DType::F16 {
            "bf16, which has the range of f32"
        } else {
            "a wider dtype"
        };
        Err(Error::new(
            ErrorKind::OutOfRange,
            format!("the value {value:e} overflows {} to infinity", self.to),
        )
        .with_help(format!("use {wider}, or pass `options.allow_overflow`")))
    }
}

fn chunk_bytes(dtype: DType) -> usize {
    CHUNK / dtype.block_len() * dtype.block_bytes()
}

fn load<const N: usize, T>(input: &[u8], values: &mut [T], decode: impl Fn([u8; N]) -> T) {
    float::convert(input.as_chunks().0, values, decode);
}

fn store<const N: usize, T: Copy>(values: &[T], output: &mut [u8], encode: impl Fn(T) -> [u8; N]) {
    float::convert(values, output.as_chunks_mut().0, encode);
}

fn widen(from: DType, input: &[u8], values: &mut [f32]) {
    match from {
        DType::F32 => load(input, values, f32::from_le_bytes),
        DType::BF16 => {
            load(input, values, |bytes| f32::from_bits(u32::from(u16::from_le_bytes(bytes)) << 16))
        }
        DType::F16 => float::f16_to_f32_slice(input.as_chunks().0, values),
        DType::Block(block) => block.decode.into_iter().for_each(|decode| decode(input, values)),
        DType::F8E4M3 => float::convert(input, values, float::e4m3_to_f32),
        fp8 => {
            let table = float::fp8_table(fp8);
            load(input, values, |[byte]| table[usize::from(byte)]);
        }
    }
}

fn widen_to_f64(from: DType, input: &[u8], values: &mut [f64]) {
    match from {
        DType::Bool | DType::U8 => load(input, values, |bytes| u8::from_le_bytes(bytes).into()),
        DType::I8 => load(input, values, |bytes| i8::from_le_bytes(bytes).into()),
        DType::U16 => load(input, values, |bytes| u16::from_le_bytes(bytes).into()),
        DType::I16 => load(input, values, |bytes| i16::from_le_bytes(bytes).into()),
        DType::U32 => load(input, values, |bytes| u32::from_le_bytes(bytes).into()),
        DType::I32 => load(input, values, |bytes| i32::from_le_bytes(bytes).into()),
        DType::U64 => load(input, values, |bytes| u64::from_le_bytes(bytes) as f64),
        DType::I64 => load(input, values, |bytes| i64::from_le_bytes(bytes) as f64),
        _ => load(input, values, f64::from_le_bytes),
    }
}
