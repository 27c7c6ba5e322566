//! Whether one model is another, converted.
//!
//! The caller converts the source again, at full precision and into the result's layout. What is
//! left between the two should then be rounding alone, and the settings should agree.
//!
//! | Module | Job |
//! |---|---|
//! | `precision` | How much rounding each of the result's types explains |
//! | `values` | One pass over a pair of tensors, and the tests that it allows |
//! | `adapters` | How much of each adapter's change the result has |
//! | `settings` | The config, the metadata and the tokenizer |

mod adapters;
mod precision;
mod settings;
mod values;

use std::collections::BTreeMap;

use serde::Serialize;
use tensorferry_store::text::{count, list};
use tensorferry_store::{
    DType, Model, Notice, Result, Tensor, TensorStore, Workers, confirm_reads,
};

use self::precision::Allowance;
pub use self::precision::Stored;
pub use self::settings::{Views, conflicting_settings};
use self::values::Pass;
use crate::numbers::map_in_source_order;

/// How the names of heads end, and those of embeddings. A tied head may be stored or left out.
const HEADS: [&str; 2] = [".output.weight", ".lm_head.weight"];
const EMBEDDINGS: [&str; 3] = [".token_embd.weight", ".embed_tokens.weight", ".wte.weight"];
/// How many wrong tensors are held against each other, to find those that changed places.
const MOST_MISPLACED: usize = 64;

/// Whether a result is its source, converted.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Verdict {
    /// Whether there are no faults.
    pub verified: bool,
    /// What is wrong.
    pub faults: Vec<Fault>,
    /// The tensors that were compared, by their type in the result.
    pub types: Vec<TypeTotal>,
    /// How many settings were compared, the tokenizer's among them.
    pub settings: usize,
    /// What the user should know, such as what could not be compared.
    pub notices: Vec<Notice>,
}

/// One thing in which a result is not its source.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Fault {
    /// The tensor or the setting, as the result calls it.
    pub name: String,
    /// What is wrong with it.
    pub cause: String,
    /// For a tensor's values, the norm of their error over that of the source's.
    pub error: Option<f64>,
}

/// How far the tensors of one type are from their sources.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct TypeTotal {
    /// The dtype or the scheme.
    pub name: String,
    /// How many tensors have it.
    pub tensors: usize,
    /// The largest of their errors' norms, each over that of its source.
    pub largest_error: f64,
}

/// The models to compare, all in one layout.
#[derive(Clone, Copy, Debug)]
pub struct Sides<'a> {
    /// The source, converted and not rounded.
    pub expected: &'a Model,
    /// For each of its adapters: what that is called, and the same without it.
    pub unmerged: &'a [(String, Model)],
    /// Whether the source was quantised, so that the result may have its codes.
    pub source_has_codes: bool,
    /// The result, dequantised.
    pub found: &'a Model,
    /// How the result was stored before that.
    pub stored: &'a Stored,
}

struct Pair<'a> {
    name: &'a str,
    expected: Tensor,
    /// Without each adapter, if that may have changed it.
    unmerged: Vec<Option<Tensor>>,
    has_product: bool,
    found: Tensor,
    allowance: Allowance,
}

impl Fault {
    fn new(name: impl Into<String>, cause: impl Into<String>) -> Self {
        Self { name: name.into(), cause: cause.into(), error: None }
    }
}

impl Verdict {
    /// The verdict on a pipeline, from that on the model in each of its folders.
    pub fn of_components(components: Vec<(&str, Self)>) -> Self {
        let mut all = Self {
            verified: true,
            faults: Vec::new(),
            types: Vec::new(),
            settings: 0,
            notices: Vec::new(),
        };
        for (folder, own) in components {
            all.verified &= own.verified;
            all.settings += own.settings;
            all.faults.extend(
                own.faults
                    .into_iter()
                    .map(|it| Fault { name: format!("{folder}/{}", it.name), ..it }),
            );
            all.types.extend(
                own.types
                    .into_iter()
                    .map(|it| TypeTotal { name: format!("{} in {folder}", it.name), ..it }),
            );
            all.notices.extend(own.notices);
        }
        all
    }
}

/// The names that only one of the models has, a tied head apart.
pub fn lone_names<'a>(a: &'a Model, b: &'a Model) -> impl Iterator<Item = &'a str> {
    let lone = |one: &'a Model, other: &'a Model| {
        one.names().filter(|name| counterpart(other, name).is_none())
    };
    lone(a, b).chain(lone(b, a))
}

/// The name of the tensor of `model` that stands for `name`.
fn counterpart<'a>(model: &'a Model, name: &'a str) -> Option<&'a str> {
    if model.get(name).is_some() {
        return Some(name);
    }
    if !is_head(name) {
        return None;
    }
    model.names().find(|name| ends_in(name, &EMBEDDINGS))
}

fn is_head(name: &str) -> bool {
    ends_in(name, &HEADS)
}

