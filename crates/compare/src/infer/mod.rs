//! Writing the recipe from one layout of a model to another.
//!
//! The matcher's links become [`drafts`], each a rule for one layer's tensors. [`generalise`] folds
//! those over the layers, and [`rules`] writes them down. The recipe is then run on A and compared
//! with B, so what its comments claim has been measured.

mod drafts;
mod generalise;
mod metadata;
mod operation;
mod rules;

use tensorferry_llama_cpp::builtins;
use tensorferry_remap::{Inputs, Recipe, RecipeBuilder, Setting};
use tensorferry_store::text::{count, fold, folded_list};
use tensorferry_store::{Workers, confirm_reads};

use self::drafts::Drafter;
use super::entry::{Entry, entries};
use super::matcher::{self, Evidence, Link};
use super::measure::{Measure, Tolerance};
use super::movement::Movement;
use crate::numbers::map_in_source_order;
use tensorferry_store::{DType, Error, Model, Result, TensorMap, TensorStore};

/// The options of [`infer()`].
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct InferOptions {
    /// The threads that read and compare, and what cancels them.
    pub workers: Workers,
}

/// A recipe that was worked out from two models, and how well it did on them.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Inference {
    /// The recipe. Its comments say what the fields below do.
    pub recipe: Recipe,
    /// The tensors of B that the recipe makes, but not with exactly B's dtype and values.
    pub inexact: Vec<String>,
    /// The tensors of B that it does not make.
    pub unexplained: Vec<String>,
}

/// Given one model in two layouts, writes the recipe that turns `a` into `b`, and checks it
/// against `b`.
///
/// Tensors are matched by their values, so `a` should be trained or at least random.
pub fn infer(a: &Model, b: &Model, options: &InferOptions) -> Result<Inference> {
    let workers = &options.workers;
    let (in_a, in_b) = (entries(a)?, entries(b)?);
    let links = matcher::link(&in_a, &in_b, &[], workers)?;
    if links.is_empty() {
        let message = format!("none of its tensors has the values of one in {}", a.path());
        let help = "give the same weights in two layouts, such as a model and its official port";
        return Err(Error::invalid(message).in_file(b.path()).with_help(help));
    }

    let (builder, dropped) = write_rules(&Drafter { a: &in_a, b: &in_b, workers }, &links, b)?;
    let mut builder = metadata::add_hyperparameters(builder, a, b);
    let mut remarks = Vec::new();
    let embedding = links.iter().find(|link| in_b[link.b].name.text == "token_embd.weight");
    if let Some(call) = metadata::tokenizer(a, b, embedding.map(|link| &in_a[link.a])) {
        let with_tokenizer = builder.clone().set("builtins", call);
        match run(&with_tokenizer, a) {
            Ok(_) => builder = with_tokenizer,
            Err(error) => {
                let reason = error.message().lines().next().unwrap_or("");
                remarks.push(format!("It writes no tokenizer: {reason}."));
            }
        }
    }

    let Shortfall { inexact, unexplained } = shortfall(&run(&builder, a)?, &in_b, workers)?;
    confirm_reads(in_a.iter().chain(&in_b).map(|entry| &entry.tensor))?;
    let mut checks = Vec::from_iter(metadata::same_config(a, b));
    if !unexplained.is_empty() {
        let names = folded_list(&unexplained).replace("${", "$ {");
        let warning = format!("this recipe does not make {names}");
        checks.push(Setting::table([("that", false.into()), ("warning", warning.into())]));
    }
    if !checks.is_empty() {
        builder = builder.set("check", checks);
    }

    let exact = in_b.len() - inexact.len() - unexplained.len();
    let mut comments = vec![
        format!("Inferred from {} and {}.", a.path(), b.path()),
        format!("Checked: it reproduces {exact} of {} exactly.", count(in_b.len(), "tensor")),
    ];
    comments.extend(remarks);
    comments.extend(listing("Made, but not with exactly the same values:", &inexact));
    comments.extend(listing("Not explained, and so not made:", &unexplained));
    comments.extend(listing("Used by no rule, and so dropped:", &dropped));
    let guessed = links.iter().filter(|link| link.evidence != Evidence::Values);
    let guessed: Vec<&str> = guessed.map(|link| in_b[link.b].name.text).collect();
    comments.extend(listing("Matched by name, because their values say too little:", &guessed));
    for comment in comments {
        builder = builder.comment(comment);
    }
    Ok(Inference { recipe: builder.build()?, inexact, unexplained })
}

