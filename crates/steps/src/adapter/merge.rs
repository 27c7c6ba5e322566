//! Merging an adapter into its base.
//!
//! The order is the one in which the adapted model computes: whole tensors take their places, then
//! trained tokens take their rows, and then the products are added.

use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;

use tensorferry_store::text::{count, folded_list};
use tensorferry_store::{DType, Error, Notice, Result, Tensor, TensorStore};

use super::config::Config;
use super::contents::{Contents, TokenRows, Whole};
use super::fit::{self, Change};
use super::names::{Names, misfit};
use super::vocabulary::{self, Tie, Vocabulary};
use crate::arithmetic::{PanelCache, add_product, matrix_shape, normalise};
use crate::{dequantize, quantisation};
use tensorferry_store::Model;

/// `model` with `adapter` merged into it. A quantised model is dequantised first.
///
/// `scale` multiplies the adapter's products. Tensors that it has whole are taken as they are.
pub fn merge_adapter(mut model: Model, adapter: &Model, scale: f64) -> Result<Model> {
    if !scale.is_finite() {
        return Err(Error::invalid(format!("an adapter cannot be weighed by {scale}")));
    }
    if quantisation(&model)?.is_some() {
        model = dequantize(model)?;
    }
    merge(&mut model, adapter, scale).map_err(|error| error.in_file(adapter.path()))?;
    Ok(model)
}

fn merge(model: &mut Model, adapter: &Model, scale: f64) -> Result<()> {
    let config = Config::read(adapter)?;
    let contents = Contents::read(adapter, &config)?;
    model.adopt_notices(adapter.path(), adapter);
    let vocabulary = Vocabulary::split_tie(model, &contents)?;
    let names = Names::of(model)?;
    let mut merger =
        Merger { model, names, vocabulary, changed: HashSet::new(), cache: Arc::default() };

    merger.replace_wholes(&contents.wholes)?;
    for rows in &contents.token_rows {
        merger.replace_rows(rows).map_err(|error| error.in_tensor(&rows.source))?;
    }
    let changes = fit::changes(merger.model, &merger.names, &config, &contents)?;
    let is_same_stack = |one: &Change, next: &Change| next.expert > Some(0) && one.expert.is_some();
    for stack in changes.chunk_by(is_same_stack) {
        merger.add(stack, scale).map_err(|error| error.in_tensor(&stack[0].tensor))?;
    }
    merger.settle_vocabulary(config.keeps_tie)?;

    let changed = count(merger.changed.len(), "tensor");
    let text = format!("merged the adapter {} into {changed}", adapter.path());
    model.notify(Notice::note(text).with_code("adapter-merged"));
    if scale != 1.0 && !(contents.wholes.is_empty() && contents.token_rows.is_empty()) {
        let text = "the scale does not weigh the tensors and rows that the adapter has whole";
        model.notify(Notice::note(text).with_code("adapter-scale-partial"));
    }
    vocabulary::take_tokenizer(model, adapter)
}

struct Merger<'a> {
    model: &'a mut Model,
    names: Names,
    vocabulary: Vocabulary,
    /// The tensors that were changed, and not along with one that they are tied to.
    changed: HashSet<String>,
    cache: Arc<PanelCache>,
}

