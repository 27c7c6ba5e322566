//! `[rename]`: from a model's own names to those that its recipe's rules know.
//!
//! Many models differ from a known one in little but their names. Renaming their tensors first lets
//! them inherit that one's rules, with all its shapes and checks.

use std::borrow::Cow;

use tensorferry_store::Result;

use super::naming::Naming;
use super::scope::Scope;

pub(super) struct Renames {
    forward: Vec<Naming>,
    /// The inverses, in the opposite order.
    backward: Vec<Naming>,
    is_reversed: bool,
}

impl Renames {
    pub(super) fn new(scope: &Scope<'_>) -> Result<Self> {
        let is_reversed = scope.recipe.inverted.is_some();
        let (mut forward, mut backward) = (Vec::new(), Vec::new());
        for rule in &scope.section.renames {
            if !Naming::may_apply(rule, scope)? {
                continue;
            }
            forward.push(Naming::new(rule.clone(), scope)?);
            let Some(inverse) = rule.inverse()? else { continue };
            match Naming::new(inverse, scope) {
                Ok(inverse) => backward.push(inverse),
                Err(error) if is_reversed => return Err(error),
                // In a forward conversion, the inverse only spells the names of missing tensors.
                Err(_) => {}
            }
        }
        backward.reverse();
        Ok(Self { forward, backward, is_reversed })
    }

    /// What the rules call a tensor of the main input.
    pub(super) fn source<'n>(&self, name: &'n str, scope: &Scope<'_>) -> Result<Cow<'n, str>> {
        in_turn(if self.is_reversed { &[] } else { &self.forward }, name, scope)
    }

    /// What the main input would call a tensor that the rules miss.
    pub(super) fn missing(&self, name: &str, scope: &Scope<'_>) -> Result<String> {
        let renames: &[Naming] = if self.is_reversed { &[] } else { &self.backward };
        Ok(in_turn(renames, name, scope)?.into_owned())
    }

    /// What the output calls a tensor that a rule made.
    pub(super) fn target(&self, name: String, scope: &Scope<'_>) -> Result<String> {
        if !self.is_reversed {
            return Ok(name);
        }
        Ok(in_turn(&self.backward, &name, scope)?.into_owned())
    }
}

fn in_turn<'n>(renames: &[Naming], name: &'n str, scope: &Scope<'_>) -> Result<Cow<'n, str>> {
    let mut name = Cow::Borrowed(name);
    for rename in renames {
        if let Some(new) = rename.rename(&name, scope)? {
            name = Cow::Owned(new);
        }
    }
    Ok(name)
}
