//! The ways in which `paddle.save` spells a tensor.

use std::collections::HashMap;

use tensorferry_pickle::{Dialect, Node, Reading};
use tensorferry_store::{DType, Error, Result, Tensor};

use crate::{NAME_TABLE, SLICE_TABLE};

/// Paddle's slices have 1 GiB each, and every use of a tensor costs time for each of them.
const MOST_SLICES: usize = 1024;

pub(crate) struct Paddle<'a> {
    /// The joined tensor for each description in a slice table.
    joined: HashMap<Node<'a>, Tensor>,
    /// Whether anything shows that Paddle wrote the file.
    pub(crate) left_its_mark: bool,
    pub(crate) saw_u16: bool,
    u16_is_bf16: bool,
}

impl<'a> Dialect<'a> for Paddle<'a> {
    fn read(&mut self, node: Node<'a>) -> Result<Option<Reading<'a>>> {
        if node.entries().any(|(key, _)| is_table(key)) {
            self.left_its_mark = true;
            return self.state_dict(node).map(Some);
        }
        let tensor = if let Some(joined) = self.joined.get(&node) {
            Some(joined.clone())
        } else if let Some(inner) = named_array(node).or_else(|| static_graph_array(node)) {
            let tensor = self.array(inner)?;
            self.left_its_mark |= tensor.is_some();
            tensor
        } else if node
            .callable()
            .is_some_and(|name| name.starts_with("torch._") && name.contains("._rebuild_"))
        {
            let reason = "it is a PyTorch tensor in a plain pickle; save it with `torch.save`";
            Some(Tensor::unreadable(DType::U8, &[], reason)?)
        } else {
            self.array(node)?
        };
        Ok(tensor.map(|tensor| Reading::Tensor(tensor, None)))
    }
}

fn is_table(key: Node<'_>) -> bool {
    matches!(key.as_str(), Some(NAME_TABLE | SLICE_TABLE))
}

/// Outside a state dict, a tensor is the tuple `(name, array)`.
fn named_array(node: Node<'_>) -> Option<Node<'_>> {
    let is_pair = node.is_tuple() && node.item(2).is_none() && node.item(0)?.as_str().is_some();
    node.item(1).filter(|_| is_pair)
}

/// A static graph's tensor is `eval("data", {"data": array})`.
fn static_graph_array(node: Node<'_>) -> Option<Node<'_>> {
    let matches = node.callable()? == "builtins.eval" && node.arg(0)?.as_str()? == "data";
    node.arg(1).filter(|scope| matches && scope.entries().len() == 1)?.get("data")
}

impl<'a> Paddle<'a> {
    pub(crate) fn new(u16_is_bf16: bool) -> Self {
        Self { joined: HashMap::new(), left_its_mark: false, saw_u16: false, u16_is_bf16 }
    }

    fn array(&mut self, node: Node<'a>) -> Result<Option<Tensor>> {
        match node.as_array()? {
            Some(tensor) if tensor.dtype() == DType::U16 => {
                self.saw_u16 = true;
                Ok(Some(if self.u16_is_bf16 { tensor.bitcast(DType::BF16)? } else { tensor }))
            }
            other => Ok(other),
        }
    }

    /// The dict without its tables, and with sliced arrays joined. As in Paddle, those come last.
    fn state_dict(&mut self, dict: Node<'a>) -> Result<Reading<'a>> {
        let (mut unlisted, mut listed): (Vec<_>, Vec<_>) =
            dict.entries().partition(|(key, _)| is_table(*key));
        if let Some(position) =
            unlisted.iter().position(|(key, _)| key.as_str() == Some(SLICE_TABLE))
        {
            let (_, table) = unlisted.remove(position);
            let mut unused = HashMap::new();
            for (key, value) in
                listed.iter().filter_map(|(key, value)| Some((key.as_str()?, *value)))
            {
                if unused.insert(key, value).is_some() {
                    return Err(
                        Error::malformed("duplicate name: two entries have it").in_tensor(key)
                    );
                }
            }
            for (name, description) in table.entries() {
                let blame = |error: Error| error.in_tensor(name.as_str().unwrap_or("?"));
                let joined = self.join(description, &mut unused).map_err(blame)?;
                self.joined.insert(description, joined);
            }
            listed.retain(|(key, _)| key.as_str().is_none_or(|key| unused.contains_key(key)));
            listed.extend(table.entries());
        }
        Ok(Reading::Entries { listed, unlisted })
    }

    fn join(
        &mut self,
        description: Node<'a>,
        unused: &mut HashMap<&str, Node<'a>>,
    ) -> Result<Tensor> {
        let shape = description.get("OriginShape").and_then(Node::as_sizes);
        let (Some(shape), Some(names)) = (shape, description.get("slices")) else {
            return Err(Error::malformed("the description of its slices is damaged"));
        };
        if names.item(MOST_SLICES).is_some() {
            return Err(Error::unsupported(format!("it is in more than {MOST_SLICES} slices")));
        }
        let mut slices = Vec::new();
        for name in names.items().map(|name| name.as_str().unwrap_or("?")) {
            let missing = || Error::malformed(format!("its slice `{name}` is missing"));
            let slice = unused.remove(name).ok_or_else(missing)?;
            slices.push(self.array(slice)?.ok_or_else(missing)?);
        }
        (Tensor::concat(&slices, 0).and_then(|flat| flat.reshape(&shape))).map_err(|error| {
            Error::malformed(format!("its slices do not fit: {}", error.message()))
        })
    }
}
