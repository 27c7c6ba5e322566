//! Recipes from Rust. The builder writes TOML, so the two ways of making a recipe cannot drift apart.

use std::fmt;

use indexmap::IndexMap;
use tensorferry_store::text::{printable, printable_json};
use tensorferry_store::{DType, Result};

use super::Recipe;

/// A value in a recipe: text, a number, a flag, or a list or table of those.
///
/// Text is an expression wherever the recipe language takes one.
#[derive(Clone, Debug)]
pub struct Setting(pub(super) String);

impl Setting {
    /// A table.
    pub fn table<K: AsRef<str>>(entries: impl IntoIterator<Item = (K, Self)>) -> Self {
        let entries: Vec<String> = entries
            .into_iter()
            .map(|(name, value)| format!("{} = {}", key(name.as_ref()), value.0))
            .collect();
        Self(if entries.is_empty() {
            "{}".to_owned()
        } else {
            format!("{{ {} }}", entries.join(", "))
        })
    }
}

impl From<&str> for Setting {
    fn from(text: &str) -> Self {
        // JSON's escapes are TOML's too.
        Self(printable_json(&serde_json::Value::from(text).to_string()).into_owned())
    }
}

impl From<String> for Setting {
    fn from(text: String) -> Self {
        text.as_str().into()
    }
}

impl<T: Into<Setting>> From<Vec<T>> for Setting {
    fn from(items: Vec<T>) -> Self {
        Self(format!(
            "[{}]",
            items.into_iter().map(|item| item.into().0).collect::<Vec<_>>().join(", ")
        ))
    }
}

macro_rules! from_literals {
    ($($rust:ty),*) => {$(
        impl From<$rust> for Setting {
            fn from(value: $rust) -> Self {
                Self(format!("{value:?}").to_lowercase())
            }
        }
    )*};
}

from_literals!(bool, i32, i64, usize, f64);

pub(super) fn key(name: &str) -> String {
    let bare = !name.is_empty() && name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_');
    if bare { name.to_owned() } else { Setting::from(name).0 }
}

/// One tensor rule of a [`RecipeBuilder`].
#[derive(Clone, Debug)]
#[must_use]
pub struct RuleBuilder {
    group: Option<[String; 2]>,
    from: String,
    keys: IndexMap<String, Setting>,
}

impl RuleBuilder {
    /// A rule for the tensors that match `from`. As it stands, it keeps them as they are.
    pub fn new(from: impl Into<String>) -> Self {
        Self { group: None, from: from.into(), keys: IndexMap::new() }
    }

    /// Sets any key that a rule has in TOML, such as `when`, `shape`, `stack` or `slice`.
    pub fn set(mut self, key: &str, value: impl Into<Setting>) -> Self {
        self.keys.insert(key.to_owned(), value.into());
        self
    }

    /// Puts the rule in the group with these prefixes for its sources and its targets.
    pub fn within(mut self, from: impl Into<String>, to: impl Into<String>) -> Self {
        self.group = Some([from.into(), to.into()]);
        self
    }

    /// Renames them.
    pub fn to(self, name: impl Into<String>) -> Self {
        self.set("to", name.into())
    }

    /// Drops them.
    pub fn drop(self) -> Self {
        self.set("drop", true)
    }

    /// Lets them be absent.
    pub fn optional(self) -> Self {
        self.set("optional", true)
    }

    /// Swaps their last two axes.
    pub fn transpose(self) -> Self {
        self.set("transpose", true)
    }

    /// Reshapes and permutes them, as in `(heads 2 d) ... -> (heads d 2) ...`.
    pub fn rearrange(self, how: &str) -> Self {
        self.set("rearrange", how)
    }

    /// Splits them along `axis` into one part for each name.
    pub fn split<S: Into<Setting>>(self, axis: usize, names: impl IntoIterator<Item = S>) -> Self {
        self.set("split", axis).set("to", names.into_iter().collect::<Vec<_>>())
    }

    /// Makes the rule join `sources` along `axis`. The name that it was made with is then the result's.
    pub fn concat<S: Into<Setting>>(
        self,
        axis: usize,
        sources: impl IntoIterator<Item = S>,
    ) -> Self {
        self.set("concat", axis).set("from", sources.into_iter().collect::<Vec<_>>())
    }

