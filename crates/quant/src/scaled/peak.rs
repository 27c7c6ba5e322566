//! The largest magnitude in some tensors, for a scale that they share.

use std::sync::{Condvar, Mutex, PoisonError};

use tensorferry_store::{DType, Error, ErrorKind, Operation, Region, Result, Tensor, Tile};

use super::kernels::{extremes, not_finite};

/// The values that a thread looks at in one go.
const TILE: usize = 1 << 18;
/// The peak of tensors that are all zeros. Its reciprocal is finite.
const LEAST: f32 = 1e-20;

/// A tensor of one `f32`: the largest magnitude in `tensors`, and never zero.
///
/// It is worked out when it is first read, by all the threads that are then waiting for it.
pub fn peak(tensors: &[Tensor]) -> Result<Tensor> {
    let inputs = tensors.iter().map(|tensor| tensor.cast(DType::F32)).collect::<Result<_>>()?;
    Tensor::computed(DType::F32, &[1], inputs, Peak::default())
}

#[derive(Default)]
struct Peak {
    pass: Mutex<Pass>,
    progress: Condvar,
}

#[derive(Default)]
struct Pass {
    /// What no thread has taken yet, each with its input's number. `None` before the pass.
    left: Option<Box<dyn Iterator<Item = (usize, Region)> + Send>>,
    busy: usize,
    peak: f32,
    failure: Option<(ErrorKind, String)>,
}

impl Operation for Peak {
    fn fill(&self, inputs: &[Tensor], tile: Tile<'_>) -> Result<()> {
        let lock = || self.pass.lock().unwrap_or_else(PoisonError::into_inner);
        let mut pass = lock();
        while pass.failure.is_none()
            && let Some((input, region)) = pass.left.get_or_insert_with(|| regions(inputs)).next()
        {
            pass.busy += 1;
            drop(pass);
            let found = peak_in(&inputs[input], &region);
            pass = lock();
            pass.busy -= 1;
            self.progress.notify_all();
            match found {
                Ok(peak) => pass.peak = pass.peak.max(peak),
                Err(error) => {
                    pass.failure = Some((error.kind(), error.message().to_owned()));
                    return Err(error);
                }
            }
        }
        let pass = self
            .progress
            .wait_while(pass, |pass| pass.busy > 0)
            .unwrap_or_else(PoisonError::into_inner);
        if let Some((kind, message)) = &pass.failure {
            return Err(Error::new(*kind, message));
        }
        tile.bytes.copy_from_slice(&pass.peak.max(LEAST).to_le_bytes());
        Ok(())
    }
}

fn regions(inputs: &[Tensor]) -> Box<dyn Iterator<Item = (usize, Region)> + Send> {
    let of_each: Vec<_> = inputs.iter().map(|input| input.regions(TILE)).enumerate().collect();
    Box::new(of_each.into_iter().flat_map(|(input, all)| all.map(move |region| (input, region))))
}

fn peak_in(tensor: &Tensor, region: &Region) -> Result<f32> {
    let values = tensor.read_region::<f32>(region)?;
    let found = fearless_simd::dispatch!(crate::cpu::level(), simd => extremes(simd, &values));
    let (low, high) = found.ok_or_else(not_finite)?;
    Ok(high.max(-low))
}
