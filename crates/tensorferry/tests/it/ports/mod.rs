//! The ports, on the tensors of their models' real classes, which `tests/fixtures/ports` lists.

mod blip2;
mod eva;
mod internvl;
mod otter;
mod paligemma;

use tensorferry::{Report, Result, TensorMap, TensorStore};

use crate::{Scratch, model, repository};

/// A model with the names and shapes of a fixture.
fn real(fixture: &str) -> TensorMap {
    let file = repository(&format!("crates/tensorferry/tests/fixtures/ports/{fixture}.txt"));
    let mut lines = String::new();
    for line in std::fs::read_to_string(file).unwrap().lines() {
        let Some((before, rest)) = line.split_once("{0..") else {
            lines += &format!("{line}\n");
            continue;
        };
        let (last, after) = rest.split_once('}').unwrap();
        for layer in 0..=last.parse().unwrap() {
            lines += &format!("{before}{layer}{after}\n");
        }
    }
    model(1, &lines)
}

/// The tensors for whose names `rename` gives a new one.
fn renamed(model: &TensorMap, rename: impl Fn(&str) -> Option<String>) -> TensorMap {
    let mut renamed = TensorMap::new();
    for (name, tensor) in model.iter() {
        if let Some(name) = rename(name) {
            renamed.insert(name, tensor.clone()).unwrap();
        }
    }
    renamed
}

/// The tensors whose names do not have `part` in them.
fn without(model: &TensorMap, part: &str) -> TensorMap {
    let mut rest = model.clone();
    rest.retain(|name, _| !name.contains(part));
    rest
}

#[track_caller]
fn assert_refused(result: Result<Report>, words: &str) {
    let error = result.unwrap_err();
    assert!(error.message().contains(words), "{error}");
}

/// Leaves out one tensor after another, and returns those without which `convert` still succeeds.
fn dispensable(
    scratch: &Scratch,
    (model, file): (&TensorMap, &str),
    convert: impl Fn() -> Result<Report>,
) -> Vec<String> {
    scratch.save_over(model, file);
    convert().unwrap();
    let mut dispensable = Vec::new();
    // A rule serves every layer alike, so the first of several would only repeat the others.
    for name in model.names().filter(|name| {
        model.get(&name.replacen(".0.", ".1.", 1)).is_none() || !name.contains(".0.")
    }) {
        let mut rest = model.clone();
        rest.remove(name);
        scratch.save_over(&rest, file);
        if convert().is_ok() {
            dispensable.push(name.to_owned());
        }
    }
    dispensable
}

impl Scratch {
    fn save_over(&self, model: &TensorMap, name: &str) {
        if self.path(name).exists() {
            std::fs::remove_file(self.path(name)).unwrap();
        }
        self.save(model, name);
    }
}

/// Puts a SentencePiece tokenizer in the folder, and returns its size.
fn sentencepiece(scratch: &Scratch, folder: &str) -> usize {
    let pieces =
        std::fs::read(crate::repository("crates/vocab/tests/fixtures/llama/tokenizer.model"))
            .unwrap();
    // A further protobuf field, as Gemma's has: a `normalizer_spec` with an empty character map, and
    // `add_dummy_prefix` and `remove_extra_whitespaces` off.
    scratch.write(
        &format!("{folder}/tokenizer.model"),
        [&pieces[..], b"\x1a\x06\x12\x00\x18\x00\x20\x00"].concat(),
    );
    let folder = tensorferry::store::LocalFolder::new(scratch.path(folder));
    tensorferry_vocab::Vocab::read(&folder, &Default::default()).unwrap().len()
}
