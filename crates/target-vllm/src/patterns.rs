//! Regular expressions that tell some modules from the rest.
//!
//! A loader matches a config against *its own* names, which are seldom the file's. vLLM wraps a model
//! in other prefixes, fuses matrices, and renames the blocks within a layer: `conv` is `short_conv`
//! there, and BERT's `attention.self` is `attention.output`. What lasts is a tower's name, a layer's
//! number, and the last part of a name. So a [`Pattern`] says as little as it can, and those first.

use std::collections::HashSet;

use indexmap::{IndexMap, IndexSet};

use crate::modules::{EXPERTS, fused, is_number};

/// A loader may put these before any name.
const WRAPPERS: [&str; 2] = ["model", "language_model"];
/// Loaders differ on what a router is called.
const ROUTER: &[&str] = &["gate", "router"];
/// What some files call the block with the experts, and what transformers makes of that.
const MOE: [&str; 2] = ["block_sparse_moe", "mlp"];
/// vLLM asks for the scheme of a block of experts by such names, whatever the file has.
const OF_AN_EXPERT: [&str; 4] = ["gate_proj", "down_proj", "w1", "w2"];

/// What is said of a module's name. Anything may stand in place of what is `None`.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
struct Pattern<'a> {
    /// One of the parts before the layer.
    within: Option<&'a str>,
    /// The name of the list of layers, and the number in it.
    layer: Option<(&'a str, &'a str)>,
    /// All the parts between the number and the last.
    middle: Option<Vec<&'a str>>,
    /// The last part, in all its spellings.
    leaf: Option<Vec<&'a str>>,
}

/// The patterns that match `module`, from the one that is likeliest to last to the strictest.
fn candidates(module: &str) -> Vec<Pattern<'_>> {
    let parts: Vec<_> = module.split('.').collect();
    let last = parts.len() - 1;
    let number = (1..parts.len()).find(|&at| is_number(parts[at]));
    let before = &parts[..number.unwrap_or(last)];
    let scopes = before.iter().filter(|part| !WRAPPERS.contains(part)).map(|part| Some(*part));
    let layer = number.map(|at| (parts[at - 1], parts[at]));
    let middle = number.and_then(|at| parts.get(at + 1..last)).map(<[_]>::to_vec);
    let leaf = Some(spellings(parts[last])).filter(|_| number != Some(last));

    let mut all = Vec::new();
    let mut add = |within, layer, middle: &Option<_>, leaf: &Option<_>| {
        all.push(Pattern { within, layer, middle: middle.clone(), leaf: leaf.clone() });
    };
    for within in scopes.clone() {
        add(within, None, &None, &None);
    }
    // The list's own name is the last of the scopes, and `layer` says it already.
    let outer = scopes.filter(|within| *within != layer.map(|(list, _)| list));
    for middle in [&None, &middle] {
        for within in [None].into_iter().chain(outer.clone()) {
            add(within, None, &None, &leaf);
            // transformers knows the experts' group by that word in its patterns.
            if parts[last] != EXPERTS {
                add(within, layer, &None, &None);
            }
            add(within, layer, middle, &leaf);
        }
    }
    all.retain(|pattern| *pattern != Pattern::default());
    all
}

fn spellings(leaf: &str) -> Vec<&str> {
    match fused(leaf) {
        Some(names) => names.to_vec(),
        None if ROUTER.contains(&leaf) => ROUTER.to_vec(),
        None => vec![leaf],
    }
}

/// Expressions that match each of `modules` and none of `others`. A block of experts is one module.
pub(crate) fn telling_apart(modules: &[&str], others: &[&str]) -> Vec<String> {
    let mut asked_for = Vec::new();
    for block in others.iter().filter(|module| module.rsplit('.').next() == Some(EXPERTS)) {
        asked_for.extend(OF_AN_EXPERT.map(|leaf| format!("{block}.0.{leaf}")));
    }
    let mut taken = HashSet::new();
    for module in others.iter().copied().chain(asked_for.iter().map(String::as_str)) {
        taken.extend(candidates(module));
        taken.extend(
            module.split('.').map(|part| Pattern { within: Some(part), ..Pattern::default() }),
        );
    }

    // Those that differ only in the layer's number are written as one.
    let mut numbers = IndexMap::<Pattern<'_>, IndexSet<&str>>::new();
    let mut whole_names = Vec::new();
    for module in modules {
        match candidates(module).into_iter().find(|pattern| !taken.contains(pattern)) {
            Some(mut pattern) => {
                let number = pattern.layer.as_mut().map(|(_, number)| std::mem::take(number));
                numbers.entry(pattern).or_default().extend(number);
            }
            None => whole_names.push(format!(r"re:{}(\..*)?$", escaped(module))),
        }
    }
    let written = numbers.iter().map(|(pattern, numbers)| expression(pattern, numbers));
    written.chain(whole_names).collect()
}