    /// Casts them, whatever dtype is asked for the rest.
    pub fn cast(self, dtype: DType) -> Self {
        self.set("cast", dtype.name())
    }

    fn into_setting(self) -> Setting {
        match self.keys.get("to") {
            Some(to) if self.keys.len() == 1 && to.0.starts_with('"') => to.clone(),
            _ => Setting::table(self.keys),
        }
    }
}

/// Makes a [`Recipe`] in Rust. It prints as the recipe's TOML.
///
/// ```
/// use tensorferry_remap::{Recipe, RuleBuilder};
///
/// let recipe = Recipe::builder()
///     .var("heads", 8)
///     .rule(RuleBuilder::new("fc.weight").to("linear.w").transpose())
///     .rule(RuleBuilder::new("q").rearrange("(heads 2 d) ... -> (heads d 2) ..."))
///     .build()?;
/// assert!(recipe.text().contains(r#""fc.weight" = { to = "linear.w", transpose = true }"#));
/// # Ok::<(), tensorferry_remap::Error>(())
/// ```
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct RecipeBuilder {
    comments: Vec<String>,
    top: IndexMap<String, Setting>,
    tables: IndexMap<&'static str, IndexMap<String, Setting>>,
    /// By the prefixes of their group, and then by their key.
    rules: IndexMap<Option<[String; 2]>, IndexMap<String, Vec<Setting>>>,
}

impl RecipeBuilder {
    /// Adds a comment at the top.
    pub fn comment(mut self, text: impl Into<String>) -> Self {
        self.comments.push(text.into());
        self
    }

    /// Sets any top-level key of the language, such as `to`, `extends`, `template`, `cast` or `outputs`.
    pub fn set(mut self, key: &str, value: impl Into<Setting>) -> Self {
        self.top.insert(key.to_owned(), value.into());
        self
    }

    /// Adds a variable.
    pub fn var(self, name: &str, value: impl Into<Setting>) -> Self {
        self.entry("vars", name, value.into())
    }

    /// Makes every capture called `capture` run from 0 up to `count`.
    pub fn range(self, capture: &str, count: impl Into<Setting>) -> Self {
        self.entry("ranges", capture, count.into())
    }

    /// Adds a metadata key of the type called `kind`, such as `u32` or `string`.
    pub fn metadata(self, key: &str, kind: &str, value: impl Into<Setting>) -> Self {
        self.entry("metadata", key, Setting::table([(kind, value.into())]))
    }

    /// Adds a tensor rule.
    pub fn rule(mut self, rule: RuleBuilder) -> Self {
        let rules = self.rules.entry(rule.group.clone()).or_default();
        rules.entry(rule.from.clone()).or_default().push(rule.into_setting());
        self
    }

    /// Checks the recipe. A mistake is shown at its line of the TOML.
    pub fn build(&self) -> Result<Recipe> {
        self.to_string().parse()
    }

    fn entry(mut self, table: &'static str, key: &str, value: Setting) -> Self {
        self.tables.entry(table).or_default().insert(key.to_owned(), value);
        self
    }
}

impl fmt::Display for RecipeBuilder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for comment in &self.comments {
            writeln!(f, "# {}", printable(comment))?;
        }
        f.write_str("format = 1\n")?;
        self.top.iter().try_for_each(|(name, value)| writeln!(f, "{} = {}", key(name), value.0))?;
        for (table, entries) in &self.tables {
            writeln!(f, "\n[{table}]")?;
            entries
                .iter()
                .try_for_each(|(name, value)| writeln!(f, "{} = {}", key(name), value.0))?;
        }
        let (lone, grouped): (Vec<_>, Vec<_>) =
            self.rules.iter().partition(|(group, _)| group.is_none());
        for (group, rules) in lone.into_iter().chain(grouped) {
            match group.clone().map(|prefixes| prefixes.map(Setting::from)) {
                None => writeln!(f, "\n[tensors]")?,
                Some([from, to]) => {
                    writeln!(f, "\n[[group]]\nfrom = {}\nto = {}\n[group.tensors]", from.0, to.0)?
                }
            }
            for (name, values) in rules {
                let value =
                    if let [only] = &values[..] { only.clone() } else { values.clone().into() };
                writeln!(f, "{} = {}", key(name), value.0)?;
            }
        }
        Ok(())
    }
}
