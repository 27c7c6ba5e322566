//! Makes a table of indexes `i32`, which is the only type that ggml looks rows up by.

use tensorferry_store::{DType, Error, Operation, Result, Tensor, Tile};

/// The operation `indexes`. No value changes: one that is not an index is an error.
pub(super) fn narrow(table: &Tensor) -> Result<Tensor> {
    Tensor::computed(DType::I32, table.shape(), vec![table.cast(DType::F64)?], Narrow)
}

struct Narrow;

impl Operation for Narrow {
    fn fill(&self, inputs: &[Tensor], tile: Tile<'_>) -> Result<()> {
        let values = inputs[0].read_region::<f64>(tile.region)?;
        tile.fill_as(|indexes: &mut [i32]| {
            for (index, &value) in indexes.iter_mut().zip(&*values) {
                *index = value as i32;
                if *index < 0 || f64::from(*index) != value {
                    return Err(Error::malformed(format!("a table of indexes holds {value}")));
                }
            }
            Ok(())
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn narrowed(values: Vec<f64>) -> Result<Vec<i32>> {
        narrow(&Tensor::from_vec(values, &[2])?)?.to_vec()
    }

    #[test]
    fn keeps_indexes_and_refuses_other_numbers() {
        assert_eq!(narrowed(vec![0.0, 2_147_483_647.0]).unwrap(), [0, i32::MAX]);
        for value in [-1.0, 0.5, 2_147_483_648.0, f64::NAN] {
            let error = narrowed(vec![1.0, value]).unwrap_err();
            assert!(error.message().contains(&format!("holds {value}")), "{error}");
        }
    }
}
