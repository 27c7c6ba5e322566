//! The recipes' expressions: Python's operators over JSON values, and `??` for a default.
//!
//! The language is small enough to freeze with the recipe format. Its only loop is over a list, and
//! every node that it evaluates and every element that it makes counts against a limit.

mod eval;
mod functions;
mod parse;
mod value;

pub(crate) use eval::{Context, evaluate};
pub(crate) use parse::{is_word, parse};
pub(crate) use value::{Sought, Val};

#[derive(Clone, Debug)]
pub(crate) enum Ast {
    Literal(Val),
    Name(String),
    List(Vec<Ast>),
    Map(Vec<(String, Ast)>),
    /// `a.b` and `a[b]`.
    Index(Box<[Ast; 2]>),
    Call(String, Vec<Ast>),
    Not(Box<Ast>),
    Binary(&'static str, Box<[Ast; 2]>),
    /// The condition, and the values if it holds and if not.
    If(Box<[Ast; 3]>),
    /// `[item for name in list if condition]`: the name, and the other three in that order.
    For(String, Box<[Ast; 3]>),
}

impl Ast {
    pub(crate) fn binary(symbol: &'static str, left: Self, right: Self) -> Self {
        Self::Binary(symbol, Box::new([left, right]))
    }

    /// `self ?? fallback`.
    pub(crate) fn or_else(self, fallback: Self) -> Self {
        Self::binary("??", self, fallback)
    }

    /// `self.key`.
    pub(crate) fn member(self, key: impl AsRef<str>) -> Self {
        Self::Index(Box::new([self, Self::Literal(Val::text(key.as_ref()))]))
    }

    /// Adds the names that it may read and does not bind itself.
    pub(crate) fn collect_names<'a>(&'a self, names: &mut Vec<&'a str>) {
        let children: &[Self] = match self {
            Self::Literal(_) => &[],
            Self::Name(name) => return names.push(name),
            Self::List(items) | Self::Call(_, items) => items,
            Self::Index(parts) | Self::Binary(_, parts) => &**parts,
            Self::If(parts) => &**parts,
            Self::Not(operand) => std::slice::from_ref(operand),
            Self::Map(entries) => {
                return entries.iter().for_each(|(_, value)| value.collect_names(names));
            }
            Self::For(bound, parts) => {
                let [item, list, condition] = &**parts;
                let mut inner = Vec::new();
                item.collect_names(&mut inner);
                condition.collect_names(&mut inner);
                names.extend(inner.into_iter().filter(|name| name != bound));
                std::slice::from_ref(list)
            }
        };
        children.iter().for_each(|child| child.collect_names(names));
    }
}
