//! From a band's values to its scales, and from both to its codes.

use std::ops::Range;

use fearless_simd::prelude::*;
use tensorferry_store::{Error, ErrorKind, Result};

use super::Offset;
use super::grid::{Grid, Minifloat};
use super::search::Batch;
use crate::encode::lanes::{LANES, Lanes, splat};

/// The scales and offsets of some whole rows of blocks.
#[derive(Debug, Default)]
pub(super) struct Band {
    /// In the values' own unit.
    pub(super) scales: Vec<f32>,
    /// Empty if the format has none.
    pub(super) offsets: Vec<f32>,
}

impl Band {
    #[inline(always)]
    fn extend<S: Simd>(
        &mut self,
        grid: Grid,
        (scales, offsets): (Lanes<S>, Lanes<S>),
        count: usize,
    ) {
        self.scales.extend_from_slice(&scales.as_slice()[..count]);
        if grid.format.offset != Offset::None {
            self.offsets.extend_from_slice(&offsets.as_slice()[..count]);
        }
    }
}

/// How a matrix is cut into blocks, and what their numbers can be.
#[derive(Clone, Copy)]
pub(super) struct Kernel {
    pub(super) grid: Grid,
    pub(super) columns: usize,
    pub(super) block: [usize; 2],
    /// Whether a value beyond the format's range is clipped, as it is where the unit is not ours to choose.
    pub(super) may_clip: bool,
}

impl Kernel {
    /// The scales for whole rows of `values`.
    pub(super) fn scales(
        self,
        values: &[f32],
        importance: Option<&[f32]>,
        is_measured: bool,
    ) -> Result<Band> {
        let width = self.block[1];
        let is_searched = self.grid.format.is_searched()
            && width.is_multiple_of(LANES)
            && self.columns.is_multiple_of(width);
        fearless_simd::dispatch!(crate::cpu::level(), simd => {
            if is_searched {
                self.check(extremes(simd, values))?;
                Ok(self.search(simd, values, importance, is_measured))
            } else {
                self.span(simd, values)
            }
        })
    }

    /// The one scale of a tensor whose largest magnitude is `peak`.
    pub(super) fn scale_of_tensor(self, peak: f32) -> Result<Band> {
        Self { columns: 2, block: [1, 2], ..self }.scales(&[-peak, peak], None, false)
    }

    #[inline(always)]
    fn search<S: Simd>(
        self,
        simd: S,
        values: &[f32],
        importance: Option<&[f32]>,
        is_measured: bool,
    ) -> Band {
        let (len, mut band) = (self.block[1], Band::default());
        let mut batch = Batch::new(simd, len);
        for (index, groups) in values.chunks(LANES * len).enumerate() {
            batch.load(groups, importance, index * LANES * len % self.columns);
            band.extend(self.grid, batch.search(self.grid, is_measured), groups.len() / len);
        }
        band
    }

    /// Gives each block the scale that just spans it.
    #[inline(always)]
    fn span<S: Simd>(self, simd: S, values: &[f32]) -> Result<Band> {
        let [height, width] = self.block;
        let (mut lows, mut highs) = (Vec::new(), Vec::new());
        for rows in values.chunks(height * self.columns) {
            let first = lows.len();
            lows.resize(first + self.columns.div_ceil(width), f32::INFINITY);
            highs.resize(lows.len(), f32::NEG_INFINITY);
            for row in rows.chunks(self.columns) {
                for (block, run) in (first..).zip(row.chunks(width)) {
                    let (low, high) = self.check(extremes(simd, run))?;
                    (lows[block], highs[block]) = (lows[block].min(low), highs[block].max(high));
                }
            }
        }
        let mut band = Band::default();
        for (lows, highs) in lows.chunks(LANES).zip(highs.chunks(LANES)) {
            let spanning = self.grid.spanning(padded(simd, lows, 0.0), padded(simd, highs, 0.0));
            band.extend(self.grid, self.grid.storable(spanning), lows.len());
        }
        Ok(band)
    }

    #[inline(always)]
    fn check(self, extremes: Option<(f32, f32)>) -> Result<(f32, f32)> {
        let Some((low, high)) = extremes else { return Err(not_finite()) };
        if high.max(-low) > self.grid.range() && !self.may_clip {
            let error =
                Error::new(ErrorKind::OutOfRange, "its values are too large for the type's scales");
            return Err(error.with_help("leave this tensor in bf16, which has the range of f32"));
        }
        Ok((low, high))
    }

