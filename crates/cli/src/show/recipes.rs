//! The list of recipes, and one recipe with its variables.

use tensorferry::Recipe;
use tensorferry::remap::Variable;
use tensorferry::store::text::printable;

use super::table::Table;

pub(crate) fn recipes(recipes: &[Recipe]) -> String {
    let mut whole = Table::new("", "ll");
    let mut parents = Table::new("Parents, for recipes to extend", "ll");
    let mut parts = Table::new("Parts, for recipes to use", "ll");
    for recipe in recipes {
        let table = if recipe.is_part() {
            &mut parts
        } else if recipe.needs().next().is_some() {
            &mut parents
        } else {
            &mut whole
        };
        table.row([recipe.name().to_owned(), recipe.about().to_owned()]);
        for input in recipe.inputs() {
            let optional = if input.optional { " (optional)" } else { "" };
            table.row([
                String::new(),
                format!("--with {}=PATH{optional}: {}", input.name, input.about),
            ]);
        }
    }
    format!("{whole}{parents}{parts}")
}

/// Its text, and then its variables in comments, so that the whole is still a recipe.
pub(crate) fn recipe(recipe: &Recipe) -> String {
    let mut text = format!("{}\n", recipe.text().trim_end());
    // A part inherits nothing, so its text says it all.
    if recipe.is_part() {
        return text;
    }
    let needs: Vec<&Variable> = recipe.needs().collect();
    let offers: Vec<&Variable> = recipe.offers().collect();
    for (title, variables, is_reverse) in [
        ("It needs, under [vars]", &needs, false),
        ("It needs, under [reverse.vars]", &needs, true),
        ("It offers, to read, to override or to --set", &offers, false),
        ("It offers, in a reverse conversion", &offers, true),
    ] {
        let rows: Vec<_> = variables.iter().filter(|row| row.is_reverse == is_reverse).collect();
        let Some(width) = rows.iter().map(|row| row.name.len().min(40)).max() else { continue };
        text += &format!("\n# {title}:\n");
        for row in rows {
            text += &format!("#   {:width$}  {}\n", printable(&row.name), printable(&row.about));
        }
    }
    text
}
