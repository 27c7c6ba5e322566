//! Merging an adapter into its base.
//!
//! The order is the one in which the adapted model computes: whole tensors take their places, then
//! trained tokens take their rows, and then the products are added.

use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;

use tensorferry_store::text::{count, folded_list};
use tensorferry_store::{DType, Error, Model, Notice, Result, Tensor, TensorStore};

use super::compare::{are_equal, is_untrained};
use super::fit::{self, Change};
use super::head::{self, NewHead};
use super::names::{Names, misfit};
use super::vocabulary::{Tie, Vocabulary};
use super::{Adapter, Difference, TokenRows, Whole, tokenizer};
use crate::arithmetic::{PanelCache, add_product, add_scaled, finite, matrix_shape, normalise};
use crate::unquantised;

/// What a tensor's origin says of each thing that an adapter can do to it.
const LORA: &str = "merge LoRA";
const DORA: &str = "merge DoRA";
const REPLACED: &str = "from the adapter";
const TOKENS: &str = "trained tokens";

/// The code with which a reverse recipe says that it gives other weights than the original's, though
/// they compute the same.
const FOLDED: &str = "check:folded";

/// `model` with `adapter` merged into it: [`Adapter::read`], and then [`Adapter::merge_into`].
pub fn merge_adapter(model: Model, adapter: &Model, scale: f64) -> Result<Model> {
    Adapter::read(adapter)?.merge_into(model, scale)
}

/// Whether an adapter has been merged into the tensor `name`, or into one that it was made from.
fn is_merged(model: &Model, name: &str) -> bool {
    let steps = model.trace(&[name]).steps;
    steps.iter().any(|step| [LORA, DORA, REPLACED, TOKENS].contains(&step.as_str()))
}

/// Whether an adapter has added a change to the tensor `name`, and not only replaced it or its rows.
pub fn has_product(model: &Model, name: &str) -> bool {
    model.trace(&[name]).steps.iter().any(|step| [LORA, DORA].contains(&step.as_str()))
}

/// The dtype to write a changed tensor in. Quantising it as it was would round most of the change away.
pub(super) fn dtype_after(before: DType) -> Option<DType> {
    if before.is_quantised() {
        return Some(DType::F16);
    }
    Some(before).filter(|dtype| dtype.is_plain_float())
}

impl Adapter {
    /// `base` with this adapter merged into it. A quantised base is dequantised first; of a GGUF,
    /// only the tensors that change are, to `f16`.
    ///
    /// `scale` multiplies the products. Tensors that the adapter has whole are taken as they are.
    pub fn merge_into(&self, base: Model, scale: f64) -> Result<Model> {
        let mut base = unquantised(base)?;
        merge(&mut base, self, scale).map_err(|error| error.in_file(self.source.path()))?;
        Ok(base)
    }
}

fn merge(model: &mut Model, adapter: &Adapter, scale: f64) -> Result<()> {
    for (key, expected) in &adapter.expects {
        if model.metadata().get(key) != Some(expected) {
            return Err(misfit(format!("it is for a base whose `{key}` is {expected}")));
        }
    }
    if let Some(folded) = model.notices.iter().find(|notice| notice.code() == FOLDED) {
        let why = &folded.message;
        let message = format!("{why}, so an adapter does not fit them; merge it into the original");
        model.notify(Notice::inexact(message).with_code("adapter-base-folded"));
    }
    let vocabulary = Vocabulary::split_tie(model, adapter)?;
    let names = Names::of(model)?;
    let adapter = &fit::within(adapter, &names)?;
    let path = adapter.source.path();
    model.adopt_notices(path, &adapter.source);
    let (changed, cache) = (HashSet::new(), Arc::default());
    let mut merger = Merger { model, path, names, vocabulary, changed, cache };

    let heads = merger.replace_wholes(&adapter.wholes)?;
    merger.replace_token_rows(&adapter.token_rows)?;
    let changes = fit::changes(merger.model, &merger.names, &adapter.pairs)?;
    for stack in changes.chunk_by(|one, next| one.tensor == next.tensor) {
        merger.add(stack, scale).map_err(|error| error.in_tensor(&stack[0].tensor))?;
    }
    for difference in &adapter.differences {
        let added = merger.add_difference(difference, scale);
        added.map_err(|error| error.in_tensor(&difference.name))?;
    }
    merger.settle_vocabulary(adapter.keeps_tie)?;

    let Merger { names, vocabulary, changed, .. } = merger;
    let text = format!("merged the adapter {path} into {}", count(changed.len(), "tensor"));
    model.notify(Notice::note(text).with_code("adapter-merged"));
    let has_magnitudes = adapter.pairs.iter().any(|pair| pair.magnitudes.is_some());
    if scale != 1.0
        && (has_magnitudes || !adapter.wholes.is_empty() || !adapter.token_rows.is_empty())
    {
        let text =
            "the scale does not weigh the tensors, rows and magnitudes that the adapter has whole";
        model.notify(Notice::note(text).with_code("adapter-scale-partial"));
    }
    head::describe(model, adapter, &names, &heads)?;
    // An adapter with a runtime's names lies among that runtime's files, which are not its own.
    if adapter.runtime.is_none() {
        tokenizer::take(model, &adapter.source, vocabulary.rows(model))?;
    }
    Ok(())
}

struct Merger<'a> {
    model: &'a mut Model,
    /// The adapter's.
    path: &'a str,
    names: Names,
    vocabulary: Vocabulary,
    /// The tensors that were changed, and not along with one that they are tied to.
    changed: HashSet<String>,
    cache: Arc<PanelCache>,
}