fn ends_in(name: &str, endings: &[&str]) -> bool {
    endings.iter().any(|it| name.ends_with(it) || name == &it[1..])
}

/// Compares every tensor and setting.
pub fn verify(sides: Sides<'_>, views: Views<'_>, workers: &Workers) -> Result<Verdict> {
    let (mut faults, mut notices) = (Vec::new(), Vec::new());
    let pairs = pairs(sides, &mut faults)?;
    let pass =
        |pair: &Pair<'_>| Pass::over(pair, workers).map_err(|error| error.in_tensor(pair.name));
    let passes = map_in_source_order(&pairs, |pair| [&pair.expected, &pair.found], workers, pass)?;

    let (mut types, mut wrong) = (BTreeMap::new(), Vec::new());
    for (pair, pass) in pairs.iter().zip(&passes) {
        let (tensors, largest): &mut (usize, f64) = types.entry(&*pair.allowance.name).or_default();
        (*tensors, *largest) = (*tensors + 1, largest.max(pass.relative_error()));
        wrong.extend(pass.fault(&pair.allowance).map(|cause| (pair, cause, pass.relative_error())));
    }
    faults.extend(adapters::faults(sides, &pairs, &passes, &mut notices));
    let others: Vec<_> =
        wrong.iter().filter(|it| it.2 > 0.5).take(MOST_MISPLACED).map(|it| it.0).collect();
    for (pair, mut cause, error) in wrong {
        if others.iter().any(|other| other.name == pair.name)
            && let Some(other) = values::origin_among(pair, &others)?
        {
            cause = format!("it has the values of {other}");
        }
        faults.push(Fault { error: Some(error), ..Fault::new(pair.name, cause) });
    }
    confirm_reads(pairs.iter().flat_map(|pair| [&pair.expected, &pair.found]))?;

    notices.extend(blind_spot(&pairs));
    let settings = settings::compare(sides.expected, sides.found, views, &mut faults, &mut notices);
    let types = types.into_iter().map(|(name, (tensors, largest_error))| TypeTotal {
        name: name.to_owned(),
        tensors,
        largest_error,
    });
    Ok(Verdict { verified: faults.is_empty(), faults, types: types.collect(), settings, notices })
}

fn pairs<'a>(sides: Sides<'a>, faults: &mut Vec<Fault>) -> Result<Vec<Pair<'a>>> {
    let Sides { expected, found, stored, .. } = sides;
    let only_expected = expected.names().filter(|name| found.get(name).is_none());
    let mut pairs = Vec::new();
    for name in found.names().chain(only_expected) {
        let (source, result) = match (counterpart(expected, name), counterpart(found, name)) {
            (Some(source), Some(result)) => (source, result),
            (None, _) => {
                faults.push(Fault::new(name, "the source has nothing for it"));
                continue;
            }
            (_, None) => {
                faults.push(Fault::new(name, "it is missing"));
                continue;
            }
        };
        let (right, tensor) = (expected.tensor(source)?, found.tensor(result)?);
        // Some writers of GGUF leave out axes of one.
        let extents =
            |tensor: &Tensor| Vec::from_iter(tensor.shape().iter().copied().filter(|&it| it != 1));
        if extents(&right) != extents(&tensor) {
            faults.push(Fault::new(
                name,
                format!("it is {:?}, and should be {:?}", tensor.shape(), right.shape()),
            ));
            continue;
        }
        let reshaped = |it: Tensor| match it.shape() == tensor.shape() {
            true => Ok(it),
            false => it.cast(DType::F32)?.reshape(tensor.shape()),
        };
        let mut unmerged = Vec::new();
        for (_, model) in sides.unmerged {
            let differs =
                |it: &Tensor| it.shape() == right.shape() && it.identity() != right.identity();
            unmerged.push(model.get(source).filter(differs).map(reshaped).transpose()?);
        }
        pairs.push(Pair {
            name,
            allowance: stored.allowance(expected, source, found, result)?,
            unmerged,
            has_product: tensorferry_steps::adapter::has_product(expected, source),
            expected: reshaped(right)?,
            found: tensor,
        });
    }
    Ok(pairs)
}

/// What the user should know of the types whose codes need not be the nearest.
fn blind_spot(pairs: &[Pair<'_>]) -> Option<Notice> {
    let blind =
        pairs.iter().filter(|pair| pair.allowance.bits.is_some() && !pair.allowance.is_nearest);
    let mut names: Vec<_> = blind.map(|pair| &*pair.allowance.name).collect();
    let tensors = count(names.len(), "tensor");
    names.sort_unstable();
    names.dedup();
    let message = format!(
        "{} does not round each value by itself, so in {tensors} a change that is smaller than its noise \
         shows only if `options.lora` names it",
        list(&names)
    );
    Some(Notice::note(message).with_code("small-changes-unseen")).filter(|_| !names.is_empty())
}
