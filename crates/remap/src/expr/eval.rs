//! Evaluating a tree.

use tensorferry_store::{Error, Result};

use super::{Ast, Val, functions};

/// What gives an expression its names, its impure functions and its bounds.
pub(crate) trait Context {
    fn lookup(&self, name: &str) -> Result<Val>;

    /// Calls a function that is not one of the language's pure ones.
    fn call(&self, function: &str, args: &[Val]) -> Result<Val>;

    /// Runs `work` with `name` standing for `value`.
    fn bind(&self, name: &str, value: Val, work: &dyn Fn() -> Result<Val>) -> Result<Val>;

    /// Runs `work` one level deeper.
    fn descend(&self, work: &dyn Fn() -> Result<Val>) -> Result<Val>;

    /// Counts against the limit on one expression.
    fn charge(&self, cost: u64) -> Result<()>;
}

pub(crate) fn evaluate(ast: &Ast, context: &dyn Context) -> Result<Val> {
    let eval = |ast: &Ast| evaluate(ast, context);
    // Charging for each part as it is added bounds the size of any value, however its parts are shared.
    let part =
        |ast: &Ast| eval(ast).and_then(|value| context.charge(value.weight()).map(|()| value));
    context.descend(&|| match ast {
        Ast::Literal(value) => Ok(value.clone()),
        Ast::Name(name) => context.lookup(name),
        Ast::List(items) => Ok(Val::List(items.iter().map(part).collect::<Result<_>>()?)),
        Ast::Map(entries) => {
            let entries = entries
                .iter()
                .map(|(key, ast)| Ok((key.clone(), part(ast)?)))
                .collect::<Result<Vec<_>>>()?;
            Ok(Val::map(entries.into_iter().filter(|(_, value)| !matches!(value, Val::Missing(_)))))
        }
        Ast::Index(parts) => index(&parts[0], &eval(&parts[0])?, &eval(&parts[1])?),
        Ast::Not(operand) => Ok(Val::Bool(!eval(operand)?.is_true())),
        Ast::If(parts) => eval(&parts[if eval(&parts[0])?.is_true() { 1 } else { 2 }]),
        Ast::For(name, parts) => {
            let [item, list, condition] = &**parts;
            let mut items = Vec::new();
            // As in Python, a table stands for its keys.
            let list = match eval(list)? {
                Val::Map(entries) => Val::List(entries.keys().map(|key| Val::text(key)).collect()),
                other => other,
            };
            for value in list.as_list()? {
                if context.bind(name, value.clone(), &|| eval(condition))?.is_true() {
                    items.push(context.bind(name, value.clone(), &|| part(item))?);
                }
            }
            Ok(Val::List(items.into()))
        }
        Ast::Call(name, args) => {
            let args = args.iter().map(part).collect::<Result<Vec<_>>>()?;
            functions::call(name, &args, context)
        }
        Ast::Binary(symbol @ ("??" | "and" | "or"), parts) => {
            let left = eval(&parts[0])?;
            let settled =
                if *symbol == "??" { !left.is_null() } else { left.is_true() == (*symbol == "or") };
            if settled { Ok(left) } else { eval(&parts[1]) }
        }
        Ast::Binary(symbol, parts) => {
            let (left, right) = (part(&parts[0])?, eval(&parts[1])?);
            // Looking a key up costs nothing, even in metadata with a vocabulary.
            if !matches!((*symbol, &right), ("in", Val::Map(_))) {
                context.charge(right.weight())?;
            }
            binary(symbol, &left, &right)
        }
    })
}

fn index(base: &Ast, container: &Val, key: &Val) -> Result<Val> {
    let position = |len: usize| {
        key.as_int::<isize>().map(|at| usize::try_from(at).ok().or(len.checked_add_signed(at)))
    };
    let found = match container {
        Val::Missing(_) => return Ok(container.clone()),
        Val::Null => None,
        Val::Map(entries) => entries.get(key.as_text()?).cloned(),
        Val::List(items) => position(items.len())?.and_then(|at| items.get(at).cloned()),
        Val::Long(items) => {
            position(items.len())?.and_then(|at| items.get(at)).map(|item| Val::from(&item))
        }
        _ => return Err(container.is_not("a table or a list")),
    };
    Ok(found
        .filter(|value| !value.is_null())
        .unwrap_or_else(|| Val::missing(format!("{}.{key}", path(base)))))
}

fn path(ast: &Ast) -> String {
    match ast {
        Ast::Name(name) => name.clone(),
        Ast::Literal(value) => value.to_string(),
        Ast::Index(parts) => format!("{}.{}", path(&parts[0]), path(&parts[1])),
        _ => "…".to_owned(),
    }
}

pub(super) fn binary(symbol: &str, left: &Val, right: &Val) -> Result<Val> {
    Ok(match (symbol, left, right) {
        ("==" | "!=", ..) => Val::Bool(left.equals(right) == (symbol == "==")),
        ("in", _, Val::Text(text)) => Val::Bool(text.contains(left.as_text()?)),
        ("in", _, Val::Map(entries)) => Val::Bool(entries.contains_key(left.as_text()?)),
        ("in", ..) => Val::Bool(right.as_list()?.iter().any(|item| item.equals(left))),
        ("+", Val::Text(text), _) => Val::text(&format!("{text}{}", right.as_text()?)),
        ("+", Val::Map(a), Val::Map(b)) => {
            Val::map(a.iter().chain(&**b).map(|(key, value)| (key.clone(), value.clone())))
        }
        ("+", Val::List(items), _) => Val::List([items, right.as_list()?].concat().into()),
        ("+" | "-" | "*" | "//" | "%", &Val::Int(a), &Val::Int(b)) => {
            let floor = a
                .checked_div(b)
                .map(|quotient| quotient - i64::from(a % b != 0 && (a < 0) != (b < 0)));
            let result = match symbol {
                "+" => a.checked_add(b),
                "-" => a.checked_sub(b),
                "*" => a.checked_mul(b),
                "//" => floor,
                _ => floor.map(|floor| a.wrapping_sub(floor.wrapping_mul(b))),
            };
            Val::Int(
                result.ok_or_else(|| Error::invalid(format!("{a} {symbol} {b} has no value")))?,
            )
        }
        _ => {
            let (a, b) = (left.as_f64()?, right.as_f64()?);
            match symbol {
                "<" => Val::Bool(a < b),
                "<=" => Val::Bool(a <= b),
                ">" => Val::Bool(a > b),
                ">=" => Val::Bool(a >= b),
                "+" => finite(a + b)?,
                "-" => finite(a - b)?,
                "*" => finite(a * b)?,
                "/" => finite(a / b)?,
                "//" => finite((a / b).floor())?,
                "%" => finite(a - (a / b).floor() * b)?,
                _ => finite(a.powf(b))?,
            }
        }
    })
}

pub(super) fn finite(x: f64) -> Result<Val> {
    if x.is_finite() {
        Ok(Val::Float(x))
    } else {
        Err(Error::invalid(format!("the result is {x}")))
    }
}