impl Merger<'_> {
    /// Returns those of the tensors that the base's config does not describe.
    fn replace_wholes(&mut self, wholes: &[Whole]) -> Result<Vec<NewHead>> {
        // What was not trained as a copy is both sides of a tie, so it goes under the copies.
        let (copies, originals): (Vec<_>, Vec<_>) = wholes.iter().partition(|whole| whole.is_copy);
        self.part_if_saved_apart(&originals)?;
        let earlier = self.model.clone();
        let (mut heads, mut overwritten) = (Vec::new(), Vec::new());
        for whole in originals.into_iter().chain(copies) {
            let shape = whole.tensor.shape();
            let Some(name) = self.names.find(&whole.name)?.map(str::to_owned) else {
                if !whole.is_head() {
                    return Err(misfit(format!("the base has no `{}`", whole.name)));
                }
                self.replace(&whole.name, whole)?;
                heads.push(NewHead { name: whole.name.clone(), is_added: true });
                continue;
            };

            let old = self.model.tensor(&name)?;
            if is_merged(&earlier, &name) && !is_untrained(&whole.tensor, &old)? {
                // peft saves the frozen embedding beside its pair, which is not to undo the last adapter's.
                if is_as_it_was_read(&earlier, &name, &whole.tensor)? {
                    continue;
                }
                overwritten.push(name.clone());
            }
            if self.can_replace(&name, old.shape(), shape) {
                self.replace(&name, whole)?;
                if !whole.is_copy {
                    self.share(&name)?;
                }
            } else if whole.is_head() && !self.vocabulary.spans(&name, &[]) {
                self.replace(&name, whole)?;
                heads.push(NewHead { name, is_added: false });
            } else {
                let old = old.shape();
                return Err(misfit(format!("its `{name}` is {shape:?}, and the base's {old:?}")));
            }
        }
        if !overwritten.is_empty() {
            let message = format!(
                "{} replaces {}, so what an earlier adapter changed there is lost, unless this one \
                 was trained on top of that",
                self.path,
                folded_list(overwritten)
            );
            self.model.notify(Notice::incomplete(message).with_code("adapter-overwrites"));
        }
        Ok(heads)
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
            && !are_equal(one, other)?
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
            let dtype = self.model.dtype_of(name).and_then(dtype_after);
            let values = finite(&whole.tensor, self.path, &whole.source)?;
            self.model.set(name, values, dtype.unwrap_or(whole.tensor.dtype()));
        } else {
            self.model.tensors.set(name, whole.tensor.clone());
        }
        self.changed.insert(name.to_owned());
        self.model.record(name, sources, REPLACED);
        Ok(())
    }

    fn replace_token_rows(&mut self, all: &[TokenRows]) -> Result<()> {
        let mut names = Vec::new();
        for rows in all {
            names.push(self.replace_rows(rows).map_err(|error| error.in_tensor(&rows.source))?);
        }
        match &self.vocabulary.tie {
            Some(tie) if names.contains(&tie.embedding) => self.share(&tie.embedding.clone()),
            _ => Ok(()),
        }
    }

    /// Returns the name of the tensor that has the rows.
    fn replace_rows(&mut self, trained: &TokenRows) -> Result<String> {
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
        self.model.record(&name, &[&name, &trained.source], TOKENS);
        Ok(name)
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
            if !(scale as f32).is_finite() {
                return Err(Error::invalid(format!("an adapter cannot be weighed by {scale}")));
            }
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
        let step = if first.magnitudes.is_some() { DORA } else { LORA };
        self.model.record(name, &sources, step);

        if let Some((name, bias)) = &first.bias {
            self.add_bias(name, bias, first.scale * weight)?;
            self.model.record(name, &[std::slice::from_ref(name), &first.sources].concat(), step);
        }
        Ok(())
    }

    fn add_difference(&mut self, difference: &Difference, weight: f64) -> Result<()> {
        let name = self.names.require(&difference.name)?.to_owned();
        let (old, values) = (self.values(&name)?, &difference.values);
        let (shape, given) = (old.shape(), values.shape());
        if given.first() != shape.first() || values.element_count() != old.element_count() {
            return Err(misfit(format!("{given:?} cannot be added to `{name}`, of {shape:?}")));
        }
        let scale = difference.scale * weight;
        if !(scale as f32).is_finite() {
            return Err(Error::invalid(format!("an adapter cannot be weighed by {scale}")));
        }
        self.set(&name, &add_scaled(&old, &values.reshape(shape)?, scale as f32)?)?;
        self.model.record(
            &name,
            &[std::slice::from_ref(&name), &difference.sources].concat(),
            LORA,
        );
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
        if !tensor.dtype().is_real() {
            let message = format!("the base's `{name}` is {}, and has no scales", tensor.dtype());
            return Err(Error::unsupported(message).with_help("give the base's whole folder"));
        }
        tensor.cast(DType::F32)
    }

    /// Puts `values` in the model, to be written in the dtype of the tensor that they replace.
    fn set(&mut self, name: &str, values: &Tensor) -> Result<()> {
        let dtype = self.model.dtype_of(name).and_then(dtype_after);
        self.model.set(name, values.clone(), dtype.unwrap_or(values.dtype()));
        self.changed.insert(name.to_owned());
        Ok(())
    }
}

/// Whether `saved` is what the tensor `name` was in the model's file, before any step.
fn is_as_it_was_read(model: &Model, name: &str, saved: &Tensor) -> Result<bool> {
    let sources = model.trace(&[name]).sources;
    for name in [name].into_iter().chain(sources.first().map(String::as_str)) {
        if let Some(original) = model.checkpoint().tensors.get(name) {
            return is_untrained(saved, &original);
        }
    }
    Ok(false)
}