/// A recipe with the rules and dtypes that make `b`, and the tensors of A that it drops.
fn write_rules(
    drafter: &Drafter<'_>,
    links: &[Link],
    b: &Model,
) -> Result<(RecipeBuilder, Vec<String>)> {
    let target = |link: &Link| drafter.b[link.b].tensor.dtype();
    let changes_dtype = |link: &Link| drafter.a[link.a].tensor.dtype() != target(link);
    let mut usual_dtype = None;
    if let Some(main) = b.main_dtype()
        && links.iter().any(changes_dtype)
    {
        usual_dtype = metadata::dtype_name(main, b.metadata());
    }
    let cast = |link: &Link| {
        let is_needed = match usual_dtype {
            Some(usual) => usual != target(link).name(),
            None => changes_dtype(link),
        };
        let is_plain = matches!(target(link), DType::F16 | DType::BF16 | DType::F32 | DType::F64);
        if is_needed && is_plain { Some(target(link)) } else { None }
    };
    let (drafts, dropped) = drafter.drafts(links, cast)?;

    let mut builder = Recipe::builder();
    if let Some(name) = usual_dtype {
        builder = builder.set("dtype", format!("'{name}'"));
    }
    if links.iter().any(|link| matches!(link.fit.relation.movement, Movement::GatherQkv { .. })) {
        builder = builder.var(operation::QKV, 3);
    }
    for rule in rules::write(generalise::generalise(&drafts, drafter.a)) {
        builder = builder.rule(rule);
    }
    Ok((builder, dropped))
}

/// The lazy tensors that the recipe makes from `a`.
fn run(builder: &RecipeBuilder, a: &Model) -> Result<TensorMap> {
    Ok(builder.build()?.apply(&Inputs::new(a), &builtins())?.into_model()?.tensors)
}

/// The tensors of B that a recipe makes otherwise, and those that it does not make.
#[derive(Default)]
struct Shortfall {
    inexact: Vec<String>,
    unexplained: Vec<String>,
}

fn shortfall(made: &TensorMap, wanted: &[Entry<'_>], workers: &Workers) -> Result<Shortfall> {
    let (mut shortfall, mut pairs) = (Shortfall::default(), Vec::new());
    for entry in wanted {
        match made.get(entry.name.text) {
            Some(made) => pairs.push((made, entry)),
            None => shortfall.unexplained.push(entry.name.text.to_owned()),
        }
    }
    let exact = map_in_source_order(
        &pairs,
        |(made, wanted)| [made, &wanted.tensor],
        workers,
        |(made, Entry { tensor: wanted, .. })| {
            if (made.dtype(), made.shape()) != (wanted.dtype(), wanted.shape()) {
                return Ok(false);
            }
            let measure = Measure::of(made, wanted, Tolerance::default(), workers)?;
            Ok(measure.is_some_and(|measure| !measure.exceeds))
        },
    )?;
    for ((_, entry), is_exact) in pairs.iter().zip(exact) {
        if !is_exact {
            shortfall.inexact.push(entry.name.text.to_owned());
        }
    }
    Ok(shortfall)
}

/// Lines of comment: the title and the folded names, or nothing if there are no names.
fn listing(title: &str, names: &[impl AsRef<str>]) -> Vec<String> {
    if names.is_empty() {
        return Vec::new();
    }
    let mut lines = vec![title.to_owned()];
    for (name, ..) in fold(names.iter().map(|name| (name, ()))) {
        lines.push(format!("  {name}"));
    }
    lines
}
