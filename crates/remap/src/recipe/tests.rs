//! What the built-in recipes declare is what they do. This reads their expressions, which the
//! public API does not show.

use std::collections::BTreeSet;

use super::Recipe;
use super::formula::{Expr, Text};
use super::rule::Rule;
use super::section::{MetadataValue, Section};

fn pieces(text: &Text) -> impl Iterator<Item = &Expr> {
    text.pieces.iter().filter_map(|(_, expr)| expr.as_ref())
}

/// All but those of the transforms, where a name in `rearrange` need not be a variable.
fn expressions<'a>(section: &'a Section, rules: &[&'a Rule]) -> Vec<&'a Expr> {
    let mut all: Vec<&Expr> = section.vars.values().chain(section.ranges.values()).collect();
    all.extend([&section.detect, &section.dtype, &section.sub_folders].into_iter().flatten());
    for call in section.builtins.values() {
        all.extend(call.args.values().chain(&call.when));
    }
    for check in &section.checks {
        all.push(&check.that);
        all.extend(check.help.iter().chain([&check.message]).flat_map(pieces));
    }
    for entry in section.metadata.values() {
        all.extend(pieces(&entry.key).chain(&entry.when));
        match &entry.value {
            MetadataValue::Text(text) => all.extend(pieces(text)),
            MetadataValue::Typed(_, expr) => all.push(expr),
        }
    }
    for file in section.files.values() {
        all.extend(file.set.values().chain(&file.when).chain([&file.json]));
    }
    for rule in rules {
        all.extend(rule.when.iter().chain(&rule.optional).chain(&rule.values));
        all.extend(rule.from.shape.iter());
        all.extend(rule.from.names().chain(rule.to.names()).flat_map(pieces));
    }
    all
}

/// The names that the recipe reads, in either direction, and that nothing gives a value.
fn undefined(recipe: &Recipe) -> BTreeSet<String> {
    let reversed = recipe.reverse().unwrap();
    let sections = [&recipe.base, &reversed.base];
    let rules: Vec<&Rule> =
        sections.iter().flat_map(|s| s.rules.iter().chain(&s.renames)).collect();
    let mut names = Vec::new();
    for section in sections {
        expressions(section, &rules).iter().for_each(|expr| expr.ast.collect_names(&mut names));
    }
    let is_capture = |name: &str| {
        let literals = rules.iter().flat_map(|rule| rule.from.names()).flat_map(|x| &x.pieces);
        let openings = [format!("{{{name}}}"), format!("{{{name}:")];
        ["i", "p"].contains(&name)
            || literals.into_iter().any(|(text, _)| openings.iter().any(|x| text.contains(x)))
    };
    names.retain(|name| {
        !["config", "input", "keys", "metadata", "options", "checkpoint"].contains(name)
            && !sections.iter().any(|section| section.defines(name))
            && !recipe.inputs().any(|input| input.name == *name)
            && !is_capture(name)
    });
    names.into_iter().map(str::to_owned).collect()
}

fn needs(recipe: &Recipe) -> BTreeSet<String> {
    recipe.needs().map(|need| need.name.clone()).collect()
}

/// The least recipe that has what `part` builds on, and then `parts`.
fn host(part: &Recipe, parts: &[&str]) -> Recipe {
    let (mut text, mut used) = ("format = 1\n".to_owned(), Vec::new());
    for base in part.builds_on() {
        match Recipe::built_in(base).unwrap().is_part() {
            true => used.push(base.as_str()),
            false => text += &format!("extends = {base:?}\n"),
        }
    }
    used.extend(parts);
    format!("{text}use = {used:?}").parse().unwrap_or_else(|error| panic!("{error}"))
}

#[test]
fn each_recipe_needs_just_the_names_that_it_leaves_undefined() {
    let mut wrong = Vec::new();
    for name in Recipe::built_in_names() {
        let mut recipe = Recipe::built_in(name).unwrap();
        if recipe.is_part() {
            let (part, before) = (recipe.clone(), host(&recipe, &[]));
            recipe = host(&part, &[name]);
            // What it inherits from its own parts, it must declare again, since only its text is shown.
            assert_eq!(
                needs(&recipe),
                &needs(&recipe) & &(&needs(&before) | &needs(&part)),
                "{name}"
            );
            for offer in part.offers() {
                assert!(recipe.offers().any(|found| found.name == offer.name), "{name}: {offer:?}");
            }
        }
        assert!(recipe.interface.unsupported.is_none(), "{name}: {:?}", recipe.unmet_need(""));
        if !recipe.outputs.is_empty() {
            continue;
        }
        let (mut undefined, needs) = (undefined(&recipe), needs(&recipe));
        // A few models remove these, and switch off what reads them.
        undefined
            .retain(|x| needs.contains(x) || !["ffn", "stored_head_dim"].contains(&x.as_str()));
        if undefined != needs {
            wrong.push(format!("{name} reads {undefined:?}, and needs {needs:?}"));
        }
    }
    assert!(wrong.is_empty(), "{wrong:#?}");
}

#[test]
fn no_expanded_recipe_has_an_unused_variable() {
    for name in Recipe::built_in_names() {
        let expanded: Recipe = Recipe::built_in(name).unwrap().expanded_text().parse().unwrap();
        assert_eq!(expanded.unused_variables(), [], "{name}");
    }
}