/// An expression for the whole of these layers, whatever is in them.
pub(crate) fn of_layers(numbers: &[String]) -> String {
    let pattern = Pattern { layer: Some(("layers", "")), ..Pattern::default() };
    expression(&pattern, &numbers.iter().map(String::as_str).collect())
}

fn expression(pattern: &Pattern<'_>, numbers: &IndexSet<&str>) -> String {
    let mut pieces = Vec::from_iter(pattern.within.map(escaped));
    if let Some((list, _)) = pattern.layer {
        pieces.push(format!(r"{}\.{}", escaped(list), any_of(numbers.iter().copied())));
    }
    if let Some(leaf) = &pattern.leaf {
        let mut exact = Vec::new();
        if let Some(middle) = &pattern.middle {
            exact.extend(pieces.pop());
            exact.extend(middle.iter().map(|&part| match part == MOE[0] {
                true => any_of(MOE.into_iter()),
                false => escaped(part),
            }));
        }
        exact.push(any_of(leaf.iter().copied()));
        pieces.push(exact.join(r"\."));
    }
    let is_open = pattern.leaf.as_ref().is_none_or(|leaf| leaf == &[EXPERTS]);
    let end = if is_open { r"(\..*)?$" } else { "$" };
    format!(r"re:(.*\.)?{}{end}", pieces.join(r"\.(.*\.)?"))
}

fn any_of<'a>(choices: impl Iterator<Item = &'a str>) -> String {
    let choices: Vec<_> = choices.map(escaped).collect();
    match &choices[..] {
        [only] => only.clone(),
        _ => format!("({})", choices.join("|")),
    }
}

fn escaped(name: &str) -> String {
    let mut text = String::new();
    for character in name.chars() {
        if character.is_ascii_punctuation() && character != '_' {
            text.push('\\');
        }
        text.push(character);
    }
    text
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The expressions for the first list against the second, without their common start.
    fn patterns(modules: &str, others: &str) -> Vec<String> {
        let [modules, others] = [modules, others].map(|it| Vec::from_iter(it.split_whitespace()));
        let all = telling_apart(&modules, &others);
        all.iter().map(|it| it.trim_start_matches(r"re:(.*\.)?").to_owned()).collect()
    }

    #[test]
    fn a_tower_goes_by_its_name_and_a_router_by_both_of_its_own() {
        let found = patterns(
            "model.tower.layers.0.mlp.up_proj model.layers.0.mlp.gate",
            "model.layers.0.mlp.up_proj",
        );
        assert_eq!(found, [r"tower(\..*)?$", "(gate|router)$"]);
    }

    #[test]
    fn the_block_within_a_layer_is_left_unsaid() {
        let found = patterns(
            "layers.0.conv.out_proj layers.2.conv.out_proj layers.3.mlp.w2",
            "layers.0.mlp.w2 layers.1.self_attn.out_proj layers.2.mlp.w2",
        );
        assert_eq!(found, [r"layers\.(0|2)\.(.*\.)?out_proj$", r"layers\.3(\..*)?$"]);
    }

    #[test]
    fn a_fused_matrix_is_named_with_its_parts() {
        let found = patterns("layer.0.self.query layer.0.self.key", "layer.0.output.dense");
        assert_eq!(found, ["(qkv_proj|query|key|value)$"]);
    }

    #[test]
    fn no_pattern_for_a_dense_layer_matches_an_expert() {
        let found = patterns("layers.0.mlp.shared.down_proj", "layers.0.mlp.experts");
        assert_eq!(found, [r"layers\.0\.mlp\.shared\.down_proj$"]);
        let found = patterns("layers.0.moe.experts", "layers.1.moe.experts");
        assert_eq!(found, [r"layers\.0\.(.*\.)?experts(\..*)?$"]);
    }

    #[test]
    fn an_encoders_layer_is_told_from_the_decoders() {
        let found = patterns(
            "model.encoder.layers.0.fc1",
            "model.encoder.layers.0.fc2 model.encoder.layers.1.fc1 model.decoder.layers.0.fc1",
        );
        assert_eq!(found, [r"encoder\.(.*\.)?layers\.0\.(.*\.)?fc1$"]);
    }

    #[test]
    fn a_name_stays_text() {
        assert_eq!(patterns("layers.0.a|b+", "layers.0.a"), [r"a\|b\+$"]);
    }
}