    /// Encodes these `columns` of the band's rows. `values` and `codes` have only those.
    pub(super) fn encode(
        self,
        band: &Band,
        values: &[f32],
        columns: &Range<usize>,
        codes: &mut [u8],
    ) {
        let [height, width] = self.block;
        let blocks_in_row = self.columns.div_ceil(width);
        fearless_simd::dispatch!(crate::cpu::level(), simd => {
            let rows = values.chunks(columns.len()).zip(codes.chunks_mut(columns.len()));
            for (row, (values, codes)) in rows.enumerate() {
                let mut start = columns.start;
                for block in start / width..columns.end.div_ceil(width) {
                    let end = columns.end.min((block + 1) * width);
                    let run = start - columns.start..end - columns.start;
                    let at = row / height * blocks_in_row + block;
                    let offset = band.offsets.get(at).copied().unwrap_or(0.0);
                    self.encode_run(simd, &values[run.clone()], [band.scales[at], offset], &mut codes[run]);
                    start = end;
                }
            }
        });
    }

    #[inline(always)]
    fn encode_run<S: Simd>(
        self,
        simd: S,
        values: &[f32],
        [scale, offset]: [f32; 2],
        codes: &mut [u8],
    ) {
        let per_step = 1.0 / scale;
        let ((whole, rest), (whole_codes, last_codes)) =
            (values.as_chunks(), codes.as_chunks_mut());
        for (values, codes) in whole.iter().zip(whole_codes) {
            *codes =
                bytes(self.grid.encode((Lanes::load_array(simd, *values) - offset) * per_step));
        }
        if !rest.is_empty() {
            let last = bytes(self.grid.encode((padded(simd, rest, 0.0) - offset) * per_step));
            last_codes.copy_from_slice(&last[..rest.len()]);
        }
    }
}

/// The bits of a scale that is exactly an E4M3.
pub(super) fn e4m3(scales: &[f32], unit: f32, bits: &mut [u8]) {
    fearless_simd::dispatch!(crate::cpu::level(), simd => {
        for (scales, bits) in scales.chunks(LANES).zip(bits.chunks_mut(LANES)) {
            let all = bytes(Minifloat::E4M3.encode(padded(simd, scales, 0.0) / unit, 0x80));
            bits.copy_from_slice(&all[..scales.len()]);
        }
    });
}

/// The least and the greatest value, unless one is NaN or infinite.
#[inline(always)]
pub(super) fn extremes<S: Simd>(simd: S, values: &[f32]) -> Option<(f32, f32)> {
    let (whole, rest) = values.as_chunks::<LANES>();
    let first =
        if rest.is_empty() { splat(simd, values[0]) } else { padded(simd, rest, values[0]) };
    let (mut low, mut high, mut is_finite) = (first, first, first.abs().simd_le(f32::MAX));
    for &values in whole {
        let values = Lanes::load_array(simd, values);
        (low, high) = (low.min(values), high.max(values));
        is_finite &= values.abs().simd_le(f32::MAX);
    }
    if !is_finite.all_true() {
        return None;
    }
    // Adding zero makes a negative zero positive, on which processors' minimums differ.
    Some((low.reduce_min() + 0.0, high.reduce_max() + 0.0))
}

pub(super) fn not_finite() -> Error {
    Error::new(ErrorKind::OutOfRange, "it holds NaN or Inf, which cannot be quantised").with_help(
        "the checkpoint is probably damaged; inspecting its statistics counts such values",
    )
}

#[inline(always)]
fn padded<S: Simd>(simd: S, values: &[f32], fill: f32) -> Lanes<S> {
    let mut all = [fill; LANES];
    all[..values.len()].copy_from_slice(values);
    Lanes::load_array(simd, all)
}

#[inline(always)]
fn bytes<S: Simd>(codes: fearless_simd::i32x16<S>) -> [u8; LANES] {
    let (halves, _) = codes.narrow(codes).split();
    let (bytes, _) = halves.narrow(halves).split();
    bytes.to_bytes().to_array()
}
