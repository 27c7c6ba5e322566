//! Choosing the weights among all that a rank saved, as a single file's reader does.

use indexmap::IndexMap;
use tensorferry_store::{Checkpoint, Error, Limit, Limits, Notice, Outline, Plain, Result, text};

use super::copies::Joined;

/// In order of preference.
const USUAL_KEYS: [&str; 4] = ["state_dict", "model_state_dict", "model", "module"];
/// What torch's usual optimizers keep for each parameter, whatever key they are saved under.
const OPTIMIZER_STATES: [&str; 5] =
    ["step", "exp_avg", "exp_avg_sq", "max_exp_avg_sq", "momentum_buffer"];

/// The keys that lead to a value. Each may have dots of its own.
pub(super) type Path = Vec<String>;

/// The part of a nested checkpoint that is read, and a record of the rest.
pub(super) struct Root {
    /// `None` for the top level.
    key: Option<String>,
    /// Whether an optimizer's state is left out, though it is at the top level with the weights.
    skips_optimizer: bool,
    /// The number of tensors under each key at the top that is a container.
    containers: IndexMap<String, usize>,
    left_out: IndexMap<String, ()>,
    values: IndexMap<String, ()>,
}

impl Root {
    /// The root that the user `wanted`, or else the usual one, given the paths of all tensors.
    pub(super) fn choose(wanted: Option<&str>, tensors: &[&Path]) -> Result<Self> {
        let mut containers = IndexMap::new();
        for path in tensors {
            if let [top, _, ..] = &path[..] {
                *containers.entry(top.clone()).or_default() += 1;
            }
        }
        let key = match wanted {
            Some(".") => None,
            Some(key) => Some(key.to_owned()),
            None => usual_key(tensors),
        };
        let has_others = tensors.iter().any(|path| !is_optimizer(path));
        let skips_optimizer = wanted.is_none() && key.is_none() && has_others;
        let (left_out, values) = Default::default();
        let root = Self { key, skips_optimizer, containers, left_out, values };

        if let Some(key) = wanted.filter(|&key| key != ".")
            && !tensors.iter().any(|path| root.name(path).is_some())
        {
            let help = match text::list(root.containers.keys()) {
                keys if keys.is_empty() => {
                    "the checkpoint is not nested, so leave out `options.opener.root`".into()
                }
                keys => format!(
                    "the keys that do are {keys}; `options.opener.root = .` takes everything"
                ),
            };
            let message = format!("there is no key `{key}` that holds tensors");
            return Err(Error::not_found(message).with_help(help));
        }
        Ok(root)
    }

    /// The name of the tensor at `path`, or `None` if it is to be left out, which is noted.
    pub(super) fn take_tensor(&mut self, path: &Path) -> Option<String> {
        let name = self.name(path);
        if name.is_none() {
            // The key beside the way down to the root, which for `app.model` is `app.optim`.
            let way = self.key.as_deref().unwrap_or_default().split('.');
            let shared = way.zip(path).take_while(|(ours, theirs)| ours == theirs).count();
            self.left_out.insert(path[..path.len().min(shared + 1)].join("."), ());
        }
        name
    }

    /// Notes a value that is no tensor, and says whether it lies among the weights.
    pub(super) fn pass_value(&mut self, path: &Path) -> bool {
        let Some(name) = self.take_tensor(path) else { return false };
        self.values.insert(name, ());
        true
    }

    fn name(&self, path: &Path) -> Option<String> {
        let Some(key) = &self.key else {
            let is_skipped = self.skips_optimizer && is_optimizer(path);
            return if is_skipped { None } else { Some(path.join(".")) };
        };
        let depth = (1..path.len()).find(|&depth| path[..depth].join(".") == *key)?;
        Some(path[depth..].join("."))
    }

    /// A checkpoint of the tensors that were taken, which says what was not.
    pub(super) fn into_checkpoint(self, variant: String, joined: Joined) -> Checkpoint {
        let (tensors, notices) = joined.finish();
        let mut checkpoint = Checkpoint::new("", variant, tensors);
        checkpoint.notices = notices;
        if !self.left_out.is_empty() {
            let read = match &self.key {
                Some(key) => format!("`{key}`"),
                None => "the weights".into(),
            };
            let rest = text::list(self.left_out.keys());
            let message = format!(
                "read only {read}, and left out {rest}; `options.opener.root = .` reads it all"
            );
            checkpoint.notices.push(Notice::note(message).with_code("outside-root"));
        }
        if !self.values.is_empty() {
            let names = text::list(self.values.keys());
            let notice = Notice::note(format!("left out values that are not tensors: {names}"));
            checkpoint.notices.push(notice.with_code("plain-values-left-out"));
        }
        for (key, count) in self.containers.into_iter().take(64) {
            checkpoint.outline.push(Outline::new(key, "dict", count));
        }
        checkpoint.root = self.key;
        checkpoint
    }
}

/// A usual key at the top, or else one level down, where a trainer's `app` or `state` has it.
fn usual_key(tensors: &[&Path]) -> Option<String> {
    for depth in [1, 2] {
        for usual in USUAL_KEYS {
            let is_under = |path: &&&Path| path.len() > depth && path[depth - 1] == usual;
            // With tensors at the top, `ema.model` is an extra and not the weights.
            if let Some(path) = tensors.iter().find(is_under)
                && (depth == 1 || tensors.iter().all(|other| other[0] == path[0]))
            {
                return Some(path[..depth].join("."));
            }
        }
    }
    None
}

fn is_optimizer(path: &Path) -> bool {
    let top = path[0].split('.').next().unwrap_or_default();
    let is_state = path.iter().any(|key| key == "state")
        && path.last().is_some_and(|last| OPTIMIZER_STATES.contains(&last.as_str()));
    is_state || ["opt", "optim"].contains(&top) || top.starts_with("optimizer")
}

/// Each value in `tree` that is not itself a container, with its path.
pub(super) fn leaves<'a>(tree: &'a Plain, limits: &Limits) -> Result<Vec<(Path, &'a Plain)>> {
    let mut walk = Walk { limits, path: Vec::new(), bytes: 0, leaves: Vec::new() };
    walk.visit(tree)?;
    Ok(walk.leaves)
}

struct Walk<'a, 'l> {
    limits: &'l Limits,
    path: Path,
    bytes: u64,
    leaves: Vec<(Path, &'a Plain)>,
}

impl<'a> Walk<'a, '_> {
    fn visit(&mut self, value: &'a Plain) -> Result<()> {
        for (key, inner) in value.entries() {
            self.enter(key.as_key().unwrap_or_else(|| "?".into()), inner)?;
        }
        for (index, inner) in value.items().iter().enumerate() {
            self.enter(index.to_string(), inner)?;
        }
        Ok(())
    }

    fn enter(&mut self, key: String, value: &'a Plain) -> Result<()> {
        self.path.push(key);
        if !value.entries().is_empty() || !value.items().is_empty() {
            self.visit(value)?;
        } else if !matches!(value, Plain::None) {
            let bytes: usize = self.path.iter().map(|key| size_of::<String>() + key.len()).sum();
            self.bytes += bytes as u64;
            self.limits.check(Limit::HeaderBytes, self.bytes)?;
            self.leaves.push((self.path.clone(), value));
        }
        self.path.pop();
        Ok(())
    }
}
