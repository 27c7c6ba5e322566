//! Telling, from a sample, whether a file that exists is the one that a layout describes.

use std::collections::HashSet;

use super::Layout;
use crate::tensor::{runs, whole};
use crate::{Result, Source};

/// The most tensors that are looked at.
const TENSORS: usize = 32;
/// The elements that are looked at in each.
const ELEMENTS: usize = 1024;

impl Layout {
    /// Whether `file` has this layout's size and, in one tensor of each kind, the same few values.
    pub fn resembles(&self, file: &dyn Source) -> Result<bool> {
        if file.size() != self.size() {
            return Ok(false);
        }
        // An adapter or a type for some tensors changes those of one name in every layer.
        let mut kinds = HashSet::new();
        let mut is_new_kind = |name: &str| kinds.insert(name.replace(char::is_numeric, ""));
        let chosen = self.tensors.iter().filter(|it| is_new_kind(it.name.as_deref().unwrap_or("")));
        for placed in chosen.filter(|placed| placed.tensor.byte_len() > 0).take(TENSORS) {
            let (tensor, units) = (&placed.tensor, placed.tensor.units());
            let mut region = whole(&units);
            if let Some((row, outer)) = region.split_last_mut() {
                row.end = row.end.min(ELEMENTS.div_ceil(tensor.dtype().block_len()));
                outer.iter_mut().for_each(|axis| *axis = axis.end / 2..axis.end / 2 + 1);
            }
            let start = runs(&region, &units).next().map_or(0, |run| run.start);
            let wanted = tensor.read_region_bytes(&tensor.in_elements(&region))?;
            let mut found = vec![0; wanted.len()];
            file.read_at(
                placed.offset + (start * tensor.dtype().block_bytes()) as u64,
                &mut found,
            )?;
            if *wanted != *found {
                return Ok(false);
            }
        }
        Ok(true)
    }
}