impl Merger<'_> {
    fn replace_wholes(&mut self, wholes: &[Whole]) -> Result<()> {
        // What was not trained as a copy is both sides of a tie, so it goes under the copies.
        let (copies, originals): (Vec<_>, Vec<_>) = wholes.iter().partition(|whole| whole.is_copy);
        self.part_if_saved_apart(&originals)?;
        let mut new_heads = Vec::new();
        for whole in originals.into_iter().chain(copies) {
            let old = match self.names.find(&whole.name)? {
                Some(name) => Some((name.to_owned(), self.model.tensors.tensor(name)?)),
                None => None,
            };
            let shape = whole.tensor.shape();
            // A head for a new task is the one thing that the base need not have.
            let is_head = whole.is_copy && !whole.name.split('.').any(is_number);
            match old {
                Some((name, old)) if self.can_replace(&name, old.shape(), shape) => {
                    self.replace(&name, whole)?;
                    if !whole.is_copy {
                        self.share(&name)?;
                    }
                }
                Some((name, _)) if is_head && !self.vocabulary.spans(&name, &[]) => {
                    self.replace(&name, whole)?;
                    new_heads.push(name);
                }
                None if is_head => {
                    self.replace(&whole.name, whole)?;
                    new_heads.push(whole.name.clone());
                }
                Some((name, old)) => {
                    let old = old.shape();
                    return Err(misfit(format!(
                        "its `{name}` is {shape:?}, and the base's {old:?}"
                    )));
                }
                None => return Err(misfit(format!("the base has no `{}`", whole.name))),
            }
        }
        if !new_heads.is_empty() {
            let text = format!(
                "the adapter brings {}, which the base's config does not describe; load the result \
                 with the class and the labels that it was trained with",
                folded_list(new_heads)
            );
            self.model.notify(Notice::warning(text).with_code("adapter-new-head"));
        }
        Ok(())
    }

    /// Both sides of a tie may be saved. If they differ, the trainer had untied them.
    fn part_if_saved_apart(&mut self, originals: &[&Whole]) -> Result<()> {
        let mut sides = Vec::new();
        for whole in originals {
            if let Some(name) = self.names.find(&whole.name)?
                && self.vocabulary.is_tied(name)
            {
                sides.push((name.to_owned(), &whole.tensor));
            }
        }
        if let [(_, one), (_, other)] = sides[..]
            && !super::are_equal(one, other)?
        {
            self.changed.extend(sides.into_iter().map(|(name, _)| name));
        }
        Ok(())
    }

    /// Only the number of tokens may change.
    fn can_replace(&self, name: &str, old: &[usize], new: &[usize]) -> bool {
        old == new || (self.vocabulary.spans(name, old) && old.get(1..) == new.get(1..))
    }

    fn replace(&mut self, name: &str, whole: &Whole) -> Result<()> {
        let sources = std::slice::from_ref(&whole.source);
        if whole.tensor.dtype().is_float() {
            self.set(name, &whole.tensor)?;
        } else {
            self.model.tensors.set(name, whole.tensor.clone());
            self.changed.insert(name.to_owned());
        }
        self.model.record(name, sources, "from the adapter");
        Ok(())
    }

    fn replace_rows(&mut self, trained: &TokenRows) -> Result<()> {
        let name = self.names.require(&format!("{}.weight", trained.module))?.to_owned();
        let (table, rows) = (self.values(&name)?, trained.rows.cast(DType::F32)?);
        let [size, width] = matrix_shape(&table)?;
        let places: BTreeMap<_, _> = trained.tokens.iter().copied().zip(0..).collect();
        if rows.shape() != [trained.tokens.len(), width] || places.keys().any(|&id| id >= size) {
            let (given, tokens) = (rows.shape(), "`trainable_token_indices`");
            return Err(misfit(format!("{given:?} at {tokens} is not in [{size}, {width}]")));
        }
        let (mut pieces, mut next) = (Vec::new(), 0);
        for (token, place) in places {
            pieces.extend([table.slice(0, next..token)?, rows.slice(0, place..place + 1)?]);
            next = token + 1;
        }
        pieces.push(table.slice(0, next..size)?);
        self.set(&name, &Tensor::concat(&pieces, 0)?)?;
        self.model.record(&name, &[&name, &trained.source], "trained tokens");
        // peft gives a tied head the same rows.
        self.share(&name)
    }

    /// Adds the changes to one tensor: one for a matrix, or one for each expert of a stack.
    fn add(&mut self, changes: &[Change], weight: f64) -> Result<()> {
        let first = &changes[0];
        let (name, old) = (&first.tensor, self.values(&first.tensor)?);
        let mut matrices = Vec::new();
        for change in changes {
            let shape = [change.left.shape()[0], change.right.shape()[1]];
            let matrix = match change.expert {
                Some(expert) => old.slice(0, expert..expert + 1)?.reshape(&shape)?,
                None => old.reshape(&shape)?,
            };
            let (factors, scale) = ([&change.left, &change.right], change.scale * weight);
            let mut sum = add_product(&matrix, factors, scale as f32, &self.cache)?;
            if let Some((axis, lengths)) = &change.magnitudes {
                sum = normalise(&sum, *axis, lengths)?;
            }
            matrices.push(sum);
        }
        let new = match &matrices[..] {
            [matrix] => matrix.clone(),
            _ => Tensor::concat(&matrices, 0)?,
        };
        self.set(name, &new.reshape(old.shape())?)?;
        let sources = [std::slice::from_ref(name), &first.sources].concat();
        let step = if first.magnitudes.is_some() { "merge DoRA" } else { "merge LoRA" };
        self.model.record(name, &sources, step);

        if let Some((name, bias)) = &first.bias {
            self.add_bias(name, bias, first.scale * weight)?;
            self.model.record(name, &[std::slice::from_ref(name), &first.sources].concat(), step);
        }
        Ok(())
    }

    /// A bias is a matrix of one row, and its change the product of 1 and such a row.
    fn add_bias(&mut self, name: &str, change: &Tensor, scale: f64) -> Result<()> {
        let old = self.values(name)?;
        if old.shape() != change.shape() {
            return Err(misfit(format!("its bias for `{name}` is {:?}", change.shape())));
        }
        let row = [1, old.element_count() as usize];
        let factors = [&Tensor::full(1f32, &[1, 1])?, &change.reshape(&row)?];
        let new = add_product(&old.reshape(&row)?, factors, scale as f32, &self.cache)?;
        self.set(name, &new.reshape(old.shape())?)
    }

    /// Gives the other side of a tie the values of `name`, unless it has changes of its own.
    fn share(&mut self, name: &str) -> Result<()> {
        if let Some(tie) = self.vocabulary.tie.as_ref().filter(|_| self.vocabulary.is_tied(name)) {
            let other = if name == tie.head { &tie.embedding } else { &tie.head };
            if !self.changed.contains(other) {
                tie.join(self.model, name)?;
                self.changed.remove(name);
            }
        }
        Ok(())
    }

    fn settle_vocabulary(&mut self, keeps_tie: bool) -> Result<()> {
        let Some(tie @ Tie { embedding, head, .. }) = &self.vocabulary.tie else {
            return self.vocabulary.settle_size(self.model);
        };
        let changed = [embedding, head].into_iter().find(|name| self.changed.contains(*name));
        if let Some(changed) = changed {
            if !keeps_tie {
                tie.undo(self.model)?;
                return self.vocabulary.settle_size(self.model);
            }
            tie.join(self.model, changed)?;
        }
        self.vocabulary.settle_size(self.model)?;
        tie.restore(self.model);
        Ok(())
    }

    /// A tensor of the model, to compute with.
    fn values(&self, name: &str) -> Result<Tensor> {
        let tensor = self.model.tensors.tensor(name)?;
        if !tensor.dtype().is_float() {
            let message = format!("the base's `{name}` is {}, and has no scales", tensor.dtype());
            return Err(Error::unsupported(message).with_help("give the base's whole folder"));
        }
        tensor.cast(DType::F32)
    }

    /// Puts `values` in the model, to be written in the dtype of the tensor that they replace.
    fn set(&mut self, name: &str, values: &Tensor) -> Result<()> {
        let old = self.model.dtype_of(name).filter(|dtype| dtype.is_plain_float());
        let dtype = old.unwrap_or(values.dtype());
        let values = if values.dtype() == dtype { values.clone() } else { values.widened()? };
        self.model.set(name, values, dtype);
        self.changed.insert(name.to_owned());
        Ok(())
    }
}

fn is_number(part: &str) -> bool {
    part.parse::<usize>().is_ok()
}
