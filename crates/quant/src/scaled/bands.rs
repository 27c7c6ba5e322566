//! A quantised weight's three lazy tensors, which are made a band of rows at a time.

use std::ops::Range;
use std::sync::Arc;

use tensorferry_store::{Buffer, DType, Operation, Result, Tensor, Tile};

use super::grid::Grid;
use super::kernels::{self, Band, Kernel};
use super::{Block, Codes, Format, Offset, Quantised, Scale, cache, peak};
use crate::Importance;

/// The values in a band, if its rows are read in order. As `f32`, they fit the second-level cache.
const BAND_VALUES: usize = 1 << 16;

/// What the three tensors share. Their inputs are the values, and then the unit or the peak.
struct Weight {
    id: u64,
    format: Format,
    importance: Option<Importance>,
    /// The rows and columns of each matrix.
    shape: [usize; 2],
    block: [usize; 2],
    band_rows: usize,
}

#[derive(Clone, Copy, PartialEq)]
enum Part {
    Codes,
    Scales,
    Offsets,
}

pub(super) fn tensors(
    values: Tensor,
    format: Format,
    importance: Option<Importance>,
    unit: Option<&Tensor>,
) -> Result<Quantised> {
    let (stack, shape) = values.shape().split_at(values.shape().len() - 2);
    let (shape, mut inputs) = ([shape[0], shape[1]], vec![values.clone()]);
    let block = format.block_in(shape);
    // A transposed source is read in squares, so its bands are taller.
    let mut band_rows =
        values.regions(BAND_VALUES).next().map_or(1, |first| first[stack.len()].len());
    if format.block == Block::Tensor {
        inputs.push(peak(&inputs)?);
    } else {
        band_rows = band_rows.next_multiple_of(block[0]);
        if let Some(unit) = unit {
            inputs.push(unit.cast(DType::F32)?.reshape(&[1])?);
        }
    }
    let weight =
        Arc::new(Weight { id: cache::new_weight(), format, importance, shape, block, band_rows });

    let grid = [stack, &[shape[0].div_ceil(block[0]), shape[1].div_ceil(block[1])]].concat();
    let part = |part, dtype, shape: &[usize]| {
        let operation = Parts { weight: weight.clone(), part, row_axis: stack.len() };
        Tensor::computed(dtype, shape, inputs.clone(), operation)
    };
    let codes = match format.codes {
        Codes::I8 => DType::I8,
        Codes::Fp8 => DType::F8E4M3,
        Codes::Integer(_) | Codes::Fp4 => DType::U8,
    };
    // A float scale is exactly one of its type already, so the cast only stores it.
    let floats = |which| part(which, DType::F32, &grid)?.cast(format.scale_dtype());
    Ok(Quantised {
        codes: part(Part::Codes, codes, values.shape())?,
        scales: match format.scale {
            Scale::Float(_) => floats(Part::Scales)?,
            Scale::PowerOfTwo | Scale::Fp8 => part(Part::Scales, format.scale_dtype(), &grid)?,
        },
        offsets: match format.offset {
            Offset::None => None,
            Offset::Bias => Some(floats(Part::Offsets)?),
            Offset::ZeroPoint => Some(part(Part::Offsets, DType::U8, &grid)?),
        },
    })
}

struct Parts {
    weight: Arc<Weight>,
    part: Part,
    row_axis: usize,
}

/// One band of one matrix of a stack.
struct Place {
    /// The matrix's number, and its index on each outer axis.
    matrix: usize,
    stack: Vec<Range<usize>>,
    rows: Range<usize>,
}

impl Place {
    fn read(&self, values: &Tensor, columns: &Range<usize>) -> Result<Buffer<f32>> {
        values.read_region(&[&self.stack[..], &[self.rows.clone(), columns.clone()]].concat())
    }
}

