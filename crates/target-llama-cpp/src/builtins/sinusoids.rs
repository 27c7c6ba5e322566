//! Whisper's fixed positions, which Qwen's audio encoders compute and llama.cpp reads from the file.

use tensorferry_store::{DType, Error, Operation, Result, Tensor, Tile};

/// The slowest wave is this many times as long as the fastest.
const LONGEST_TIMESCALE: f64 = 10_000.0;

/// `size` holds the table's rows and columns. A row is one position: its sines, then its cosines.
pub(super) fn table(size: &Tensor) -> Result<Tensor> {
    if size.shape() != [2] {
        return Err(Error::invalid("sinusoids need two values: the positions and the width"));
    }
    let size = size.cast(DType::F32)?.to_vec::<f32>()?;
    let (positions, width) = (size[0], size[1]);
    if positions < 1.0 || positions.fract() != 0.0 || width < 4.0 || width % 2.0 != 0.0 {
        return Err(Error::invalid(format!(
            "sinusoids need a whole number of positions and an even width of 4 or more, \
             and these are {positions} and {width}"
        )));
    }
    let shape = [positions as usize, width as usize];
    Tensor::computed(DType::F32, &shape, Vec::new(), Sinusoids { waves: shape[1] / 2 })
}

struct Sinusoids {
    waves: usize,
}

impl Sinusoids {
    fn at(&self, position: usize, column: usize) -> f64 {
        let share = (column % self.waves) as f64 / (self.waves - 1) as f64;
        let angle = position as f64 / LONGEST_TIMESCALE.powf(share);
        if column < self.waves { angle.sin() } else { angle.cos() }
    }
}

impl Operation for Sinusoids {
    fn fill(&self, _: &[Tensor], tile: Tile<'_>) -> Result<()> {
        let (positions, columns) = (tile.region[0].clone(), tile.region[1].clone());
        tile.fill_as(|values: &mut [f32]| {
            for (row, position) in values.chunks_mut(columns.len()).zip(positions) {
                for (value, column) in row.iter_mut().zip(columns.clone()) {
                    *value = self.at(position, column) as f32;
                }
            }
            Ok(())
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn of(size: &[f32]) -> Result<Tensor> {
        table(&Tensor::from_vec(size.to_vec(), &[size.len()])?)
    }

    #[test]
    fn a_region_has_its_own_positions_and_waves() {
        let corner = of(&[1500.0, 4.0]).unwrap().region(&[1499..1500, 1..4]).unwrap();
        let expected = [0.1499f64.sin(), 1499f64.cos(), 0.1499f64.cos()].map(|x| x as f32);
        assert_eq!(corner.to_vec::<f32>().unwrap(), expected);
    }

    #[test]
    fn refuses_a_size_that_is_no_table() {
        let sizes: [&[f32]; 6] =
            [&[4.0], &[0.0, 4.0], &[1.5, 4.0], &[3.0, 2.0], &[3.0, 5.0], &[f32::NAN, 4.0]];
        for size in sizes {
            assert!(of(size).unwrap_err().message().contains("sinusoids need"), "{size:?}");
        }
    }
}
