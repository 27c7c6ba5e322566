//! llama-imatrix's files.
//!
//! An importance matrix records, for each weight matrix of a model, the mean square of the input
//! that each of its columns met while the model read some text. An error in a column counts in
//! proportion to that. A stack of experts has such a row of numbers for each expert.

mod dat;

use std::collections::BTreeMap;
use std::sync::Arc;

use tensorferry_store::{Error, Limit, Limits, Result, Source, TensorStore, Value};

/// An importance matrix, read whole.
#[derive(Clone, Debug, Default)]
pub struct Imatrix {
    energies: BTreeMap<String, Arc<[f32]>>,
    dataset: Option<String>,
    chunks: u32,
}

impl Imatrix {
    /// A matrix for tensors of these names and shapes, in which all columns count alike.
    pub fn alike<'a>(tensors: impl Iterator<Item = (&'a str, &'a [usize])>) -> Self {
        let (mut matrix, mut by_len) = (Self::default(), BTreeMap::<usize, Arc<[f32]>>::new());
        for (name, shape) in tensors {
            if let [stack @ .., _, columns] = shape {
                let len = stack.iter().product::<usize>() * columns;
                let ones = by_len.entry(len).or_insert_with(|| vec![1.0; len].into());
                matrix.energies.insert(name.to_owned(), ones.clone());
            }
        }
        matrix
    }
    /// Reads the GGUF form, which has a `NAME.in_sum2` and a `NAME.counts` for each tensor.
    pub fn from_store(store: &dyn TensorStore, limits: &Limits) -> Result<Self> {
        let entries = store.entries()?;
        let tensors: BTreeMap<_, _> = entries.into_iter().collect();
        let (mut matrix, mut bytes, mut has_idle_entries) = (Self::default(), 0u64, false);
        for (full_name, sums) in &tensors {
            let Some(name) = full_name.strip_suffix(".in_sum2") else { continue };
            let Some(counts) = tensors.get(format!("{name}.counts").as_str()) else {
                return Err(damaged(name, "has sums but no counts"));
            };
            let (len, experts) = (sums.element_count(), counts.element_count());
            if len == 0 || !len.is_multiple_of(experts) {
                return Err(damaged(name, &format!("has {len} sums for {experts} counts")));
            }
            // Tensors may share their bytes, so the file's size is no bound.
            bytes = bytes.saturating_add(len.saturating_mul(4));
            limits.check(Limit::Expansion, bytes)?;

            let (mut energies, counts) = (sums.to_vec::<f32>()?, counts.to_vec::<f32>()?);
            // A tensor that no token reached has not been measured.
            if counts.iter().all(|&count| count == 0.0) {
                has_idle_entries = true;
                continue;
            }
            let experts = energies.chunks_mut((len / experts) as usize);
            for (sums, count) in experts.zip(counts) {
                for sum in sums {
                    // An expert that no token was sent to has columns that count alike.
                    *sum = if count == 0.0 { 1.0 } else { *sum / count };
                }
            }
            matrix.insert(name, energies)?;
        }
        if matrix.energies.is_empty() && has_idle_entries {
            return Err(not_a_matrix("all its counts are zero, so no text was measured"));
        }
        if matrix.energies.is_empty() {
            return Err(not_a_matrix("it has no tensor whose name ends in `.in_sum2`"));
        }

        let metadata = store.metadata();
        if let Some(Value::Array(datasets)) = metadata.get("imatrix.datasets")
            && let Some(first) = datasets.get(0)
        {
            matrix.dataset = first.as_str().map(str::to_owned);
        }
        matrix.chunks =
            metadata.get("imatrix.chunk_count").and_then(Value::as_integer).unwrap_or(0);
        Ok(matrix)
    }

    /// Reads the older form, which is usually called `imatrix.dat`.
    pub fn from_dat(source: Arc<dyn Source>, limits: &Limits) -> Result<Self> {
        dat::read(source, limits)
    }

    /// The mean square of the input to each column of a tensor, for one expert after another.
    pub fn get(&self, name: &str) -> Option<&Arc<[f32]>> {
        self.energies.get(name)
    }

    /// The tensors that it knows, in alphabetical order.
    pub fn names(&self) -> impl ExactSizeIterator<Item = &str> {
        self.energies.keys().map(String::as_str)
    }

    /// The name of the text that it was made from.
    pub fn dataset(&self) -> Option<&str> {
        self.dataset.as_deref()
    }

    /// How many chunks of that text were read, or zero if the file does not say.
    pub fn chunks(&self) -> u32 {
        self.chunks
    }

    fn insert(&mut self, name: &str, energies: Vec<f32>) -> Result<()> {
        if let Some(bad) = energies.iter().find(|energy| !energy.is_finite() || **energy < 0.0) {
            return Err(damaged(name, &format!("has {bad} as a mean square")));
        }
        if self.energies.insert(name.to_owned(), energies.into()).is_some() {
            return Err(damaged(name, "is there twice"));
        }
        Ok(())
    }
}

fn damaged(name: &str, problem: &str) -> Error {
    Error::malformed(format!("the importance matrix's entry {problem}"))
        .in_tensor(name)
        .with_help("make the matrix again with llama-imatrix")
}

fn not_a_matrix(reason: &str) -> Error {
    Error::malformed(format!("this is not an importance matrix: {reason}"))
        .with_help("`options.imatrix` takes the .gguf or .dat file that llama-imatrix writes")
}