impl Operation for Parts {
    fn fill(&self, inputs: &[Tensor], tile: Tile<'_>) -> Result<()> {
        let weight = &*self.weight;
        let given = inputs.get(1).map(Tensor::to_vec::<f32>).transpose()?.map(|one| one[0]);
        let is_whole = weight.format.block == Block::Tensor;
        let kernel = Kernel {
            grid: Grid::new(weight.format, given.filter(|_| !is_whole).unwrap_or(1.0)),
            columns: weight.shape[1],
            block: weight.block,
            may_clip: given.is_some() && !is_whole,
        };
        let of_tensor =
            given.filter(|_| is_whole).map(|peak| kernel.scale_of_tensor(peak)).transpose()?;
        let (stack, matrix) = tile.region.split_at(self.row_axis);
        let (rows, columns) = (&matrix[0], &matrix[1]);
        let row_bytes = tile.bytes.len()
            / tile.region[..=self.row_axis].iter().map(Range::len).product::<usize>();

        let rows_in_one = if self.part == Part::Codes { 1 } else { weight.block[0] };
        for (at, bytes) in tile.bytes.chunks_mut(rows.len() * row_bytes).enumerate() {
            let step = self.grain(self.row_axis);
            for (first, bytes) in rows.clone().step_by(step).zip(bytes.chunks_mut(step * row_bytes))
            {
                let first = first * rows_in_one;
                let place = place(
                    stack,
                    inputs[0].shape(),
                    at,
                    first..weight.shape[0].min(first + weight.band_rows),
                );
                let mut values = None;
                let searched;
                let band = match &of_tensor {
                    Some(band) => band,
                    None => {
                        searched = weight.band(kernel, &inputs[0], &place, &mut values)?;
                        &searched
                    }
                };
                if self.part != Part::Codes {
                    self.store(band, kernel, columns, bytes);
                    continue;
                }
                let values = match values.filter(|_| columns.len() == weight.shape[1]) {
                    Some(values) => values,
                    None => place.read(&inputs[0], columns)?,
                };
                kernel.encode(band, &values, columns, bytes);
            }
        }
        Ok(())
    }

    fn grain(&self, axis: usize) -> usize {
        match self.part {
            _ if axis != self.row_axis => 1,
            Part::Codes => self.weight.band_rows,
            Part::Scales | Part::Offsets => self.weight.band_rows.div_ceil(self.weight.block[0]),
        }
    }
}

impl Parts {
    /// Writes these `columns` of the band's scales or offsets.
    fn store(&self, band: &Band, kernel: Kernel, columns: &Range<usize>, bytes: &mut [u8]) {
        let (format, blocks_in_row) =
            (self.weight.format, kernel.columns.div_ceil(kernel.block[1]));
        let row_bytes = bytes.len() / (band.scales.len() / blocks_in_row);
        for (row, bytes) in bytes.chunks_mut(row_bytes).enumerate() {
            let blocks = row * blocks_in_row + columns.start..row * blocks_in_row + columns.end;
            let scales = &band.scales[blocks.clone()];
            match (self.part, format.scale, format.offset) {
                (Part::Offsets, _, Offset::ZeroPoint) => {
                    for ((byte, scale), offset) in
                        bytes.iter_mut().zip(scales).zip(&band.offsets[blocks])
                    {
                        *byte = (0.5 - offset / scale) as u8;
                    }
                }
                (Part::Offsets, ..) => store_floats(&band.offsets[blocks], bytes),
                (_, Scale::Float(_), _) => store_floats(scales, bytes),
                (_, Scale::Fp8, _) => kernels::e4m3(scales, kernel.grid.unit, bytes),
                (_, Scale::PowerOfTwo, _) => {
                    for (byte, scale) in bytes.iter_mut().zip(scales) {
                        *byte = (scale.to_bits() >> 23) as u8;
                    }
                }
            }
        }
    }
}

impl Weight {
    /// The scales of a band. If they have to be searched for, its values are left in `read`.
    fn band(
        &self,
        kernel: Kernel,
        values: &Tensor,
        place: &Place,
        read: &mut Option<Buffer<f32>>,
    ) -> Result<Arc<Band>> {
        let ([rows, columns], [height, width]) = (self.shape, self.block);
        let key = (self.id, place.matrix * rows + place.rows.start);
        cache::get(key, place.rows.len().div_ceil(height) * columns.div_ceil(width), || {
            let importance = self.importance.as_ref().map(|all| all.of_matrix(place.matrix));
            let is_measured = self.importance.as_ref().is_some_and(Importance::is_measured);
            kernel.scales(
                read.insert(place.read(values, &(0..columns))?),
                importance.as_deref(),
                is_measured,
            )
        })
    }
}

/// These `rows` of the `at`th matrix of a region, which has the ranges `stack` on the outer axes of `shape`.
fn place(stack: &[Range<usize>], shape: &[usize], at: usize, rows: Range<usize>) -> Place {
    let matrix = crate::weighted::matrix_index(stack, shape, at);
    let (mut indexes, mut rest) = (stack.to_vec(), matrix);
    for (index, extent) in indexes.iter_mut().zip(shape).rev() {
        *index = rest % extent..rest % extent + 1;
        rest /= extent;
    }
    Place { matrix, stack: indexes, rows }
}

fn store_floats(values: &[f32], bytes: &mut [u8]) {
    for (bytes, value) in bytes.as_chunks_mut().0.iter_mut().zip(values) {
        *bytes = value.to_le_bytes();
    }
}
