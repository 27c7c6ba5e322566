//! How much rounding each of a result's types explains.

use std::collections::HashMap;

use tensorferry_steps as steps;
use tensorferry_store::{DType, Error, Model, Result, TensorStore};

/// Two programs may add and multiply `f32` in different orders.
const ARITHMETIC: f32 = 2e-6;

/// What rounding to a tensor's type may have done to it.
#[derive(Clone, Debug)]
pub(super) struct Allowance {
    /// The type, for people.
    pub(super) name: String,
    /// A value may be off by this share of itself, and by this much besides.
    pub(super) relative: f32,
    pub(super) absolute: f32,
    /// And further by this share of its neighbours' size, if the source's values were computed.
    pub(super) computed: f32,
    /// For codes with scales: as many bits as integers would need to be as fine.
    pub(super) bits: Option<i32>,
    /// Whether each block of a row has a scale of its own.
    pub(super) has_blocks: bool,
    /// Whether each code is the nearest to its value, under a scale that 16 neighbours share.
    pub(super) is_nearest: bool,
}

/// How a result's tensors are stored, which dequantising and renaming them would hide.
#[derive(Clone, Debug, Default)]
pub struct Stored {
    /// By the name in the file. Codes that have scales beside them have their bits too.
    dtypes: HashMap<String, (DType, Option<i32>)>,
    scheme: String,
    is_nearest: bool,
}

impl Stored {
    /// `result` dequantised, and how it was stored.
    pub fn unpack(result: &Model) -> Result<(Model, Self)> {
        let mut stored = Self::default();
        let dtypes = result.tensors.iter().map(|(name, it)| (name.to_owned(), (it.dtype(), None)));
        stored.dtypes = dtypes.collect();
        let Some(scheme) = steps::scheme_of_codes(result) else {
            return Ok((result.clone(), stored));
        };
        let rounding = steps::rounding(result)?;
        if rounding == steps::Rounding::Rescaled {
            let message = format!(
                "{scheme} rescales weights and norms against each other, so they cannot be verified one by one"
            );
            return Err(Error::unsupported(message)
                .in_file(result.path())
                .with_help("compare the two models' outputs"));
        }
        (stored.scheme, stored.is_nearest) = (scheme, rounding == steps::Rounding::Nearest);

        let plain = steps::dequantize(result.clone())?;
        for (name, tensor) in &plain.tensors {
            let sources = plain.trace(&[name]).sources;
            let Some(codes) = sources.first().filter(|_| sources.len() > 1) else { continue };
            let packed = result.tensor(codes)?;
            let bits = match 8 * packed.byte_len() / tensor.element_count().max(1) {
                // These may be floats, whose largest steps are wider.
                8 if packed.dtype().is_float() || stored.scheme.contains("fp8") => 5,
                4 => 3,
                bits => bits.min(8) as i32,
            };
            stored.dtypes.insert(codes.clone(), (packed.dtype(), Some(bits)));
        }
        Ok((plain, stored))
    }

    /// For the tensor `name` of `found`, which should be the tensor `source` of `expected`.
    pub(super) fn allowance(
        &self,
        expected: &Model,
        source: &str,
        found: &Model,
        name: &str,
    ) -> Result<Allowance> {
        let (right, tensor) = (expected.tensor(source)?, found.tensor(name)?);
        let origin = found.trace(&[name]);
        let parts: Vec<_> = origin.sources.iter().filter_map(|it| self.dtypes.get(it)).collect();
        let bits = parts.iter().filter_map(|(_, bits)| *bits).min();
        let size = |dtype: &DType| 256 * dtype.block_bytes() / dtype.block_len();
        let dtype =
            parts.iter().map(|(dtype, _)| *dtype).min_by_key(size).unwrap_or(tensor.dtype());

        // Another program may have computed in the source's own dtype.
        let natural = expected.dtype_of(source).unwrap_or(right.dtype());
        let is_computed = natural != right.dtype()
            || found.dtype_of(name) != Some(tensor.dtype()) && bits.is_none();
        let mut allowance = Allowance {
            name: dtype.name().to_owned(),
            relative: 0.0,
            absolute: 0.0,
            computed: ARITHMETIC + if is_computed { 2.0 * steps_of(natural).0 } else { 0.0 },
            bits,
            has_blocks: dtype.is_quantised(),
            is_nearest: self.is_nearest,
        };
        if bits.is_some() {
            allowance.name.clone_from(&self.scheme);
        } else if dtype.is_quantised() {
            let name = dtype.name();
            let is_float = name.contains("fp4");
            allowance.bits = Some(if is_float { 3 } else { size(&dtype) as i32 / 32 });
            // The smaller ones of these choose a code for several values at once.
            allowance.is_nearest = !name.starts_with("iq") || name.starts_with("iq4");
        } else if !holds_all(dtype, right.dtype()) {
            (allowance.relative, allowance.absolute) = steps_of(dtype);
        }
        Ok(allowance)
    }
}

fn holds_all(wide: DType, narrow: DType) -> bool {
    wide == narrow
        || (wide.is_plain_float()
            && wide.block_bytes() > narrow.block_bytes()
            && !narrow.is_quantised())
}

/// A little over half of a float's step: as a share of the value, and among the least values.
fn steps_of(dtype: DType) -> (f32, f32) {
    let (mantissa, least) = match dtype {
        DType::BF16 => (7, -126),
        DType::F16 => (10, -24),
        DType::F8E4M3 => (3, -9),
        DType::F32 | DType::F64 => (23, -126),
        dtype if dtype.is_float() => (2, -9),
        _ => return (0.0, 0.0),
    };
    (0.51 * 2f32.powi(-mantissa), 0.51 * 2f32.powi(least))
}
