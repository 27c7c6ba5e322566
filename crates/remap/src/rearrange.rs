//! Reshape and permute in one readable, reversible transform. The notation is that of Alex Rogozhnikov's einops.

use tensorferry_store::{Error, Result, Tensor};

/// One elementary axis.
#[derive(Clone, Debug, PartialEq)]
enum Axis {
    Named(String),
    /// A size, and how many equal ones came before it on its side.
    Fixed(usize, usize),
    /// One of the axes that `...` stands for.
    Rest(usize),
}

/// Each of a tensor's axes as the product of elementary ones; `None` is `...`.
type Side = Vec<Option<Vec<Axis>>>;

#[derive(Clone, Debug)]
pub(crate) struct Rearrange {
    left: Side,
    right: Side,
    left_text: String,
    right_text: String,
}

impl Rearrange {
    pub(crate) fn parse(text: &str) -> Result<Self> {
        let wrong = |problem: &str| {
            Error::invalid(format!("`{text}` {problem}"))
                .with_help("write it like `(heads 2 d) ... -> (heads d 2) ...`")
        };
        let (left_text, right_text) = text.split_once("->").ok_or_else(|| wrong("has no `->`"))?;
        let (left, right) = (side(left_text).map_err(wrong)?, side(right_text).map_err(wrong)?);
        let (from, to) = (expand(&left, 1).concat(), expand(&right, 1).concat());
        if from.len() != to.len() || !from.iter().all(|axis| to.contains(axis)) {
            return Err(wrong("does not have the same axes on both sides"));
        }
        Ok(Self {
            left,
            right,
            left_text: left_text.trim().into(),
            right_text: right_text.trim().into(),
        })
    }

    pub(crate) fn added_axes(&self) -> isize {
        self.right.len() as isize - self.left.len() as isize
    }

    pub(crate) fn inverse(&self) -> Self {
        let Self { left, right, left_text, right_text } = self.clone();
        Self { left: right, right: left, left_text: right_text, right_text: left_text }
    }

    pub(crate) fn text(&self) -> String {
        format!("{} -> {}", self.left_text, self.right_text)
    }

    /// The names inside parentheses on the left, whose sizes the shape alone may not give.
    pub(crate) fn grouped_names(&self) -> impl Iterator<Item = &str> {
        let grouped = self.left.iter().flatten().filter(|group| group.len() > 1).flatten();
        grouped.filter_map(
            |axis| if let Axis::Named(name) = axis { Some(name.as_str()) } else { None },
        )
    }

    pub(crate) fn apply(&self, tensor: &Tensor, known: &[(String, usize)]) -> Result<Tensor> {
        let shape = tensor.shape();
        let misfit = || {
            let sizes: String =
                known.iter().map(|(name, size)| format!(", {name} = {size}")).collect();
            Error::invalid(format!("{shape:?} does not fit `{}`{sizes}", self.left_text))
        };
        let rest = shape.len().saturating_sub(self.left.iter().flatten().count());
        let (left, right) = (expand(&self.left, rest), expand(&self.right, rest));
        if left.len() != shape.len() {
            return Err(misfit());
        }
        let size = |axis: &Axis| match axis {
            Axis::Named(name) => {
                known.iter().find(|(known, _)| known == name).map(|&(_, size)| size)
            }
            Axis::Fixed(size, _) => Some(*size),
            Axis::Rest(_) => None,
        };
        let mut sizes = Vec::new();
        for (group, &extent) in left.iter().zip(shape) {
            let product = group.iter().filter_map(size).fold(1, usize::saturating_mul);
            match group.iter().filter(|axis| size(axis).is_none()).count() {
                0 if product == extent => {}
                1 if product > 0 && extent.is_multiple_of(product) => {}
                0 | 1 => return Err(misfit()),
                _ => {
                    return Err(Error::invalid(format!(
                        "`{}` needs a variable for all but one size in each group",
                        self.left_text
                    )));
                }
            }
            sizes.extend(group.iter().map(|axis| size(axis).unwrap_or_else(|| extent / product)));
        }
        let flat = left.concat();
        let position = |axis: &Axis| flat.iter().position(|other| other == axis);
        let order: Vec<usize> = right.iter().flatten().filter_map(position).collect();
        let extent = |group: &Vec<Axis>| {
            group.iter().filter_map(position).map(|at| sizes[at]).fold(1, usize::saturating_mul)
        };
        tensor
            .reshape(&sizes)?
            .permute(&order)?
            .reshape(&right.iter().map(extent).collect::<Vec<_>>())
    }
}

fn expand(side: &Side, rest: usize) -> Vec<Vec<Axis>> {
    let groups = |group: &Option<Vec<Axis>>| match group {
        Some(axes) => vec![axes.clone()],
        None => (0..rest).map(|index| vec![Axis::Rest(index)]).collect(),
    };
    side.iter().flat_map(groups).collect()
}

fn side(text: &str) -> Result<Side, &'static str> {
    let (mut side, mut open, mut seen) = (Side::new(), None::<Vec<Axis>>, Vec::new());
    for (count, word) in text.replace('(', " ( ").replace(')', " ) ").split_whitespace().enumerate()
    {
        let axis = match (word, word.parse::<usize>()) {
            _ if count > 128 => return Err("has too many axes"),
            ("(", _) if open.is_none() => {
                open = Some(Vec::new());
                continue;
            }
            (")", _) if open.is_some() => {
                side.push(open.take());
                continue;
            }
            ("...", _) if open.is_none() && !side.contains(&None) => {
                side.push(None);
                continue;
            }
            (_, Ok(1)) => None,
            (_, Ok(size)) => Some(Axis::Fixed(
                size,
                seen.iter().filter(|axis| matches!(axis, Axis::Fixed(s, _) if *s == size)).count(),
            )),
            _ if word.chars().all(|c| c.is_alphanumeric() || c == '_') => {
                Some(Axis::Named(word.to_owned()))
            }
            _ => return Err("has something out of place"),
        };
        if axis.as_ref().is_some_and(|axis| seen.contains(axis)) {
            return Err("names an axis twice");
        }
        seen.extend(axis.clone());
        match &mut open {
            Some(group) => group.extend(axis),
            None => side.push(Some(axis.into_iter().collect())),
        }
    }
    if open.is_some() { Err("has an unclosed `(`") } else { Ok(side) }
}
