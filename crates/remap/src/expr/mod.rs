//! The recipes' expressions: Python's operators over JSON values, and `??` for a default.
//!
//! The language is small enough to freeze with the recipe format. It has no loops, and every step and
//! every element that it makes is counted against a limit.

mod eval;
mod parse;
mod value;

pub(crate) use eval::{Context, evaluate};
pub(crate) use parse::parse;
pub(crate) use value::Val;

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
}
