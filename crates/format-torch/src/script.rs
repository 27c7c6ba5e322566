//! TorchScript modules. Their pickle lists all attributes alike; only the source code beside it says which
//! are parameters and buffers.

use std::collections::HashMap;

use tensorferry_pickle::{Node, Reading};
use tensorferry_store::Result;

use crate::archive::Archive;
use crate::module;

/// The parameters and buffers of a module class, each with its place in `state_dict()`.
type Members = HashMap<String, usize>;

/// The module classes of each source file that has been read.
#[derive(Default)]
pub(crate) struct Classes<'a>(HashMap<&'a str, HashMap<String, Members>>);

impl<'a> Classes<'a> {
    /// The entries of `node.state_dict()`, if it is a module whose state is its attributes.
    pub(crate) fn read(
        &mut self,
        archive: &Archive,
        node: Node<'a>,
    ) -> Result<Option<Reading<'a>>> {
        let Some(state) = node.state().filter(|state| state.entries().len() > 0) else {
            return Ok(None);
        };
        let Some(members) = self.members(archive, node)? else { return Ok(None) };
        let places: Vec<_> =
            state.entries().map(|(name, _)| members.get(name.as_str()?).copied()).collect();
        let (mut listed, mut unlisted) = (Vec::new(), Vec::new());
        for (place, (name, value)) in places.into_iter().zip(state.entries()) {
            let is_child =
                module::is_packed_weights(value) || self.members(archive, value)?.is_some();
            match place.or(is_child.then_some(usize::MAX)) {
                Some(place) => listed.push((place, (name, value))),
                None => unlisted.push((name, value)),
            }
        }
        listed.sort_by_key(|(place, _)| *place);
        Ok(Some(Reading::Entries {
            listed: listed.into_iter().map(|(_, entry)| entry).collect(),
            unlisted,
        }))
    }

    fn members(&mut self, archive: &Archive, node: Node<'a>) -> Result<Option<&Members>> {
        let name = node.callable().filter(|name| name.starts_with("__torch__."));
        let Some((module, class)) = name.and_then(|name| name.rsplit_once('.')) else {
            return Ok(None);
        };
        if !self.0.contains_key(module) {
            // Should reading fail, it is not tried again for each instance.
            self.0.insert(module, HashMap::new());
            // A slash would let many modules name one file, and each would have it read again.
            if module.contains('/') {
                return Ok(None);
            }
            let path = format!("code/{}.py", module.replace('.', "/"));
            let code = archive.read_record(&path)?.unwrap_or_default();
            self.0.insert(module, module_classes(&String::from_utf8_lossy(&code)));
        }
        Ok(self.0[module].get(class))
    }
}

fn module_classes(code: &str) -> HashMap<String, Members> {
    let mut classes: Vec<(Option<&str>, Members)> = Vec::new();
    for line in code.lines() {
        let list = line
            .strip_prefix("  __parameters__ = [")
            .or_else(|| line.strip_prefix("  __buffers__ = ["));
        if let Some(header) = line.strip_prefix("class ") {
            classes.push((header.strip_suffix("(Module):"), Members::new()));
        } else if let (Some(list), Some((_, members))) = (list, classes.last_mut()) {
            for name in list.split('"').skip(1).step_by(2) {
                members.insert(name.into(), members.len());
            }
        }
    }
    classes.into_iter().filter_map(|(name, members)| Some((name?.into(), members))).collect()
}
