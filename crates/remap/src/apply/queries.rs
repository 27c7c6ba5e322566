//! The functions by which an expression asks about an input's tensors and files.

use std::sync::Arc;

use tensorferry_store::{DType, Error, Result, Source, Tensor, json};

use super::scope::Scope;
use crate::expr::{Context, Sought, Val};
use crate::inputs::{Input, MAIN};
use crate::pattern::Pattern;

const FUNCTIONS: &str = "the functions are int, float, round, abs, log, exp, min, max, str, lower, \
    replace, split, join, len, range, sum, any, all, cycle, find, numbered, without, is_list, required, \
    tied(a, b) and equal(a, b), and has(pattern), count(pattern), count_layers(prefix), shape(name), \
    dtype(name), values(name), json(path) and read(path), which take an input's name too";

impl Scope<'_> {
    pub(super) fn query(&self, function: &str, args: &[Val]) -> Result<Val> {
        let (subject, input) = match (function, args) {
            ("tied", [a, b]) => return Ok(Val::Bool(self.are_tied(a.as_text()?, b.as_text()?))),
            ("equal", [a, b]) => return self.are_equal(a.as_text()?, b.as_text()?).map(Val::Bool),
            (_, [subject]) => (subject, None),
            (_, [subject, input]) => (subject, Some(input)),
            _ => return Err(unknown(function)),
        };
        let ask: fn(&Self, &str, &str) -> Result<Val> = match function {
            "json" => Self::json_file,
            "read" => Self::text_file,
            "has" => |scope, pattern, input| Ok(Val::Bool(scope.count(pattern, input, 1)? > 0)),
            "count" => {
                |scope, pattern, input| Ok(Val::Int(scope.count(pattern, input, i64::MAX)?))
            }
            "count_layers" => |scope, prefix, input| Ok(scope.count_layers(prefix, input)),
            "shape" => |scope, name, input| scope.of_tensor(name, input, shape),
            "dtype" => |scope, name, input| {
                let dtype = |tensor: &Tensor| scope.inputs.dtype_of(input, name, tensor);
                scope.of_tensor(name, input, |tensor| Ok(Val::text(dtype(tensor).name())))
            },
            "values" => |scope, name, input| scope.of_tensor(name, input, |t| scope.values(t)),
            _ => return Err(unknown(function)),
        };
        ask(self, subject.as_text()?, input.map_or(Ok(MAIN), Val::as_text)?)
    }

    pub(super) fn json_file(&self, path: &str, input: &str) -> Result<Val> {
        match self.file(path, input)? {
            Some(file) => Ok(json::read_tree(&*file, &self.inputs.limits)?.into()),
            None => Ok(Val::missing(path)),
        }
    }

    fn text_file(&self, path: &str, input: &str) -> Result<Val> {
        let Some(file) = self.file(path, input)? else { return Ok(Val::missing(path)) };
        // It is searched, not parsed, so a stray byte in a model card does no harm.
        let bytes = file.read_vec(0, file.size().min(READ_BYTES), &self.inputs.limits)?;
        Ok(Val::text(&String::from_utf8_lossy(&bytes)))
    }

    fn file(&self, path: &str, input: &str) -> Result<Option<Arc<dyn Source>>> {
        match self.inputs.get(input).and_then(|input| input.folder.as_ref()) {
            Some(folder) => folder.open(path),
            None => Ok(None),
        }
    }

    /// The tensors that match, counted as far as `most`.
    fn count(&self, pattern: &str, input: &str, most: i64) -> Result<i64> {
        let (pattern, mut count) = (Pattern::parse(pattern)?, 0);
        for name in self.inputs.store(input).iter().flat_map(|store| store.names()) {
            count += i64::from(pattern.matches(name, &self.inputs.limits)?.is_some());
            if count == most {
                break;
            }
        }
        Ok(count)
    }

    /// By the highest number after `prefix`, so that a layer still counts if it has lost a tensor.
    fn count_layers(&self, prefix: &str, input: &str) -> Val {
        let mut count = 0;
        for name in self.inputs.store(input).iter().flat_map(|store| store.names()) {
            let segment = name.strip_prefix(prefix).and_then(|rest| rest.split('.').next());
            if let Some(Ok(index)) = segment.map(str::parse::<u32>) {
                count = count.max(i64::from(index) + 1);
            }
        }
        Val::Int(count)
    }

    fn tensor(&self, name: &str, input: &str) -> Option<Tensor> {
        self.inputs.store(input)?.get(name)
    }

    fn of_tensor(
        &self,
        name: &str,
        input: &str,
        ask: impl Fn(&Tensor) -> Result<Val>,
    ) -> Result<Val> {
        match self.tensor(name, input) {
            Some(tensor) => ask(&tensor),
            None => {
                let file = self.inputs.get(input).map_or(input, Input::path).to_owned();
                Ok(Val::Missing(Arc::new(Sought::Tensor { name: name.to_owned(), file })))
            }
        }
    }

    fn values(&self, tensor: &Tensor) -> Result<Val> {
        self.charge(tensor.element_count())?;
        // A float would round the constants of a hash.
        if tensor.dtype() == DType::I64 {
            return Ok(Val::List(tensor.to_vec::<i64>()?.into_iter().map(Val::Int).collect()));
        }
        Ok(Val::List(tensor.cast(DType::F64)?.to_vec()?.into_iter().map(Val::Float).collect()))
    }

    fn are_tied(&self, a: &str, b: &str) -> bool {
        match (self.tensor(a, MAIN), self.tensor(b, MAIN)) {
            (Some(a), Some(b)) => a.identity() == b.identity(),
            _ => false,
        }
    }

    fn are_equal(&self, a: &str, b: &str) -> Result<bool> {
        match (self.tensor(a, MAIN), self.tensor(b, MAIN)) {
            (Some(a), Some(b)) => Ok(a.identity() == b.identity() || have_same_values(&a, &b)?),
            _ => Ok(false),
        }
    }
}

pub(super) fn is_zero(tensor: &Tensor) -> Result<bool> {
    have_same_values(tensor, &Tensor::zeros(DType::F32, tensor.shape())?)
}

/// Reads them a piece at a time, as far as the first difference.
fn have_same_values(a: &Tensor, b: &Tensor) -> Result<bool> {
    const ELEMENTS: usize = 1 << 20;
    if a.shape() != b.shape() {
        return Ok(false);
    }
    let (a, b) = (a.cast(DType::F32)?, b.cast(DType::F32)?);
    for region in a.regions(ELEMENTS) {
        let (a, b) = (a.read_region::<f32>(&region)?, b.read_region::<f32>(&region)?);
        if a.iter().zip(b.iter()).any(|(a, b)| a != b && a.to_bits() != b.to_bits()) {
            return Ok(false);
        }
    }
    Ok(true)
}

/// `read` gives the start of a file, so that a long one does not use up an expression's steps.
const READ_BYTES: u64 = 64 << 10;

fn shape(tensor: &Tensor) -> Result<Val> {
    Ok(Val::List(tensor.shape().iter().map(|&extent| Val::Int(extent as i64)).collect()))
}

fn unknown(function: &str) -> Error {
    Error::invalid(format!("there is no function `{function}` for these arguments"))
        .with_help(FUNCTIONS)
}
