//! Writing the recipe from one layout of a model to another.

use tensorferry_quant::Mix;
use tensorferry_remap::{Inputs, RecipeBuilder, Setting};
use tensorferry_store::text::{count, fold, folded_list};

use super::diff::readable;
use super::drafts::drafts;
use super::matcher::{self, Link, Named};
use super::measure::{Measure, Tolerance};
use super::relation::Movement;
use super::{keys, rules};
use crate::convert::audit::main_dtype;
use crate::numbers::parallel_map;
use crate::{DType, Error, Metadata, Model, Recipe, Result, TensorMap, TensorStore, Value};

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

/// Given one model in two layouts, writes the recipe that turns `a` into `b`, and checks it against `b`.
///
/// Tensors are matched by their values, so `a` should be trained or at least random.
pub fn infer(a: &Model, b: &Model) -> Result<Inference> {
    let (in_a, in_b) = (readable(a)?, readable(b)?);
    let links = matcher::link(&in_a, &in_b)?;
    if links.is_empty() {
        return Err(Error::invalid(format!(
            "none of its tensors has the values of one in {}",
            a.path()
        ))
        .in_file(b.path())
        .with_help("give the same weights in two layouts, such as a model and its official port"));
    }

    let changes = |link: &Link| in_a[link.a].1.dtype() != in_b[link.b].1.dtype();
    let main = main_dtype(&b.checkpoint().tensors).filter(|_| links.iter().any(changes));
    let default = main.and_then(|main| dtype_name(main, b.metadata()));
    let cast = |link: &Link| {
        let dtype = in_b[link.b].1.dtype();
        let writable = matches!(dtype, DType::F16 | DType::BF16 | DType::F32 | DType::F64);
        (writable && if default.is_some() { default != Some(dtype.name()) } else { changes(link) })
            .then_some(dtype)
    };
    let (drafts, dropped) = drafts(&in_a, &in_b, &links, cast);
    let rules = rules::generalise(drafts, &in_a);
    let mut builder = default
        .iter()
        .fold(Recipe::builder(), |builder, name| builder.set("dtype", format!("'{name}'")));
    builder = rules.into_iter().fold(with_metadata(builder, a, b), RecipeBuilder::rule);

    if links.iter().any(|link| matches!(link.fit.relation.movement, Movement::Thirds { .. })) {
        // Named, since a plain 3 could not be told from three heads.
        builder = builder.var("qkv", 3);
    }

    let run = |builder: &RecipeBuilder| {
        builder
            .build()?
            .apply(&Inputs::new(a.as_input()).limits(a.limits().clone()), &crate::builtins())
    };
    let mut remarks = Vec::new();
    if let Some(tokens) = b
        .metadata()
        .get("tokenizer.ggml.tokens")
        .and_then(Value::as_array)
        .filter(|_| a.metadata().get("tokenizer.ggml.tokens").is_none())
    {
        // A fine-tune may have grown its vocabulary, so the size is its own embedding's.
        let embedding = links
            .iter()
            .find(|link| in_b[link.b].0 == "token_embd.weight")
            .map(|link| &in_a[link.a]);
        let size = match embedding {
            Some((name, tensor))
                if tensor.shape().first() == Some(&tokens.len()) && !name.contains('\'') =>
            {
                format!("shape('{name}')[0]").into()
            }
            _ => tokens.len().into(),
        };
        let call = Setting::table([
            ("call", "tokenizer".into()),
            ("args", Setting::table([("size", size)])),
        ]);
        let extended = builder.clone().set("builtins", Setting::table([("tokenizer", call)]));
        match run(&extended) {
            Ok(_) => builder = extended,
            Err(error) => remarks.push(format!(
                "It writes no tokenizer: {}.",
                error.message().lines().next().unwrap_or("")
            )),
        }
    }
    let (inexact, unexplained) = check(&run(&builder)?.outputs[0].tensors, &in_b)?;

    let unmade = (!unexplained.is_empty()).then(|| {
        let names = folded_list(&unexplained).replace("${", "$ {");
        warning_unless(false.into(), format!("this recipe does not make {names}"))
    });
    let checks: Vec<Setting> = same_config(a, b).into_iter().chain(unmade).collect();
    if !checks.is_empty() {
        builder = builder.set("check", checks);
    }

    let exact = in_b.len() - inexact.len() - unexplained.len();
    builder = builder.comment(format!("Inferred from {} and {}.", a.path(), b.path())).comment(
        format!("Checked: it reproduces {exact} of {} exactly.", count(in_b.len(), "tensor")),
    );
    builder = remarks.into_iter().fold(builder, RecipeBuilder::comment);
    let guessed = links.iter().filter(|link| link.by_name).map(|link| in_b[link.b].0.to_owned());
    for (title, names) in [
        ("Made, but not with exactly the same values:", inexact.clone()),
        ("Not explained, and so not made:", unexplained.clone()),
        ("Used by no rule, and so dropped:", dropped),
        ("Matched by name, because several tensors have these values:", guessed.collect()),
    ] {
        let rows = fold(names.iter().map(|name| (name, ())))
            .into_iter()
            .map(|(name, ..)| format!("  {name}"));
        builder = (!names.is_empty())
            .then(|| title.to_owned())
            .into_iter()
            .chain(rows)
            .fold(builder, RecipeBuilder::comment);
    }
    Ok(Inference { recipe: builder.build()?, inexact, unexplained })
}

