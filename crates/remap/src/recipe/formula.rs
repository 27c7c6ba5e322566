//! The computed parts of a recipe: expressions, and text with expressions in it.

use std::sync::Arc;

use tensorferry_store::{Error, Result};

use super::table::{Content, Node, Place};
use crate::expr::{self, Ast, Val};

#[derive(Clone, Debug)]
pub(crate) struct Expr {
    pub(crate) ast: Arc<Ast>,
    pub(crate) place: Place,
}

impl Expr {
    /// A string is an expression, and lists and tables hold more of them. Anything else is itself.
    pub(super) fn read(node: &Node) -> Result<Self> {
        fn tree(node: &Node) -> Result<Ast> {
            Ok(match &node.content {
                Content::Text(text) => {
                    expr::parse(text).map_err(|error| node.place.blame(error))?
                }
                Content::Scalar(value) => Ast::Literal(value.clone()),
                Content::List(items) => Ast::List(items.iter().map(tree).collect::<Result<_>>()?),
                Content::Table(entries) => Ast::Map(
                    entries
                        .iter()
                        .map(|entry| Ok((entry.key.clone(), tree(&entry.value)?)))
                        .collect::<Result<_>>()?,
                ),
            })
        }

        Ok(Self { ast: Arc::new(tree(node)?), place: node.place.clone() })
    }
}

/// Text in which each `${…}` is an expression.
#[derive(Clone, Debug)]
pub(crate) struct Text {
    /// Literal text, each with the expression that follows it.
    pub(crate) pieces: Vec<(String, Option<Expr>)>,
    pub(crate) place: Place,
}

impl Text {
    pub(super) fn read(node: &Node) -> Result<Self> {
        Self::new(node.text()?, &node.place)
    }

    pub(super) fn new(mut text: &str, place: &Place) -> Result<Self> {
        let mut pieces = Vec::new();
        let opening = |text: &str| {
            text.match_indices("${").map(|(at, _)| at).find(|&at| !text[..at].ends_with('\\'))
        };
        while let Some(at) = opening(text) {
            let unclosed = || Error::invalid("a `${` is not closed");
            let parsed = text[at + 2..]
                .split_once('}')
                .ok_or_else(unclosed)
                .and_then(|(inside, rest)| Ok((expr::parse(inside)?, rest)));
            let (ast, rest) = parsed.map_err(|error| place.blame(error))?;
            pieces.push((
                text[..at].to_owned(),
                Some(Expr { ast: Arc::new(ast), place: place.clone() }),
            ));
            text = rest;
        }
        pieces.push((text.to_owned(), None));
        Ok(Self { pieces, place: place.clone() })
    }

    /// An expression whose value is this text.
    pub(super) fn to_ast(&self) -> Ast {
        let mut pieces = Vec::new();
        for (literal, expr) in &self.pieces {
            pieces.push(Ast::Literal(Val::text(literal)));
            pieces.extend(expr.iter().map(|expr| (*expr.ast).clone()));
        }
        Ast::Call("join".to_owned(), vec![Ast::List(pieces), Ast::Literal(Val::text(""))])
    }
}