/// What `--dtype` would call the precision of a model that is mostly of `main`.
fn dtype_name(main: DType, metadata: &Metadata) -> Option<&'static str> {
    if !main.is_quantised() {
        return Some(main.name()).filter(|_| main.block_bytes() > 1);
    }
    let file_type = metadata.get("general.file_type").and_then(Value::as_integer);
    let stated = Mix::ALL.iter().copied().find(|mix| Some(mix.file_type()) == file_type);
    stated.or_else(|| main.name().parse().ok()).map(Mix::name)
}

/// B's hyperparameters, which a fine-tune shares. Its name, licence and tokenizer are its own.
fn hyperparameters<'a>(a: &'a Model, b: &'a Model) -> impl Iterator<Item = (&'a str, &'a Value)> {
    let own = |key: &str| {
        key == "format"
            || key.ends_with(".vocab_size")
            || ["general.", "tokenizer.", "quantize."].iter().any(|start| key.starts_with(start))
    };
    let shared = move |key: &str| {
        !own(key) || key == "general.architecture" || key == "tokenizer.ggml.token_type_count"
    };
    b.metadata().iter().filter(move |(key, value)| {
        shared(key) && !key.contains("${") && a.metadata().get(key) != Some(value)
    })
}

fn warning_unless(condition: Setting, message: String) -> Setting {
    Setting::table([("that", condition), ("warning", message.into())])
}

/// Which setting a key came from would be a guess, so this only notices when one with its value has changed.
fn same_config(a: &Model, b: &Model) -> Option<Setting> {
    let written: Vec<f32> =
        hyperparameters(a, b).filter_map(|(_, value)| Some(value.as_f64()? as f32)).collect();
    let is_word = |word: &str| {
        word.starts_with(char::is_alphabetic)
            && word.chars().all(|c| c.is_ascii_alphanumeric() || c == '_')
    };
    let mut settings = keys::settings(a);
    settings.retain(|path, value| {
        path.split('.').all(is_word)
            && !path.ends_with("_token_id")
            && value
                .as_f64()
                .is_some_and(|number| number > 0.0 && written.contains(&(number as f32)))
    });
    let paths: Vec<String> = settings.keys().map(|path| format!("config.{path}")).collect();
    let values: Vec<String> = settings.values().map(ToString::to_string).collect();
    let condition = format!("not config or [{}] == [{}]", paths.join(", "), values.join(", "));
    let message = "the config differs from the one that this recipe was inferred with, so check its [metadata]";
    (!paths.is_empty()).then(|| warning_unless(condition.into(), message.to_owned()))
}

fn with_metadata(mut builder: RecipeBuilder, a: &Model, b: &Model) -> RecipeBuilder {
    for (key, value) in hyperparameters(a, b) {
        let setting = match value {
            Value::Bool(flag) => Some(Setting::from(*flag)),
            Value::String(text) => (!text.contains('\'')).then(|| format!("'{text}'").into()),
            Value::F32(_) | Value::F64(_) => {
                value.to_string().parse::<f64>().ok().map(Setting::from)
            }
            _ => value.as_integer::<i64>().map(Setting::from),
        };
        if let Some(setting) = setting {
            builder = builder.metadata(key, value.type_name(), setting);
        }
    }
    builder
}

/// The tensors of B that `made` has otherwise, and those that it lacks.
fn check(made: &TensorMap, wanted: &[Named<'_>]) -> Result<(Vec<String>, Vec<String>)> {
    let exact = parallel_map(wanted, |(name, wanted)| {
        let Some(made) = made.get(name) else { return Ok(None) };
        let comparable = made.dtype() == wanted.dtype() && made.shape() == wanted.shape();
        Ok(Some(
            comparable
                && Measure::of(&made, wanted, Tolerance::default())?
                    .is_some_and(|measure| !measure.exceeds),
        ))
    })?;
    let names = |state: Option<bool>| {
        wanted
            .iter()
            .zip(&exact)
            .filter(|(_, exact)| **exact == state)
            .map(|((name, _), _)| (*name).to_owned())
            .collect()
    };
    Ok((names(Some(false)), names(None)))
}
